"""Tests bugs as hypotheses: does an error lie along the direction that a bug would cause?

Errors and directions are [rows, numbers], scaled so that rounding noise is about even across them.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from qdiff.arrays import Floats
from qdiff.diagnosis.catalogue.faults import Conditions, Fault, Variant
from qdiff.diagnosis.thresholds import (
    EXCLUDED,
    FEW_ROWS,
    INFLATION,
    LEAST_SHARE,
    OVERWHELMING,
    SETTLED_SLOPE,
    SIGNIFICANT,
    SLOPES,
    STEP_GAIN,
)

REFINEMENTS = 7  # Each costs a forward pass.


def dot(a: Floats, b: Floats) -> float:
    return float(row_dots(a, b).sum())


def row_dots(a: Floats, b: Floats) -> Floats:
    return np.einsum("ij,ij->i", a, b, dtype=np.float64)


def correlation(a: Floats, b: Floats) -> float:
    return dot(a, b) / (math.sqrt(dot(a, a) * dot(b, b)) or 1.0)


@dataclass(frozen=True)
class Regression:
    fault: Fault
    variant: Variant
    slope: float
    uncertainty: float
    explained: float  # The share of the squared error that goes at a slope of 1.
    typical: float  # The same in the median row. A broken model is chaotic in some rows.

    @property
    def significant(self) -> bool:
        return self.slope > SIGNIFICANT * self.uncertainty

    @property
    def matches(self) -> bool:
        return self.significant and SLOPES[0] < self.slope < SLOPES[1]

    @property
    def overwhelms(self) -> bool:
        needed = OVERWHELMING / 2 if self.variant.rough else OVERWHELMING
        return (
            self.matches
            and self.explained > LEAST_SHARE
            and max(self.explained, self.typical) > needed
        )

    @property
    def excluded(self) -> bool:
        return abs(self.slope - 1) > max(EXCLUDED[0] * self.uncertainty, EXCLUDED[1])


class FaultSearch:
    """`direction` gives a variant's effect, or None if it has none here.

    `freedom` counts the independent numbers in a row, and `draws` are samples of rounding noise.
    """

    def __init__(
        self,
        error: Floats,
        direction: Callable[[Variant], Floats | None],
        freedom: float,
        draws: Sequence[Floats] = (),
    ) -> None:
        self._error, self._direction, self._freedom, self._draws = error, direction, freedom, draws
        self._tests: dict[Variant, Regression | None] = {}

    @property
    def tests(self) -> list[Regression]:
        """All that were made, from the one that explains most."""
        return sorted(filter(None, self._tests.values()), key=lambda test: -test.explained)

    @property
    def best(self) -> Regression | None:
        return next((test for test in self.tests if test.matches), None)

    def try_subtle(self, faults: Iterable[Fault], conditions: Conditions) -> None:
        for fault in faults:
            for variant in fault.variants(conditions):
                if variant.subtle:
                    self.test(fault, variant)

    def try_all(self, faults: Iterable[Fault], conditions: Conditions) -> None:
        """The likeliest faults first, until one explains nearly everything."""
        for fault in sorted(faults, key=lambda fault: -self._promise(fault)):
            self.pursue(fault, conditions)
            if self.best and self.best.overwhelms:
                return

    def pursue(self, fault: Fault, conditions: Conditions) -> None:
        """Try a fault's variants, and close in on the amount where it has one."""
        for variant in fault.variants(conditions):
            if self._is_settled(fault):
                return
            self.test(fault, variant)
        for _ in range(REFINEMENTS):
            if self._is_settled(fault) or not (closer := self._between(fault)):
                return
            self.test(fault, closer)

    def test(self, fault: Fault, variant: Variant) -> Regression | None:
        if variant not in self._tests:
            direction = self._direction(variant)
            found = None if direction is None else self._regress(fault, variant, direction)
            self._tests[variant] = found
        return self._tests[variant]

    def _regress(self, fault: Fault, variant: Variant, direction: Floats) -> Regression:
        error, length = self._error, dot(direction, direction)
        slope = dot(error, direction) / length
        rest = error - np.float32(slope) * direction
        # The larger of two variances: from the size of what is left, and from its scatter by row.
        even = row_dots(rest, rest) @ row_dots(direction, direction) / self._freedom
        scatter = np.square(row_dots(rest, direction)).sum()
        uncertainty = INFLATION * math.sqrt(max(even, scatter)) / length
        # A rounding at one position moves all later ones alike, and more rows do not dilute it.
        if leanings := [correlation(draw, direction) ** 2 for draw in self._draws]:
            uncertainty = max(uncertainty, math.sqrt(np.mean(leanings) * dot(rest, rest) / length))
        uncertainty *= math.hypot(1, FEW_ROWS / len(error))
        explained = (2 * slope - 1) * length / (dot(error, error) or 1.0)
        left = error - direction
        typical = 1 - np.median(row_dots(left, left) / np.maximum(row_dots(error, error), 1e-300))
        return Regression(fault, variant, slope, uncertainty, explained, float(typical))

    def _of(self, fault: Fault) -> list[Regression]:
        return [test for test in self.tests if test.fault is fault]

    def _promise(self, fault: Fault) -> float:
        """The most that a multiple of a direction explains, where that is clear."""
        clear = (test for test in self._of(fault) if test.significant and test.slope != 0.5)
        share = max((t.explained * t.slope**2 / (2 * t.slope - 1) for t in clear), default=0.0)
        return share if share > LEAST_SHARE else 0.0

    def _is_settled(self, fault: Fault) -> bool:
        """Whether a variant is right, as nearly as the noise can tell."""
        return any(
            test.matches
            and abs(test.slope - 1) < max(2 * test.uncertainty, SETTLED_SLOPE)
            and test.explained > (1 - 1e-6 if test.variant.parameter else OVERWHELMING)
            for test in self._of(fault)[:1]
        )

    def _between(self, fault: Fault) -> Variant | None:
        """A secant step from the best amount so far, along the line to its nearest neighbour."""
        tests = [test for test in self._of(fault) if test.variant.parameter]
        if not any(test.significant for test in tests):
            return None
        parameter = tests[0].variant.parameter
        assert parameter is not None
        place, value = (math.log, math.exp) if parameter.logarithmic else (float, float)
        points = {place(parameter.true): np.zeros_like(self._error)}
        for test in tests:
            direction = self._direction(test.variant)
            assert direction is not None
            points[place(test.variant.value)] = direction
        misses = {at: self._error - direction for at, direction in points.items()}
        best = min(misses, key=lambda at: dot(misses[at], misses[at]))
        left = dot(misses[best], misses[best])

        steps = []
        below, above = [at for at in points if at < best], [at for at in points if at > best]
        for other in [*sorted(below)[-1:], *sorted(above)[:1]]:
            line = points[other] - points[best]
            share = dot(misses[best], line) / (dot(line, line) or 1.0)
            steps.append((share * dot(misses[best], line), best + share * (other - best)))
        gain, at = max(steps)
        # The step must gain more than the noise that it leaves could.
        nearest = points[place(tests[0].variant.value)]
        noise = (STEP_GAIN[0] * tests[0].uncertainty) ** 2 * dot(nearest, nearest)
        noise *= 1 - gain / (left or 1.0)
        if gain < max(noise, STEP_GAIN[1] * left) or abs(at - best) > (
            5 if parameter.logarithmic else 1
        ):
            return None
        variant = parameter.at(max(value(at), 0.0), fitted=True)
        is_tried = variant in self._tests or any(t.variant.value == variant.value for t in tests)
        return None if is_tried else variant
