"""A pool's blocks, in the host's memory."""

from collections.abc import Mapping

import qdiff._native as _native
from qdiff.backends.interface import OutOfMemory
from qdiff.host import physical_memory


class CpuBlocks:
    def __init__(self, parts: Mapping[int, int]) -> None:
        self.native = _native.Blocks([parts.get(i, 0) for i in range(max(parts, default=-1) + 1)])
        self._block_bytes = sum(parts.values())

    def most(self) -> int:
        return physical_memory() // max(self._block_bytes, 1)

    def reserve(self, count: int) -> None:
        try:
            self.native.reserve(count)
        except MemoryError:
            raise OutOfMemory("the cache does not fit in memory. Use fewer tokens.") from None

    def copy(self, source: int, target: int) -> None:
        self.native.copy(source, target)
