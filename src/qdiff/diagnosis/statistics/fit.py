"""Is an error what a known rounding gives?

Size alone cannot say, as many bugs are smaller than 8-bit noise. But two engines that round alike
see the same numbers in the first layers and round them the same way, so part of their error is
shared, however chaotic the rest. A bug shares none of it.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qdiff.arrays import Floats
from qdiff.diagnosis.catalogue.roundings import CACHE, EIGHT_BIT, FLOAT32, KnownRounding
from qdiff.diagnosis.emulation.emulator import Call
from qdiff.diagnosis.statistics.effects import Effects
from qdiff.diagnosis.statistics.precision import Precision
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
class RoundingFit:
    """An error beside one known rounding's."""

    rounding: KnownRounding
    error: Error
    size: float  # With the error of storing the logits.
    ratio: float
    correlation: float
    sized: bool  # The error has this rounding's size, row by row.
    correlated: bool  # There is a sign of this rounding in the error, whatever else is there.
    fits: bool = False
    nearly: bool = False  # It would fit, but for a row or two.


class RoundingFitter:
    """The known roundings, for a run's calls and the precision in which it was stored."""

    def __init__(
        self,
        effects: Effects,
        roundings: Iterable[KnownRounding],
        calls: Sequence[Call],
        precision: Precision,
    ) -> None:
        self._effects, self._roundings, self._calls = effects, tuple(roundings), calls
        self.stored_as = precision.kind
        draw = np.random.default_rng(0).uniform(-0.5, 0.5, precision.gaps.shape)
        self._storage = effects.projection.error(precision.gaps * draw)
        self.is_thin = len(precision.gaps) < ENOUGH_ROWS or len(effects.projection.ids) > 1

    def compare(self, error: Error, rare: bool = False) -> list[RoundingFit]:
        """With `rare`, go on through the rare roundings until one fits well."""
        found = [self._float32(error)]
        if found[0].fits and not self.stored_as:
            return found
        for rounding in self._roundings:
            if not rounding.common and (not rare or is_settled(found)):
                break
            if not rounding.common and CACHE not in rounding.causes and is_gross(found):
                continue
            emulated = self._effects.emulated(rounding, self._calls)
            # A rounding may not come into play in these calls.
            if emulated and self._effects.projection.size(
                emulated
            ) > IN_PLAY * self._effects.projection.size(found[0].error):
                found = self._weigh([*found, self._match(error, rounding, emulated, found[0])])
        return found

    def leaves_doubt(self, match: RoundingFit) -> bool:
        """Whether a rounding that does not fit, or an unknown relative of it, may yet be there."""
        if not match.sized:
            return False
        rounding, rows = match.rounding, len(match.error.values)
        hint = HINT * self._needed(rounding, match.ratio, rows)
        hint /= len(rounding.causes)  # The sign of two roundings at once is faint.
        if self.is_thin or (
            match.ratio < CLOSE_RATIO and (match.correlation > hint or rows < AMPLE_ROWS)
        ):
            return True
        # Sums in f16 share their error only if they are taken in the same order.
        return self._sums_in_half(rounding) and not self._lacks_half_logits(rounding)

    def beside(self, error: Error, emulated: Error) -> RoundingFit:
        """`error` beside another draw of 8-bit noise than the fitter's own."""
        return self._weigh([self._match(error, EIGHT_BIT, emulated, self._float32(error))])[0]

    def _rows(self, error: Error, emulated: Error) -> tuple[Floats, float]:
        projection, stored = self._effects.projection, emulated + self._storage
        return projection.sizes(error) / projection.sizes(stored), projection.size(stored)

    def _float32(self, error: Error) -> RoundingFit:
        emulated = self._effects.emulated(FLOAT32, self._calls)
        assert emulated is not None
        rows, size = self._rows(error, emulated)
        ratio, limit = float(np.median(rows)), STORED_RATIO if self.stored_as else FLOAT32_RATIO
        fits = bool(ratio < limit and rows.max() < limit * ROW_RATIO / 2)
        alike = correlation(error.white, emulated.white)
        return RoundingFit(FLOAT32, emulated, size, ratio, alike, fits, fits, fits)

    def _match(
        self, error: Error, rounding: KnownRounding, emulated: Error, float32: RoundingFit
    ) -> RoundingFit:
        rows, size = self._rows(error, emulated)
        ratio = float(np.median(rows))
        slack = 1 + RATIO_SLACK / math.sqrt(len(rows))
        is_close = self._rows(error, float32.error)[0] < UNROUNDED[0]
        spared = bool((is_close & (rows < UNROUNDED[1])).any())
        alike = correlation(self._effects.whiten(error), self._effects.whiten(emulated))
        needed = self._needed(rounding, ratio, len(rows)) * (1 + spared)
        correlated = alike > needed and alike * ratio < MOST_SLOPE * slack

        typical = RATIOS[0] / slack < ratio < RATIOS[1] * slack and (correlated or not spared)
        worst = self._excess(rows, emulated, size) / (ROW_RATIO * slack)
        outliers = int((worst > 1).sum())
        are_few = outliers <= 1 + SPOILT_SHARE * len(rows)
        spoilt = size > CHAOTIC and are_few and bool(worst.max() < SPOILT_RATIO)
        sized, nearly = typical and not outliers, typical and correlated and spoilt
        return RoundingFit(rounding, emulated, size, ratio, alike, sized, correlated, nearly=nearly)

    def _needed(self, rounding: KnownRounding, ratio: float, rows: int) -> float:
        """The correlation that shows a rounding. An engine's other roundings dilute it."""
        least = CORRELATED * math.sqrt(max(1, 4 / rows))
        if rounding.steady or self._lacks_half_logits(rounding):
            return max(least, CORRELATED_STEADY / max(ratio, 1))
        return least

    def _sums_in_half(self, rounding: KnownRounding) -> bool:
        graphs = self._effects.model.graphs(rounding.numerics, self._calls)
        return any(_is_half_sum(node) for graph, _ in graphs for node in graph.nodes)

    def _lacks_half_logits(self, rounding: KnownRounding) -> bool:
        """Sums in f16 end as f16 logits, so wider logits speak against that rounding."""
        graphs = self._effects.model.graphs(rounding.numerics, [c for c in self._calls if c[1]])
        is_wide = not (self.stored_as or self.is_thin)
        return is_wide and all(_is_half_sum(graph.named["logits"]) for graph, _ in graphs)

    def _excess(self, rows: Floats, emulated: Error, size: float) -> Floats:
        """One draw of a row can be small by luck, and position 0 can magnify noise twentyfold."""
        sizes = self._effects.projection.sizes(emulated + self._storage)
        excess = rows * np.minimum(sizes / np.median(sizes), 1)
        if self._effects.projection.positions[0] == 0 and size > CHAOTIC:
            excess[0] /= FIRST_ROW_RATIO
        return excess

    def _weigh(self, found: list[RoundingFit]) -> list[RoundingFit]:
        """A rounding fits if it has the size, and a sign shows that the engine rounds that way."""
        # An engine that is seen to use a narrow float may use it in more places than any emulation.
        narrow = {
            match.rounding.narrow for match in found if match.correlated and match.ratio > RATIOS[0]
        }
        narrow = (narrow | {self.stored_as}) - {None}
        # Storage in BF16 drowns the sign, and so does having little data.
        is_blind = self.is_thin or self.stored_as is BFLOAT

        def fits(match: RoundingFit) -> bool:
            presumed = match.rounding.narrow in narrow or (is_blind and match.rounding.common)
            return match.sized and (
                match.correlated or (presumed and not self._lacks_half_logits(match.rounding))
            )

        return [replace(match, fits=fits(match)) for match in found]


