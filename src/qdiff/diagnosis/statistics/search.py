"""The search through the catalogue: which fault, by how much, and in which calls and layers."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from qdiff.arrays import Floats
from qdiff.diagnosis.catalogue.variants import Conditions, Fault, Variant
from qdiff.diagnosis.emulation.scope import EVERYWHERE, Scope
from qdiff.diagnosis.statistics.regression import Regression, dot, regress, slope_of
from qdiff.diagnosis.thresholds import (
    LEAST_PROMISE,
    NARROWING_GAIN,
    NEARLY_ALL,
    OVERWHELMING,
    RIVAL_MARGIN,
    RIVAL_PROMISE,
    SETTLED_SLOPE,
    STEP_GAIN,
)

REFINEMENTS = 7  # Of a parameter. Each costs a forward pass.
LEADS = 2  # The faults that are also tried in some calls or layers, at about 20 passes each.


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
        self._error, self._direction, self._conditions = error, direction, conditions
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
            for variant in fault.variants(self._conditions):
                if variant.subtle:
                    self.test(fault, variant)
        for lead in [lead for lead in self.leads if lead.significant][:LEADS]:
            if not self.best or self.best.explained < OVERWHELMING or self.best.fault is lead.fault:
                self._refine(lead.fault)

    def try_all(self, faults: Iterable[Fault], scope: Scope = EVERYWHERE) -> Iterator[None]:
        """The likeliest faults first. It yields after each, for the caller to stop it."""
        promises = {t.fault: t.promise for t in self.leads if t.promise > LEAST_PROMISE}
        for fault in sorted(faults, key=lambda fault: -promises.get(fault, 0)):
            self.pursue(fault, scope)
            yield

    def narrow(self) -> Iterator[None]:
        """Try the leads in only some of the calls, and then of the layers."""
        leads = [lead for lead in self.leads if lead.fault.in_kernels][:LEADS]
        for narrowed in (self._in_calls, self._in_layers):
            for index, lead in enumerate(leads):
                if (better := narrowed(lead)) is not lead:
                    leads[index] = better
                    self.pursue(lead.fault, better.variant.scope)
                    yield

    def pursue(self, fault: Fault, scope: Scope = EVERYWHERE) -> None:
        """Try a fault's variants, and close in on the amount where it has one."""
        for variant in fault.variants(self._conditions):
            if self._is_settled(fault):
                return
            if variant.scope == EVERYWHERE and fault.in_kernels:
                self.test(fault, variant.within(scope))
            elif not scope.start or variant.scope.start == scope.start:
                self.test(fault, variant.within(replace(variant.scope, layers=scope.layers)))
        self._refine(fault)

    def rivals(self, best: Regression) -> list[Regression]:
        """The other faults that, at their own best, fit the error about as well as `best`."""
        if best.explained > NEARLY_ALL:
            return []
        for lead in self.leads:
            if lead.fault is not best.fault and lead.promise > RIVAL_PROMISE * best.promise:
                self._refine(lead.fault)
        others = {t.fault: t for t in reversed(self.tests) if t.fault is not best.fault}
        return [t for t in others.values() if t.matches and not self._beats(best, t)]

    def test(self, fault: Fault, variant: Variant) -> Regression | None:
        if variant not in self._tests:
            direction, self._tests[variant] = self._direction(variant), None
            if direction is not None and direction.any():
                self._tests[variant] = regress(fault, variant, self._error, direction, *self._noise)
        return self._tests[variant]

    def _effect(self, test: Regression) -> Floats:
        direction = self._direction(test.variant)
        assert direction is not None
        return direction

    def _beats(self, best: Regression, rival: Regression) -> bool:
        """On the line from the rival's effect to the best's, the error lies well past half way."""
        line = self._effect(best) - self._effect(rival)
        if not line.any():
            return False
        slope, uncertainty = slope_of(self._error - self._effect(rival), line, *self._noise)
        return slope > max(0.5, RIVAL_MARGIN * uncertainty)

    def _better(self, lead: Regression, scopes: Iterable[Scope]) -> Regression:
        tests = filter(None, (self.test(lead.fault, lead.variant.within(x)) for x in scopes))
        best = max(tests, key=lambda test: test.promise, default=lead)
        gain = min(NARROWING_GAIN * lead.promise, (1 + lead.promise) / 2)
        return best if best.promise > gain else lead

    def _in_calls(self, lead: Regression) -> Regression:
        if lead.variant.scope != EVERYWHERE:
            return lead
        edges = self._conditions.edges
        return self._better(lead, [*map(Scope, edges), *(Scope(0, edge) for edge in edges[:1])])

    def _in_layers(self, lead: Regression) -> Regression:
        """Each bit of a layer's index in turn, which finds one layer, a run, or every other."""
        layers = self._conditions.model.architecture.layers
        every = range(len(layers))
        splits = [{i for i in every if i >> bit & 1} for bit in range(every[-1].bit_length())]
        splits = [{i for i in every if layers[i].window}, *reversed(splits), {0}]
        for split in splits:
            now = set(lead.variant.scope.layers or every)
            if now & split and now - split:
                halves = tuple(sorted(now & split)), tuple(sorted(now - split))
                lead = self._better(lead, (replace(lead.variant.scope, layers=x) for x in halves))
        return lead

    def _of(self, fault: Fault) -> list[Regression]:
        return [test for test in self.tests if test.fault is fault]

    def _is_settled(self, fault: Fault) -> bool:
        """Whether a variant is right, as nearly as the noise can tell."""
        return any(
            test.matches
            and abs(test.slope - 1) < max(2 * test.uncertainty, SETTLED_SLOPE)
            and test.explained > (1 - 1e-6 if test.variant.parameter else NEARLY_ALL)
            for test in self._of(fault)[:1]
        )

    def _refine(self, fault: Fault) -> None:
        for _ in range(REFINEMENTS):
            if self._is_settled(fault) or not (closer := self._between(fault)):
                return
            self.test(fault, closer)

    def _between(self, fault: Fault) -> Variant | None:
        """A secant step from the best amount so far, along the line to its nearest neighbour."""
        tests = [t for t in self._of(fault) if t.variant.parameter]
        lead = max(tests, key=lambda test: test.promise, default=None)
        if lead is None or not lead.promise or not (parameter := lead.variant.parameter):
            return None
        scope = lead.variant.scope
        place, value = (math.log, math.exp) if parameter.logarithmic else (float, float)
        points = {place(parameter.true): np.zeros_like(self._error)}
        for test in tests:
            if test.variant == parameter.at(test.variant.value).within(scope):
                points[place(test.variant.value)] = self._effect(test)
        misses = {at: self._error - direction for at, direction in points.items()}
        best = min(misses, key=lambda at: dot(misses[at], misses[at]))
        left = dot(misses[best], misses[best])

        steps = [(0.0, best)]
        below, above = [at for at in points if at < best], [at for at in points if at > best]
        for other in [*sorted(below)[-1:], *sorted(above)[:1]]:
            line = points[other] - points[best]
            share = dot(misses[best], line) / (dot(line, line) or 1.0)
            steps.append((share * dot(misses[best], line), best + share * (other - best)))
        gain, at = max(steps)
        # The step must gain more than the noise that it leaves could.
        noise = (STEP_GAIN[0] * lead.uncertainty) ** 2 * dot(self._effect(lead), self._effect(lead))
        noise *= (left - gain) / (dot(self._error, self._error) * (1 - lead.promise) or 1.0)
        if gain < max(noise, STEP_GAIN[1] * left) or (parameter.logarithmic and abs(at - best) > 5):
            return None
        variant = parameter.at(value(at), fitted=True).within(scope)
        return None if variant in self._tests else variant
