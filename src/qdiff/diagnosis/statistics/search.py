"""The search through the catalogue: which fault, by how much, and in which calls and layers."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from qdiff.arrays import Floats
from qdiff.diagnosis.catalogue.lookalikes import lookalike
from qdiff.diagnosis.catalogue.variants import Conditions, Fault, Parameter, Variant
from qdiff.diagnosis.emulation.scope import EVERYWHERE, Layers, Scope, nearby_runs, usual_sets
from qdiff.diagnosis.statistics.regression import Regression, dot, regress, slope_of
from qdiff.diagnosis.thresholds import (
    LEAD,
    LEAST_PROMISE,
    NARROWING_GAIN,
    NEARLY_ALL,
    OVERWHELMING,
    RIVAL_MARGIN,
    RIVAL_PROMISE,
    SETTLED_SLOPE,
    STEP_GAIN,
)

REFINEMENTS, BISECTIONS = 7, 2  # Of a parameter. Each costs a forward pass or two.
LEADS = 2  # The subtle faults whose amount is fitted.


class FaultSearch:
    """`direction` gives a variant's effect, or None if it has none here. See `slope_of`."""

    def __init__(
        self,
        error: Floats,
        direction: Callable[[Variant], Floats | None],
        conditions: Conditions,
        freedom: float,
        draws: Sequence[Floats] = (),
    ) -> None:
        self.error, self._direction, self.conditions = error, direction, conditions
        self._noise = freedom, draws
        self._tests: dict[Variant, Regression | None] = {}

    @property
    def tests(self) -> list[Regression]:
        """All that were made, from the one that explains most."""
        return sorted(filter(None, self._tests.values()), key=lambda test: -test.explained)

    @property
    def best(self) -> Regression | None:
        return next((test for test in self.tests if test.matches), None)

    @property
    def leads(self) -> list[Regression]:
        """For each fault that the error clearly leans towards, its most promising test."""
        ordered = sorted((test for test in self.tests if test.promise), key=lambda t: t.promise)
        return sorted({t.fault: t for t in ordered}.values(), key=lambda test: -test.promise)

    def try_subtle(self, faults: Iterable[Fault]) -> None:
        """The variants that can hide under noise, and any amount of those that show."""
        for fault in faults:
            for variant in fault.variants(self.conditions):
                if variant.subtle and (test := self.test(fault, variant)):
                    self._try_opposite(test)
        for lead in [lead for lead in self.leads if lead.significant][:LEADS]:
            if not self.best or self.best.explained < OVERWHELMING or self.best.fault is lead.fault:
                self.refine(lead.fault)

    def _try_opposite(self, test: Regression) -> None:
        """An error that lies against a direction may come from an amount on the other side."""
        parameter, variant = test.variant.parameter, test.variant
        if parameter and parameter.logarithmic and test.slope < -LEAD * test.uncertainty:
            true, tried = parameter.place(parameter.true), parameter.place(variant.value)
            amount = parameter.value(true + min(max(test.slope, -4), -0.5) * (tried - true))
            self.test(test.fault, parameter.at(amount, fitted=True).within(variant.scope))

    def part(self, weights: Floats, direction: Callable[[Variant], Floats | None]) -> "FaultSearch":
        """A new search on as many rows as there are `weights`. `direction` gives only those."""

        def weighed(variant: Variant) -> Floats | None:
            return None if (rows := direction(variant)) is None else rows * weights

        freedom, draws = self._noise
        error, *draws = (x[: len(weights)] * weights for x in (self.error, *draws))
        return FaultSearch(error, weighed, self.conditions, freedom, draws)

    def likeliest_first(self, faults: Iterable[Fault]) -> list[Fault]:
        promises = {t.fault: t.promise for t in self.leads if t.promise > LEAST_PROMISE}
        return sorted(faults, key=lambda fault: -promises.get(fault, 0))

    def try_all(self, faults: Sequence[Fault], scope: Scope = EVERYWHERE) -> Iterator[None]:
        """The likeliest faults first. It yields after each, for the caller to stop it."""
        for rare in (False, True):
            for fault in self.likeliest_first(faults):
                self.pursue(fault, scope, rare)
                yield

    def pursue(
        self, fault: Fault, scope: Scope = EVERYWHERE, rare: bool = True, every: bool = False
    ) -> None:
        """Try a fault's variants until one is right, or `every` one, and close in on its amount."""
        for variant in fault.variants(self.conditions):
            if not every and self._is_settled(fault):
                return
            if variant.rare and not rare:
                continue
            if variant.scope == EVERYWHERE and fault.in_kernels:
                self.test(fault, variant.within(scope))
            elif not scope.start or variant.scope.start == scope.start:
                self.test(fault, variant.within(replace(variant.scope, layers=scope.layers)))
        self.refine(fault)

    def bisect(self, fault: Fault) -> None:
        """For an amount whose effect is too far from linear for `refine`: halve the gaps."""
        for _ in range(BISECTIONS):
            if self._is_settled(fault) or not (amounts := self._amounts(fault)):
                return
            lead, points = amounts
            parameter = cast(Parameter, lead.variant.parameter)
            best = parameter.place(lead.variant.value)
            for other in _neighbours(points, best):
                middle = parameter.at(parameter.value((best + other) / 2), fitted=True)
                self.test(fault, middle.within(lead.variant.scope))
            self.refine(fault)

    def rivals(self, best: Regression) -> list[Regression]:
        """The other faults that, at their own best, fit the error about as well as `best`."""
        if best.explained > NEARLY_ALL:
            twins = (x for x in self.of(lookalike) if best.fault is not lookalike)
            return [x for x in twins if np.array_equal(self.effect(x), self.effect(best))]
        if best.explained < OVERWHELMING:
            self.pursue(lookalike, best.variant.scope)
        for lead in self.leads:
            if lead.fault is not best.fault and lead.promise > RIVAL_PROMISE * best.promise:
                self.refine(lead.fault)
        others = {t.fault: t for t in reversed(self.tests) if t.fault is not best.fault}
        return [t for t in others.values() if t.matches and not self._beats(best, t)]

    def challenge(self, best: Regression, fault: Fault, variant: Variant) -> None:
        """Test a variant that is much like `best`. It counts only if it is clearly better."""
        if (test := self.regress(fault, variant)) and self._beats(test, best):
            self._tests[variant] = test

    def test(self, fault: Fault, variant: Variant) -> Regression | None:
        if variant not in self._tests:
            self._tests[variant] = self.regress(fault, variant)
        return self._tests[variant]

    def regress(self, fault: Fault, variant: Variant) -> Regression | None:
        """As `test`, for a hypothesis that is not to be among the results."""
        if (
            variant.is_right
            or (direction := self._direction(variant)) is None
            or not direction.any()
        ):
            return None
        return regress(fault, variant, self.error, direction, *self._noise)

    def effect(self, test: Regression) -> Floats:
        direction = self._direction(test.variant)
        assert direction is not None
        return direction

    def _beats(self, best: Regression, rival: Regression) -> bool:
        """On the line from the rival's effect to the best's, the error lies well past half way."""
        line = self.effect(best) - self.effect(rival)
        if not line.any():
            return False
        slope, uncertainty = slope_of(self.error - self.effect(rival), line, *self._noise)
        return slope > max(0.5, RIVAL_MARGIN * uncertainty)

    def _better(self, lead: Regression, scopes: Iterable[Scope]) -> Regression:
        tests = filter(None, (self.test(lead.fault, lead.variant.within(x)) for x in scopes))
        best = max(tests, key=lambda test: test.promise, default=lead)
        gain = min(NARROWING_GAIN * lead.promise, (1 + lead.promise) / 2)
        return best if best.promise > gain else lead

    def in_calls(self, lead: Regression) -> Regression:
        """In the prompt, in decoding, or in a first or later call of the prompt."""
        scope, edges = lead.variant.scope, self.conditions.edges
        spans = [(start, end) for start in (0, *edges) for end in (None, *edges)]
        scopes = (
            replace(scope, start=start, end=end)
            for start, end in spans
            if scope.start <= start < (end or math.inf) and not scope.end
        )
        return self._better(lead, scopes)

    def in_layers(self, lead: Regression) -> Regression:
        """In each set of layers that engines treat apart, and then in runs near the best."""
        layers = self.conditions.model.architecture.layers
        best = self._likest(lead, usual_sets([bool(layer.window) for layer in layers]))
        for step in (len(layers) // 8, len(layers) // 15, 1, 1):
            if step and best.variant.scope.layers:
                best = self._likest(best, nearby_runs(best.variant.scope.layers, step, len(layers)))
        return best if best.alignment**2 > NARROWING_GAIN * lead.alignment**2 else lead

    def _likest(self, lead: Regression, sets: Iterable[Layers]) -> Regression:
        variants = (lead.variant.within(replace(lead.variant.scope, layers=x)) for x in sets)
        tests = filter(None, (self.test(lead.fault, variant) for variant in variants))
        return max((lead, *tests), key=lambda test: test.alignment)

    def by_layer(self, lead: Regression) -> Regression:
        """Each layer alone. A mild fault's effects add up, so a regression finds any set."""
        scope, count = lead.variant.scope, len(self.conditions.model.architecture.layers)
        alone = (lead.variant.within(replace(scope, layers=(layer,))) for layer in range(count))
        tests = {
            i: x for i, variant in enumerate(alone) if (x := self.regress(lead.fault, variant))
        }
        if not tests:
            return lead
        directions = np.array([self.effect(test).ravel() for test in tests.values()], np.float64)
        shares = np.linalg.lstsq(directions @ directions.T, directions @ self.error.ravel())[0]
        weights = np.square(directions).sum(1) * shares.clip(0)
        usual = weights @ shares / (weights.sum() or 1)  # The share of a layer that has the fault.
        some = tuple(layer for layer, x in zip(tests, shares, strict=True) if x > usual / 2)
        one = (max(tests, key=lambda layer: tests[layer].alignment),)
        return self._likest(lead, filter(None, (one, some)))

    def of(self, fault: Fault) -> list[Regression]:
        return [test for test in self.tests if test.fault is fault]

    def _is_settled(self, fault: Fault) -> bool:
        """Whether a variant is right, as nearly as the noise can tell."""
        return any(
            test.matches
            and abs(test.slope - 1) < max(2 * test.uncertainty, SETTLED_SLOPE)
            and test.explained > (1 - 1e-6 if test.variant.parameter else NEARLY_ALL)
            for test in self.of(fault)[:1]
        )

    def refine(self, fault: Fault) -> None:
        for _ in range(REFINEMENTS):
            if self._is_settled(fault) or not (closer := self._between(fault)):
                return
            self.test(fault, closer)

    def _amounts(self, fault: Fault) -> tuple[Regression, dict[float, Floats]] | None:
        """The most promising test of an amount, and the effect of each amount that was tried."""
        tests = [t for t in self.of(fault) if t.variant.parameter]
        lead = max(tests, key=lambda test: test.promise, default=None)
        if lead is None or not lead.promise or not (parameter := lead.variant.parameter):
            return None
        scope = lead.variant.scope
        points = {parameter.place(parameter.true): np.zeros_like(self.error)}
        for test in tests:
            if test.variant == parameter.at(test.variant.value).within(scope):
                points[parameter.place(test.variant.value)] = self.effect(test)
        return lead, points

    def _between(self, fault: Fault) -> Variant | None:
        """A secant step from the best amount so far, along the line to its nearest neighbour."""
        if not (amounts := self._amounts(fault)):
            return None
        lead, points = amounts
        parameter = cast(Parameter, lead.variant.parameter)
        misses = {at: self.error - direction for at, direction in points.items()}
        best = min(misses, key=lambda at: dot(misses[at], misses[at]))
        left = dot(misses[best], misses[best])

        steps = [(0.0, best)]
        for other in _neighbours(points, best):
            line = points[other] - points[best]
            share = dot(misses[best], line) / (dot(line, line) or 1.0)
            steps.append((share * dot(misses[best], line), best + share * (other - best)))
        gain, at = max(steps)
        # The step must gain more than the noise that it leaves could.
        noise = (STEP_GAIN[0] * lead.uncertainty) ** 2 * dot(self.effect(lead), self.effect(lead))
        noise *= (left - gain) / (dot(self.error, self.error) * (1 - lead.promise) or 1.0)
        if gain < max(noise, STEP_GAIN[1] * left) or (parameter.logarithmic and abs(at - best) > 5):
            return None
        variant = parameter.at(parameter.value(at), fitted=True).within(lead.variant.scope)
        return None if variant in self._tests else variant


def _neighbours(places: Iterable[float], middle: float) -> list[float]:
    ordered = sorted(places)
    return [x for x in ordered if x < middle][-1:] + [x for x in ordered if x > middle][:1]
