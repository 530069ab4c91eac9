"""Speculation that does not depend on the real clock."""

from types import SimpleNamespace

from qdiff.engine import draft, scheduler
from qdiff.engine.speculation import Speculator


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


class Clock:
    """Time passes only in the steps of the runners that are given a price."""

    def __init__(self, monkeypatch):
        self.now, self._patch = 0.0, monkeypatch
        for module in scheduler, draft:
            monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: self.now))

    def charge(self, runner, step, row):
        """A step takes `step`, and each row after its first `row` more."""
        draw = runner.draw

        def charged(feeds, *arguments, **keywords):
            self.now += step + row * (sum(len(feed.ids) for feed in feeds) - 1)
            return draw(feeds, *arguments, **keywords)

        self._patch.setattr(runner, "draw", charged)
