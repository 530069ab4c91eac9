"""Finds the simplest account of a run's error: an honest rounding, and any bugs beside it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from qdiff.arrays import Floats
from qdiff.diagnosis.catalogue.faults import Scene, Variant, block_decoding
from qdiff.diagnosis.catalogue.roundings import FLOAT32
from qdiff.diagnosis.logits.observation import Observation
from qdiff.diagnosis.results import Hypothesis, Status
from qdiff.diagnosis.statistics.fit import (
    Ladder,
    Likeness,
    best_fit,
    is_gross,
    is_settled,
    onset,
)
from qdiff.diagnosis.statistics.projection import Error
from qdiff.diagnosis.statistics.regression import Search, Test, dot, row_dots
from qdiff.diagnosis.statistics.retrace import Trace
from qdiff.diagnosis.subject import Case
from qdiff.diagnosis.thresholds import CORRELATED_STEADY, OVERWHELMING, SUBSTANTIAL, TRACEABLE


@dataclass(frozen=True)
class Account:
    """An error as the sum of some bugs and one honest rounding."""

    bugs: tuple[Test, ...]
    rest: Error
    likenesses: list[Likeness]  # Of `rest`.
    fit: Likeness | None
    trace: Trace | None = None

    def clears(self, test: Test) -> bool:
        """Whether position 0 shows that the engine does not have this bug."""
        return self.trace is not None and test.variant in self.trace.ruled_out


class Inquiry:
    def __init__(self, case: Case, seen: Observation) -> None:
        self.case, self.seen, self.trial, self.lens = case, seen, seen.trial, seen.lens
        self.ladder = Ladder(self.trial, case.roundings, case.calls, seen.storage)
        self.tests: list[Test] = []

    @cached_property
    def scene(self) -> Scene:
        error = self.trial.even(self.seen.error)
        row = onset(np.sqrt(row_dots(error, error)))
        position = row and int(self.lens.positions[row])
        return Scene(self.case.model, len(self.case.run.tokens), position)

    def account(self) -> Account:
        """The simplest account of the error. Each step is taken only if the last one failed."""
        plain = self._honestly((), self.seen.error)
        if plain.fit and plain.fit.rounding is FLOAT32 and not self.ladder.stored_as:
            return plain
        search = self._first_search(plain)
        found = self._blame(search, plain)
        if not found and not is_settled(plain.likenesses):
            bugs_first = is_gross(plain.likenesses)  # The order only saves time.
            if not bugs_first:
                plain = self._honestly((), self.seen.error, rare=True)
            # A 4-bit cache blurs attention, as many bugs do, so a faint sign of one settles little.
            if not is_settled(plain.likenesses, beyond=CORRELATED_STEADY):
                faults = self.case.faults
                if is_settled(plain.likenesses):  # Misread weights are slow, and blur nothing.
                    faults = tuple(fault for fault in faults if fault is not block_decoding)
                search.try_all(faults, self.scene)
                found = self._blame(search, plain)
            if not found and bugs_first:
                plain = self._honestly((), self.seen.error, rare=True)
            if not found and is_settled(plain.likenesses):
                search = self._first_search(plain)
            found = found or self._blame(search, plain, rare=True)
        self.tests += search.tests
        return found or self._retraced(plain)

    def _first_search(self, plain: Account) -> Search:
        """The subtle bugs, and any amount of those that show."""
        search = self._search(plain)
        search.try_subtle(self.case.faults, self.scene)
        for fault in {t.fault: None for t in search.tests if t.significant}:
            if not search.best or search.best.explained < OVERWHELMING:
                search.pursue(fault, self.scene)
        return search

    def _retraced(self, plain: Account) -> Account:
        """Position 0 may settle the bugs that 8-bit noise hides from the statistics."""
        seen, lens = self.seen, self.lens
        is_visible = seen.full is not None and not seen.storage.kind and lens.positions[0] == 0
        if not (is_visible and plain.fit and plain.fit.rounding.traceable):
            return plain
        floor = TRACEABLE * lens.sizes(plain.likenesses[0].error)[0]
        tests = {
            test.variant: test
            for test in self.tests
            if test.variant.subtle and not test.excluded and not test.variant.rough
            if lens.sizes(self._effect(test))[0] > floor
        }
        if not tests:
            return plain
        roundings = [rounding for rounding in self.case.roundings if rounding.traceable]
        trace = self.case.trials.replicas(self.trial.tokens[0], lens).retrace(
            seen.values[0], lens.sizes(plain.rest)[0], self.case.calls[0], roundings, list(tests)
        )
        if trace and trace.bug:
            return replace(plain, bugs=(tests[trace.bug],), trace=trace)
        return replace(plain, trace=trace)

    def _honestly(self, bugs: tuple[Test, ...], rest: Error, rare: bool = False) -> Account:
        likenesses = self.ladder.compare(rest, rare)
        allowed = (x for x in likenesses if self.case.allowed.issuperset(x.rounding.causes))
        return Account(bugs, rest, likenesses, best_fit(allowed) or best_fit(likenesses))

    def _search(self, account: Account) -> Search:
        """The part of the error that an honest rounding predicts is taken away first."""
        error = self.trial.even(account.rest)
        draws = [self.trial.even(like.error) for like in account.likenesses if like.shown]
        draws = [draw for draw in draws if draw.any()]
        if draws:
            products = np.array([[dot(a, b) for b in (*draws, error)] for a in draws])
            shares = np.linalg.lstsq(products[:, :-1], products[:, -1])[0].clip(0, 1)
            error = error - sum(np.float32(s) * d for s, d in zip(shares, draws, strict=True))

        def direction(variant: Variant) -> Floats | None:
            effect = self.trial.effect(variant)
            return self.trial.even(effect) if effect else None

        others = [
            like.error for like in account.likenesses if like.rounding.common and not like.shown
        ]
        noise = [self.trial.even(draw) for draw in (*self.trial.probes, *others)]
        return Search(error, direction, self.lens.freedom, noise)

    def _without(self, account: Account, test: Test) -> Account:
        less = self._honestly((*account.bugs, test), account.rest - self._effect(test))
        if not less.fit and (noise := self.trial.noise_beside(test.variant)):
            like = self.ladder.beside(less.rest, noise)
            if like.fits or (like.sized and test.explained > SUBSTANTIAL):
                return replace(less, likenesses=[less.likenesses[0], like], fit=like)
        return less

    def _blame(self, search: Search, plain: Account, rare: bool = False) -> Account | None:
        """A bug is named if what it leaves is honest, or slight, or is one more bug."""
        if (first := search.best) is None:
            return None
        one = self._without(plain, first)
        if one.fit and one.fit.rounding is FLOAT32:
            return one
        if first.explained > SUBSTANTIAL or one.fit:
            others = [fault for fault in self.case.faults if fault is not first.fault]
            again = self._search(one)
            again.try_subtle(others, self.scene)
            if not one.fit and not first.overwhelms:
                again.try_all(others, self.scene)
            if (second := again.best) and second.explained > SUBSTANTIAL:
                return self._without(one, second)
        if one.fit or first.overwhelms:
            return one
        one = self._honestly(one.bugs, one.rest, rare)
        return one if is_settled(one.likenesses) else None

    def hypotheses(self, account: Account) -> tuple[Hypothesis, ...]:
        def status(test: Test) -> Status:
            if test in account.bugs:
                return "found"
            # Beside a named bug, another that points the same way is ruled out by explaining less.
            beaten = any(test.significant or test.fault is bug.fault for bug in account.bugs)
            return "ruled-out" if test.excluded or beaten or account.clears(test) else "open"

        found = []
        for test in {test.variant: test for test in (*self.tests, *account.bugs)}.values():
            size = self.lens.size(self._effect(test))
            numbers = size, test.slope, test.uncertainty, test.explained
            found.append(Hypothesis(test.fault.cause, test.variant.words, *numbers, status(test)))
        return tuple(sorted(found, key=lambda h: (h.status != "found", -h.explained)))

    def _effect(self, test: Test) -> Error:
        effect = self.trial.effect(test.variant)
        assert effect is not None
        return effect
