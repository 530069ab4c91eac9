"""Who holds each page of a pool, and the prefix cache of those that nobody holds."""

from collections.abc import Sequence
from itertools import takewhile

from qdiff.backends.interface import Blocks, OutOfMemory


class Pages:
    """A page is free, held by one or more sequences, or cached: full, and waiting to be found.

    The pool grows as pages are taken, up to `limit`. While more than `spare` are cached, the least
    recently used are taken first.
    """

    def __init__(self, blocks: Blocks, limit: int, spare: int) -> None:
        self.limit, self.spare = limit, spare
        self.holders: list[int] = []  # How many sequences hold each page.
        self.free: list[int] = []
        self.cached: dict[int, None] = {}  # The least recently used come first.
        self._blocks = blocks
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self.holders) - len(self.free) - len(self.cached)

    def take(self, count: int) -> list[int] | None:
        """Pages to write, or None if there are not that many."""
        if self.held + count > self.limit:
            return None
        surplus = max(0, len(self.cached) - self.spare)
        self._grow(min(count - len(self.free) - surplus, self.limit - len(self.holders)))
        if len(self.free) + len(self.cached) < count:
            return None
        while len(self.free) < count:
            del self.cached[page := next(iter(self.cached))]
            del self._by_key[self._keys.pop(page)]
            self.free.append(page)
        taken = [self.free.pop() for _ in range(count)]
        self.hold(taken)
        return taken

    def hold(self, pages: Sequence[int]) -> None:
        for page in pages:
            self.holders[page] += 1
            self.cached.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        # A page is found only through those before it, so the last should be the first to go.
        for page in reversed(pages):
            self.holders[page] -= 1
            if not self.holders[page] and page in self._keys:
                self.cached[page] = None
            elif not self.holders[page]:
                self.free.append(page)

    def find(self, keys: Sequence[bytes]) -> list[int]:
        """The pages of the longest start of `keys` that is known."""
        return [self._by_key[key] for key in takewhile(self._by_key.__contains__, keys)]

    def publish(self, page: int, key: bytes) -> int:
        """Let others find a full page. If its twin is known, it is exchanged for that."""
        if (twin := self._by_key.setdefault(key, page)) != page:
            self.hold([twin])
            self.release([page])
        self._keys[twin] = key
        return twin

    def _grow(self, count: int) -> None:
        size = len(self.holders)
        if count > 0:
            try:
                self._blocks.reserve(size + count)
            except OutOfMemory:
                return
            self.holders += [0] * count
            self.free[:0] = reversed(range(size, size + count))
