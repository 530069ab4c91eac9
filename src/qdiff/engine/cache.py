"""What a model keeps for its sequences: pages of keys and values, and recurrent states.

Pages can be cut back to any position. A recurrent state cannot, so it is copied at the last page
end of each prompt, and a sequence that must go back starts again from such a snapshot.
"""

import secrets
from collections import deque
from dataclasses import dataclass, field

import numpy as np
from blake3 import blake3

from qdiff.backends.interface import Cache, Pool, pages_for
from qdiff.engine.pages import Pages
from qdiff.errors import QdiffError
from qdiff.graph import PAGE, Graph

# Unless the user sizes the pool, it grows by no more than this to keep old prefixes.
SPARE_BYTES = 512 << 20
SNAPSHOTS = 16  # The most recently used are kept, for all sequences together.
NO_STATE = -1


@dataclass(eq=False)
class Sequence:
    cache: Cache
    shares: bool  # Whether it gives and takes full pages.
    salt: bytes  # Where its keys start. Those of a sequence that does not share are its own.
    tokens: list[int] = field(default_factory=list)  # Those whose keys and values it holds.
    keys: list[bytes] = field(default_factory=list)  # A hash of all tokens up to each page's end.
    state_at: int | None = None  # The position that its recurrent state is for, if any.
    saved: int = NO_STATE  # A copy of that state from before a trial.

    @property
    def room(self) -> int:
        return len(self.cache.pages) * PAGE


