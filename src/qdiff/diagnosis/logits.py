"""Judges a run's logits: its error against each honest rounding's, then against each bug's."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from qdiff.arrays import Floats
from qdiff.diagnosis import sampler, wording
from qdiff.diagnosis.case import Case
from qdiff.diagnosis.faults import Scene, Variant
from qdiff.diagnosis.lens import Error
from qdiff.diagnosis.observation import Observation
from qdiff.diagnosis.results import Diagnosis, Hypothesis, Spread
from qdiff.diagnosis.roundings import EIGHT_BIT, EXACT, FLOAT32
from qdiff.diagnosis.search import OVERWHELMING, Search, Test, dot
from qdiff.diagnosis.spread import HINTED, Ladder, Likeness, best_fit, is_settled, onset
from qdiff.diagnosis.text import choices, margin_noise

SUBSTANTIAL = 0.5  # The share of the squared error that a bug must explain if more is left over.


@dataclass(frozen=True)
class Account:
    """An error as the sum of some bugs and one honest rounding."""

    bugs: tuple[Test, ...]
    rest: Error
    likenesses: list[Likeness]  # Of `rest`.
    fit: Likeness | None


class Inquiry:
    def __init__(self, case: Case, seen: Observation) -> None:
        self.case, self.seen, self.trial, self.lens = case, seen, seen.trial, seen.lens
        self.ladder = Ladder(self.trial, case.roundings, case.calls, seen.storage)
        self.tests: list[Test] = []

    @cached_property
    def scene(self) -> Scene:
        row = onset(np.linalg.norm(self.trial.even(self.seen.error), axis=1))
        position = row and int(self.lens.positions[row])
        return Scene(self.case.model, len(self.case.run.tokens), position)

    def account(self) -> Account:
        """The simplest account of the error. Each step is taken only if the last one failed."""
        plain = self._honestly((), self.seen.error)
        if plain.fit and plain.fit.rounding is FLOAT32 and not self.ladder.stored_as:
            return plain
        search = self._search(plain)
        search.try_subtle(self.case.faults, self.scene)
        for fault in {t.fault: None for t in search.tests if t.significant}:
            if not search.best or search.best.explained < OVERWHELMING:
                search.pursue(fault, self.scene)
        found = self._blame(search, plain)
        if not found and not is_settled(plain.likenesses):
            # The order only saves time: no rare rounding is many times the largest common one.
            is_gross = all(like.ratio > 6 for like in plain.likenesses)
            if not is_gross:
                plain = self._honestly((), self.seen.error, rare=True)
            if not is_settled(plain.likenesses):
                search.try_all(self.case.faults, self.scene)
                found = self._blame(search, plain)
            if not found and is_gross:
                plain = self._honestly((), self.seen.error, rare=True)
            if not found and is_settled(plain.likenesses):
                search = self._search(plain)
                search.try_subtle(self.case.faults, self.scene)
        self.tests += search.tests
        return found or plain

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
            return effect and self.trial.even(effect)

        others = [
            like.error for like in account.likenesses if like.rounding.common and not like.shown
        ]
        noise = [self.trial.even(draw) for draw in (*self.trial.probes, *others)]
        return Search(error, direction, self.lens.freedom, noise)

    def _without(self, account: Account, test: Test) -> Account:
        effect = self.trial.effect(test.variant)
        assert effect is not None
        less = self._honestly((*account.bugs, test), account.rest - effect)
        if not less.fit and (noise := self.trial.noise_beside(test.variant)):
            like = self.ladder.beside(less.rest, noise)
            if like.fits or (like.sized and test.explained > SUBSTANTIAL):
                return replace(less, likenesses=[less.likenesses[0], like], fit=like)
        return less

    def _blame(self, search: Search, plain: Account) -> Account | None:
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
                self.tests.append(second)
                return self._without(one, second)
        if one.fit or first.overwhelms:
            return one
        rare = self._honestly(one.bugs, one.rest, rare=True)
        return rare if is_settled(rare.likenesses) else None

    def hypotheses(self, account: Account) -> tuple[Hypothesis, ...]:
        found = []
        blamed = {test.fault for test in account.bugs}
        for test in {t.variant: t for t in (*self.tests[::-1], *account.bugs)}.values():
            effect = self.trial.effect(test.variant)
            assert effect is not None
            # Beside a named bug, another that points the same way is ruled out by explaining less.
            beaten = test.fault in blamed or (account.bugs and test.significant)
            status = "ruled-out" if test.excluded or beaten else "open"
            found.append(
                Hypothesis(
                    test.fault.cause,
                    test.variant.words,
                    self.lens.size(effect),
                    test.slope,
                    test.uncertainty,
                    test.explained,
                    "found" if test in account.bugs else status,  # type: ignore[arg-type]
                )
            )
        return tuple(sorted(found, key=lambda h: (h.status != "found", -h.explained)))


def measure(case: Case, seen: Observation, like: Likeness | None = None) -> Diagnosis:
    """The run's distance and each token's margin, with no verdict yet."""
    is_float32 = like is not None and like.rounding is FLOAT32 and like.size < 1e-3
    error, largest = seen.distance(seen.truth.reference if is_float32 else seen.truth.logits)
    noise = like.error if like else seen.trial.honest(EIGHT_BIT, case.calls) or seen.error
    picks = seen.true_picks()
    chosen = choices(picks, margin_noise(seen.trial, noise)[: len(picks.ids)])
    return Diagnosis(
        "inconclusive", (), "", seen.basis, error=error, max_error=largest, choices=chosen
    )


def judge_logits(case: Case, seen: Observation) -> Diagnosis:
    inquiry = Inquiry(case, seen)
    account = inquiry.account()
    spreads = tuple(
        Spread(
            like.rounding.name,
            like.rounding.causes,
            like.size,
            like.correlation,
            like is account.fit,
        )
        for like in account.likenesses
    )
    found = measure(case, seen, account.fit)
    found = replace(found, spreads=spreads, hypotheses=inquiry.hypotheses(account))
    evidence = [wording.distance(found, seen)]
    if stored := inquiry.ladder.stored_as:
        evidence.append(f"The values are stored in {stored.name}. That error is counted as honest.")
    evidence += [wording.test(test, seen) for test in account.bugs]
    doubts = tuple(wording.doubt(h) for h in found.hypotheses if h.status == "open")
    found = replace(found, not_ruled_out=doubts)

    if account.bugs:
        evidence.append(wording.rest(account.fit, seen.lens.size(account.rest)))
        return replace(
            found,
            verdict="bug",
            causes=tuple(test.fault.cause for test in account.bugs),
            summary=f"The logits show {' and '.join(t.variant.words for t in account.bugs)}.",
            evidence=tuple(evidence),
            next_step=" ".join(test.fault.cure for test in account.bugs),
        )
    found = replace(found, evidence=tuple(evidence))
    return _strays(case, seen, account, found) or _without_bugs(case, seen, inquiry, account, found)


def _strays(case: Case, seen: Observation, account: Account, found: Diagnosis) -> Diagnosis | None:
    """A few wrong logits in a row come from the head or the sampler. The sample may miss them."""
    like = account.fit or min(account.likenesses, key=lambda x: abs(np.log(x.ratio or 1.0)))
    floors = np.maximum(seen.lens.sizes(like.error), like.size) * (1 if seen.full is None else 0.5)
    if not (strays := seen.strays(floors)):
        return None
    tokens = case.run.tokens
    position, token = strays[0]
    evidence = (
        *found.evidence,
        f"{len(strays):,} logits are far more wrong than the rest of their rows. The first is "
        f"that of id {token} after position {position}.",
    )
    found = replace(found, verdict="bug", evidence=evidence)
    repeats = np.mean([token in tokens[: position + 1] for position, token in strays[:1000]])
    if repeats > 0.9 and len(strays) > 2 and any(f.cause == sampler.CAUSE for f in case.faults):
        summary = "The logits of tokens that came earlier were changed, as by a repeat penalty."
        return replace(found, causes=(sampler.CAUSE,), summary=summary, next_step=sampler.CURE)
    if not account.fit and len(strays) > seen.lens.counts.sum() / 100:
        return None
    summary = "A few logits are far more wrong than the rest."
    return replace(found, summary=summary, next_step=wording.CHECK_THE_HEAD)


def _without_bugs(
    case: Case, seen: Observation, inquiry: Inquiry, account: Account, found: Diagnosis
) -> Diagnosis:
    def conclude(summary: str, reason: str, **fields: object) -> Diagnosis:
        return replace(found, summary=summary, evidence=(*found.evidence, reason), **fields)  # type: ignore[arg-type]

    if (fit := account.fit) is None:
        sized = [like for like in account.likenesses if like.sized]
        if nearly := next((like for like in account.likenesses if like.nearly), None):
            position = seen.lens.positions[seen.lens.sizes(account.rest).argmax()]
            summary = f"The error is that of {nearly.rounding.name}, but far larger at position {position}."
            return conclude(summary, wording.fit(nearly), next_step=wording.IN_FLOATS)
        if any(inquiry.ladder.is_thin or like.correlation > HINTED for like in sized):
            summary = "The error has an honest size, but not the pattern of an honest rounding."
            return conclude(
                summary, wording.misfit(account.likenesses), next_step=wording.more(seen)
            )
        return conclude(
            "No honest rounding gives this error, and no bug in the catalogue explains it.",
            wording.misfit(account.likenesses) + wording.where(seen, inquiry.scene.onset),
            verdict="bug",
            not_ruled_out=(*found.not_ruled_out, wording.UNKNOWN_ROUNDING),
            next_step=wording.TAPS,
        )

    name, causes, reason = fit.rounding.name, fit.rounding.causes, wording.fit(fit)
    if fit.rounding is FLOAT32 and inquiry.ladder.stored_as:
        name, causes = f"float32, saved in {inquiry.ladder.stored_as.name}", ("half-precision",)
    if fit.rounding is FLOAT32 and _equals(seen, seen.truth.reference):
        return conclude("The logits are those of `reference`.", reason, verdict="identical")
    if (
        fit.rounding is EXACT
        and fit.correlation > 0.999
        and _equals(seen, seen.truth.under(EXACT.numerics))
    ):
        return conclude(
            "The logits are those of `exact`, bit for bit.",
            reason,
            verdict="identical",
            not_ruled_out=(),
        )
    if forbidden := tuple(cause for cause in fit.rounding.causes if cause not in case.allowed):
        summary = f"The error is that of {name}, which is not among the allowed roundings."
        cure = f"Turn that rounding off, or allow {' and '.join(forbidden)}."
        return conclude(summary, reason, verdict="bug", causes=forbidden, next_step=cure)
    if suspects := [
        t for t in inquiry.tests if t.slope > max(0.5, 3.5 * t.uncertainty) and not t.excluded
    ]:
        summary = f"The error has an honest size, but leans towards {suspects[0].variant.words}."
        return conclude(summary, reason, next_step=wording.more(seen))
    if fit.rounding is FLOAT32:
        return conclude(f"The error is that of {name}.", reason, verdict="expected", causes=causes)
    return conclude(
        f"The error is that of {name}.",
        reason,
        verdict="expected",
        causes=causes,
        not_ruled_out=(*found.not_ruled_out, wording.hidden(fit)),
        next_step=wording.IF_IN_DOUBT,
    )


def _equals(seen: Observation, logits: Floats) -> bool:
    return seen.full is not None and np.array_equal(seen.full, logits.astype(seen.full.dtype))
