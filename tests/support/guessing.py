"""Speculation that does not depend on the real clock."""

from collections import Counter
from functools import partial
from types import SimpleNamespace

from qdiff.backends.drawing import draw_on_host
from qdiff.engine import draft, scheduler, steps
from qdiff.engine.speculation import Speculator


def start_on_cpu(program, inputs, segments, draws, hashed, late):
    """A GPU's `start`. As its queue does, this runs the steps in the order of their starts."""
    if (replaced := late() if late else {}) is None:
        return None
    drawn = draw_on_host(program.run(inputs | replaced, segments)["logits"], draws, hashed)
    return SimpleNamespace(tokens=lambda: drawn.tokens, hashes=lambda: drawn.hashes)


def early_starts(monkeypatch):
    """The sizes of the steps that started early."""
    sizes, followed_by = [], steps.Underway.followed_by

    def noted(self, runner, feeds):
        following = followed_by(self, runner, feeds)
        sizes.extend([len(feeds)] * bool(following))
        return following

    monkeypatch.setattr(steps.Underway, "followed_by", noted)
    return sizes


class Oracle(Speculator):
    """Guesses at random lengths from known texts, with some tokens wrong, whatever it costs."""

    def __init__(self, model, rng, texts, wrong=0.2):
        super().__init__(model.scheduler.cache.is_recurrent)
        self.rng, self.texts, self.wrong = rng, texts, wrong
        model.scheduler.speculator = self

    def guesses(self, requests, most_rows):
        guesses = {}
        for request in requests:
            rest = self.texts(request)[len(request.tokens) : -1][: self.rng.integers(9)]
            if rest:
                guesses[request] = [int(x ^ (self.rng.random() < self.wrong)) for x in rest]
        return guesses

    def would_guess(self, requests, most_rows):
        return bool(self.guesses(requests, most_rows))


class Clock:
    """Time passes only in the steps of the runners that are given a price."""

    def __init__(self, monkeypatch):
        self.now, self._patch = 0.0, monkeypatch
        for module in scheduler, steps, draft:
            monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: self.now))

    def charge(self, runner, step, row, planning=0, leap=0):
        """A step takes `step`, each further row `row`, and a size's first two uses `planning`.

        Any step of several rows also takes `leap`.
        """
        uses = Counter()

        def price(feeds):
            rows = sum(len(feed.ids) for feed in feeds)
            uses[rows] += 1
            return step + row * (rows - 1) + leap * (rows > 1) + planning * (uses[rows] <= 2)

        def drawn(draw, feeds, *arguments, **keywords):
            self.now += price(feeds)
            return draw(feeds, *arguments, **keywords)

        def started(start, feeds, *arguments):
            if not (flight := start(feeds, *arguments)):
                return None
            end = self.now + price(feeds)

            def tokens():
                self.now = max(self.now, end)
                return flight.tokens()

            return SimpleNamespace(tokens=tokens, hashes=flight.hashes)

        self._patch.setattr(runner, "draw", partial(drawn, runner.draw))
        self._patch.setattr(runner, "start", partial(started, runner.start))
