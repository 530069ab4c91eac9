"""A step's sequences, as the data that kernels read. kernels/places.cuh has the same structs."""

import struct
from collections.abc import Sequence

import numpy as np

from qdiff.arrays import Bytes
from qdiff.backends.cuda.device import Buffer, Device
from qdiff.backends.cuda.weights import aligned, covering
from qdiff.backends.interface import Segment

PLACE = struct.Struct("<3Q2I")
RUN_TOKENS = 16  # Of one sequence, which a warp of attend_prefill.cu takes together.


def count_runs(segments: Sequence[Segment]) -> int:
    return sum(covering(segment.tokens, RUN_TOKENS) for segment in segments)


def write_runs(runs: Bytes, segments: Sequence[Segment]) -> None:
    """Each run's first token and length. Those with the most keys to read go first."""
    found, first = [], 0
    for segment in segments:
        for at in range(0, segment.tokens, RUN_TOKENS):
            found.append((segment.start + at, first + at, min(RUN_TOKENS, segment.tokens - at)))
        first += segment.tokens
    runs[:] = 0
    runs.view(np.uint32).reshape(-1, 2)[: len(found)] = np.array(sorted(found, reverse=True))[:, 1:]


def write_wanted(rows: Bytes, segments: Sequence[Segment]) -> None:
    """The token that each wanted row is. Rows that only pad are the first token again."""
    tokens: list[int] = []
    end = 0
    for segment in segments:
        end += segment.tokens
        tokens += range(end - segment.wanted, end)
    rows[:] = 0
    rows.view(np.uint32)[: len(tokens)] = tokens


class PageTables:
    """The address of each page of a step's sequences, then scratch memory for each of those pages.

    The tables change once in 64 tokens of a sequence, and only then are they uploaded.
    """

    def __init__(self, device: Device) -> None:
        self._device, self._buffer = device, Buffer(0, 0)
        self._uploaded: list[int] = []

    def write_places(self, places: Bytes, segments: Sequence[Segment], scratch_bytes: int) -> None:
        """Fill in each token's `Place`. Those of the tokens that only pad are zero."""
        pool = segments[0].cache.pool
        blocks, states = pool.pages.addresses, pool.states.addresses
        addresses = [blocks[page] for segment in segments for page in segment.cache.pages]
        table, scratch = self._upload(addresses, scratch_bytes)
        places[:], at = 0, 0
        for segment in segments:
            state = states[segment.cache.state] if pool.states.block_bytes else 0
            for left in range(segment.tokens, 0, -1):
                position = segment.start + segment.tokens - left
                PLACE.pack_into(places.data, at, table, scratch, state, position, left)
                at += PLACE.size
            table += 8 * len(segment.cache.pages)
            scratch += scratch_bytes * len(segment.cache.pages)

    def _upload(self, addresses: list[int], scratch_bytes: int) -> tuple[int, int]:
        table = aligned(8 * len(addresses))
        if (size := table + scratch_bytes * len(addresses)) > self._buffer.size:
            self._device.synchronize()  # The last step may still be running.
            self._buffer, self._uploaded = Buffer(0, 0), []
            self._buffer = self._device.allocate(size + size // 2, "one step", "Use fewer tokens")
        if addresses != self._uploaded:
            self._uploaded = []
            self._device.upload(self._buffer.address, np.array(addresses, np.uint64))
            self._uploaded = addresses
        return self._buffer.address, self._buffer.address + table