def _is_half_sum(node: Node) -> bool:
    return isinstance(node.op, MatMul) and node.op.half_total


def is_gross(rounding_fits: Iterable[RoundingFit]) -> bool:
    """Whether the error is so far past the common roundings that only a cache's could be it."""
    return all(match.ratio > GROSS_RATIO for match in rounding_fits if match.rounding.common)


def is_settled(rounding_fits: Iterable[RoundingFit], beyond: float = -math.inf) -> bool:
    """Whether a rounding fits closely, and correlates by more than `beyond`."""
    return any(
        match.fits and match.correlated and match.ratio < CLOSE_RATIO and match.correlation > beyond
        for match in rounding_fits
    )


def best_fit(rounding_fits: Iterable[RoundingFit]) -> RoundingFit | None:
    """The most alike in direction and size. On few rows a rare one must win by more."""

    def merit(match: RoundingFit) -> float:
        if match.rounding is FLOAT32:
            return math.inf
        bonus = match.rounding.common * COMMON_LEAD / math.sqrt(len(match.error.values))
        return match.correlation + bonus - SIZE_PENALTY * abs(math.log(match.ratio))

    return max((match for match in rounding_fits if match.fits), key=merit, default=None)


def onset(errors: Floats) -> int | None:
    """The row from which the error is suddenly much larger than before."""
    if len(errors) < 3:
        return None
    with np.errstate(all="ignore"):
        jumps = np.nan_to_num(errors[2:] / np.maximum.accumulate(errors)[1:-1])
    return int(jumps.argmax()) + 2 if jumps.max() > ONSET_RATIO else None
