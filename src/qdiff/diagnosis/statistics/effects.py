"""All that depends on the model and the tokens alone, computed once for any number of runs."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from weakref import WeakKeyDictionary

import numpy as np

from qdiff.arrays import Floats, Integers
from qdiff.diagnosis.catalogue.faults import Variant
from qdiff.diagnosis.catalogue.roundings import PROBES, HonestRounding, eight_bit_floats
from qdiff.diagnosis.emulation.emulator import F32, REFERENCE, Call, Executor
from qdiff.diagnosis.emulation.forward import Change, unchanged
from qdiff.diagnosis.statistics.projection import Error, Lens
from qdiff.diagnosis.statistics.retrace import Replicas
from qdiff.diagnosis.statistics.whitening import Metric
from qdiff.diagnosis.thresholds import FLOAT32_NOISE
from qdiff.errors import QdiffError
from qdiff.numerics.rounding import Q8_0
from qdiff.numerics.rules import Numerics

Announce = Callable[[str], None]  # Is told what is being done.
KEPT = 2


class Truth:
    """The right logits after some positions, over the whole vocabulary."""

    def __init__(self, model: Executor, tokens: Sequence[int], positions: Integers) -> None:
        self.model, self.tokens, self.positions = model, tokens, positions
        # `f32` is within about 1e-5 of `reference`, and ten times as fast.
        self.logits = self.under(F32)
        if not np.isfinite(self.logits).all():
            raise QdiffError(
                f"{model.file.path.name} gives logits that are not finite on these tokens in any "
                "engine, so the file is at fault. Download or convert it again."
            )

    @cached_property
    def reference(self) -> Floats:
        return self.under(REFERENCE)

    def under(self, numerics: Numerics) -> Floats:
        start, kept = int(self.positions[0]), []
        for rows in self.model.logits(numerics, self.tokens[: self.positions[-1] + 1], start):
            wanted = np.isin(np.arange(start, start + len(rows)), self.positions)
            kept.append(rows if wanted.all() else rows[wanted])
            start += len(rows)
        return kept[0] if len(kept) == 1 else np.vstack(kept)


class Trial:
    """What each honest rounding and each bug does to the logits that a lens looks at."""

    def __init__(self, truth: Truth, ids: Integers, progress: Announce) -> None:
        self.truth, self.model, self.tokens = truth, truth.model, truth.tokens
        self.lens = Lens(self.model, truth.positions, ids)
        self.baseline = self.lens.select(truth.logits)
        self._progress = progress
        self._at_once = [(len(self.tokens), len(self.tokens))]
        self._errors: dict[object, Error | None] = {}
        self._evened: WeakKeyDictionary[Error, Floats] = WeakKeyDictionary()

    def honest(self, rounding: HonestRounding, calls: Sequence[Call]) -> Error | None:
        """None where the rounding overflows."""
        key = rounding, self.model.graphs(rounding.numerics, calls)
        if key not in self._errors:
            self._progress(f"Trying {rounding.name}")
            self._errors[key] = self._error(rounding.numerics, calls, rounding.change)
        return self._errors[key]

    def effect(self, variant: Variant) -> Error | None:
        """None where the bug changes nothing."""
        if variant not in self._errors:
            self._progress(f"Trying {variant.words}")
            error = self._error(F32, self._at_once, variant.change)
            self._errors[variant] = (
                error if error and self.lens.size(error) > FLOAT32_NOISE else None
            )
        return self._errors[variant]

    def noise_beside(self, variant: Variant) -> Error | None:
        """The error of 8-bit activations in a model with this bug, which can be far noisier."""
        words = f"{variant.words}, with 8-bit activations"
        both = self.effect(
            Variant((variant.key, Q8_0), words, lambda plan: variant.change(eight_bit_floats(plan)))
        )
        alone = self.effect(variant)
        return both - alone if both and alone else None

    @cached_property
    def probes(self) -> list[Error]:
        self._progress("Measuring the noise")
        return [error for probe in PROBES if (error := self._error(probe, self._at_once))]

    @cached_property
    def metric(self) -> Metric:
        draws = [probe.white for probe in self.probes]
        return Metric(draws, self.lens.error(self.baseline).white, len(self.lens.ids) == 1)

    def even(self, error: Error) -> Floats:
        """The error in units in which honest noise is about equal everywhere."""
        if error not in self._evened:
            self._evened[error] = self.metric(error.white)
        return self._evened[error]

    def _error(
        self, numerics: Numerics, calls: Sequence[Call], change: Change = unchanged
    ) -> Error | None:
        lens = self.lens
        values = self.model.run(
            numerics, calls, lambda plan: change(lens.narrow(plan)), self.tokens
        )
        logits = lens.pick(values["logits"])
        return lens.error(logits - self.baseline) if np.isfinite(logits).all() else None


class Trials:
    """Keeps the latest few, since runs that are judged together mostly share their tokens."""

    def __init__(self, model: Executor, progress: Announce) -> None:
        self._model, self._progress = model, progress
        self._truth = lru_cache(KEPT)(self._new_truth)
        self._trial = lru_cache(KEPT)(self._new_trial)
        self._replicas: dict[tuple[int, bytes], Replicas] = {}

    def truth(self, tokens: Sequence[int], positions: Integers) -> Truth:
        return self._truth(tuple(tokens), tuple(positions.tolist()))

    def trial(self, truth: Truth, ids: Integers) -> Trial:
        return self._trial(truth, tuple(map(tuple, ids.tolist())))

    def replicas(self, token: int, lens: Lens) -> Replicas:
        if (key := (token, lens.columns.tobytes())) not in self._replicas:
            self._replicas = {key: Replicas(self._model, lens, token, self._progress)}
        return self._replicas[key]

    def _new_truth(self, tokens: tuple[int, ...], positions: tuple[int, ...]) -> Truth:
        self._progress("Computing the right logits")
        return Truth(self._model, tokens, np.array(positions))

    def _new_trial(self, truth: Truth, ids: tuple[tuple[int, ...], ...]) -> Trial:
        return Trial(truth, np.array(ids), self._progress)
