"""Evens out rounding noise, so that a small bug can be seen beside it.

Noise is far from even. Some positions are ten times as sensitive as others, each position has a
few directions that any disturbance excites, and some of those are common to all positions.
Shrinking these halves the uncertainty of a slope.
"""

from collections.abc import Sequence

import numpy as np

from qdiff.arrays import Floats
from qdiff.diagnosis.thresholds import (
    COMMON_VARIANCE,
    LEAST_ROW_NOISE,
    LOGITS_VARIANCE,
    ROW_VARIANCE,
)

MOST_SAMPLES = 512  # Bounds the cost of the decomposition.


class Shrinking:
    """Shrinks the directions in which `samples` [..., count, numbers] lie."""

    def __init__(self, samples: Floats, half_at: float) -> None:
        lengths = np.linalg.norm(samples, axis=-1, keepdims=True)
        units = samples / np.where(lengths > 0, lengths, 1)
        _, strengths, self._axes = np.linalg.svd(units, full_matrices=False)
        self._changes = (1 / np.sqrt(1 + strengths**2 / half_at) - 1)[..., None, :]

    def __call__(self, x: Floats, rows: int | None = None) -> Floats:
        """Where each row has its own samples, `x` may have only the first `rows`."""
        axes, changes = self._axes[:rows], self._changes[:rows]
        return x + (x @ axes.swapaxes(-1, -2) * changes) @ axes


class Whitening:
    """From `draws` of noise and the logits themselves, each [rows, numbers]."""

    def __init__(self, draws: Sequence[Floats], logits: Floats, shared_axes: bool) -> None:
        self._steps: list[tuple[Shrinking, bool]] = []
        self._noise = np.ones((len(logits), 1), np.float32)
        if not draws:
            return
        if shared_axes:
            samples = np.vstack([*draws, logits])
            samples = samples[:: len(samples) // MOST_SAMPLES + 1]
            self._steps.append(
                (Shrinking(samples, COMMON_VARIANCE * len(samples) / logits.shape[1]), False)
            )
        if logits.shape[1] > 2 * len(draws):
            self._steps.append((Shrinking(self(logits)[:, None], LOGITS_VARIANCE), True))
            self._steps.append((Shrinking(np.stack(list(map(self, draws)), 1), ROW_VARIANCE), True))
        sizes = np.sqrt(np.mean([np.square(self(draw)).mean(1) for draw in draws], axis=0))
        self._noise = np.maximum(sizes / (np.median(sizes) or 1), LEAST_ROW_NOISE)[:, None]

    def __call__(self, x: Floats) -> Floats:
        """All rows, or the first few."""
        for shrink, by_row in self._steps:
            x = shrink(x[:, None], len(x))[:, 0] if by_row else shrink(x)
        return x / self._noise[: len(x)]
