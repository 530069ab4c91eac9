"""Finds the simplest decomposition of a run's error: a known rounding, and any bugs beside it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from qdiff.arrays import Floats
from qdiff.diagnosis.catalogue.blocks import block_decoding
from qdiff.diagnosis.catalogue.lookalikes import lookalike, mimics
from qdiff.diagnosis.catalogue.roundings import EIGHT_BIT, FLOAT32
from qdiff.diagnosis.catalogue.variants import Fault, Variant
from qdiff.diagnosis.emulation.scope import EVERYWHERE, Scope
from qdiff.diagnosis.logits.observation import Observation
from qdiff.diagnosis.logits.scouting import Scout
from qdiff.diagnosis.results import Hypothesis, Status
from qdiff.diagnosis.statistics.fit import RoundingFit, RoundingFitter, best_fit, is_settled
from qdiff.diagnosis.statistics.projection import Error
from qdiff.diagnosis.statistics.regression import Regression, correlation, dot
from qdiff.diagnosis.statistics.retrace import Retracer, Trace
from qdiff.diagnosis.statistics.search import FaultSearch
from qdiff.diagnosis.statistics.shape import Shape, shape_of
from qdiff.diagnosis.subject import Subject
from qdiff.diagnosis.thresholds import (
    BROKEN_RATIO,
    CHAOTIC_SHARE,
    CLOSE_RATIO,
    CONSISTENT,
    FEW_ROWS,
    FIRM,
    FLAT,
    LEAST_LIKENESS,
    LEAST_PROMISE,
    LEAST_ROWS,
    LEFT_OVER,
    NEARLY_ALL,
    OVERWHELMING,
    QUICK_SHARE,
    QUIET_RATIO,
    RATIOS,
    ROUGH_SHARE,
    RUINOUS,
    SNUG,
    SUBSTANTIAL,
    SUSPECT_SHARE,
    WIDEST,
)

RARE_TRIES = 160, 40  # In the likeliest scope, and in the next. They bound the time.


@dataclass(frozen=True)
class Decomposition:
    """An error as the sum of some bugs and one known rounding."""

    bugs: tuple[Regression, ...]
    rest: Error
    rounding_fits: list[RoundingFit]  # Of `rest`.
    fit: RoundingFit | None
    trace: Trace | None = None
    rivals: tuple[Regression, ...] = ()  # Other faults that fit as well as the first of `bugs`.

    def rules_out(self, test: Regression) -> bool:
        """Whether position 0 shows that the engine does not have this bug."""
        return self.trace is not None and test.variant in self.trace.ruled_out


class Attribution:
    def __init__(self, subject: Subject, seen: Observation) -> None:
        self.subject, self.seen = subject, seen
        self.effects, self.projection = seen.effects, seen.projection
        self.fitter = RoundingFitter(
            self.effects, subject.roundings, subject.calls, subject.conditions.edges, seen.precision
        )
        self.conditions = subject.conditions
        self.shape = Shape()
        # A bug that flipped the same near tie as a correct engine would seem to explain its error.
        self.may_be_flips = self.fitter.may_be_flips(seen.error)
        self.tests: list[Regression] = []
        self.leads: list[Regression] = []
        self.layer: Regression | None = None  # A layer whose absence the error resembles.
        self._ruin = self.projection.sizes(seen.error) / self.effects.true_values.std()
        self._weighed: dict[tuple[Variant, bool], Decomposition | None] = {}

    def decompose(self) -> Decomposition:
        """The simplest one. Each step is taken only if the last one failed."""
        plain = self._with_rounding((), self.seen.error)
        if plain.fit and plain.fit.rounding is FLOAT32 and not self.fitter.stored_as:
            return plain
        self.shape = self._shape(self.seen.error)
        ruined = bool(np.quantile(self._ruin, 0.9) > RUINOUS)
        self.conditions = replace(self.conditions, onset=self.shape.step, ruined=ruined)

        search = self._subtle_search(plain)
        found = self._named(search, plain) or self._beside_a_lost_rounding(search, plain)
        if not found and not is_settled(plain.rounding_fits):
            plain = self._with_rounding((), self.seen.error, rare=True)
            search = self._subtle_search(plain)
            found = self._named(search, plain)
        # A large bug can pass for a coarse rounding, but the error then leans towards some fault.
        if not found and not (is_settled(plain.rounding_fits) and not self._leans(search, plain)):
            found = next(filter(None, self._attempts(search, plain)), None)
        elif not found and plain.fit and plain.fit.rounding.coarse and plain.fit.correlation < FIRM:
            found = next(filter(None, self._usual_attempts(search, plain)), None)
        if not found and not plain.fit:
            found = self._named(search, plain, last=True)
        self.tests, self.leads = search.tests, search.leads
        return found or self._before_the_step(plain) or self._retraced(search, plain, plain.fit)

    @staticmethod
    def _leans(search: FaultSearch, plain: Decomposition) -> bool:
        is_coarse = plain.fit is not None and plain.fit.rounding.coarse
        return is_coarse and any(test.suspect for test in search.tests)

    def _usual_attempts(
        self, search: FaultSearch, plain: Decomposition
    ) -> Iterator[Decomposition | None]:
        """For a coarse rounding whose sign is so faint that a bug of its size could have it."""
        search.pursue(lookalike)
        yield self._named(search, plain)
        for _ in self._scout(search, plain, EVERYWHERE, 0).try_usual(self.subject.faults):
            yield self._named(search, plain)

    def _attempts(
        self, search: FaultSearch, plain: Decomposition
    ) -> Iterator[Decomposition | None]:
        """The wide search, from the usual faults in every layer to any in one."""
        faults, scopes = self.subject.faults, self._scopes(self.seen.error, self.shape)
        scouts = [self._scout(search, plain, scope, scopes[0].start) for scope in scopes]
        usual = [*(scout.try_usual(faults) for scout in scouts), scouts[0].follow_the_lead()]
        tries = zip(scouts, RARE_TRIES, strict=False)
        rare = [stage for x, most in tries for stage in (x.try_rare(faults, most), x.conclude())]
        for stages in (usual, rare):
            for _ in chain(*stages):
                yield self._named(search, plain)
            yield from (self._chaotic(test, plain) for x in scouts for test in x.favourites)
        if plain.fit and plain.fit.tight and plain.fit.rounding.narrow:
            return  # A few rows cannot show which layers have an error of f16's size.
        scout = scouts[0]
        # What is right in the first rows may be no lead in all, where a second bug starts later.
        leads = (x for x in search.leads if x.promise > LEAST_PROMISE and x.fault is not lookalike)
        first = scout.confirmed or next(leads, None)
        self.layer = scout.locate()
        if self.layer and self.layer.matches and self._earned(plain, self.layer, rare=False):
            return  # Any fault that silences the layer would fit too.
        for _ in scout.in_layers(faults, self.layer):
            yield self._named(search, plain)
        yield from (self._chaotic(test, plain) for test in scout.favourites[:1])
        if first:
            yield self._with_second(plain, first, wide=True)

    def _shape(self, error: Error) -> Shape:
        sizes = self.effects.noise_units(error)
        return shape_of(sizes, self.projection.positions, self.conditions.edges)

    def _scopes(self, error: Error, shape: Shape) -> list[Scope]:
        """An error that starts somewhere is put down to a kernel that takes over there."""
        positions = self.projection.positions
        for step in shape.steps:
            if (positions < step).sum() < FEW_ROWS:
                return [Scope(step), EVERYWHERE] if step in self.conditions.edges else [EVERYWHERE]
            if self.fitter.may_be_noise(error, positions < step):
                # A slow rise can look like a step.
                is_sharp = step in self.conditions.edges or shape.ratio > QUIET_RATIO
                return [Scope(step)] if is_sharp else [Scope(step), EVERYWHERE]
        return [EVERYWHERE]

    def _scout(self, search: FaultSearch, parts: Decomposition, scope: Scope, start: int) -> Scout:
        """For one more bug beside those of `parts`."""
        noise = self.effects.emulated(EIGHT_BIT, self.subject.calls) or self.seen.error
        units = self.effects.noise_units(noise) + 1e-30
        first = int(np.searchsorted(self.projection.positions, start))
        sizes = self.effects.noise_units(parts.rest) / units
        quick = bool(np.median(sizes[first:][:FEW_ROWS]) > QUICK_SHARE)
        known = self.effects.whiten(self.seen.error - parts.rest) if parts.bugs else None

        def glimpse(rows: int, variant: Variant) -> Floats | None:
            both = _joined(variant, *(test.variant for test in parts.bugs))
            effect = self.effects.glimpse(both, self.may_be_flips, rows, quick)
            return effect if effect is None or known is None else effect - known[:rows]

        return Scout(search, scope, first, units, glimpse, self.projection.positions[0] == 0)

    def _chaotic(self, test: Regression, plain: Decomposition) -> Decomposition | None:
        """A bug can magnify noise until the model with it no longer predicts even itself."""
        if test.promise < LEAST_LIKENESS or self.fitter.is_thin:
            return None
        if not (found := self._in_a_broken_model(plain, test)) or not found.fit:
            return None
        usual, size = self.effects.emulated(EIGHT_BIT, self.subject.calls), self.projection.size
        if not usual or size(found.fit.error) < WIDEST * size(usual):
            return None  # It is no chaos: the fault is merely smaller than the noise.
        effect = self._effect(test)
        run, clean, noisy = map(self.effects.whiten, (plain.rest, effect, effect + found.fit.error))
        itself = correlation(clean, noisy)
        alike = max(correlation(run, clean), correlation(run, noisy))
        return found if itself**2 < SUBSTANTIAL and alike > CONSISTENT * itself else None

    def _subtle_search(self, parts: Decomposition, before: int | None = None) -> FaultSearch:
        search = self._search(parts, before)
        if self.fitter.is_thin or np.median(self._ruin[:FEW_ROWS]) < RUINOUS:
            search.try_subtle(self.subject.faults)
        return search

    def _before_the_step(self, plain: Decomposition) -> Decomposition | None:
        """A prompt that ran in floats shows bugs that the noise of decoding would drown."""
        if self.shape.step not in self.conditions.edges or self.shape.ratio < QUIET_RATIO:
            return None
        search = self._subtle_search(plain, self.shape.step)
        self.tests += search.tests
        return self._named(search, plain, last=True)

    def _beside_a_lost_rounding(
        self, search: FaultSearch, plain: Decomposition
    ) -> Decomposition | None:
        """A bug of f16's size makes each value round otherwise, so that no rounding shows."""
        if plain.fit or not any(test.variant.traced and test.matches for test in search.tests):
            return None
        sized = (x for x in plain.rounding_fits if x.sized and x.rounding.traceable)
        found = self._retraced(search, plain, next(sized, None))
        return found if found.bugs else None

    def _retraced(
        self, search: FaultSearch, plain: Decomposition, fit: RoundingFit | None
    ) -> Decomposition:
        """Position 0 may settle the bugs that noise hides from the statistics."""
        seen, call = self.seen, self.subject.calls[0]
        is_visible = seen.full is not None and not seen.precision.kind
        is_visible &= not self.subject.model.graph.state_bytes  # Replicas would share the state.
        if not (
            is_visible and self.projection.positions[0] == 0 and fit and fit.rounding.traceable
        ):
            return plain
        made = {test.variant: test for test in search.tests}
        faults = {
            variant: fault
            for fault in self.subject.faults
            for variant in fault.variants(self.conditions)
            if variant.traced and not variant.is_right
            if variant not in made or not made[variant].excluded
        }
        doubted = [variant for variant in faults if variant in made]
        sizes = (
            float(self.projection.sizes(x)[0]) for x in (plain.rest, plain.rounding_fits[0].error)
        )
        retracer = Retracer(self.effects, call, seen.values[0], *sizes)
        # Under a narrow float, the statistics nearly always suffice.
        is_wanted = not fit.rounding.narrow or any(made[x].promise for x in doubted)
        if not (faults and is_wanted and retracer.is_possible):
            return plain
        roundings = [fit.rounding, *(x for x in self.subject.roundings if x.traceable)]
        if not (trace := retracer.retrace(roundings, list(faults), doubted)):
            return plain
        tests = list(filter(None, (search.regress(faults[bug], bug) for bug in trace.bugs)))
        rivals = {test.fault: test for test in tests[::-1] if test.fault is not tests[0].fault}
        return replace(plain, bugs=tuple(tests[:1]), trace=trace, rivals=tuple(rivals.values()))

    def _with_rounding(
        self, bugs: tuple[Regression, ...], rest: Error, rare: bool = False
    ) -> Decomposition:
        rounding_fits = self.fitter.compare(rest, rare)
        allowed = (x for x in rounding_fits if self.subject.allowed.issuperset(x.rounding.causes))
        return Decomposition(
            bugs, rest, rounding_fits, best_fit(allowed) or best_fit(rounding_fits)
        )

    def _search(self, parts: Decomposition, before: int | None = None) -> FaultSearch:
        """For one more bug. What a known rounding predicts of the error is taken away first."""
        rows = slice(None if before is None else int((self.projection.positions < before).sum()))

        def white(error: Error) -> Floats:
            return self.effects.whiten(error)[rows]

        def direction(variant: Variant) -> Floats | None:
            effect = self._together(variant, *(test.variant for test in parts.bugs))
            return white(effect - known if parts.bugs else effect) if effect else None

        known = self.seen.error - parts.rest
        error = white(parts.rest)
        # A rounding that is too small to be the error may be like it by chance, and would then only
        # take up part of a bug's.
        sized = (x for x in parts.rounding_fits if x.excess < RATIOS[1])
        shown = (x for x in sized if x.tight or not x.rounding.coarse)
        draws = [white(match.error) for match in shown if match.correlated]
        if draws := [draw for draw in draws if draw.any()]:
            products = np.array([[dot(a, b) for b in (*draws, error)] for a in draws])
            shares = np.linalg.lstsq(products[:, :-1], products[:, -1])[0].clip(0, 1)
            error = error - sum(np.float32(s) * d for s, d in zip(shares, draws, strict=True))
        others = [x.error for x in parts.rounding_fits if x.rounding.common and not x.correlated]
        noise = list(map(white, (*self.effects.probes, *others)))
        return FaultSearch(error, direction, self.conditions, self.projection.freedom, noise)

    def _named(
        self, search: FaultSearch, plain: Decomposition, last: bool = False
    ) -> Decomposition | None:
        """With `last`, what the best fault leaves may be a rare rounding, or one more bug."""
        if (best := search.best) is None:
            return None
        if (key := (best.variant, last)) not in self._weighed:
            for fault, variant in mimics(best.fault, best.variant, self.conditions):
                if fault is not lookalike and fault not in self.subject.faults:
                    continue
                if variant.rare:
                    search.challenge(best, fault, variant.within(best.variant.scope))
                else:  # It is a rival even if it is only as good.
                    search.test(fault, variant.within(best.variant.scope))
            self._weighed[key] = self._earned(plain, best, last)
        found = self._weighed[key]
        if not found and last and best.explained > SUBSTANTIAL:
            found = self._with_second(plain, best)
        if not found:
            return None
        rivals = tuple(search.rivals(best))
        if search.best is not best:  # A rival that was fitted has overtaken it.
            return self._named(search, plain, last)
        return replace(found, rivals=rivals)

    def _earned(self, parts: Decomposition, test: Regression, rare: bool) -> Decomposition | None:
        """A fault earns its name if it leaves no more than a correct engine's rounding would."""
        if len(self.projection.positions) < LEAST_ROWS and test.explained < NEARLY_ALL:
            return None
        if self._only_flattens(parts, test):
            return None
        # Under noise, a fitted amount always has a slope of 1, so that is no evidence for it.
        share = max(test.explained, test.typical)
        if share < SUBSTANTIAL and not self._stands_out(parts, test):
            return self._in_a_broken_model(parts, test) if test.explained > CHAOTIC_SHARE else None
        less = self._with_rounding((*parts.bugs, test), parts.rest - self._effect(test), rare)
        if less.fit and (less.fit.rounding is FLOAT32 or less.fit.tight):
            return less
        less = replace(less, fit=None)
        if share > (ROUGH_SHARE if test.variant.rough else NEARLY_ALL):
            return less
        return self._in_a_broken_model(parts, test) if test.explained > SUBSTANTIAL else None

    def _only_flattens(self, parts: Decomposition, test: Regression) -> bool:
        """Any fault that leaves flat logits explains the loss of the right ones, but not these."""
        size = self.projection.size
        own, left = size(self.projection.error(self.seen.values)), parts.rest - self._effect(test)
        return own < FLAT * size(parts.rest) and size(left) ** 2 > (1 - SUBSTANTIAL) * own**2

    def _stands_out(self, parts: Decomposition, test: Regression) -> bool:
        """Whether a fault that is smaller than the noise may be named all the same."""
        variant = test.variant
        if variant.subtle and not (variant.parameter and variant.parameter.logarithmic):
            return True
        # A factor acts as many an unknown bug does, and one of its amounts will always fit.
        if (is_all := self._is_the_excess(parts, test)) is None:
            return variant.subtle
        is_term = variant.parameter is not None and not variant.parameter.logarithmic
        return is_all and (variant.subtle or is_term or test.explained > LEAST_PROMISE / 2)

    def _is_the_excess(self, parts: Decomposition, test: Regression) -> bool | None:
        """Whether a fault is nearly all that the error has over its noise, if that can be told."""
        rest = parts.rest - self._effect(test)
        shown = [x for x in self.fitter.compare(rest) if x.correlated and x.surplus]
        if not (match := max(shown, key=lambda x: x.correlation, default=None)):
            return None
        units, noise = self.effects.noise_units, self.effects.noise_units(match.error)
        before, after = (np.square(units(x) / noise).clip(0, 9).mean() for x in (parts.rest, rest))
        return bool(after < max(SNUG, 1 + LEFT_OVER * (before - after)))

    def _in_a_broken_model(self, parts: Decomposition, test: Regression) -> Decomposition | None:
        """A model with a bug can be far noisier than the right one."""
        if not (noise := self.effects.noise_beside(test.variant)):
            return None
        rest, share = parts.rest - self._effect(test), max(test.explained, test.typical)
        float32, match = self.fitter.beside(rest, noise)
        # One draw of such a model's noise tells its size only roughly.
        is_tight = match.excess < (BROKEN_RATIO if share > OVERWHELMING else CLOSE_RATIO)
        if not (is_tight and (match.correlated or (match.sized and share > OVERWHELMING))):
            return None
        return Decomposition((*parts.bugs, test), rest, [float32, match], match)

    def _together(self, variant: Variant, *others: Variant) -> Error | None:
        """Bugs do not add up, so they are emulated in one pass."""
        return self.effects.effect(_joined(variant, *others), self.may_be_flips)

    def _with_second(
        self, plain: Decomposition, first: Regression, wide: bool = False
    ) -> Decomposition | None:
        """Each is fitted in turn beside the other, since alone it takes up part of that one."""
        faults = [fault for fault in self.subject.faults if fault is not first.fault]
        if not (last := self._beside(plain, first, faults, wide)):
            return None
        for _ in range(2):
            if not (again := self._refitted(plain, first, last)):
                return None
            first, last = last, again
        pair = _joined(last.variant, first.variant)
        if not (both := self.effects.effect(pair, self.may_be_flips)):
            return None
        bugs = sorted((first, last), key=lambda test: -self.projection.size(self._effect(test)))
        two = self._with_rounding(tuple(bugs), plain.rest - both)
        left = (self.projection.size(two.rest) / self.projection.size(plain.rest)) ** 2
        if left < 1 - NEARLY_ALL or (two.fit and two.fit.tight):
            return two
        test = self._search(plain).regress(last.fault, pair)
        if (
            test
            and test.explained > OVERWHELMING
            and (noisy := self._in_a_broken_model(plain, test))
        ):
            return replace(noisy, bugs=two.bugs)
        return None

    def _beside(
        self, plain: Decomposition, first: Regression, faults: Sequence[Fault], wide: bool
    ) -> Regression | None:
        """The one fault that explains much of what `first` leaves."""
        parts = self._with_rounding((first,), plain.rest - self._effect(first))
        search, shape = self._search(parts), self._shape(parts.rest)
        if wide:
            search.conditions = replace(search.conditions, onset=shape.step)
            # The first is not yet fitted well, so the rows before a step may be far off too.
            is_sharp = shape.step in self.conditions.edges or shape.ratio > QUIET_RATIO
            scope = Scope(shape.step or 0) if is_sharp else EVERYWHERE
            scout = self._scout(search, parts, scope, scope.start)
            usual = scout.try_usual([x for x in faults if not x.faint and x is not block_decoding])
            for _ in chain(usual, scout.conclude()):
                if search.best and search.best.explained > NEARLY_ALL:
                    break
        else:
            search.try_subtle(faults)
        best = search.best
        return best if best and best.explained > SUSPECT_SHARE and not search.rivals(best) else None

    def _refitted(
        self, plain: Decomposition, test: Regression, other: Regression
    ) -> Regression | None:
        """The best variant of `test`'s fault beside `other`, if it is most of what that leaves."""
        parts = self._with_rounding((other,), plain.rest - self._effect(other))
        search, scope = self._search(parts), test.variant.scope
        search.test(test.fault, test.variant)
        for _ in self._scout(search, parts, scope, scope.start).try_usual(
            [test.fault], scope.layers
        ):
            pass
        search.refine(test.fault)
        best = search.best
        return best if best and best.explained > SUBSTANTIAL and not search.rivals(best) else None

    def hypotheses(self, parts: Decomposition) -> tuple[Hypothesis, ...]:
        def status(test: Regression) -> Status:
            if test in parts.rivals or (parts.rivals and test in parts.bugs):
                return "open"
            if test in parts.bugs:
                return "found"
            # Beside a named bug, another that points the same way is ruled out by explaining less.
            beaten = any(test.significant or test.fault is bug.fault for bug in parts.bugs)
            return "ruled-out" if test.excluded or beaten or parts.rules_out(test) else "open"

        found = []
        for test in {test.variant: test for test in (*self.tests, *parts.bugs)}.values():
            size = self.projection.size(self._effect(test))
            numbers = size, test.slope, test.uncertainty, test.explained
            found.append(Hypothesis(test.fault.cause, test.variant.words, *numbers, status(test)))
        return tuple(sorted(found, key=lambda h: (h.status != "found", -h.explained)))

    def _effect(self, test: Regression) -> Error:
        effect = self.effects.effect(test.variant, self.may_be_flips)
        assert effect is not None
        return effect


def _joined(variant: Variant, *others: Variant) -> Variant:
    for other in others:
        variant = variant.under(other, other.change)
    return variant
