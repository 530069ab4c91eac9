"""All that depends on the model and the tokens alone, computed once for any number of runs."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from weakref import WeakKeyDictionary

import numpy as np

from qdiff.arrays import Floats, Integers
from qdiff.diagnosis.catalogue.caches import mirrored
from qdiff.diagnosis.catalogue.roundings import (
    FLIPPING,
    PROBES,
    QUICK,
    KnownRounding,
    rounded_activations,
)
from qdiff.diagnosis.catalogue.variants import Variant
from qdiff.diagnosis.emulation.emulator import F32_NUMERICS, REFERENCE, Call, Emulator, Past
from qdiff.diagnosis.emulation.forward import Change, Forward, given, unchanged
from qdiff.diagnosis.emulation.routes import pinned
from qdiff.diagnosis.statistics.projection import Error, Projection
from qdiff.diagnosis.statistics.whitening import Whitening
from qdiff.diagnosis.thresholds import FLOAT32_NOISE
from qdiff.errors import QdiffError
from qdiff.numerics.rounding import Q8_0
from qdiff.numerics.rules import Numerics

Announce = Callable[[str], None]  # Is told what is being done.
KEPT = 2
BRIEF = 256  # The most tokens for which every layer's output is kept.


class Baseline:
    """The right logits after some positions, over the whole vocabulary."""

    def __init__(self, model: Emulator, tokens: Sequence[int], positions: Integers) -> None:
        self.model, self.tokens, self.positions = model, tokens, positions
        # `f32` is within about 1e-5 of `reference`, and ten times as fast.
        self.logits = self.under(F32_NUMERICS)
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


class Effects:
    """What each rounding and each bug does to the logits that a projection looks at."""

    def __init__(self, baseline: Baseline, ids: Integers, progress: Announce) -> None:
        self.baseline, self.model, self.tokens = baseline, baseline.model, baseline.tokens
        self.projection = Projection(self.model, baseline.positions, ids)
        self.true_values = self.projection.select(baseline.logits)
        self.progress = progress
        self._at_once = [(len(self.tokens), len(self.tokens))]
        self._errors: dict[object, Error | None] = {}
        self._glimpses: dict[object, Floats | None] = {}
        self._past = lru_cache(KEPT)(partial(self.model.past, self.tokens))
        self._layer_outputs = lru_cache(KEPT)(self._new_layer_outputs)
        self._whitened: WeakKeyDictionary[Error, Floats] = WeakKeyDictionary()

    def emulated(self, rounding: KnownRounding, calls: Sequence[Call]) -> Error | None:
        """None where the rounding overflows."""
        key = rounding, self.model.graphs(rounding.numerics, calls), calls[0][0]
        if key not in self._errors:
            self.progress(f"Trying {rounding.name}")
            self._errors[key] = self._error(rounding.numerics, calls, rounding.change)
        return self._errors[key]

    def first_rows(self, rounding: KnownRounding, calls: Sequence[Call], rows: int) -> Error | None:
        """As `emulated`, but the rows after the first few may have no error."""
        if (key := (rounding, tuple(calls), rows)) not in self._errors:
            self.progress(f"Trying {rounding.name}")
            end = int(self.projection.positions[rows - 1]) + 1
            self._errors[key] = self._error(rounding.numerics, calls, rounding.change, end=end)
        return self._errors[key]

    def mirrored(self, rounding: KnownRounding, calls: Sequence[Call]) -> Error | None:
        """As `emulated`, with each of the rounding's errors in the other direction."""
        if (key := (mirrored, rounding, tuple(calls))) not in self._errors:
            self._errors[key] = self._error(
                rounding.numerics, calls, lambda forward: mirrored(rounding.change(forward))
            )
        return self._errors[key]

    def effect(self, variant: Variant, pin: bool = False) -> Error | None:
        """None where the bug changes nothing. With `pin`, it changes no router's choice."""
        if (key := (variant, pin := pin and bool(self.model.routers))) not in self._errors:
            self.progress(f"Trying {variant.words}")
            self._errors[key] = self._effect(variant, pin, len(self.projection.positions))
        return self._errors[key]

    def start_of(self, variant: Variant, rows: int) -> Error | None:
        """As `effect`, but the rows after the first few may have no error."""
        if (variant, False) in self._errors:
            return self.effect(variant)
        if (key := (variant, "start", rows)) not in self._errors:
            self._errors[key] = self._effect(variant, False, rows)
        return self._errors[key]

    def glimpse(self, variant: Variant, pin: bool, rows: int, quick: bool = False) -> Floats | None:
        """The first rows of `effect`, whitened. They take a fraction of the time.

        With `quick`, they have the noise of 16-bit activations.
        """
        pin = pin and bool(self.model.routers)
        if (variant, pin) in self._errors or (rows == len(self.true_values) and not quick):
            error = self.effect(variant, pin)
            return self.whiten(error)[:rows] if error else None
        if (key := (variant, pin, rows, quick)) not in self._glimpses:
            self.progress(f"Trying {variant.words}")
            error = self._effect(variant, pin, rows, QUICK if quick else F32_NUMERICS)
            self._glimpses[key] = self.whitening(error.white[:rows]) if error else None
        return self._glimpses[key]

    def _effect(
        self, variant: Variant, pin: bool, rows: int, numerics: Numerics = F32_NUMERICS
    ) -> Error | None:
        start, last = variant.scope.start, self.projection.positions[rows - 1]
        end = last + 1 if variant.reach is None else variant.reach[last]
        if start >= end:
            return None
        past = self._past(start) if start and not self.model.graph.state_bytes else None
        change, inputs, layer = variant.change, None, min(variant.scope.layers or (0,)) - 1
        if layer >= 0 and end <= BRIEF:  # The layers before the fault need not run again.
            tap = f"blk.{layer}.out"
            change = partial(_from_tap, tap, change)
            inputs = {given(tap): self._layer_outputs(int(end))[tap]}
        error = self._error(numerics, self._at_once, change, pin, past, int(end), inputs)
        return error if error and self.projection.size(error) > FLOAT32_NOISE else None

    def _new_layer_outputs(self, end: int) -> dict[str, Floats]:
        names = [f"blk.{layer}.out" for layer in range(len(self.model.architecture.layers))]
        watch = partial(Forward.forced, outputs=names, taps=())
        return self.model.run(F32_NUMERICS, self._at_once, watch, self.tokens[:end])

    @cached_property
    def flips(self) -> Error | None:
        """In a mixture, the most that rounding can do by flipping routers."""
        return self._error(FLIPPING, self._at_once, pin=False) if self.model.routers else None

    @cached_property
    def _routes(self) -> dict[str, Floats]:
        watch = partial(Forward.forced, outputs=self.model.routers, taps=())
        return self.model.run(F32_NUMERICS, self._at_once, watch, self.tokens)

    def noise_beside(self, variant: Variant) -> Error | None:
        """The error of 8-bit activations in a model with this bug, which can be far noisier."""
        both = self.effect(variant.under(Q8_0, partial(rounded_activations, Q8_0)))
        alone = self.effect(variant)
        return both - alone if both and alone else None

    @cached_property
    def probes(self) -> list[Error]:
        self.progress("Measuring the noise")
        return [error for probe in PROBES if (error := self._error(probe, self._at_once))]

    @cached_property
    def whitening(self) -> Whitening:
        draws = [probe.white for probe in self.probes]
        return Whitening(
            draws, self.projection.error(self.true_values).white, len(self.projection.ids) == 1
        )

    def whiten(self, error: Error) -> Floats:
        """The error in units in which rounding noise is about equal everywhere."""
        if error not in self._whitened:
            self._whitened[error] = self.whitening(error.white)
        return self._whitened[error]

    def noise_units(self, error: Error) -> Floats:
        """Each row's size, in a unit in which rounding noise is about as large in all."""
        return np.linalg.norm(self.whiten(error).astype(np.float64), axis=1)

    def _error(
        self,
        numerics: Numerics,
        calls: Sequence[Call],
        change: Change = unchanged,
        pin: bool = True,
        past: Past | None = None,
        end: int | None = None,
        inputs: Mapping[str, Floats] | None = None,
    ) -> Error | None:
        """Only the tokens from `past` to `end` are run. The others' rows have no error."""

        def changed(forward: Forward) -> Forward:
            forward = change(projection.narrow(forward))
            return pinned(self._routes, forward) if pin and self.model.routers else forward

        projection = self.projection
        values = self.model.run(numerics, calls, changed, self.tokens[:end], inputs, past)
        logits = projection.pick(values["logits"], past.tokens if past else 0, self.true_values)
        return projection.error(logits - self.true_values) if np.isfinite(logits).all() else None


def _from_tap(tap: str, change: Change, forward: Forward) -> Forward:
    return change(forward).forced(forward.graph.outputs, [tap])


class EffectsCache:
    """Keeps the latest few, since runs that are judged together mostly share their tokens."""

    def __init__(self, model: Emulator, progress: Announce) -> None:
        self._model, self._progress = model, progress
        self._baseline = lru_cache(KEPT)(self._new_baseline)
        self._effects = lru_cache(KEPT)(self._new_effects)

    def baseline(self, tokens: Sequence[int], positions: Integers) -> Baseline:
        return self._baseline(tuple(tokens), tuple(positions.tolist()))

    def effects(self, baseline: Baseline, ids: Integers) -> Effects:
        return self._effects(baseline, tuple(map(tuple, ids.tolist())))

    def _new_baseline(self, tokens: tuple[int, ...], positions: tuple[int, ...]) -> Baseline:
        self._progress("Computing the right logits")
        return Baseline(self._model, tokens, np.array(positions))

    def _new_effects(self, baseline: Baseline, ids: tuple[tuple[int, ...], ...]) -> Effects:
        return Effects(baseline, np.array(ids), self._progress)
