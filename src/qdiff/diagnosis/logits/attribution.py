"""Finds the simplest decomposition of a run's error: a known rounding, and any bugs beside it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from qdiff.arrays import Floats
from qdiff.diagnosis.catalogue.roundings import EIGHT_BIT, FLOAT32
from qdiff.diagnosis.catalogue.variants import Variant
from qdiff.diagnosis.emulation.scope import EVERYWHERE, Scope
from qdiff.diagnosis.logits.observation import Observation
from qdiff.diagnosis.logits.scouting import Scout
from qdiff.diagnosis.results import Hypothesis, Status
from qdiff.diagnosis.statistics.fit import RoundingFit, RoundingFitter, best_fit, is_settled
from qdiff.diagnosis.statistics.projection import Error
from qdiff.diagnosis.statistics.regression import Regression, correlation, dot
from qdiff.diagnosis.statistics.retrace import Trace
from qdiff.diagnosis.statistics.search import FaultSearch
from qdiff.diagnosis.statistics.shape import Shape, shape_of
from qdiff.diagnosis.subject import Subject
from qdiff.diagnosis.thresholds import (
    BROKEN_RATIO,
    CHAOTIC_SHARE,
    CLOSE_RATIO,
    CONSISTENT,
    FEW_ROWS,
    LEAST_LIKENESS,
    LEAST_PROMISE,
    LEAST_ROWS,
    LEFT_OVER,
    NEARLY_ALL,
    OVERWHELMING,
    QUIET_RATIO,
    ROUGH_SHARE,
    RUINOUS,
    SAME_PATH,
    SNUG,
    SUBSTANTIAL,
    TRACEABLE,
    WIDEST,
)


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
        sizes = self.effects.noise_units(self.seen.error)
        self.shape = shape_of(sizes, self.projection.positions, self.conditions.edges)
        ruined = bool(np.quantile(self._ruin, 0.9) > RUINOUS)
        self.conditions = replace(self.conditions, onset=self.shape.step, ruined=ruined)

        search = self._subtle_search(plain)
        found = self._named(search, plain)
        if not found and not is_settled(plain.rounding_fits):
            plain = self._with_rounding((), self.seen.error, rare=True)
            search = self._subtle_search(plain)
            found = self._named(search, plain)
        # A large bug can pass for a coarse rounding, but the error then leans towards some fault.
        if not found and not (is_settled(plain.rounding_fits) and not self._leans(search, plain)):
            found = next(filter(None, self._attempts(search, plain)), None)
        if not found and not plain.fit:
            found = self._named(search, plain, last=True)
        self.tests, self.leads = search.tests, search.leads
        return found or self._before_the_step(plain) or self._retraced(plain)

    @staticmethod
    def _leans(search: FaultSearch, plain: Decomposition) -> bool:
        is_coarse = plain.fit is not None and plain.fit.rounding.coarse
        return is_coarse and any(test.suspect for test in search.tests)

    def _attempts(
        self, search: FaultSearch, plain: Decomposition
    ) -> Iterator[Decomposition | None]:
        """The wide search, from the usual faults in every layer to any in one."""
        faults, scopes = self.subject.faults, self._scopes()
        scouts = [self._scout(search, scope, scopes[0].start) for scope in scopes]
        stages = [scout.try_usual(faults) for scout in scouts]
        stages += [stage for x in scouts for stage in (x.try_rare(faults), x.conclude())]
        for _ in chain(*stages):
            yield self._named(search, plain)
        yield from (self._chaotic(test, plain) for scout in scouts for test in scout.favourites)
        scout = scouts[0]
        self.layer = scout.locate()
        if self.layer and self.layer.matches and self._earned(plain, self.layer, rare=False):
            return  # Any fault that silences the layer would fit too.
        for _ in scout.in_layers(faults, self.layer):
            yield self._named(search, plain)
        yield from (self._chaotic(test, plain) for test in scout.favourites[:1])

    def _scopes(self) -> list[Scope]:
        """An error that starts somewhere is put down to a kernel that takes over there."""
        positions = self.projection.positions
        for step in self.shape.steps:
            if (positions < step).sum() < FEW_ROWS:
                return [Scope(step), EVERYWHERE] if step in self.conditions.edges else [EVERYWHERE]
            if self.fitter.may_be_noise(self.seen.error, positions < step):
                # A slow rise can look like a step.
                is_sharp = step in self.conditions.edges or self.shape.ratio > QUIET_RATIO
                return [Scope(step)] if is_sharp else [Scope(step), EVERYWHERE]
        return [EVERYWHERE]

    def _scout(self, search: FaultSearch, scope: Scope, start: int) -> Scout:
        def glimpse(rows: int, variant: Variant) -> Floats | None:
            return self.effects.glimpse(variant, self.may_be_flips, rows)

        noise = self.effects.emulated(EIGHT_BIT, self.subject.calls) or self.seen.error
        first = int(np.searchsorted(self.projection.positions, start))
        return Scout(search, scope, first, self.effects.noise_units(noise) + 1e-30, glimpse)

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

    def _retraced(self, plain: Decomposition) -> Decomposition:
        """Position 0 may settle the bugs that noise hides from the statistics."""
        seen, projection = self.seen, self.projection
        is_visible = seen.full is not None and not seen.precision.kind
        is_visible &= not self.subject.model.graph.state_bytes  # Replicas would share the state.
        if not (is_visible and projection.positions[0] == 0 and plain.fit):
            return plain
        float32 = projection.sizes(plain.rounding_fits[0].error)[0]
        variants = (x for fault in self.subject.faults for x in fault.variants(self.conditions))
        made = {test.variant: test for test in self.tests if not test.excluded}
        tests = {
            variant: made[variant]
            for variant in variants
            if variant.subtle and variant in made and not variant.rough
            if projection.sizes(self._effect(made[variant]))[0] > TRACEABLE * float32
        }
        noise = projection.sizes(plain.rest)[0]
        if not (tests and plain.fit.rounding.traceable and noise > 2 * TRACEABLE * float32):
            return plain
        roundings = [plain.fit.rounding, *(x for x in self.subject.roundings if x.traceable)]
        trace = self.subject.cache.replicas(self.effects.tokens[0], projection).retrace(
            seen.values[0],
            max(SAME_PATH[0] * noise, SAME_PATH[1] * float32),
            self.subject.calls[0],
            roundings,
            list(tests),
        )
        if trace and trace.bug:
            return replace(plain, bugs=(tests[trace.bug],), trace=trace)
        return replace(plain, trace=trace)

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
        # A coarse rounding that is too small to be the error would only take up part of a bug's.
        shown = (x for x in parts.rounding_fits if x.tight or not x.rounding.coarse)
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

    def _stands_out(self, parts: Decomposition, test: Regression) -> bool:
        """Whether a fault that is smaller than the noise may be named all the same."""
        variant = test.variant
        if variant.subtle and not (variant.parameter and variant.parameter.logarithmic):
            return True
        # A factor acts as many an unknown bug does, and one of its amounts will always fit.
        if (is_all := self._is_the_excess(parts, test)) is None:
            return variant.subtle
        return is_all and (variant.subtle or test.explained > LEAST_PROMISE / 2)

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
        for other in others:
            variant = variant.under(other, other.change)
        return self.effects.effect(variant, self.may_be_flips)

    def _with_second(self, plain: Decomposition, first: Regression) -> Decomposition | None:
        """Each is fitted in turn beside the other, since alone it takes up part of that one."""
        last, faults = first, [fault for fault in self.subject.faults if fault is not first.fault]
        for _ in range(3):
            again = self._search(self._with_rounding((last,), plain.rest - self._effect(last)))
            again.try_subtle(faults)
            if not (best := again.best) or best.explained < SUBSTANTIAL or again.rivals(best):
                return None
            first, last, faults = last, best, [last.fault]
        if not (both := self._together(last.variant, first.variant)):
            return None
        two = self._with_rounding((first, last), plain.rest - both)
        is_slight = self.projection.size(two.rest) ** 2 < (1 - NEARLY_ALL) * (
            self.projection.size(plain.rest) ** 2
        )
        return two if is_slight or (two.fit and two.fit.tight) else None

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
