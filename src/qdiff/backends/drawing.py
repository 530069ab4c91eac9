"""Chooses tokens from a step's logits, in native code. numerics/sampling.py has the definition."""

import struct
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np

import qdiff._native as _native
from qdiff.arrays import Floats
from qdiff.numerics.digest import STEP_HASH_BYTES, step_hash
from qdiff.numerics.sampling import Draw

DRAW = struct.Struct("<fIdf4xQ")  # As the kernels read one.
HASHED_BYTES = 2 << 20  # Fewer do not repay the start of a thread.
NO_TOKEN = -1  # Of a row that is not finite. The definition then says what it means.


@dataclass(frozen=True)
class Drawn:
    """For each wanted row of a step."""

    tokens: Sequence[int]
    hashes: Sequence[bytes] | None
    logits: Callable[[int], Floats]  # On a GPU it fetches the row, which lasts until the next step.


class Flight(Protocol):
    """A step that a GPU runs while the host goes on. Each method waits for what it gives."""

    def tokens(self) -> Sequence[int]: ...

    def hashes(self) -> Sequence[bytes] | None: ...


def draw_on_host(
    logits: Floats, draws: Sequence[Draw], hashed: bool, machine: Any = None, threads: int = 1
) -> Drawn:
    """`machine` is a pool of so many `threads`."""
    rows = np.ascontiguousarray(logits, np.float32)
    hashes = _hashes(rows, threads) if hashed else None
    tokens = (machine or _one_thread()).choose(rows, packed(draws), False)
    return Drawn(tokens, hashes, rows.__getitem__)


def _hashes(rows: Floats, threads: int) -> list[bytes]:
    if (shares := min(threads, len(rows), rows.nbytes // HASHED_BYTES)) < 2:
        return list(map(step_hash, rows))
    with ThreadPoolExecutor(shares) as pool:  # One that was kept would hang in a forked child.
        parts = pool.map(lambda part: _hashes(part, 1), np.array_split(rows, shares))
        return [one for part in parts for one in part]


def draw_shaped(logits: Floats, draw: Draw) -> int:
    """From one row, in which a banned token has minus infinity."""
    rows = np.ascontiguousarray(logits, np.float32)[None]
    return _one_thread().choose(rows, packed([draw]), True)[0]


def packed(draws: Sequence[Draw]) -> bytes:
    return b"".join(DRAW.pack(*draw) for draw in draws)


def split_hashes(joined: bytes) -> list[bytes]:
    return [joined[at : at + STEP_HASH_BYTES] for at in range(0, len(joined), STEP_HASH_BYTES)]


@cache
def _one_thread() -> Any:
    return _native.Machine(_native.instruction_sets()[-1], 1)