class KvCache:
    """Only `abandon` may be called without the model's lock."""

    def __init__(self, pool: Pool, graph: Graph, tokens: int | None) -> None:
        self.pool, self.is_recurrent = pool, bool(graph.state_bytes)
        self.is_sized = tokens is not None
        if tokens is None:
            spare = SPARE_BYTES // max(sum(graph.page_bytes.values()), 1)
            self.pages = Pages(pool.pages, pool.pages.most(), spare)
        else:
            self.pages = Pages(pool.pages, pages_for(tokens), pages_for(tokens))
        self.states = Pages(pool.states, pool.states.most(), 0)
        self._snapshots: dict[bytes, int] = {}  # By a page's key. The last used come last.
        self._abandoned: deque[Sequence] = deque()

    def new_sequence(self, shares: bool) -> Sequence:
        salt = b"" if shares else secrets.token_bytes(16)
        return Sequence(Cache(self.pool, state=NO_STATE), shares, salt)

    def abandon(self, sequence: Sequence) -> None:
        """Release it later. The garbage collector calls this at any time, on any thread."""
        self._abandoned.append(sequence)

    def collect(self) -> None:
        while self._abandoned:
            self.cut(self._abandoned.popleft(), 0)

    def prepare(self, sequence: Sequence, tokens: list[int], reusable: int) -> int | None:
        """Make room for `tokens`, which continue the sequence, and return where to compute from.

        That is at most `reusable`. If there is no room, it returns None.
        """
        self.collect()
        cache, known = sequence.cache, len(sequence.tokens)
        goes_back = known > reusable or (self.is_recurrent and known and sequence.state_at != known)
        if sequence.shares and goes_back:  # Others may be reading the pages that it would write.
            self.cut(sequence, 0)
        if sequence.shares and reusable >= (len(sequence.tokens) // PAGE + 1) * PAGE:
            self._adopt(sequence, tokens, reusable)
        if not self.extend(sequence, len(tokens)):
            return None
        start = min(len(sequence.tokens), reusable)
        if not self.is_recurrent:
            return start
        if cache.state == NO_STATE:
            if (state := self._take_state()) is None:
                return None
            cache.state = state
        if sequence.state_at is not None and sequence.state_at <= start:
            start = sequence.state_at
        elif start := self._last_snapshot(sequence.keys[: start // PAGE]):
            key = sequence.keys[start // PAGE - 1]
            self._snapshots[key] = self._snapshots.pop(key)
            self.pool.states.copy(self._snapshots[key], cache.state)
        sequence.state_at = None  # Until `commit`, since the step may fail.
        return start

    def extend(self, sequence: Sequence, length: int) -> bool:
        """Give it pages for `length` tokens, if there are any."""
        if (missing := pages_for(length) - len(sequence.cache.pages)) > 0:
            if (pages := self.pages.take(missing)) is None:
                return False
            sequence.cache.pages += pages
        return True

    def commit(
        self, sequence: Sequence, tokens: list[int], end: int, goes_on: bool = False
    ) -> None:
        """Note that a step has computed `tokens` up to `end`, and whether the next one began."""
        known, pages = len(sequence.tokens), sequence.cache.pages
        sequence.tokens += tokens[known:end]
        sequence.state_at = None if goes_on else end
        if sequence.shares or self.is_recurrent:
            _extend_keys(sequence, tokens, end)
        if sequence.shares:
            for index in range(known // PAGE, end // PAGE):
                pages[index] = self.pages.publish(pages[index], sequence.keys[index])

    def start_trial(self, sequence: Sequence, count: int) -> bool:
        """Make room for `count` more tokens that may be taken back. Nothing makes way for them."""
        cache = sequence.cache
        missing = pages_for(len(sequence.tokens) + count) - len(cache.pages)
        if (pages := self.pages.take(missing) if missing > 0 else []) is None:
            return False
        if self.is_recurrent:
            if (spare := self.states.take(1)) is None:
                self.pages.release(pages)
                return False
            self.pool.states.copy(cache.state, spare[0])
            sequence.saved = spare[0]
        cache.pages += pages
        return True

    def end_trial(
        self, sequence: Sequence, tokens: list[int], start: int, end: int, is_whole: bool
    ) -> None:
        """Of what was fed from `start`, `tokens` up to `end` stand: all of it, if `is_whole`.

        Otherwise a recurrent state goes back to `start`, and the next step feeds them again.
        """
        cache, goes_back = sequence.cache, self.is_recurrent and not is_whole
        if not (goes_back and sequence.shares):  # A page that others read is never written again.
            self.commit(sequence, tokens, end)
        if goes_back:
            cache.state, sequence.saved, sequence.state_at = sequence.saved, cache.state, start
        if self.is_recurrent:
            self.states.release([sequence.saved])
            sequence.saved = NO_STATE
        self.pages.release(cache.pages[pages_for(end) :])
        del cache.pages[pages_for(end) :]

    def snapshot(self, sequence: Sequence) -> None:
        """Keep the recurrent state, which is that of a page's end, if there is room."""
        assert sequence.state_at
        key = sequence.keys[sequence.state_at // PAGE - 1]
        if key not in self._snapshots:
            if len(self._snapshots) == SNAPSHOTS:
                self._drop_snapshot()
            if (state := self._take_state()) is not None:
                self.pool.states.copy(sequence.cache.state, state)
                self._snapshots[key] = state

    def cut(self, sequence: Sequence, length: int) -> int:
        """Forget all but `length` tokens, or fewer where a recurrent state cannot go back there."""
        cache = sequence.cache
        if self.is_recurrent and (sequence.state_at is None or sequence.state_at > length):
            length = self._last_snapshot(sequence.keys[: length // PAGE])
            sequence.state_at = None
        self.pages.release(cache.pages[pages_for(length) :])
        del cache.pages[pages_for(length) :], sequence.tokens[length:]
        del sequence.keys[length // PAGE :]
        if not length and cache.state != NO_STATE:
            self.states.release([cache.state])
            cache.state = NO_STATE
        return length

    def too_long(self, sequence: Sequence, tokens: int) -> QdiffError:
        """The error for a sequence that found no room, though all that could make way did."""
        pages = self.pages
        if pages_for(tokens) <= len(sequence.cache.pages):
            return QdiffError("there is no memory for a recurrent state. Drop some sessions.")
        most = min(pages.limit, self.pool.pages.most())  # Other programs may have taken memory.
        room = min(most - pages.held + len(sequence.cache.pages), pages_for(tokens) - 1) * PAGE
        cure = "raise cache_tokens" if most == pages.limit and self.is_sized else "free some memory"
        return QdiffError(
            f"a sequence of {tokens} tokens does not fit in the KV cache, which has room for "
            f"{room}. Shorten it, or {cure}."
        )

    def _adopt(self, sequence: Sequence, tokens: list[int], reusable: int) -> None:
        """Take the full pages that others have computed for the same start."""
        _extend_keys(sequence, tokens, reusable)
        first, pages = len(sequence.tokens) // PAGE, sequence.cache.pages
        found = self.pages.find(sequence.keys[first : reusable // PAGE])
        end = first + len(found)
        if self.is_recurrent:
            end = self._last_snapshot(sequence.keys[:end]) // PAGE
        if end > first:
            self.pages.hold(found[: end - first])
            self.pages.release(pages[first:end])
            pages[first:end] = found[: end - first]
            sequence.tokens, sequence.state_at = tokens[: end * PAGE], None

    def _last_snapshot(self, keys: list[bytes]) -> int:
        return PAGE * max(
            (i + 1 for i, key in enumerate(keys) if key in self._snapshots), default=0
        )

    def _take_state(self) -> int | None:
        while (taken := self.states.take(1)) is None and self._snapshots:
            self._drop_snapshot()
        return taken[0] if taken else None

    def _drop_snapshot(self) -> None:
        self.states.release([self._snapshots.pop(next(iter(self._snapshots)))])


def _extend_keys(sequence: Sequence, tokens: list[int], end: int) -> None:
    keys = sequence.keys
    for index in range(len(keys), end // PAGE):
        ids = np.array(tokens[index * PAGE : (index + 1) * PAGE], "<u4")
        keys.append(blake3((keys[-1] if keys else sequence.salt) + ids.tobytes()).digest())
