"""Arrays of logits that may be larger than memory.

A long array is a mapping of a file: the run's own, or a scratch file. It is still a NumPy array.
Whatever passes over one goes through `blocks` or `row_of`, which drop the pages they have read.
"""

import mmap
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike

from qdiff.arrays import Array
from qdiff.errors import QdiffError
from qdiff.host import drop_pages

IN_MEMORY_BYTES = 1 << 26  # A longer array goes to a scratch file.
BLOCK_BYTES = 1 << 23
READ_AROUND = 1 << 21  # A page fault also maps pages before it, up to a huge page's worth.


class _ScratchPages(mmap.mmap):
    """A shared mapping, so that dropping its pages loses nothing that was written to them."""


class RowStore:
    """Gathers rows into one array, and holds few of them in memory."""

    def __init__(self) -> None:
        self._held = bytearray()
        self._file: IO[bytes] | None = None

    def append(self, rows: Array) -> None:
        self._held += rows.tobytes()
        if len(self._held) > (BLOCK_BYTES if self._file else IN_MEMORY_BYTES):
            self._spill()

    def finish(self, dtype: DTypeLike, *shape: int) -> Array:
        """All that was appended, as an array of this type and shape."""
        buffer: Any = self._held
        if self._file:
            self._spill()
            with self._file:
                buffer = _ScratchPages(self._file.fileno(), 0)
        return np.frombuffer(buffer, dtype).reshape(shape)

    def _spill(self) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 (`finish` closes it)
            self._file.write(self._held)
            self._file.flush()
        except OSError as error:
            raise QdiffError(
                f"cannot keep a long run's logits in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with more room."
            ) from error
        self._held = bytearray()


def gathered(parts: Iterable[Array], dtype: DTypeLike, *shape: int) -> Array:
    """The parts end to end, converted to `dtype`."""
    store = RowStore()
    for part in parts:
        store.append(part.astype(dtype, copy=False))
    return store.finish(dtype, *shape)


def blocks(array: Array) -> Iterator[Array]:
    """Views of a few rows each. A block's pages are dropped once the caller moves on."""
    array = np.atleast_1d(array)
    step = max(1, BLOCK_BYTES // max(1, array[:1].nbytes))
    for first in range(0, len(array), step):
        block = array[first : first + step]
        yield block
        _release(block)


def row_of(array: Array, index: int) -> Array:
    """A copy of one row, which leaves none of the array's pages in memory."""
    row = np.array(array[index])
    _release(array[index])
    return row


def _release(part: Array) -> None:
    owner: object = part
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not isinstance(owner, memoryview) or not isinstance(pages := owner.obj, mmap.mmap):
        return
    # A caller's own writable mapping may be private, and would lose its changes.
    if owner.readonly or isinstance(pages, _ScratchPages):
        start = part.ctypes.data - np.frombuffer(pages, np.uint8).ctypes.data
        drop_pages(pages, max(0, start - READ_AROUND), start + part.nbytes)
