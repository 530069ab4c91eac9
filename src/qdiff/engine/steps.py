"""From a step's feeds to its tokens. On a GPU, the next step can start as soon as they exist."""

import time
from dataclasses import dataclass, field

from qdiff.arrays import Floats
from qdiff.backends.drawing import NO_TOKEN, Drawn, Flight
from qdiff.engine.requests import Request
from qdiff.engine.runner import Feed, Runner
from qdiff.numerics.sampling import Draw

Feeds = dict[Request, Feed]
Row = tuple[int, Floats | None, bytes | None]  # A drawn token, its logits and their hash.


@dataclass(frozen=True)
class Underway:
    """A step that gives each of its requests one token. To drop it only wastes it."""

    feeds: Feeds
    flight: Flight
    began: float = field(default_factory=lambda: time.perf_counter())

    def rows(self) -> list[Row]:
        tokens, hashes = self.flight.tokens(), self.flight.hashes()
        return [(token, None, hashes[i] if hashes else None) for i, token in enumerate(tokens)]

    def followed_by(self, runner: Runner, feeds: Feeds) -> "Underway | None":
        """Start a step of some of these requests, each with the token that this one gives it.

        All else is made ready meanwhile. It need not start if every text ends here.
        """
        rows = {request: row for row, request in enumerate(self.feeds)}
        picks = [rows[request] for request in feeds]

        def ids() -> list[int] | None:
            tokens = self.flight.tokens()
            picked = [tokens[row] for row in picks]
            goes_on = any(x not in r.job.stop_ids for x, r in zip(picked, feeds, strict=True))
            return picked if goes_on else None

        flight = runner.start(list(feeds.values()), _draws(feeds), _is_hashed(feeds), ids)
        return Underway(feeds, flight) if flight else None


def start(runner: Runner, feeds: Feeds) -> Underway | None:
    """The step, if the device can run it with nothing but its tokens and hashes to give back."""
    if runner.can_start and all(
        feed.wanted == 1 and request.job.sampling and not request.job.keeps_logits
        for request, feed in feeds.items()
    ):
        flight = runner.start(list(feeds.values()), _draws(feeds), _is_hashed(feeds))
        return Underway(feeds, flight) if flight else None
    return None


def run(runner: Runner, feeds: Feeds) -> list[Row]:
    """Any step, to its end."""
    jobs = (request.job for request, feed in feeds.items() for _ in range(feed.wanted))

    def row(drawn: Drawn, index: int) -> Row:
        job, token = next(jobs), drawn.tokens[index]
        fetches = job.keeps_logits or not job.sampling or token == NO_TOKEN
        logits = drawn.logits(index) if fetches else None
        return token, logits, drawn.hashes[index] if drawn.hashes else None

    parts = runner.draw(list(feeds.values()), _draws(feeds), _is_hashed(feeds))
    return [row(drawn, index) for drawn in parts for index in range(len(drawn.tokens))]


def _draws(feeds: Feeds) -> list[Draw]:
    return [
        sampling.draw(feed.start + len(feed.ids) + back) if sampling else Draw()
        for request, feed in feeds.items()
        for sampling in [request.job.sampling]
        for back in range(1 - feed.wanted, 1)
    ]


def _is_hashed(feeds: Feeds) -> bool:
    return any(request.job.hashed for request in feeds)
