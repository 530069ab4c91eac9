"""Is an error what an honest rounding gives?

Size alone cannot say, as many bugs are smaller than 8-bit noise. But two engines that round alike
see the same numbers in the first layers and round them the same way, so part of their error is
shared, however chaotic the rest. A bug shares none of it.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qdiff.arrays import Floats
from qdiff.diagnosis.catalogue.roundings import CACHE, EIGHT_BIT, FLOAT32, HonestRounding
from qdiff.diagnosis.emulation.emulator import Call
from qdiff.diagnosis.statistics.effects import Trial
from qdiff.diagnosis.statistics.precision import Storage
from qdiff.diagnosis.statistics.projection import Error
from qdiff.diagnosis.statistics.regression import correlation
from qdiff.diagnosis.thresholds import (
    AMPLE_ROWS,
    CHAOTIC,
    CLOSE_RATIO,
    COMMON_LEAD,
    CORRELATED,
    CORRELATED_STEADY,
    ENOUGH_ROWS,
    FIRST_ROW_RATIO,
    FLOAT32_RATIO,
    GROSS_RATIO,
    HINT,
    IN_PLAY,
    MOST_SLOPE,
    ONSET_RATIO,
    RATIO_SLACK,
    RATIOS,
    ROW_RATIO,
    SIZE_PENALTY,
    SPOILT_RATIO,
    SPOILT_SHARE,
    STORED_RATIO,
    UNROUNDED,
)
from qdiff.graph import MatMul, Node
from qdiff.numerics.rounding import BFLOAT


@dataclass(frozen=True, eq=False)
class Likeness:
    """An error beside one honest rounding's."""

    rounding: HonestRounding
    error: Error
    size: float  # With the error of storing the logits.
    ratio: float
    correlation: float
    sized: bool  # The error has this rounding's size, row by row.
    shown: bool  # There is a sign of this rounding in the error, whatever else is there.
    fits: bool = False
    nearly: bool = False  # It would fit, but for a row or two.


