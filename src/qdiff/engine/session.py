"""A sequence that the caller feeds, and its share of the KV cache."""

import operator
import weakref
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from qdiff.arrays import Floats, shared_length
from qdiff.engine.requests import Request
from qdiff.engine.runner import Feed
from qdiff.engine.scheduler import Scheduler
from qdiff.errors import QdiffError, require_count


def checked_ids(ids: Iterable[int], vocabulary: int, room: int) -> list[int]:
    """`ids` as a list, if they are a prompt that this model can take."""
    try:
        tokens = [operator.index(token) for token in ids]
    except TypeError:
        raise QdiffError(
            "token ids must be a flat sequence of integers. Get them from model.tokenizer.encode."
        ) from None
    if not tokens:
        raise QdiffError("the prompt is empty. Give it at least one token.")
    if not 0 <= min(tokens) <= max(tokens) < vocabulary:
        bad = next(token for token in tokens if not 0 <= token < vocabulary)
        raise QdiffError(f"token id {bad} is out of range. Use ids from 0 to {vocabulary - 1}.")
    if len(tokens) > room:
        raise QdiffError(
            f"{len(tokens)} tokens are past the context, which has room for {room}. "
            "Shorten the prompt, or raise the context (-c)."
        )
    return tokens


class Session:
    """One sequence, fed in as many calls as you like. Get one from `Model.session`.

    Its pages are its own, and are never preempted. Use it from one thread at a time.
    """

    def __init__(self, scheduler: Scheduler, capacity: int) -> None:
        self.capacity = capacity
        self._scheduler = scheduler
        self._sequence = scheduler.cache.new_sequence(shares=False)
        self._request: Request | None = None  # Of a stream that continues it.
        self._changes = 0
        weakref.finalize(self, scheduler.cache.abandon, self._sequence).atexit = False

    def __len__(self) -> int:
        return len(self._sequence.tokens)

    @property
    def tokens(self) -> list[int]:
        """The ids in the cache."""
        return list(self._sequence.tokens)

    def feed(self, ids: Iterable[int], last: int | None = None) -> Floats:
        """Append `ids`. Returns float32 logits for each of them, or for the `last` few."""
        return feed_together([self], [ids], last)[0]

    def feed_stream(self, ids: Iterable[int], last: int | None = None) -> Iterator[Floats]:
        """As `feed`, but yields the rows in blocks as they are computed, and holds none."""
        return self._stream(self._checked(ids, last), last, self._claim())

    def keep_prefix(self, ids: Iterable[int]) -> int:
        """Forget all but the longest start shared with `ids`, and return what is kept.

        That is less where a recurrent state has to go back to a snapshot.
        """
        self._claim()
        shared = shared_length(self._sequence.tokens, list(islice(ids, len(self))))
        with self._scheduler.lock:
            return self._scheduler.cache.cut(self._sequence, shared)

    def _claim(self) -> int:
        """Every change starts here, and ends any stream that is paused."""
        if self._request:
            with self._scheduler.lock:  # Another thread's step may be running it.
                self._request.cancel()
            self._request = None
        self._changes += 1
        return self._changes

    def _require_unchanged(self, changes: int) -> None:
        """For a generator that resumes: its cache must be as it left it."""
        if self._changes != changes:
            raise QdiffError(
                "the session was used while this stream was paused. Give each its own session."
            )

    def _stream(self, ids: list[int], last: int | None, changes: int) -> Iterator[Floats]:
        self._require_unchanged(changes)
        for _, values in call([self], [ids], last):
            yield values["logits"].astype(np.float32, copy=False)
            self._require_unchanged(changes)

    def _checked(self, ids: Iterable[int], last: int | None) -> list[int]:
        vocabulary = self._scheduler.runner.architecture.vocabulary
        tokens = checked_ids(ids, vocabulary, self.capacity - len(self))
        if last is not None:
            require_count("last", last)
        return tokens


def call(
    sessions: Sequence[Session],
    ids: Sequence[list[int]],
    last: int | None,
    taps: tuple[str, ...] = (),
) -> Iterator[tuple[int, dict[str, Floats]]]:
    """`Runner.call` on sessions of one model. Others may run between its steps."""
    scheduler, sequences = sessions[0]._scheduler, [session._sequence for session in sessions]
    cache, feeds = scheduler.cache, []
    wholes = [sequence.tokens + new for sequence, new in zip(sequences, ids, strict=True)]
    with scheduler.lock:
        for sequence, tokens in zip(sequences, wholes, strict=True):
            known = len(sequence.tokens)
            while (start := cache.prepare(sequence, tokens, known)) is None:
                if not scheduler.make_room():
                    raise cache.too_long(sequence, len(tokens))
            new = len(tokens) - known
            wanted = new if last is None else min(last, new)
            feeds.append(Feed(sequence.cache, start, tokens[start:], wanted))
    yield from scheduler.runner.call(feeds, taps, scheduler.lock)
    with scheduler.lock:
        for sequence, tokens in zip(sequences, wholes, strict=True):
            cache.commit(sequence, tokens, len(tokens))


def feed_together(
    sessions: Sequence[Session], ids: Sequence[Iterable[int]], last: int | None
) -> list[Floats]:
    """Feed several sessions of one model in one call, and return each one's logits."""
    if not sessions:
        return []
    new = [session._checked(tokens, last) for session, tokens in zip(sessions, ids, strict=True)]
    for session in sessions:
        session._claim()
    vocabulary = sessions[0]._scheduler.runner.architecture.vocabulary
    counts = (len(tokens) if last is None else min(last, len(tokens)) for tokens in new)
    logits = [np.empty((count, vocabulary), np.float32) for count in counts]
    filled = [0] * len(sessions)
    for index, values in call(sessions, new, last):
        rows = values["logits"]
        if len(rows) == len(logits[index]):  # The usual case needs no copy.
            logits[index] = rows.astype(np.float32, copy=False)
        else:
            logits[index][filled[index] : filled[index] + len(rows)] = rows
            filled[index] += len(rows)
    return logits
