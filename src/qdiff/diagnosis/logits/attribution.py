"""Finds the simplest decomposition of a run's error: a known rounding, and any bugs beside it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from qdiff.arrays import Floats
from qdiff.diagnosis.catalogue.faults import Conditions, Variant, block_decoding
from qdiff.diagnosis.catalogue.roundings import FLOAT32
from qdiff.diagnosis.logits.observation import Observation
from qdiff.diagnosis.results import Hypothesis, Status
from qdiff.diagnosis.statistics.fit import (
    RoundingFit,
    RoundingFitter,
    best_fit,
    is_gross,
    is_settled,
    onset,
)
from qdiff.diagnosis.statistics.projection import Error
from qdiff.diagnosis.statistics.regression import FaultSearch, Regression, dot, row_dots
from qdiff.diagnosis.statistics.retrace import Trace
from qdiff.diagnosis.subject import Subject
from qdiff.diagnosis.thresholds import CORRELATED_STEADY, OVERWHELMING, SUBSTANTIAL, TRACEABLE


@dataclass(frozen=True)
class Decomposition:
    """An error as the sum of some bugs and one known rounding."""

    bugs: tuple[Regression, ...]
    rest: Error
    rounding_fits: list[RoundingFit]  # Of `rest`.
    fit: RoundingFit | None
    trace: Trace | None = None

    def rules_out(self, test: Regression) -> bool:
        """Whether position 0 shows that the engine does not have this bug."""
        return self.trace is not None and test.variant in self.trace.ruled_out


class Attribution:
    def __init__(self, subject: Subject, seen: Observation) -> None:
        self.subject, self.seen, self.effects, self.projection = (
            subject,
            seen,
            seen.effects,
            seen.projection,
        )
        self.fitter = RoundingFitter(self.effects, subject.roundings, subject.calls, seen.precision)
        self.tests: list[Regression] = []

    @cached_property
    def conditions(self) -> Conditions:
        error = self.effects.whiten(self.seen.error)
        row = onset(np.sqrt(row_dots(error, error)))
        position = row and int(self.projection.positions[row])
        return Conditions(self.subject.model, len(self.subject.run.tokens), position)

    def decompose(self) -> Decomposition:
        """The simplest one. Each step is taken only if the last one failed."""
        plain = self._with_rounding((), self.seen.error)
        if plain.fit and plain.fit.rounding is FLOAT32 and not self.fitter.stored_as:
            return plain
        search = self._first_search(plain)
        found = self._with_faults(search, plain)
        if not found and not is_settled(plain.rounding_fits):
            bugs_first = is_gross(plain.rounding_fits)  # The order only saves time.
            if not bugs_first:
                plain = self._with_rounding((), self.seen.error, rare=True)
            # A 4-bit cache blurs attention, as many bugs do, so a faint sign of one settles little.
            if not is_settled(plain.rounding_fits, beyond=CORRELATED_STEADY):
                faults = self.subject.faults
                if is_settled(plain.rounding_fits):  # Misread weights are slow, and blur nothing.
                    faults = tuple(fault for fault in faults if fault is not block_decoding)
                search.try_all(faults, self.conditions)
                found = self._with_faults(search, plain)
            if not found and bugs_first:
                plain = self._with_rounding((), self.seen.error, rare=True)
            if not found and is_settled(plain.rounding_fits):
                search = self._first_search(plain)
            found = found or self._with_faults(search, plain, rare=True)
        self.tests += search.tests
        return found or self._retraced(plain)

    def _first_search(self, plain: Decomposition) -> FaultSearch:
        """The subtle bugs, and any amount of those that show."""
        search = self._search(plain)
        search.try_subtle(self.subject.faults, self.conditions)
        for fault in {t.fault: None for t in search.tests if t.significant}:
            if not search.best or search.best.explained < OVERWHELMING:
                search.pursue(fault, self.conditions)
        return search

    def _retraced(self, plain: Decomposition) -> Decomposition:
        """Position 0 may settle the bugs that 8-bit noise hides from the statistics."""
        seen, projection = self.seen, self.projection
        is_visible = (
            seen.full is not None and not seen.precision.kind and projection.positions[0] == 0
        )
        if not (is_visible and plain.fit and plain.fit.rounding.traceable):
            return plain
        floor = TRACEABLE * projection.sizes(plain.rounding_fits[0].error)[0]
        tests = {
            test.variant: test
            for test in self.tests
            if test.variant.subtle and not test.excluded and not test.variant.rough
            if projection.sizes(self._effect(test))[0] > floor
        }
        if not tests:
            return plain
        roundings = [rounding for rounding in self.subject.roundings if rounding.traceable]
        trace = self.subject.cache.replicas(self.effects.tokens[0], projection).retrace(
            seen.values[0],
            projection.sizes(plain.rest)[0],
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

    def _search(self, parts: Decomposition) -> FaultSearch:
        """The part of the error that a known rounding predicts is taken away first."""
        error = self.effects.whiten(parts.rest)
        draws = [
            self.effects.whiten(match.error) for match in parts.rounding_fits if match.correlated
        ]
        draws = [draw for draw in draws if draw.any()]
        if draws:
            products = np.array([[dot(a, b) for b in (*draws, error)] for a in draws])
            shares = np.linalg.lstsq(products[:, :-1], products[:, -1])[0].clip(0, 1)
            error = error - sum(np.float32(s) * d for s, d in zip(shares, draws, strict=True))

        def direction(variant: Variant) -> Floats | None:
            effect = self.effects.effect(variant)
            return self.effects.whiten(effect) if effect else None

        others = [
            match.error
            for match in parts.rounding_fits
            if match.rounding.common and not match.correlated
        ]
        noise = [self.effects.whiten(draw) for draw in (*self.effects.probes, *others)]
        return FaultSearch(error, direction, self.projection.freedom, noise)

    def _without(self, parts: Decomposition, test: Regression) -> Decomposition:
        less = self._with_rounding((*parts.bugs, test), parts.rest - self._effect(test))
        if not less.fit and (noise := self.effects.noise_beside(test.variant)):
            match = self.fitter.beside(less.rest, noise)
            if match.fits or (match.sized and test.explained > SUBSTANTIAL):
                return replace(less, rounding_fits=[less.rounding_fits[0], match], fit=match)
        return less

    def _with_faults(
        self, search: FaultSearch, plain: Decomposition, rare: bool = False
    ) -> Decomposition | None:
        """A bug is named if what it leaves is a rounding, or slight, or is one more bug."""
        if (first := search.best) is None:
            return None
        one = self._without(plain, first)
        if one.fit and one.fit.rounding is FLOAT32:
            return one
        if first.explained > SUBSTANTIAL or one.fit:
            others = [fault for fault in self.subject.faults if fault is not first.fault]
            again = self._search(one)
            again.try_subtle(others, self.conditions)
            if not one.fit and not first.overwhelms:
                again.try_all(others, self.conditions)
            if (second := again.best) and second.explained > SUBSTANTIAL:
                return self._without(one, second)
        if one.fit or first.overwhelms:
            return one
        one = self._with_rounding(one.bugs, one.rest, rare)
        return one if is_settled(one.rounding_fits) else None

    def hypotheses(self, parts: Decomposition) -> tuple[Hypothesis, ...]:
        def status(test: Regression) -> Status:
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
        effect = self.effects.effect(test.variant)
        assert effect is not None
        return effect
