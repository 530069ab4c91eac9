"""A tensor's bytes, where they lie."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from qdiff.arrays import Array, Bytes, Floats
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
        step = max(1, weights // self.columns // 256) * 256
        for first in range(0, self.rows, step):
            slab = self.data[first : first + step]
            yield first, slab
            self.release(slab)
