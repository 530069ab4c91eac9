"""Which of an engine's tapped operations are healthy, and how each of those rounds."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from qdiff.arrays import Floats
from qdiff.diagnosis.catalogue.roundings import (
    ACTIVATIONS,
    CACHE,
    FLOAT32,
    HALF_PRECISION,
    ORDER,
    KnownRounding,
)
from qdiff.diagnosis.catalogue.variants import Conditions, Fault, Variant
from qdiff.diagnosis.emulation.emulator import F32_NUMERICS, Call
from qdiff.diagnosis.emulation.forward import Forward, split_tap
from qdiff.diagnosis.emulation.scope import EVERYWHERE, Scope
from qdiff.diagnosis.results import Operation
from qdiff.diagnosis.statistics.precision import narrowest_float
from qdiff.diagnosis.statistics.regression import correlation, dot, row_dots
from qdiff.diagnosis.statistics.search import FaultSearch
from qdiff.diagnosis.statistics.shape import onset
from qdiff.diagnosis.taps.replay import Replay, stretch
from qdiff.diagnosis.thresholds import (
    ANGLE_TOLERANCE,
    ATTENTION_SLACK,
    BETTER_FIT,
    DEPENDENT_NUMBERS,
    HALF_SUM_SLACK,
    NARROW_SLACK,
    OPERATION_SHARES,
    ORDER_SLACK,
    RATIOS,
    RESEMBLANCE,
    STANDS_OUT,
    STEP_TOLERANCE,
    SUM_TOLERANCE,
)
from qdiff.graph import Attention, ExpertMatMul, Gate, MatMul, Quantize, Rope, Round
from qdiff.numerics.rounding import BFLOAT, HALF, BlockRounding, FloatRounding

LAST_BIT = 2.0**-23
PRECISIONS = {HALF: 2.0**-12, BFLOAT: 2.0**-9}  # The typical relative error of a rounding.


def rms(x: Floats) -> float:
    size = math.sqrt(dot(x, x) / x.size)
    return size if math.isfinite(size) else math.inf


@dataclass(frozen=True, eq=False)
class OperationFit:
    """How one operation rounds."""

    words: str
    causes: tuple[str, ...]
    left: float  # The error that this does not account for.
    matched: bool = False  # To float32's own precision.
    effect: Floats | None = None


class OperationFits:
    def __init__(
        self, replay: Replay, roundings: Iterable[KnownRounding], calls: Sequence[Call]
    ) -> None:
        self.replay, self._calls = replay, calls
        self.own = {tap: replay.own(tap) for tap in replay.observed}
        self.sizes = {tap: rms(own) for tap, own in self.own.items()}
        self.fits: dict[str, OperationFit] = {}
        self.nearest = dict(self.sizes)
        self.largest = dict.fromkeys(self.own, 0.0)  # Of the common roundings' effects.

        order = replay.effects(FLOAT32.numerics, FLOAT32.change, self.own)
        self._tolerances = {
            tap: max(self._floor(tap), ORDER_SLACK * rms(order[tap])) for tap in self.own
        }
        for tap, size in self.sizes.items():
            if size <= self._tolerances[tap]:
                self.fits[tap] = OperationFit("float32", (ORDER,), size, matched=True)
        for rounding in roundings:
            if rounding is not FLOAT32:
                self._try(rounding)
        self._allow_narrow_floats()
        self._allow_chaos()

    def operations(self, failed: Iterable[str] = ()) -> tuple[Operation, ...]:
        inherited, found = self.replay.inherited(), []
        fits = {tap: fit for tap, fit in self.fits.items() if tap not in set(failed)}
        for tap, size in self.sizes.items():
            layer, op = split_tap(tap)
            left, words = (
                (fits[tap].left, fits[tap].words) if tap in fits else (self.nearest[tap], None)
            )
            found.append(Operation(tap, layer, op, size, rms(inherited[tap]), left, words))
        return tuple(found)

    def search(self, tap: str, faults: Sequence[Fault], thorough: bool) -> FaultSearch:
        """Try bugs on one operation, after taking away the rounding that it is seen to use."""
        error, fit = self.own[tap], self.fits.get(tap)
        error = error if fit is None or fit.effect is None else error - fit.effect

        effects: dict[Variant, Floats | None] = {}

        def direction(variant: Variant) -> Floats | None:
            if variant not in effects:
                effects[variant] = self._effect(tap, variant)
            return effects[variant]

        tokens, row = self.replay.batch_sizes, onset(self.row_errors(tap))
        start = row and row + sum(tokens) - len(error)
        conditions = Conditions(self.replay.model, tuple(tokens), start)
        search = FaultSearch(error, direction, conditions, error.shape[1] / DEPENDENT_NUMBERS)
        search.try_subtle(faults)
        scopes = [EVERYWHERE, *([Scope(start)] if start else [])] if thorough else []
        for _ in chain.from_iterable(search.try_all(faults, scope) for scope in scopes):
            if search.best and search.best.explained > OPERATION_SHARES[1]:
                break
        return search

    def allowance(self, tap: str) -> float:
        """The most error that a common rounding gives this operation."""
        return max(self.largest[tap], self._tolerances[tap])

    def row_errors(self, tap: str) -> Floats:
        return np.sqrt(row_dots(self.own[tap], self.own[tap]) / self.own[tap].shape[1])

    def siblings(self, tap: str) -> list[str]:
        """The same operation in the other layers."""
        return [
            other for other in self.own if other != tap and split_tap(other)[1] == split_tap(tap)[1]
        ]

    def stands_out(self, tap: str) -> bool:
        """Whether an error, however small, is far more than this operation has in other layers."""
        others = [self.sizes[other] for other in self.siblings(tap)]
        return bool(others) and self.sizes[tap] > STANDS_OUT * max(np.median(others), LAST_BIT / 2)

    def _effect(self, tap: str, variant: Variant) -> Floats | None:
        if variant.change(self.replay.forward).prefix:
            return None
        effect = self.replay.effects(F32_NUMERICS, variant.change, [tap])[tap]
        return (
            effect if min(self._floor(tap), self.sizes[tap]) / 2 < rms(effect) < math.inf else None
        )

    def _floor(self, tap: str) -> float:
        sums = sum(bool(node.op.matrices or node.op.state) for node in self.replay.nodes(tap))
        ropes = [node.op for node in self.replay.nodes(tap) if isinstance(node.op, Rope)]
        angles = max((op.rotated for op in ropes), default=0) * len(self.replay.run.tokens)
        return max(SUM_TOLERANCE * math.sqrt(sums), STEP_TOLERANCE, ANGLE_TOLERANCE * angles)

    def _is_open(self, tap: str, rounding: KnownRounding) -> bool:
        """Whether to try another rounding. A rare one costs too much on a long stretch."""
        if (fit := self.fits.get(tap)) is None:
            return math.isfinite(self.sizes[tap])
        return not fit.matched and (rounding.common or len(self.replay.nodes(tap)) == 1)

    def _try(self, rounding: KnownRounding) -> None:
        taps = [tap for tap in self.own if self._is_open(tap, rounding)]
        if not taps:
            return
        graph = self.replay.model.graphs(rounding.numerics, self._calls)[0][0]
        forward = rounding.change(Forward(graph, first_call=self._calls[0][0]).for_all_tokens())
        for tap, effect in self.replay.effects(rounding.numerics, rounding.change, taps).items():
            own, size = self.own[tap], rms(effect)
            if not self._tolerances[tap] < size < math.inf:
                continue
            left = rms(own - effect)
            self.nearest[tap] = min(self.nearest[tap], left)
            self.largest[tap] = max(self.largest[tap], size * rounding.common)
            matched = left <= self._tolerances[tap]
            is_sized = RATIOS[0] < self.sizes[tap] / size < RATIOS[1]
            alike = is_sized and correlation(own, effect) > RESEMBLANCE
            if (matched or alike) and (
                tap not in self.fits or left < BETTER_FIT * self.fits[tap].left
            ):
                words, causes = _describe(forward, tap, self.replay.given) or (
                    rounding.name,
                    rounding.causes,
                )
                words = words if matched else f"about {words}"
                self.fits[tap] = OperationFit(words, causes, left, matched, effect)

    def _allow_narrow_floats(self) -> None:
        """Operations in f16 or BF16 round in more places than can be guessed. Bound them."""
        for narrow, precision in PRECISIONS.items():
            taps = [tap for tap in self.own if tap not in self.fits and self._may_be(narrow, tap)]
            for tap, shaken in self.replay.sensitivities(taps, precision).items():
                slack = ATTENTION_SLACK if self.replay.attentions(tap) else NARROW_SLACK
                bound = slack * math.hypot(rms(shaken), precision)
                if self.sizes[tap] <= max(bound, self._half_sum_bound(tap)):
                    words = f"{narrow.name} arithmetic"
                    self.fits[tap] = OperationFit(words, (HALF_PRECISION,), self.nearest[tap])

    def _half_sum_bound(self, tap: str) -> float:
        """A sum that is kept in f16 is rounded once for each term, and so ends as an f16."""
        ops = [node.op for node in self.replay.nodes(tap)]
        terms = max((op.weights.columns for op in ops if isinstance(op, MatMul)), default=0)
        is_half = narrowest_float(self.replay.observed[tap]) == HALF
        return HALF_SUM_SLACK * PRECISIONS[HALF] * math.sqrt(terms) * is_half

    def _may_be(self, narrow: FloatRounding, tap: str) -> bool:
        observed = self.replay.observed
        if any(
            narrowest_float(observed[x]) == narrow for x in (tap, *self.replay.stretches[tap][1])
        ):
            return True
        # Flash attention, tensor cores and ggml's GELU table use f16 unseen, but in every row
        # of every layer.
        ops = [node.op for node in self.replay.nodes(tap)]
        hides = any(op.matrices or isinstance(op, Attention) or op == Gate("gelu") for op in ops)
        others = self.siblings(tap)
        matched = sum(self.fits[other].matched for other in others if other in self.fits)
        spares_a_row = self.row_errors(tap).min() <= self._floor(tap)
        return narrow == HALF and hides and matched <= len(others) / 2 and not spares_a_row

    def _allow_chaos(self) -> None:
        """Over several layers one flipped rounding grows into a fresh draw of the noise."""
        for tap, size in self.sizes.items():
            is_long = self.replay.attentions(tap) > 1
            if tap not in self.fits and is_long and size <= RATIOS[1] * self.largest[tap]:
                self.fits[tap] = OperationFit(
                    "a mixture, over several layers", (), self.nearest[tap]
                )


def _describe(
    forward: Forward, tap: str, taps: Iterable[str]
) -> tuple[str, tuple[str, ...]] | None:
    """The roundings on the way to a tap, in words, and their causes."""
    found: dict[str, str] = {}
    for node in stretch(forward, tap, set(taps))[0]:
        match op := node.op:
            case Round(BlockRounding(name=name)) if node.name in forward.cached:
                found[f"a {name} cache"] = CACHE
            case Quantize(rounding) | Round(BlockRounding() as rounding):
                found[f"{rounding.name} activations"] = ACTIVATIONS
            case Round(rounding):
                found[f"{rounding.name} activations"] = HALF_PRECISION
            case Attention(cache="f16"):
                found["an f16 cache"] = HALF_PRECISION
            case ExpertMatMul(rounding=Quantize(rounding)):
                found[f"{rounding.name} activations"] = ACTIVATIONS
            case MatMul():
                found |= {"f16 weights": HALF_PRECISION} if op.weight_rounding != "none" else {}
                found |= {"f16 sums": HALF_PRECISION} if op.half_total else {}
    causes = tuple(
        cause for cause in (ACTIVATIONS, CACHE, HALF_PRECISION) if cause in found.values()
    )
    return (", ".join(found), causes) if found else None