class Ladder:
    """The honest roundings, for a run's calls and the precision in which it was stored."""

    def __init__(
        self,
        trial: Trial,
        roundings: Iterable[HonestRounding],
        calls: Sequence[Call],
        storage: Storage,
    ) -> None:
        self._trial, self._roundings, self._calls = trial, tuple(roundings), calls
        self.stored_as = storage.kind
        draw = np.random.default_rng(0).uniform(-0.5, 0.5, storage.gaps.shape)
        self._storage = trial.lens.error(storage.gaps * draw)
        self.is_thin = len(storage.gaps) < ENOUGH_ROWS or len(trial.lens.ids) > 1

    def compare(self, error: Error, rare: bool = False) -> list[Likeness]:
        """With `rare`, go on through the rare roundings until one fits well."""
        found = [self._float32(error)]
        if found[0].fits and not self.stored_as:
            return found
        for rounding in self._roundings:
            if not rounding.common and (not rare or is_settled(found)):
                break
            if not rounding.common and CACHE not in rounding.causes and is_gross(found):
                continue
            honest = self._trial.honest(rounding, self._calls)
            # A rounding may not come into play in these calls.
            if honest and self._trial.lens.size(honest) > IN_PLAY * self._trial.lens.size(
                found[0].error
            ):
                found = self._weigh([*found, self._liken(error, rounding, honest, found[0])])
        return found

    def leaves_doubt(self, like: Likeness) -> bool:
        """Whether a rounding that does not fit, or an unknown relative of it, may yet be there."""
        if not like.sized:
            return False
        rounding, rows = like.rounding, len(like.error.values)
        hint = HINT * self._needed(rounding, like.ratio, rows)
        hint /= len(rounding.causes)  # The sign of two roundings at once is faint.
        if self.is_thin or (
            like.ratio < CLOSE_RATIO and (like.correlation > hint or rows < AMPLE_ROWS)
        ):
            return True
        # Sums in f16 share their error only if they are taken in the same order.
        return self._sums_in_half(rounding) and not self._lacks_half_logits(rounding)

    def beside(self, error: Error, honest: Error) -> Likeness:
        """`error` beside another draw of 8-bit noise than the ladder's own."""
        return self._weigh([self._liken(error, EIGHT_BIT, honest, self._float32(error))])[0]

    def _rows(self, error: Error, honest: Error) -> tuple[Floats, float]:
        lens, stored = self._trial.lens, honest + self._storage
        return lens.sizes(error) / lens.sizes(stored), lens.size(stored)

    def _float32(self, error: Error) -> Likeness:
        honest = self._trial.honest(FLOAT32, self._calls)
        assert honest is not None
        rows, size = self._rows(error, honest)
        ratio, limit = float(np.median(rows)), STORED_RATIO if self.stored_as else FLOAT32_RATIO
        fits = bool(ratio < limit and rows.max() < limit * ROW_RATIO / 2)
        alike = correlation(error.white, honest.white)
        return Likeness(FLOAT32, honest, size, ratio, alike, fits, fits, fits)

    def _liken(
        self, error: Error, rounding: HonestRounding, honest: Error, float32: Likeness
    ) -> Likeness:
        rows, size = self._rows(error, honest)
        ratio = float(np.median(rows))
        slack = 1 + RATIO_SLACK / math.sqrt(len(rows))
        is_close = self._rows(error, float32.error)[0] < UNROUNDED[0]
        spared = bool((is_close & (rows < UNROUNDED[1])).any())
        alike = correlation(self._trial.even(error), self._trial.even(honest))
        needed = self._needed(rounding, ratio, len(rows)) * (1 + spared)
        shown = alike > needed and alike * ratio < MOST_SLOPE * slack

        typical = RATIOS[0] / slack < ratio < RATIOS[1] * slack and (shown or not spared)
        worst = self._excess(rows, honest, size) / (ROW_RATIO * slack)
        outliers = int((worst > 1).sum())
        are_few = outliers <= 1 + SPOILT_SHARE * len(rows)
        spoilt = size > CHAOTIC and are_few and bool(worst.max() < SPOILT_RATIO)
        sized, nearly = typical and not outliers, typical and shown and spoilt
        return Likeness(rounding, honest, size, ratio, alike, sized, shown, nearly=nearly)

    def _needed(self, rounding: HonestRounding, ratio: float, rows: int) -> float:
        """The correlation that shows a rounding. An engine's other roundings dilute it."""
        least = CORRELATED * math.sqrt(max(1, 4 / rows))
        if rounding.steady or self._lacks_half_logits(rounding):
            return max(least, CORRELATED_STEADY / max(ratio, 1))
        return least

    def _sums_in_half(self, rounding: HonestRounding) -> bool:
        graphs = self._trial.model.graphs(rounding.numerics, self._calls)
        return any(_is_half_sum(node) for graph, _ in graphs for node in graph.nodes)

    def _lacks_half_logits(self, rounding: HonestRounding) -> bool:
        """Sums in f16 end as f16 logits, so wider logits speak against that rounding."""
        graphs = self._trial.model.graphs(rounding.numerics, [c for c in self._calls if c[1]])
        is_wide = not (self.stored_as or self.is_thin)
        return is_wide and all(_is_half_sum(graph.named["logits"]) for graph, _ in graphs)

    def _excess(self, rows: Floats, honest: Error, size: float) -> Floats:
        """One draw of a row can be small by luck, and position 0 can magnify noise twentyfold."""
        sizes = self._trial.lens.sizes(honest + self._storage)
        excess = rows * np.minimum(sizes / np.median(sizes), 1)
        if self._trial.lens.positions[0] == 0 and size > CHAOTIC:
            excess[0] /= FIRST_ROW_RATIO
        return excess

    def _weigh(self, found: list[Likeness]) -> list[Likeness]:
        """A rounding fits if it has the size, and a sign shows that the engine rounds that way."""
        # An engine that is seen to use a narrow float may use it in more places than any emulation.
        narrow = {like.rounding.narrow for like in found if like.shown and like.ratio > RATIOS[0]}
        narrow = (narrow | {self.stored_as}) - {None}
        # Storage in BF16 drowns the sign, and so does having little data.
        is_blind = self.is_thin or self.stored_as is BFLOAT

        def fits(like: Likeness) -> bool:
            excused = like.rounding.narrow in narrow or (is_blind and like.rounding.common)
            return like.sized and (
                like.shown or (excused and not self._lacks_half_logits(like.rounding))
            )

        return [replace(like, fits=fits(like)) for like in found]


def _is_half_sum(node: Node) -> bool:
    return isinstance(node.op, MatMul) and node.op.half_total


def is_gross(likenesses: Iterable[Likeness]) -> bool:
    """Whether the error is so far past the common roundings that only a cache's could be it."""
    return all(like.ratio > GROSS_RATIO for like in likenesses if like.rounding.common)


def is_settled(likenesses: Iterable[Likeness], beyond: float = -math.inf) -> bool:
    """Whether a rounding fits closely, and correlates by more than `beyond`."""
    return any(
        like.fits and like.shown and like.ratio < CLOSE_RATIO and like.correlation > beyond
        for like in likenesses
    )


def best_fit(likenesses: Iterable[Likeness]) -> Likeness | None:
    """The most alike in direction and size. On few rows a rare one must win by more."""

    def merit(like: Likeness) -> float:
        if like.rounding is FLOAT32:
            return math.inf
        bonus = like.rounding.common * COMMON_LEAD / math.sqrt(len(like.error.values))
        return like.correlation + bonus - SIZE_PENALTY * abs(math.log(like.ratio))

    return max((like for like in likenesses if like.fits), key=merit, default=None)


def onset(errors: Floats) -> int | None:
    """The row from which the error is suddenly much larger than before."""
    if len(errors) < 3:
        return None
    with np.errstate(all="ignore"):
        jumps = np.nan_to_num(errors[2:] / np.maximum.accumulate(errors)[1:-1])
    return int(jumps.argmax()) + 2 if jumps.max() > ONSET_RATIO else None
