"""The sequences that run together, as the data that kernels/places.wgsl reads."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from qdiff.arrays import Array
from qdiff.backends.interface import Segment
from qdiff.backends.webgpu.device import QUERIES
from qdiff.numerics.exact import TILE

Rows = Literal["tokens", "wanted", "parts"]
NO_WINDOW = 2**32 - 1


@dataclass(frozen=True)
class Step:
    segments: Sequence[Segment]
    split: bool  # Whether each of attention's tiles gets workgroups of its own.

    @cached_property
    def tokens(self) -> int:
        return sum(segment.tokens for segment in self.segments)

    @cached_property
    def wanted(self) -> int:
        return sum(segment.wanted for segment in self.segments)

    @cached_property
    def longest(self) -> int:
        """The tokens in a run: neighbours in a sequence, which share the loads of keys."""
        return 1 if self.split else min(QUERIES, max(s.tokens for s in self.segments))

    @cached_property
    def runs(self) -> int:
        return sum(-(-segment.tokens // self.longest) for segment in self.segments)

    def tiles(self, window: int | None = None) -> int:
        """The most that a query sees."""
        return max(
            (s.start + s.tokens - 1) // TILE
            + 1
            - max(0, s.start + 1 - (window or NO_WINDOW)) // TILE
            for s in self.segments
        )

    def count(self, rows: Rows) -> int:
        if rows == "parts":
            return self.tokens * (self.tiles() if self.split else 1)
        return self.tokens if rows == "tokens" else self.wanted

    def tables(self) -> tuple[bytes, Array]:
        """The `Step` struct, and the words of `tables`."""
        wanted_at = 4 * self.tokens
        runs_at = wanted_at + self.wanted
        firsts_at = runs_at + 2 * self.runs
        pages_at = firsts_at + len(self.segments)
        places: list[int] = []
        wanted: list[int] = []
        runs: list[int] = []
        firsts: list[int] = []
        pages: list[int] = []
        for segment in self.segments:
            cache, first, count = segment.cache, len(places) // 4, segment.tokens
            state = max(cache.state, 0) if cache else 0
            for at in range(count):
                places += segment.start + at, pages_at + len(pages), state, count - at
            wanted += range(first + count - segment.wanted, first + count)
            for at in range(0, count, self.longest):
                runs += first + at, min(self.longest, count - at)
            firsts.append(first)
            pages += cache.pages if cache else ()
        counts = self.tokens, self.wanted, self.split, self.longest
        now = struct.pack("8I", 0, *counts, wanted_at, runs_at, firsts_at)
        return now, np.array(places + wanted + runs + firsts + pages, np.uint32)
