"""A sequence and its key/value cache."""

import operator
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from qdiff.arrays import Floats
from qdiff.engine.runner import Feed, Runner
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
    """One sequence, fed in as many calls as you like. Get one from `Model.session`."""

    def __init__(self, runner: Runner, capacity: int) -> None:
        self.capacity = capacity
        self._runner = runner
        self._cache = runner.new_cache(capacity)
        self._tokens: list[int] = []
        self._changes = 0

    def __len__(self) -> int:
        return len(self._tokens)

    @property
    def tokens(self) -> list[int]:
        """The ids in the cache."""
        return list(self._tokens)

    def feed(self, ids: Iterable[int], last: int | None = None) -> Floats:
        """Append `ids`. Returns float32 logits for each of them, or for the `last` few."""
        return feed_together([self], [ids], last)[0]

    def feed_stream(self, ids: Iterable[int], last: int | None = None) -> Iterator[Floats]:
        """As `feed`, but yields the rows in blocks as they are computed, and holds none."""
        return self._stream(self._prepare(ids, last), self._changes)

    def keep_prefix(self, ids: Iterable[int]) -> int:
        """Forget all but the longest start shared with `ids`, and return its length."""
        shared = 0
        for held, given in zip(self._tokens, ids, strict=False):
            if held != given:
                break
            shared += 1
        del self._tokens[shared:]
        self._changes += 1
        return shared

    def _stream(self, feed: Feed, changes: int) -> Iterator[Floats]:
        self._require_unchanged(changes)
        for _, values in self._runner.call([feed]):
            yield values["logits"].astype(np.float32, copy=False)
            self._require_unchanged(changes)
        self._tokens += feed.ids

    def _require_unchanged(self, changes: int) -> None:
        """For a generator that resumes: its cache must be as it left it."""
        if self._changes != changes:
            raise QdiffError(
                "the session was used while this stream was paused. Give each its own session."
            )

    def _prepare(self, ids: Iterable[int], last: int | None) -> Feed:
        tokens = checked_ids(ids, self._runner.architecture.vocabulary, self.capacity - len(self))
        if last is not None:
            require_count("last", last)
        self._changes += 1
        wanted = len(tokens) if last is None else min(last, len(tokens))
        return Feed(self._cache, len(self), tokens, wanted)


def feed_together(
    sessions: Sequence[Session], ids: Sequence[Iterable[int]], last: int | None
) -> list[Floats]:
    """Feed several sessions of one model in one call, and return each one's logits."""
    if not sessions:
        return []
    runner = sessions[0]._runner
    feeds = [session._prepare(tokens, last) for session, tokens in zip(sessions, ids, strict=True)]
    logits = [np.empty((f.wanted, runner.architecture.vocabulary), np.float32) for f in feeds]
    filled = [0] * len(feeds)
    for index, values in runner.call(feeds):
        rows = values["logits"]
        if len(rows) == len(logits[index]):  # The usual case needs no copy.
            logits[index] = rows.astype(np.float32, copy=False)
        else:
            logits[index][filled[index] : filled[index] + len(rows)] = rows
            filled[index] += len(rows)
    for session, feed in zip(sessions, feeds, strict=True):
        session._tokens += feed.ids
    return logits
