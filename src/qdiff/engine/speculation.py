"""Decides which guesses a decoding step checks: those that give the most tokens a second.

A guess stands only if it is the token that the model chooses there, from the very logits that a
step of its own would give. So nothing here, the clock included, can change a bit.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from qdiff.engine.costs import Costs
from qdiff.engine.draft import FIRST_CHANCE, Draft
from qdiff.engine.repeats import Repeats
from qdiff.engine.requests import Request

MOST_SEQUENCES = 8  # With more, a step has no idle arithmetic to spend on guesses.
ROWS = (2, 4, 8, 16, 24, 32)  # The sizes of step that repeats fill: those that kernels are best at.
MOST_REPEATED = 15
DRAFTED = (1, 2, 3, 5, 7)
LEAST_CHANCE = 0.35  # Under this a repeat is not worth the time that it takes to weigh.
LEAST_GAIN = 1.1  # Over a plain step. It covers the errors of the estimates.
PLAIN_STEPS = 2  # Each request starts with these, which time a plain step at its depth.
HOPED_CHANCE = 0.85  # Of a good draft model. CUDA's costs would rule out a trial at FIRST_CHANCE.
# A draft model that has lost time rests until that is this share of the time since.
TOLERATED_LOSS = 0.02
MOST_CREDIT = 8  # The plain steps' worth of its gains that may pay for later losses.
PAUSE = 0.02  # Seconds until a draft model that would not pay is weighed again, which takes 0.1 ms.
LEAST_HORIZON = 32  # A text is taken to go on for as long as it has so far, or for this many.

Guesses = Mapping[Request, list[int]]
Counts = Mapping[Request, int]


class _Plan(NamedTuple):
    """Guesses for one step, with the tokens and the seconds to expect of it."""

    tokens: float
    seconds: float
    counts: Counts  # The most for each request.
    drafted: int = 0  # The draft model's steps, or 0 for repeats.

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


class Speculator:
    def __init__(self, is_recurrent: bool, draft: Draft | None = None, device: str = "cpu") -> None:
        self.draft, self.costs = draft, Costs(device)
        self.guessed = self.accepted = 0
        self._is_recurrent = is_recurrent
        self._repeats: dict[Request, Repeats] = {}
        self._drafting: _Plan | None = None  # This step's, if the draft model guesses in it.
        self._debt = 0.0  # Seconds that the draft model has lost.
        self._pause = 0.0  # What is left of PAUSE.
        self._prefill = 1e9  # The model's least seconds for a token of a prompt.

    def guesses(self, requests: list[Request], most_rows: int) -> Guesses:
        """For a step in which each of these feeds one token."""
        plan = self._plan(requests, most_rows)
        self._drafting = plan if plan and plan.drafted else None
        if not plan:
            return {}
        if self.draft and plan.drafted:
            guesses = self.draft.guesses(list(plan.counts), plan.drafted)
            return {request: ids[: plan.counts[request]] for request, ids in guesses.items()}
        return {r: self._repeats[r].guesses(r.tokens, count) for r, count in plan.counts.items()}

    def would_guess(self, requests: list[Request], most_rows: int) -> bool:
        """Whether the next step had better wait for its guesses, going by the tokens so far."""
        return self._plan(requests, most_rows) is not None

    def judge(self, request: Request, guessed: int, right: int) -> None:
        self.guessed, self.accepted = self.guessed + guessed, self.accepted + right
        if self.draft and self._drafting:
            self.draft.judge(request, guessed, right)

    def note_step(
        self, sequences: int, rows: int, tokens: int, guessing: float, checking: float
    ) -> None:
        """A step of `rows` gave `tokens`, after so many seconds of each kind of work."""
        if plan := self._drafting:
            plain, seconds = self.costs.of(sequences), guessing + checking
            if rows not in self.costs.measured:  # A GPU's planning is not the draft's loss.
                seconds = min(seconds, plan.seconds)
            lost = seconds - plain * tokens / sequences
            self._debt = max(self._debt + lost, -MOST_CREDIT * plain)
            self._drafting = None  # A step that starts early comes here without `guesses`.
        elif self._debt > 0:
            self._debt -= TOLERATED_LOSS * checking
        self._pause = max(self._pause - checking, 0)
        self.costs.note(rows, checking)

    def note_prefill(self, tokens: int, seconds: float) -> None:
        self._prefill = min(self._prefill, seconds / tokens)

    def forget(self, request: Request) -> None:
        self._repeats.pop(request, None)
        if self.draft:
            self.draft.forget(request)

    def _plan(self, requests: list[Request], most_rows: int) -> _Plan | None:
        """The best that pays. Where none does, a draft model with no debt may prove itself."""
        count, most_rows = len(requests), min(most_rows, ROWS[-1])
        limits = {request: limit for request in requests if (limit := _limit(request))}
        if count not in self.costs.measured or not limits:
            return None
        plans = self._repeating(count, limits, most_rows)
        if not self.draft or self._pause:
            return self._best(count, plans)
        for chance in (0,) if self._debt > 0 else (FIRST_CHANCE, HOPED_CHANCE):
            drafted = self._drafted(self.draft, count, limits, most_rows, chance)
            if plan := self._best(count, [*plans, *drafted]):
                return plan
        self._pause = PAUSE
        return None

    def _best(self, count: int, plans: list[_Plan]) -> _Plan | None:
        best = max(plans, key=lambda plan: plan.rate, default=None)
        return best if best and best.rate > LEAST_GAIN * count / self.costs.of(count) else None

    def _repeating(self, count: int, limits: Counts, most_rows: int) -> list[_Plan]:
        offers: list[tuple[float, Request]] = []
        for request, limit in limits.items():
            repeats = self._repeats.get(request) or self._repeats.setdefault(request, Repeats())
            if repeats.follow(request.tokens) >= LEAST_CHANCE:
                offers += [(x, request) for x in repeats.chances(min(limit, MOST_REPEATED))]
        if not offers:
            return []
        plans = []
        offers.sort(key=lambda offer: offer[0], reverse=True)
        for more in sorted({min(rows, most_rows, count + len(offers)) - count for rows in ROWS}):
            if more > 0:
                chances, chosen = zip(*offers[:more], strict=True)
                seconds = self._checking(count, chances)
                plans.append(_Plan(count + sum(chances), seconds, Counter(chosen)))
        return plans

    def _drafted(
        self, draft: Draft, count: int, limits: Counts, most_rows: int, least_chance: float
    ) -> Iterator[_Plan]:
        own = draft.costs if draft.costs.measured else None
        step = own.of(len(limits)) if own else draft.share * self.costs.of(len(limits))
        outlooks = [
            (max(draft.chance(request), least_chance), limit, self._reading(draft, request, limit))
            for request, limit in limits.items()
        ]
        for length in DRAFTED:
            if count + length * len(limits) > most_rows:
                return
            chances, seconds = list[float](), length * step
            for chance, limit, reading in outlooks:
                own_chances = [chance**ahead for ahead in range(1, min(length, limit) + 1)]
                chances += own_chances
                seconds += reading * (1 + sum(own_chances))
            seconds += self._checking(count, chances)
            yield _Plan(count + sum(chances), seconds, limits, length)

    def _reading(self, draft: Draft, request: Request, limit: int) -> float:
        """Seconds for what the draft must read first, for each token that should still come."""
        unread = draft.unread(request) - 1
        seconds = min(self.costs.of(1 + unread) - self.costs.of(1), self._prefill * unread)
        generated = len(request.tokens) - len(request.job.prompt)
        return draft.share * max(seconds, 0) / min(limit + 1, max(generated, LEAST_HORIZON))

    def _checking(self, count: int, chances: Sequence[float]) -> float:
        """The seconds to expect of a step of `count` sequences, with guesses of these chances."""
        seconds = self.costs.of(count + len(chances))
        if self._is_recurrent:  # After a wrong guess, the next step feeds the right ones again.
            again = self.costs.of(count + 1 + len(chances) // 2) - self.costs.of(count)
            seconds += (1 - min(chances)) * max(again, 0)
        return seconds


def _limit(request: Request) -> int:
    """The most guesses that it has use for."""
    job = request.job
    generated = len(request.tokens) - len(job.prompt)
    return job.max_tokens - generated - 1 if job.speculates and generated > PLAIN_STEPS else 0
