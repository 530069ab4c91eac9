"""Decides which guesses a decoding step checks: those that give the most tokens a second.

A guess stands only if it is the token that the model chooses there, from the very logits that a
step of its own would give. So nothing here, the clock included, can change a bit.
"""

from collections.abc import Mapping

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
# A draft model that has lost time rests until that is this share of the time since.
TOLERATED_LOSS = 0.02
MOST_CREDIT = 8  # The plain steps' worth of its gains that may pay for later losses.
LEAST_HORIZON = 32  # A text is taken to go on for as long as it has so far, or for this many.

Guesses = Mapping[Request, list[int]]


class Speculator:
    def __init__(self, is_recurrent: bool, draft: Draft | None = None, device: str = "cpu") -> None:
        self.draft, self.costs = draft, Costs(device)
        self.guessed = self.accepted = 0
        self._is_recurrent = is_recurrent
        self._repeats: dict[Request, Repeats] = {}
        self._has_drafted = False  # In this step.
        self._debt = 0.0  # Seconds that the draft model has lost.
        self._prefill = 1e9  # The model's least seconds for a token of a prompt.

    def guesses(self, requests: list[Request], most_rows: int) -> Guesses:
        """For a step in which each of these feeds one token."""
        count, self._has_drafted = len(requests), False
        if count not in self.costs.measured:
            return {}
        limits = {request: limit for request in requests if (limit := _limit(request))}
        offers: list[tuple[float, Request]] = []
        for request, limit in limits.items():
            repeats = self._repeats.get(request) or self._repeats.setdefault(request, Repeats())
            if repeats.follow(request.tokens) >= LEAST_CHANCE:
                offers += [(x, request) for x in repeats.chances(min(limit, MOST_REPEATED))]
        if not offers and not (self.draft and limits):
            return {}

        best, taken, drafted = LEAST_GAIN * count / self.costs.of(count), 0, 0
        offers.sort(key=lambda offer: offer[0], reverse=True)
        for more in sorted({min(rows, most_rows, count + len(offers)) - count for rows in ROWS}):
            if more > 0 and (rate := self._rate(count, [x for x, _ in offers[:more]])) > best:
                best, taken = rate, more
        for length in DRAFTED if self.draft else ():
            fits = count + length * len(limits) <= min(most_rows, ROWS[-1])
            if fits and (rate := self._draft_rate(count, limits, length)) > best:
                best, drafted = rate, length

        if self.draft and drafted:
            self._has_drafted = True
            guesses = self.draft.guesses(list(limits), drafted)
            return {request: ids[: limits[request]] for request, ids in guesses.items()}
        chosen = [request for _, request in offers[:taken]]
        return {
            r: self._repeats[r].guesses(r.tokens, chosen.count(r)) for r in dict.fromkeys(chosen)
        }

    def would_guess(self, requests: list[Request], most_rows: int) -> bool:
        """Whether the next step had better wait for its guesses, going by the tokens so far."""
        return bool(self.draft or self.guesses(requests, most_rows))

    def judge(self, request: Request, guessed: int, right: int) -> None:
        self.guessed, self.accepted = self.guessed + guessed, self.accepted + right
        if self.draft and self._has_drafted:
            self.draft.judge(request, guessed, right)

    def note_step(
        self, sequences: int, rows: int, tokens: int, guessing: float, checking: float
    ) -> None:
        """A step of `rows` gave `tokens`, after so many seconds of each kind of work."""
        if self._has_drafted:
            plain = self.costs.of(sequences)
            lost = guessing + checking - plain * tokens / sequences
            self._debt = max(self._debt + lost, -MOST_CREDIT * plain)
        elif self._debt > 0:
            self._debt -= TOLERATED_LOSS * checking
        self.costs.note(rows, checking)

    def note_prefill(self, tokens: int, seconds: float) -> None:
        self._prefill = min(self._prefill, seconds / tokens)

    def forget(self, request: Request) -> None:
        self._repeats.pop(request, None)
        if self.draft:
            self.draft.forget(request)

    def _rate(self, count: int, chances: list[float], guessing: float = 0) -> float:
        """The tokens a second to expect of `count` sequences, with guesses of these chances."""
        seconds = guessing + self.costs.of(count + len(chances))
        if self._is_recurrent:  # After a wrong guess, the next step feeds the right ones again.
            again = self.costs.of(count + 1 + len(chances) // 2) - self.costs.of(count)
            seconds += (1 - min(chances)) * max(again, 0)
        return (count + sum(chances)) / seconds

    def _draft_rate(self, count: int, limits: Mapping[Request, int], length: int) -> float:
        draft, chances, reading = self.draft, list[float](), 0.0
        assert draft
        own = draft.costs if draft.costs.measured else None
        step = own.of(len(limits)) if own else draft.share * self.costs.of(len(limits))
        for request, limit in limits.items():
            chance = max(draft.chance(request), FIRST_CHANCE * (self._debt <= 0))
            chances += (
                own_chances := [chance**ahead for ahead in range(1, min(length, limit) + 1)]
            )
            # What it has to read first is spread over the tokens that should still come.
            unread = draft.unread(request) - 1
            seconds = min(self.costs.of(1 + unread) - self.costs.of(1), self._prefill * unread)
            generated = len(request.tokens) - len(request.job.prompt)
            horizon = min(limit + 1, max(generated, LEAST_HORIZON))
            reading += draft.share * max(seconds, 0) * (1 + sum(own_chances)) / horizon
        return self._rate(count, chances, length * step + reading)


def _limit(request: Request) -> int:
    """The most guesses that it has use for."""
    job = request.job
    generated = len(request.tokens) - len(job.prompt)
    return job.max_tokens - generated - 1 if job.speculates and generated > PLAIN_STEPS else 0
