"""Reads a GGUF header, trusting nothing in it.

The `gguf` package's reader takes seconds over a vocabulary, and believes the counts it reads.
"""

import math
import mmap
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, overload

import numpy as np

from qdiff.errors import QdiffError
from qdiff.files.formats import FORMATS, Format

MAX_HEADER_BYTES = 1 << 28
MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 16
MAX_NAME_BYTES = 1 << 10
MAX_STRING_BYTES = 1 << 26
MAX_ITEMS = 1 << 22  # strings in all arrays together
MAX_ARRAYS = 1 << 16
MAX_NESTING = 4
MAX_DIMENSIONS = 4
MAX_EXTENT = (1 << 31) - 1  # of rows and of columns, so that native code may count in int32
MAX_ALIGNMENT = 1 << 24

Buffer = bytes | mmap.mmap

# GGUF's value types, as `struct` and NumPy both spell them.
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_FORMATS = {declared.id: declared for declared in FORMATS.values()}
_RETIRED_FORMATS = {31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"}
_OLDER_CONTAINERS = {b"lmgg": "GGML", b"fmgg": "GGMF", b"tjgg": "GGJT"}


class HeaderError(QdiffError):
    """What is wrong with a file, worded to follow its name."""


def _damaged(fault: str) -> HeaderError:
    return HeaderError(f"is damaged: {fault}. Download or convert it again.")


def _cut_off(size: int, need: str) -> HeaderError:
    return HeaderError(f"is cut off: it has {size:,} bytes, and {need}. Download it again.")


class Strings(Sequence[str]):
    """An array of strings whose lengths were checked, decoded when first read."""

    def __init__(self, data: Buffer, start: int, count: int) -> None:
        self._data, self._start, self._count = data, start, count

    @cached_property
    def _decoded(self) -> list[str]:
        data, end, length_at = self._data, self._start, _LENGTH.unpack_from
        decoded = []
        for _ in range(self._count):
            start = end + 8
            end = start + length_at(data, end)[0]
            decoded.append(data[start:end].decode("utf-8", "replace"))
        return decoded

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        return iter(self._decoded)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        return self._decoded[index]

    def __repr__(self) -> str:
        return f"<{self._count} strings>"


@dataclass(frozen=True)
class TensorEntry:
    name: str
    format: Format
    shape: tuple[int, ...]  # NumPy's order
    offset: int  # from the start of the tensors' data

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape[:-1]) * self.format.row_bytes(self.shape[-1])


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[TensorEntry]
    data_start: int


