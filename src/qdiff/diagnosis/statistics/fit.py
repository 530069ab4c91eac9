"""Is an error what a known rounding gives?

Size alone cannot say, as many bugs are smaller than 8-bit noise. But two engines that round alike
see the same numbers in the first layers and round them the same way, so part of their error is
shared, however chaotic the rest. A bug shares none of it.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qdiff.arrays import Array, Floats
from qdiff.diagnosis.catalogue.rope import LONG
from qdiff.diagnosis.catalogue.roundings import CACHE, EIGHT_BIT, FLOAT32, KnownRounding
from qdiff.diagnosis.emulation.emulator import Call, has_integers
from qdiff.diagnosis.statistics.effects import Effects
from qdiff.diagnosis.statistics.precision import Precision
from qdiff.diagnosis.statistics.projection import Error
from qdiff.diagnosis.statistics.regression import correlation, row_dots
from qdiff.diagnosis.thresholds import (
    AMPLE_ROWS,
    CHAOTIC,
    CLOSE_RATIO,
    COMMON_LEAD,
    CORRELATED,
    CORRELATED_STEADY,
    ENOUGH_ROWS,
    FEW_ROWS,
    FIRM,
    FIRST_ROW_RATIO,
    FLIP_RATIO,
    FLIP_SHARE,
    FLOAT32_RATIO,
    HINT,
    IN_PLAY,
    KIN_RATIO,
    LEAST_COARSE,
    MIRROR_GAP,
    MIX_GAIN,
    MOST_SLOPE,
    OUTSHONE,
    RATIO_SLACK,
    RATIOS,
    ROW_RATIO,
    SIZE_PENALTY,
    SPOILT_RATIO,
    SPOILT_SHARE,
    STORED_RATIO,
    SURPLUS,
    SURPLUS_SLACK,
    UNROUNDED,
)
from qdiff.graph import MatMul, Node
from qdiff.numerics.rounding import BFLOAT, HALF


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
    # The ratio in the stretch of rows where it is largest, less what so few rows allow by chance.
    excess: float = 1.0
    surplus: float = 0.0  # As `excess`, but sharper. It is known only for noise of 8 bits or fewer.

    @property
    def tight(self) -> bool:
        return self.excess < CLOSE_RATIO


class RoundingFitter:
    """The known roundings, for a run's calls and the precision in which it was stored."""

    def __init__(
        self,
        effects: Effects,
        roundings: Iterable[KnownRounding],
        calls: Sequence[Call],
        edges: Iterable[int],
        precision: Precision,
    ) -> None:
        self._effects, self._roundings, self._calls = effects, tuple(roundings), calls
        self._projection, self.stored_as = effects.projection, precision.kind
        self._is_mixture = bool(effects.model.routers)
        draw = np.random.default_rng(0).uniform(-0.5, 0.5, precision.gaps.shape)
        self._storage = effects.projection.error(precision.gaps * draw)
        self.is_thin = len(precision.gaps) < ENOUGH_ROWS or len(effects.projection.ids) > 1
        positions = self._projection.positions
        cuts = {*edges, positions[len(positions) // 2]}
        self._stretches = [rows for cut in cuts for rows in (positions < cut, positions >= cut)]

    def compare(self, error: Error, rare: bool = False) -> list[RoundingFit]:
        """With `rare`, go on through the rare roundings until one fits well, then through pairs."""
        found, size = [self._float32(error)], self._projection.size
        if found[0].fits and not self.stored_as:
            return found
        is_near: dict[str | None, bool] = {}
        is_large = rare and not self.is_thin and not self.may_be_noise(error)
        for rounding in self._roundings:
            if not rounding.common and (not rare or is_settled(found)):
                return found
            if rounding.kin and not is_near.get(rounding.kin, True):
                continue
            if is_large and not rounding.common and self._is_absent(error, rounding, found):
                continue
            emulated = self._effects.emulated(rounding, self._calls)
            # A rounding may not come into play in these calls.
            if emulated and size(emulated) > IN_PLAY * size(found[0].error):
                found = self._weigh([*found, self._match(error, rounding, emulated, found[0])])
                ratio = size(error) / size(emulated)
                is_near.setdefault(rounding.kin, 1 / KIN_RATIO < ratio < KIN_RATIO)
        return found if is_settled(found) else self._weigh([*found, *self._mixes(error, found)])

    def _is_absent(self, error: Error, rounding: KnownRounding, found: list[RoundingFit]) -> bool:
        """Whether its kin or its first rows show that a rounding has no part in a large error."""
        effects, rows, positions = self._effects, FEW_ROWS, self._projection.positions
        is_sum = self._sums_in_half(rounding)
        if rounding.narrow and not is_sum and positions[-1] < LONG:
            ratios = [match.ratio for match in found if match.rounding.narrow is rounding.narrow]
            if min(ratios, default=0) > 2 * KIN_RATIO:
                return True
        if self._is_mixture or 2 * positions[rows] > positions[-1]:
            return False
        graph, *later = (graph for graph, _ in effects.model.graphs(rounding.numerics, self._calls))
        if not rounding.even or (later and not is_sum and not has_integers(graph)):
            # It would make later rows worse than the first.
            sizes, first_call = effects.noise_units(error), positions < self._calls[0][0]
            rest = sizes[rows:] if first_call.all() else sizes[~first_call]
            return bool(
                first_call[rows] and np.median(rest) < CLOSE_RATIO * np.median(sizes[:rows])
            )
        if not (first := effects.first_rows(rounding, self._calls, rows)):
            return True
        own, theirs = (effects.whiten(x)[:rows].astype(np.float64) for x in (error, first))
        squares = [np.maximum(row_dots(x, x), 1e-100) for x in (own, theirs)]
        ratio = math.sqrt(np.median(squares[0] / squares[1]))
        # Beside a larger rounding, any of 8 bits does as well as another, and one is common.
        most = KIN_RATIO if rounding.coarse or rounding.narrow else RATIOS[1] * _slack(rows)
        if ratio > most or (rounding.coarse and ratio < RATIOS[0] / _slack(rows)):
            return True
        # With few rows or a narrow float, a rounding that does not correlate still leaves a doubt.
        needs_sign = rounding.coarse or (len(positions) >= AMPLE_ROWS and not rounding.narrow)
        alike = np.quantile(row_dots(own, theirs) / np.sqrt(squares[0] * squares[1]), 0.75)
        return bool(needs_sign and alike < CORRELATED * HINT)

    def leaves_doubt(self, error: Error, matches: Sequence[RoundingFit]) -> bool:
        """Whether a rounding that does not fit, or an unknown relative of it, may yet be there."""
        if any(map(self._is_near_miss, matches)):
            return True
        # An engine can keep any one value in f16, or round to 8 bits in more places than any
        # emulation, and no list has them all.
        halves = (x for x in matches if x.rounding.narrow is HALF and x.rounding.common)
        rounds = any(x.correlated and x.size > CHAOTIC for x in matches)
        is_small = any(x.excess < RATIOS[1] for x in halves) or (
            rounds and self.may_be_noise(error)
        )
        return is_small and not self._has_broken_row(error)

    def _has_broken_row(self, error: Error) -> bool:
        """Whether some row is further off than 8-bit activations put any, at their worst."""
        if self._is_mixture or not (noise := self._effects.emulated(EIGHT_BIT, self._calls)):
            return False
        rows, size = self._rows(error, noise)
        return bool(self._worst(rows, noise, size).max() > ROW_RATIO * SPOILT_RATIO)

    def _is_near_miss(self, match: RoundingFit) -> bool:
        rounding, rows = match.rounding, len(match.error.values)
        if not match.sized or match.excess > RATIOS[1] or (rounding.coarse and not match.tight):
            return False
        if match.correlated or self.is_thin:
            return True
        hint = HINT * self._needed(rounding, match.ratio, rows)
        hint /= len(rounding.causes)  # The sign of two roundings at once is faint.
        # FP8 activations are so chaotic that a correct engine may show hardly any sign of them.
        if rounding.coarse and CACHE not in rounding.causes:
            return 0 < match.surplus < SURPLUS[0] and match.correlation > HINT * hint
        if match.tight and not rounding.coarse and (match.correlation > hint or rows < AMPLE_ROWS):
            return True
        # Sums in f16 share their error only if they are taken in the same order.
        return self._sums_in_half(rounding) and not self._lacks_half_logits(rounding)

    def may_be_noise(self, error: Error, rows: Array | None = None) -> bool:
        """Whether these rows, or all, are no further off than 8-bit activations would put them."""
        if not (noise := self._effects.emulated(EIGHT_BIT, self._calls)):
            return False
        ratios = self._rows(error, noise)[0]
        return self._excess(ratios, self._stretches if rows is None else [rows]) < CLOSE_RATIO

    @staticmethod
    def _excess(ratios: Floats, stretches: Iterable[Array]) -> float:
        return float(max(np.median(ratios[x]) / _slack(x.sum()) for x in stretches if x.any()))

    def may_be_flips(self, error: Error) -> bool:
        """Whether a correct engine's routers could put a mixture this far off."""
        if not (flips := self._effects.flips):
            return False
        own, most = self._projection.sizes(error), self._projection.sizes(flips)
        stretches = [rows for rows in self._stretches if rows.sum() >= FEW_ROWS]
        if not stretches:  # Any of so few rows may have a flip that the emulation has not.
            return bool(
                np.median(own) < max(most.max(), FLIP_SHARE * self._effects.true_values.std())
            )
        return all(np.median(own[rows]) < FLIP_RATIO * np.median(most[rows]) for rows in stretches)

    def beside(self, error: Error, emulated: Error) -> tuple[RoundingFit, RoundingFit]:
        """`error` beside float32, and beside another draw of 8-bit noise than the fitter's own."""
        float32 = self._float32(error)
        return float32, self._weigh([self._match(error, EIGHT_BIT, emulated, float32)])[0]

    def _mixes(self, error: Error, found: list[RoundingFit]) -> Iterator[RoundingFit]:
        """Engines round in several places. Add each rounding that shows in what is still left."""
        shown = [match for match in found[1:] if match.correlated]
        mix = max(shown, key=lambda match: match.correlation, default=None)
        # Each row counts alike, since a second rounding may show only where the first is idle.
        weights = 1 / np.maximum(self._effects.noise_units(error), 1e-30)[:, None]

        def alike(a: Error, b: Error) -> float:
            return correlation(self._effects.whiten(a) * weights, self._effects.whiten(b) * weights)

        while mix:
            left = error - mix.error
            gains = {
                match: alike(left, match.error)
                for match in found[1:]
                if match.correlation > 0 and (match.correlated or not match.rounding.coarse)
            }
            added = max(gains, key=gains.__getitem__)
            if gains[added] < CORRELATED * HINT:
                return
            large, small = (x.rounding for x in sorted((mix, added), key=lambda x: -x.size))
            name, causes = f"{large.name}, with {small.name}", (*large.causes, *small.causes)
            both = KnownRounding(name, tuple(dict.fromkeys(causes)), large.numerics, common=False)
            wider = self._match(error, both, mix.error + added.error, found[0])
            # A coarse part has already beaten its mirror image, and the whole blurs as it does.
            both = replace(both, coarse=large.coarse or small.coarse)
            wider = replace(wider, rounding=both, surplus=self._surplus(error, both, wider.error))
            if alike(error, wider.error) < alike(error, mix.error) + MIX_GAIN:
                return
            yield (mix := wider)

    def _rows(self, error: Error, emulated: Error) -> tuple[Floats, float]:
        projection, stored = self._projection, emulated + self._storage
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
        # A rounding may spare some rows, and those are held to float32's own limit.
        sizes, floor = (
            self._projection.sizes(emulated),
            np.median(self._projection.sizes(float32.error)),
        )
        idle = sizes < min(IN_PLAY * floor, sizes.max())
        rows = np.where(idle, self._rows(error, float32.error)[0] / FLOAT32_RATIO, rows)
        ratio, count = float(np.median(rows[~idle])), int((~idle).sum())
        is_close = self._rows(error, float32.error)[0] < UNROUNDED[0]
        spared = bool((is_close & (rows < UNROUNDED[1]) & ~idle).any())
        alike = self._correlation(error, emulated)
        if (quiet := self._quiet_rows(rounding, sizes) & ~idle).any():
            x, y = self._effects.whiten(error), self._effects.whiten(emulated)
            alike = max(alike, (alike + correlation(x[quiet], y[quiet])) / 2)
        needed = self._needed(rounding, ratio, count) * (1 + spared)
        if rounding.coarse and CACHE not in rounding.causes:  # Chaotic, and tested by its mirror.
            needed *= HINT
        slope = alike * min(ratio, self._projection.size(error) / size)
        correlated = alike > needed and slope < MOST_SLOPE * _slack(count)
        if correlated and rounding.coarse:
            mirror = self._effects.mirrored(rounding, self._calls)
            correlated = not mirror or alike - self._correlation(error, mirror) > MIRROR_GAP

        flips = FLIP_RATIO if self._is_mixture else 1
        typical = RATIOS[0] / _slack(count) < ratio < RATIOS[1] * _slack(count) * flips
        typical &= correlated or not spared
        worst = self._worst(rows, emulated, size) / (ROW_RATIO * _slack(count))
        outliers = int((worst > 1).sum()) * (not self._is_mixture)
        are_few = outliers <= 1 + SPOILT_SHARE * len(rows)
        spoilt = size > CHAOTIC and are_few and bool(worst.max() < SPOILT_RATIO)
        sized, nearly = typical and not outliers, typical and correlated and spoilt
        # As any narrow float, f16 may be used in more places than are emulated.
        excess = self._excess(rows * np.where(quiet, CLOSE_RATIO / RATIOS[1], 1), self._stretches)
        nearly &= excess < CLOSE_RATIO
        numbers = size, ratio, alike, sized, correlated
        match = RoundingFit(rounding, emulated, *numbers, nearly=nearly, excess=excess / flips)
        return replace(match, surplus=self._surplus(error, rounding, emulated))

    def _quiet_rows(self, rounding: KnownRounding, sizes: Floats) -> Array:
        """The rows of a prompt that has only an f16 cache, where later calls round to 8 bits."""
        (_, count), *later = self._effects.model.graphs(rounding.numerics, self._calls)
        first = self._projection.positions < count
        if not later or rounding.narrow or first.all() or first.sum() < FEW_ROWS:
            return np.zeros_like(first)
        return first & (KIN_RATIO * np.median(sizes[first]) < np.median(sizes[~first]))

    def _surplus(self, error: Error, rounding: KnownRounding, emulated: Error) -> float:
        """The worst of some ratios: of all the squares but the worst rows', and of typical rows."""
        own, theirs = (self._projection.sizes(x) for x in (error, emulated + self._storage))
        noisy = (theirs > CHAOTIC) & (self._projection.positions > 0)
        is_blind = self.is_thin or self._is_mixture or self.stored_as is BFLOAT
        if is_blind or rounding.narrow or noisy.sum() < FEW_ROWS:
            return 0.0
        kept = np.flatnonzero(noisy)[np.argsort((own - theirs)[noisy])]
        kept = kept[: -1 - int(SPOILT_SHARE * len(kept))]
        ratios = [(np.linalg.norm(own[kept]) / np.linalg.norm(theirs[kept]), len(kept))]
        typical = self._effects.noise_units(error) / (self._effects.noise_units(emulated) + 1e-30)
        stretches = (x & noisy for x in self._stretches)
        ratios += [(np.median(typical[x]), x.sum()) for x in stretches if x.sum() >= FEW_ROWS]
        # By luck, a bug can move position 0 as a coarse rounding does, and with it all later rows.
        is_short = rounding.coarse and np.median(typical[noisy]) < LEAST_COARSE
        least = 2 * CORRELATED_STEADY if is_short else FIRM * (CACHE in rounding.causes)
        if rounding.coarse and self._correlation(error, emulated) < least:
            return math.inf
        return float(max(ratio / (1 + SURPLUS_SLACK / math.sqrt(rows)) for ratio, rows in ratios))

    def _correlation(self, a: Error, b: Error) -> float:
        x, y = self._effects.whiten(a), self._effects.whiten(b)
        if self._is_mixture:  # A row where a router flipped counts no more than a typical one.
            lengths = np.linalg.norm(x, axis=1, keepdims=True) + 1e-30
            weights = np.minimum(1, 2 * np.median(lengths) / lengths) ** 2
            x, y = x * weights, y * weights
        return correlation(x, y)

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

    def _worst(self, rows: Floats, emulated: Error, size: float) -> Floats:
        """One draw of a row can be small by luck, and position 0 can magnify noise twentyfold."""
        sizes = self._projection.sizes(emulated + self._storage)
        excess = rows * np.minimum(sizes / np.median(sizes), 1)
        if self._projection.positions[0] == 0 and size > CHAOTIC:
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
            shown = match.correlated or (presumed and not self._lacks_half_logits(match.rounding))
            limit = RATIOS[1] if match.rounding.narrow else CLOSE_RATIO
            return match.sized and shown and match.excess < limit

        return [replace(match, fits=fits(match)) for match in found]


def _slack(rows: int) -> float:
    return 1 + RATIO_SLACK / math.sqrt(rows)


def _is_half_sum(node: Node) -> bool:
    return isinstance(node.op, MatMul) and node.op.half_total


def surplus(match: RoundingFit, rounding_fits: Iterable[RoundingFit]) -> float:
    """A rounding that is larger than the engine's own must not cover up for a bug."""
    likest = max(rounding_fits, key=lambda x: x.correlation * x.correlated)
    is_outshone = match.surplus and likest.correlation > match.correlation + OUTSHONE
    return max(match.surplus, likest.surplus) if is_outshone else match.surplus


def is_settled(rounding_fits: Sequence[RoundingFit]) -> bool:
    """Whether a rounding fits so closely that there is no need to look further."""
    close = (match for match in rounding_fits if match.fits and match.correlated and match.tight)
    return any(surplus(match, rounding_fits) < SURPLUS[0] for match in close)


def best_fit(rounding_fits: Iterable[RoundingFit]) -> RoundingFit | None:
    """The most alike in direction and size. On few rows a rare one must win by more."""

    def merit(match: RoundingFit) -> float:
        if match.rounding is FLOAT32:
            return math.inf
        bonus = match.rounding.common * COMMON_LEAD / math.sqrt(len(match.error.values))
        bonus -= OUTSHONE * (match.surplus > SURPLUS[1])
        return match.correlation + bonus - SIZE_PENALTY * abs(math.log(match.ratio))

    return max((match for match in rounding_fits if match.fits), key=merit, default=None)
