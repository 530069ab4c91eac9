"""Writes a GGUF, a slab of rows at a time.

The `gguf` package's writer wants each tensor whole, and its output may change with its version.
These files are known by their hashes, so qdiff lays out the bytes itself.
"""

import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qdiff.arrays import Bytes
from qdiff.files.formats import Format
from qdiff.storage import replacing

VERSION = 3
ALIGNMENT = 32
STRING, ARRAY = 8, 9
NUMBER_TYPES = {"uint32": 4, "int32": 5, "float32": 6, "bool": 7}
# llama.cpp checks a key's type. Its counts are all u32, and its reals f32.
STORED_AS = {bool: np.bool_, int: np.uint32, float: np.float32}


@dataclass(frozen=True)
class PlannedTensor:
    """A tensor whose bytes are made as they are written."""

    name: str
    format: Format
    shape: tuple[int, ...]
    slabs: Iterable[Bytes]

    @property
    def size(self) -> int:
        return self.format.row_bytes(math.prod(self.shape))


def write_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    tensors: Sequence[PlannedTensor],
    progress: Callable[[int, int], None] | None = None,
) -> Path:
    """Write the file whole or not at all. `progress` is told the bytes done and their total."""
    done, total = 0, sum(tensor.size for tensor in tensors)
    with replacing(path) as scratch, scratch.open("wb") as file:
        file.write(_header(metadata, tensors))
        file.write(bytes(-file.tell() % ALIGNMENT))
        for tensor in tensors:
            written = sum(file.write(np.ascontiguousarray(slab).data) for slab in tensor.slabs)
            assert written == tensor.size, tensor.name
            file.write(bytes(-written % ALIGNMENT))
            done += written
            if progress:
                progress(done, total)
    return path


def _header(metadata: Mapping[str, Any], tensors: Sequence[PlannedTensor]) -> bytes:
    parts = [struct.pack("<4sIQQ", b"GGUF", VERSION, len(tensors), len(metadata))]
    parts += [_string(key) + _value(value) for key, value in metadata.items()]
    offset = 0
    for tensor in tensors:
        rank = len(tensor.shape)
        fields = struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], tensor.format.id, offset)
        parts.append(_string(tensor.name) + fields)
        offset += tensor.size + -tensor.size % ALIGNMENT
    return b"".join(parts)


def _string(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded


def _value(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _string(value)
    if isinstance(value, np.ndarray):
        head = struct.pack("<IIQ", ARRAY, NUMBER_TYPES[value.dtype.name], len(value))
        return head + value.tobytes()
    if isinstance(value, Sequence):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(_string, value))
    number = STORED_AS[type(value)](value)
    return struct.pack("<I", NUMBER_TYPES[number.dtype.name]) + number.tobytes()
