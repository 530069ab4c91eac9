"""A tensor's bytes, where they lie."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from hashlib import blake2b

import numpy as np

from qdiff.arrays import Array, Bytes, Floats, Integers
from qdiff.files.formats import F32, Format

SLAB_WEIGHTS = 1 << 20


@dataclass(frozen=True, eq=False)
class Tensor:
    """A vector or a matrix in one format. Tensors compare by identity."""

    name: str
    format: Format
    shape: tuple[int, ...]  # NumPy's order: (rows, columns)
    data: Bytes = field(repr=False)  # [rows, bytes of a row], usually a view of a mapped file
    # Drops the mapped pages of a part of `data` from memory. They come back when next read.
    release: Callable[[Bytes], None] = field(default=lambda part: None, repr=False)

    @classmethod
    def from_floats(cls, name: str, values: Array) -> "Tensor":
        rows = np.ascontiguousarray(values, np.float32).reshape(-1, values.shape[-1])
        return cls(name, F32, values.shape, rows.view(np.uint8))

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    def floats(self) -> Floats:
        """The whole tensor in float32."""
        return self.format.decode(self.data).reshape(self.shape)

    def slabs(self, weights: int = SLAB_WEIGHTS) -> Iterator[tuple[int, Bytes]]:
        """The first row and the bytes of each run of rows, released once the caller moves on.

        A run holds about `weights` weights, in a multiple of 256 rows.
        """
        step = _slab_rows(weights, self.columns)
        for first in range(0, self.rows, step):
            slab = self.data[first : first + step]
            yield first, slab
            self.release(slab)

    def take(self, name: str, rows: Integers) -> "Tensor":
        """Some of a matrix's rows, such as one part of a fused matrix. Nothing is copied.

        The same rows are always the same tensor, so that a back end loads them once.
        """
        taken: dict[object, Tensor] = vars(self).setdefault("_taken", {})
        if (key := (name, blake2b(rows.tobytes()).digest())) not in taken:
            taken[key] = self.pick(name, rows)
        return taken[key]

    def pick(self, name: str, rows: Integers) -> "Tensor":
        """As `take`, for rows that nothing will keep."""
        shape = len(rows), self.columns
        if type(self) is Tensor and (np.diff(rows) == 1).all():
            return Tensor(name, self.format, shape, self.data[rows[0] : rows[-1] + 1], self.release)
        rows = rows.astype(np.int32)
        return GatheredRows(name, self.format, shape, lambda some: self.read(rows[some]))

    def read(self, rows: Integers) -> Bytes:
        """A copy of these rows, whose mapped pages are then released."""
        data = self.data[rows]
        self.release(self.data[rows.min() : rows.max() + 1])
        return data


class GatheredRows(Tensor):
    """Rows that lie apart. They are gathered a slab at a time, so that a load holds them once."""

    def __init__(
        self, name: str, format: Format, shape: tuple[int, ...], read: Callable[[Integers], Bytes]
    ) -> None:
        vars(self).update(name=name, format=format, shape=shape, release=lambda _: None, read=read)

    @property
    def data(self) -> Bytes:
        return self.read(np.arange(self.rows))

    def slabs(self, weights: int = SLAB_WEIGHTS) -> Iterator[tuple[int, Bytes]]:
        step = _slab_rows(weights, self.columns)
        for first in range(0, self.rows, step):
            yield first, self.read(np.arange(first, min(first + step, self.rows)))


def _slab_rows(weights: int, columns: int) -> int:
    return max(1, weights // columns // 256) * 256
