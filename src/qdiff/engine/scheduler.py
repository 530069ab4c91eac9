"""Decides what goes into each step of a model: continuous batching over a paged KV cache.

It has no thread of its own. Whoever waits for a token runs the next step, for everyone.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from qdiff.arrays import Floats
from qdiff.backends.drawing import NO_TOKEN
from qdiff.engine import steps
from qdiff.engine.cache import KvCache
from qdiff.engine.lock import FairLock
from qdiff.engine.requests import Choice, Job, Request
from qdiff.engine.runner import Feed, Runner
from qdiff.engine.speculation import MOST_SEQUENCES, Speculator
from qdiff.engine.steps import Row, Underway
from qdiff.errors import QdiffError
from qdiff.graph import PAGE
from qdiff.host import default_floats
from qdiff.numerics.exact import NOT_FINITE

UNBOUNDED = 1 << 62


class Scheduler:
    """Requests run in the order of their arrival. When pages run out, the newest make way.

    Under `exact` nothing here can change a bit. Other numerics round by the size of a call, so
    there a step takes the whole prompts of one submission, and no pages are shared.
    """

    def __init__(self, runner: Runner, cache: KvCache, lock: FairLock) -> None:
        self.runner, self.cache, self.lock = runner, cache, lock
        self._is_exact = runner.setup.is_exact
        self.step_tokens = runner.backend.step_tokens if self._is_exact else UNBOUNDED
        self.slots = self.step_tokens // 2  # The most requests in a step.
        self.speculator: Speculator | None = None  # Only under `exact`.
        self.requests: list[Request] = []
        self.steps = self.preemptions = 0
        self._arrivals: deque[list[Request]] = deque()
        self._underway: Underway | None = None  # A step that started before the last one ended.

    def submit(
        self, jobs: Iterable[Job], ahead: int = 1, notify: Callable[[], None] | None = None
    ) -> list[Request]:
        """Queue jobs, from any thread. `notify` is called, inside a step, when one has news."""
        group, requests = object(), []
        for job in jobs:
            sequence = job.sequence or self.cache.new_sequence(shares=self._is_exact)
            requests.append(Request(job, sequence, list(job.prompt), group, ahead, notify))
            requests[-1].done = not job.max_tokens
        self._arrivals.append(requests)
        return requests

    def follow(self, requests: Sequence[Request]) -> Iterator[tuple[int, Choice]]:
        """Run steps until these are done, and yield their choices. Leaving early cancels them."""
        waiting = dict(enumerate(requests))
        try:
            while waiting:
                with self.lock:
                    if not any(request.choices or request.done for request in waiting.values()):
                        self._step()
                for index, request in list(waiting.items()):
                    if request.done:
                        del waiting[index]
                    for choice in request.take():
                        yield index, choice
        finally:
            for request in waiting.values():
                request.cancel()

    def step(self) -> bool:
        """Run one step, and return whether any request could go on."""
        with self.lock:
            return self._step()

    def make_room(self) -> bool:
        """For a session that holds the lock: preempt the newest request, if there is one."""
        self._update()
        self._underway = None
        return self._preempt(self.requests)

    def _step(self) -> bool:
        self._update()
        underway, self._underway = self._underway, None
        if underway and not all(request.done for request in underway.feeds):
            self.steps += 1
            with default_floats():
                self._run(underway.feeds, underway)
            if self.speculator and (count := len(underway.feeds)) <= MOST_SEQUENCES:
                seconds = time.perf_counter() - underway.began
                self.speculator.note_step(count, count, count, 0, seconds)
            return True
        ready = [request for request in self.requests if not request.is_paused]
        if not ready:
            return False
        self.steps += 1
        most = min(self.slots, self.step_tokens)
        if feeds := next(filter(None, (self._fill(x[:most]) for x in self._turns(ready))), None):
            with default_floats():
                if self.speculator and len(feeds) <= MOST_SEQUENCES:
                    self._speculate(feeds, self.speculator)
                else:
                    self._run(feeds)
        else:  # The oldest found no room, with all the others out of its way.
            self._end(ready[0], self.cache.too_long(ready[0].sequence, len(ready[0].tokens)))
        return True

    def _turns(self, ready: list[Request]) -> Iterator[list[Request]]:
        """The requests that may share a step. Those that find no room leave it to the next."""
        if self._is_exact:
            yield ready
            return
        for group in dict.fromkeys(x.group for x in sorted(ready, key=lambda x: x.turn)):
            yield [request for request in ready if request.group is group]

    def _update(self) -> None:
        while self._arrivals:
            self.requests += self._arrivals.popleft()
        for request in self.requests:
            if request.cancelled and not request.done:
                self._end(request)
        self.requests = [request for request in self.requests if not request.done]
        self.cache.collect()

    def _fill(self, ready: list[Request]) -> dict[Request, Feed]:
        """A token for each request that decodes, and chunks of prompts in the room that is left."""
        feeds: dict[Request, Feed] = {}
        decoding = {request for request in ready if request.is_decoding}
        room, admits = self.step_tokens - len(decoding), True
        for request in ready:
            room += request in decoding
            if room < 1 or not (admits or request.sequence.cache.pages):
                continue
            if feed := self._feed(request, room, feeds):
                feeds[request], room = feed, room - len(feed.ids)
            elif not feeds:
                break
            else:  # It waits for older ones to end, and no newer one may start before it.
                admits = False
        return feeds

    def _feed(self, request: Request, room: int, chosen: dict[Request, Feed]) -> Feed | None:
        tokens, sequence = request.tokens, request.sequence
        while (start := self.cache.prepare(sequence, tokens, len(tokens) - 1)) is None:
            place = self.requests.index(request)
            paused = [other for other in self.requests[:place] if other.is_paused]
            others = [*self.requests[place + 1 :], *paused]
            if not self._preempt([other for other in others if other not in chosen]):
                return None
        end = min(len(tokens), start + room)
        if start < self._snapshot_at(request) < end:
            end = self._snapshot_at(request)
        return Feed(sequence.cache, start, tokens[start:end], int(end == len(tokens)))

    def _snapshot_at(self, request: Request) -> int:
        """The next turn of a chat starts with this prompt, but perhaps not with its last token."""
        keeps = self.cache.is_recurrent and self._is_exact
        return (len(request.job.prompt) - 1) // PAGE * PAGE if keeps else 0

    def _preempt(self, requests: Sequence[Request]) -> bool:
        """The last one that holds pages gives them up, and will find or compute them again."""
        for request in reversed(requests):
            if request.sequence.cache.pages and not request.job.sequence:
                self.cache.cut(request.sequence, 0)
                self.preemptions += 1
                return True
        return False

    def _speculate(self, feeds: dict[Request, Feed], speculator: Speculator) -> None:
        """Run a step, with the guesses that should pay if it only decodes, and time it."""
        began = time.perf_counter()
        if not all(len(feed.ids) == feed.wanted for feed in feeds.values()):
            self._run(feeds)
            tokens = sum(len(feed.ids) for feed in feeds.values())
            return speculator.note_prefill(tokens, time.perf_counter() - began)
        guesses = speculator.guesses(list(feeds), self.step_tokens)
        guessed, rows, accepted = time.perf_counter(), len(feeds), speculator.accepted
        for request, ids in guesses.items():
            feed = feeds[request]
            count = feed.start + 1 + len(ids) - len(request.sequence.tokens)
            if self.cache.start_trial(request.sequence, count):
                feeds[request] = Feed(feed.cache, feed.start, [*feed.ids, *ids], 1 + len(ids))
                rows += len(ids)
        self._run(feeds)
        tokens = len(feeds) + speculator.accepted - accepted
        speculator.note_step(
            len(feeds), rows, tokens, guessed - began, time.perf_counter() - guessed
        )

    def _run(self, feeds: dict[Request, Feed], underway: Underway | None = None) -> None:
        following = None
        try:
            if underway := underway or steps.start(self.runner, feeds):
                if next_feeds := self._next_feeds(feeds):
                    following = underway.followed_by(self.runner, next_feeds)
                rows = iter(underway.rows())
            else:
                rows = iter(steps.run(self.runner, feeds))
        except BaseException as error:
            for request, feed in feeds.items():
                if feed.wanted > 1:
                    start = feed.start
                    self.cache.end_trial(request.sequence, request.tokens, start, start, False)
            if not isinstance(error, Exception):
                raise
            # A step fails as a whole. Run alone, and with no guesses, each request shows whether
            # it was the cause.
            for request, feed in feeds.items():
                if request.done:
                    continue
                if len(feeds) == 1 and feed.wanted < 2:
                    self._end(request, error)
                elif again := self._feed(request, len(feed.ids), feeds):
                    self._run({request: again})
            return
        ahead = following.feeds if following else {}
        for request, feed in feeds.items():
            if request.done:  # It ended while this step was under way.
                next(rows)
                continue
            if feed.wanted > 1:
                self._check(request, feed, list(islice(rows, feed.wanted)))
                continue
            end = feed.start + len(feed.ids)
            self.cache.commit(request.sequence, request.tokens, end, request in ahead)
            request.computed, request.turn = request.computed + len(feed.ids), self.steps
            if end == self._snapshot_at(request):
                self.cache.snapshot(request.sequence)
            if feed.wanted and self._choose(request, *next(rows)):
                self._end(request, request.error)
        self._underway = following

    def _next_feeds(self, feeds: dict[Request, Feed]) -> dict[Request, Feed]:
        """Those of the step after this one, but for their ids, if it would only decode again."""
        following: dict[Request, Feed] = {}
        for request in self.requests:
            job, length = request.job, len(request.tokens)
            if request not in feeds:
                if not request.is_paused and len(following) < self.slots:
                    return {}
            elif length + 1 < len(job.prompt) + job.max_tokens:
                # A session's recurrent state could not come back from beyond its text's end.
                is_kept = job.sequence and self.cache.is_recurrent
                if is_kept or len(request.choices) + 1 >= request.ahead:
                    return {}
                following[request] = Feed(request.sequence.cache, length, [0], 1)
        if self._arrivals or not following:
            return {}
        speculator = self.speculator if len(following) <= MOST_SEQUENCES else None
        if speculator and speculator.would_guess(list(following), self.step_tokens):
            return {}
        fits = all(self.cache.extend(r.sequence, len(r.tokens) + 1) for r in following)
        return following if fits else {}

    def _check(self, request: Request, feed: Feed, rows: list[Row]) -> None:
        """A guess that is the token chosen has the next row ready. The first wrong one ends it."""
        right = 0
        while not (is_over := self._choose(request, *rows[right])) and right + 1 < len(rows):
            if request.tokens[-1] != feed.ids[right + 1]:
                break
            right += 1
        end, is_whole = feed.start + 1 + right, right + 1 == len(rows)
        self.cache.end_trial(request.sequence, request.tokens, feed.start, end, is_whole)
        request.computed, request.turn = request.computed + 1 + right, self.steps
        assert self.speculator
        self.speculator.judge(request, len(rows) - 1, right)
        if is_over:
            self._end(request, request.error)

    def _choose(
        self, request: Request, token: int, logits: Floats | None, hash: bytes | None
    ) -> bool:
        """Give it its next token, or an error. Returns whether it is over."""
        job = request.job
        if token == NO_TOKEN and self._is_exact:
            request.error = QdiffError(NOT_FINITE)
            return True
        if logits is not None and (token == NO_TOKEN or not job.sampling):
            try:
                token = job.choose(logits, request.tokens)
            except Exception as error:
                request.error = error
                return True
        request.tokens.append(token)
        stops = token in job.stop_ids
        is_last = stops or len(request.tokens) == len(job.prompt) + job.max_tokens
        request.choices.append(
            Choice(token, logits if job.keeps_logits else None, hash, stops, is_last)
        )
        if request.notify and not is_last:
            request.notify()
        return is_last

    def _end(self, request: Request, error: Exception | None = None) -> None:
        if not request.job.sequence:
            self.cache.cut(request.sequence, 0)
        if self.speculator:
            self.speculator.forget(request)
        request.error, request.done = error, True
        if request.notify:
            request.notify()
