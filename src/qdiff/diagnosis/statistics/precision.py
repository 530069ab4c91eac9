"""The precision in which an engine kept its values, read from the values themselves."""

from dataclasses import dataclass

import numpy as np

from qdiff.arrays import Floats
from qdiff.diagnosis.thresholds import LEAST_TIES, TIE_RATIOS
from qdiff.numerics.rounding import BFLOAT, HALF, FloatRounding

MANTISSAS = {BFLOAT: 8, HALF: 11, None: 24}


@dataclass(frozen=True, eq=False)
class Precision:
    kind: FloatRounding | None  # None for float32 or wider.
    gaps: Floats  # Between neighbouring floats, at each value.

    @classmethod
    def of(cls, values: Floats, logits: Floats) -> "Precision":
        """`values` are the run's, and `logits` the right ones. Unknown entries are 0 in both."""
        if kind := narrowest_float(values):
            return cls(kind, spacing(np.maximum(np.abs(values), np.abs(logits) / 2), kind))
        # Log-probabilities that were made from narrow logits still have those logits' ties.
        ties = _ties(values)
        for kind in (BFLOAT, HALF):
            ratio = ties / max(_ties(kind.floats(logits)), 1)
            if ties >= LEAST_TIES and TIE_RATIOS[0] < ratio < TIE_RATIOS[1]:
                return cls(kind, spacing(logits, kind))
        return cls(None, spacing(values, None))


def narrowest_float(values: Floats) -> FloatRounding | None:
    """The 16-bit type that holds all of these values, if one does."""
    sample = values[:: max(1, len(values) // 8)]
    sample = sample[np.isfinite(sample)]
    return next((kind for kind in (BFLOAT, HALF) if (kind.floats(sample) == sample).all()), None)


def spacing(values: Floats, kind: FloatRounding | None) -> Floats:
    return np.ldexp(np.float32(1), np.frexp(values)[1] - MANTISSAS[kind])


def _ties(rows: Floats) -> int:
    ordered = np.sort(rows, axis=1)
    return int(((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] != 0)).sum())