class _Reader:
    def __init__(self, data: Buffer) -> None:
        self.data = data
        self.position = 0
        self.items = self.arrays = 0

    def require(self, size: int) -> None:
        if self.position + size > MAX_HEADER_BYTES:
            raise _damaged(f"its header claims more than the limit of {MAX_HEADER_BYTES:,} bytes")
        if self.position + size > len(self.data):
            raise _cut_off(len(self.data), "ends inside its header")

    def take(self, size: int) -> bytes:
        self.require(size)
        self.position += size
        return self.data[self.position - size : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def count(self, code: str, limit: int, what: str) -> int:
        return _at_most(self.number(code), limit, what)

    def name(self) -> str:
        size = self.count("Q", MAX_NAME_BYTES, "bytes in a name")
        return self.take(size).decode("utf-8", "replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            size = self.count("Q", MAX_STRING_BYTES, "bytes in a string")
            return self.take(size).decode("utf-8", "replace")
        if kind == _ARRAY:
            return self.array(_at_most(depth + 1, MAX_NESTING, "arrays inside one another"))
        raise _damaged(f"a value has the unknown type {kind}")

    def array(self, depth: int) -> Any:
        kind, count = self.number("I"), self.number("Q")
        self.arrays = _at_most(self.arrays + 1, MAX_ARRAYS, "arrays")
        if kind in _NUMBERS:
            dtype = np.dtype("<" + _NUMBERS[kind])
            return np.frombuffer(self.take(count * dtype.itemsize), dtype)
        if kind == _STRING:
            return self.strings(count)
        if kind == _ARRAY:
            return tuple(self.value(kind, depth) for _ in range(count))
        raise _damaged(f"an array has the unknown type {kind}")

    def strings(self, count: int) -> Strings:
        self.items = _at_most(self.items + count, MAX_ITEMS, "strings in arrays")
        self.require(8 * count)
        data, start, length_at = self.data, self.position, _LENGTH.unpack_from
        end = start
        # The hot loop of opening a file, so `unpack_from` does the checking of bounds.
        try:
            for _ in range(count):
                end += length_at(data, end)[0] + 8
        except (struct.error, OverflowError):
            end += 8
        self.require(end - start)
        self.position = end
        return Strings(data, start, count)

    def tensor(self) -> TensorEntry:
        name = self.name()
        dimensions = self.count("I", MAX_DIMENSIONS, f"dimensions in {name!r}")
        shape = tuple(reversed([self.number("Q") for _ in range(dimensions)])) or (1,)
        kind, offset = self.number("I"), self.number("Q")
        if kind in _RETIRED_FORMATS:
            raise HeaderError(
                f"is in {_RETIRED_FORMATS[kind]}, a format that llama.cpp has dropped. "
                "Use the model's Q4_0 file."
            )
        if kind not in _FORMATS:
            raise HeaderError(
                f"keeps {name!r} in ggml type {kind}, which qdiff cannot read. "
                "Use another quantization, such as Q8_0 or Q4_K_M."
            )
        if 0 in shape or shape[-1] % _FORMATS[kind].block:
            raise _damaged(f"{name!r} has the shape {shape}, impossible in {_FORMATS[kind].name}")
        _at_most(math.prod(shape[:-1]), MAX_EXTENT, f"rows in {name!r}")
        _at_most(shape[-1], MAX_EXTENT, f"columns in {name!r}")
        return TensorEntry(name, _FORMATS[kind], shape, offset)


def _at_most(count: int, limit: int, what: str) -> int:
    if count > limit:
        raise _damaged(f"it claims {count:,} {what}, and the limit is {limit:,}")
    return count


def _not_gguf(start: bytes) -> HeaderError:
    """Say what people have when they think that they have a GGUF."""
    convert = "Convert the model with llama.cpp's convert_hf_to_gguf.py, or download a GGUF of it."
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    if not start:
        return HeaderError("is empty. Download it again.")
    if b"GGUF".startswith(start):
        return _cut_off(len(start), "ends inside its header")
    if container := _OLDER_CONTAINERS.get(start[:4]):
        return HeaderError(
            f"is in the {container} container, which GGUF replaced. "
            "Convert it with llama.cpp's convert_llama_ggml_to_gguf.py."
        )
    if start[:4] == b"algg":
        return HeaderError("is a LoRA adapter in the old GGLA container. Give a GGUF model.")
    if text.startswith(b"version https://git-lfs"):
        return HeaderError("is a Git LFS pointer, not the model. Run `git lfs pull` beside it.")
    if start[4:9] == b"\0\0\0\0{":
        return HeaderError(f"is a safetensors file, not a GGUF. {convert}")
    if start[:4] == b"PK\3\4":
        return HeaderError(f"is a zip archive or a PyTorch checkpoint, not a GGUF. {convert}")
    if text.startswith(b"<"):
        return HeaderError(
            "is an HTML or XML page, not a model. Download it again, logged in if it is gated, "
            "from the file's own link (/resolve/ on Hugging Face, not /blob/)."
        )
    return HeaderError(f"is not a GGUF: it starts with {start[:32]!r}. Give a .gguf model file.")


def _check_version(version: int) -> None:
    if version in (1 << 24, 2 << 24, 3 << 24):
        raise HeaderError(
            "is a big-endian GGUF. Download the little-endian file, or convert the model again "
            "on a little-endian machine, without --bigendian."
        )
    if version == 1:
        raise HeaderError(
            "is in GGUF version 1, from August 2023. Download a newer file, or convert the model "
            "again with llama.cpp's convert_hf_to_gguf.py."
        )
    if version not in (2, 3):
        raise HeaderError(f"is in GGUF version {version}; qdiff reads 2 and 3. Upgrade qdiff.")


def _alignment(metadata: dict[str, Any]) -> int:
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or not 0 < alignment <= MAX_ALIGNMENT:
        raise _damaged(f"general.alignment is not a number from 1 to {MAX_ALIGNMENT:,}")
    return alignment


def _check_layout(tensors: list[TensorEntry], alignment: int, start: int, size: int) -> None:
    if len({tensor.name for tensor in tensors}) < len(tensors):
        raise _damaged("two tensors have the same name")
    for tensor in tensors:
        if tensor.offset % alignment:
            raise _damaged(f"{tensor.name!r} is not aligned to {alignment} bytes")
    # Tensors that shared bytes would let a small file ask for any amount of memory.
    ordered = sorted(tensors, key=lambda tensor: tensor.offset)
    for before, after in pairwise(ordered):
        if before.end > after.offset:
            raise _damaged(f"{before.name!r} overlaps {after.name!r}")
    if ordered and start + ordered[-1].end > size:
        raise _cut_off(size, f"its tensors need {start + ordered[-1].end:,}")


def read_header(data: Buffer) -> Header:
    """Parse the whole file `data`. Every tensor that is returned lies inside it."""
    if data[:4] != b"GGUF":
        raise _not_gguf(data[:256])
    reader = _Reader(data)
    reader.take(4)
    _check_version(reader.number("I"))
    tensor_count = reader.count("Q", MAX_TENSORS, "tensors")
    metadata: dict[str, Any] = {}
    for _ in range(reader.count("Q", MAX_KEYS, "keys")):
        key = reader.name()
        if key in metadata:
            raise _damaged(f"the key {key!r} comes twice")
        metadata[key] = reader.value(reader.number("I"))
    tensors = [reader.tensor() for _ in range(tensor_count)]
    alignment = _alignment(metadata)
    start = reader.position + -reader.position % alignment
    _check_layout(tensors, alignment, start, len(data))
    return Header(metadata, tensors, start)
