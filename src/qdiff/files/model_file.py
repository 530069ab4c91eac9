"""A model's metadata and tensors, mapped from one GGUF or from its shards."""

import enum
import hashlib
import math
import mmap
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeVar, overload

import numpy as np

from qdiff.arrays import Array, Bytes
from qdiff.errors import QdiffError
from qdiff.files.header import HeaderError, Strings, TensorEntry, read_header
from qdiff.files.shards import shard_paths
from qdiff.files.tensor import Tensor
from qdiff.host import drop_pages

T = TypeVar("T")
_Required = enum.Enum("_Required", "REQUIRED")
_REQUIRED = _Required.REQUIRED


@dataclass(frozen=True, eq=False)
class ModelFile:
    """A getter without a default raises if its key is missing; any does if its type is wrong."""

    metadata: Mapping[str, Any] = field(repr=False)
    tensors: Mapping[str, Tensor] = field(repr=False)
    paths: tuple[Path, ...] = ()  # none for a model that was made in memory

    @property
    def path(self) -> Path:
        return self.paths[0] if self.paths else Path("<memory>")

    @cached_property
    def size(self) -> int:
        """The bytes in all shards."""
        if self.paths:
            return sum(path.stat().st_size for path in self.paths)
        return sum(tensor.data.nbytes for tensor in self.tensors.values())

    def sha256(self) -> str:
        """The hash of the file, of its shards end to end, or else of the tensors in memory."""
        return self._sha256

    @cached_property
    def _sha256(self) -> str:
        digest = hashlib.sha256()
        for path in self.paths:
            # Read, not mapped, so that the pages never count as this process's memory.
            try:
                with path.open("rb") as stream:
                    hashlib.file_digest(stream, lambda: digest)
            except OSError as error:
                raise _unreadable(path, error) from error
        if not self.paths:
            for name, tensor in sorted(self.tensors.items()):
                digest.update(f"{name} {tensor.format.name} {tensor.shape}".encode())
                digest.update(np.ascontiguousarray(tensor.data).data)
        return digest.hexdigest()

    @overload
    def integer(self, key: str) -> int: ...
    @overload
    def integer(self, key: str, default: T) -> int | T: ...
    def integer(self, key: str, default: Any = _REQUIRED) -> Any:
        """An integer of any width. An array that repeats one value counts as that value."""
        return self._scalar(key, default, (int,), "an integer")

    @overload
    def number(self, key: str) -> float: ...
    @overload
    def number(self, key: str, default: T) -> float | T: ...
    def number(self, key: str, default: Any = _REQUIRED) -> Any:
        if key not in self.metadata:
            return self._default(key, default)
        value = float(self._scalar(key, default, (int, float), "a number"))
        if not math.isfinite(value):
            raise self._mistyped(key, "a finite number")
        return value

    @overload
    def text(self, key: str) -> str: ...
    @overload
    def text(self, key: str, default: T) -> str | T: ...
    def text(self, key: str, default: Any = _REQUIRED) -> Any:
        return self._scalar(key, default, (str,), "a string")

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._scalar(key, default, (bool, int), "true or false"))

    def strings(self, key: str) -> Sequence[str]:
        if key not in self.metadata:
            raise self._missing(key)
        value = self.metadata[key]
        if isinstance(value, Strings) or (
            isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
        ):
            return value
        raise self._mistyped(key, "an array of strings")

    def numbers(self, key: str) -> Array | None:
        """An array of numbers, if the key is there."""
        if key not in self.metadata:
            return None
        value = self.metadata[key]
        if isinstance(value, list | tuple) and all(np.isscalar(item) for item in value):
            value = np.array(value)
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
            raise self._mistyped(key, "an array of numbers")
        return value

    def per_layer(
        self, key: str, layers: int, default: int | Sequence[int] | _Required = _REQUIRED
    ) -> tuple[int, ...]:
        """An integer for each layer, from one number or from an array."""
        if key not in self.metadata:
            given = self._default(key, default)
            return (given,) * layers if isinstance(given, int) else tuple(given)
        if np.isscalar(self.metadata[key]):
            return (self.integer(key),) * layers
        values = self.numbers(key)
        if values is None or values.dtype.kind == "f" or len(values) not in (1, layers):
            raise self._mistyped(key, f"an integer, or one for each of {layers} layers")
        return tuple(map(int, np.broadcast_to(values, layers)))

    def _scalar(self, key: str, default: Any, kinds: tuple[type, ...], wanted: str) -> Any:
        if key not in self.metadata:
            return self._default(key, default)
        value = self.metadata[key]
        if isinstance(value, np.ndarray) and len(value) and (value == value[0]).all():
            value = value[0]
        if isinstance(value, np.generic):
            value = value.item()
        if type(value) not in kinds:
            raise self._mistyped(key, wanted)
        return value

    def _default(self, key: str, default: Any) -> Any:
        if default is _REQUIRED:
            raise self._missing(key)
        return default

    def _missing(self, key: str) -> QdiffError:
        return QdiffError(f"{self.path} lacks the key {key!r}. Download or convert it again.")

    def _mistyped(self, key: str, wanted: str) -> QdiffError:
        value = self.metadata[key]
        found = f"{value!r:.40}" if np.isscalar(value) else f"an array of {len(value)}"
        return QdiffError(
            f"{self.path} has {found} for {key!r}, where qdiff needs {wanted}. "
            "Download or convert it again."
        )


class MappedFile:
    """A file's pages. They stay mapped while any tensor of theirs lives."""

    def __init__(self, pages: mmap.mmap) -> None:
        self.pages = pages
        self.bytes = np.frombuffer(pages, np.uint8)

    def tensor(self, entry: TensorEntry, data_start: int) -> Tensor:
        data = self.bytes[data_start + entry.offset : data_start + entry.end]
        if (data_start + entry.offset) % 4:  # Kernels read floats in place.
            data = data.copy()
        rows = data.reshape(math.prod(entry.shape[:-1]), -1)
        return Tensor(entry.name, entry.format, entry.shape, rows, self.release)

    def release(self, part: Bytes) -> None:
        start = part.ctypes.data - self.bytes.ctypes.data
        if part.size and 0 <= start < len(self.bytes):
            # Neighbours on the first and last page lose nothing: the mapping is read-only.
            drop_pages(self.pages, start, start + part.nbytes)


def _unreadable(path: Path, error: OSError) -> QdiffError:
    return QdiffError(f"cannot read {path}: {error.strerror}. Check the file and its permissions.")


def _open_shard(path: Path) -> ModelFile:
    try:
        with path.open("rb") as stream:
            if not os.fstat(stream.fileno()).st_size:
                raise HeaderError("is empty. Download it again.")
            mapping = MappedFile(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
        header = read_header(mapping.pages)
    except OSError as error:
        raise _unreadable(path, error) from error
    except HeaderError as error:
        raise QdiffError(f"{path} {error}") from None
    tensors = {entry.name: mapping.tensor(entry, header.data_start) for entry in header.tensors}
    return ModelFile(MappingProxyType(header.metadata), MappingProxyType(tensors), (path,))


def _join_shards(named: ModelFile) -> ModelFile:
    count = named.integer("split.count")
    shards = [_open_shard(path) for path in shard_paths(named.path, count)]
    tensors = {name: tensor for shard in shards for name, tensor in shard.tensors.items()}
    total = sum(len(shard.tensors) for shard in shards)
    for index, shard in enumerate(shards):
        place = shard.integer("split.no"), shard.integer("split.count")
        expected = shard.integer("split.tensors.count", total)
        if place != (index, count) or not len(tensors) == total == expected:
            raise QdiffError(
                f"the shards beside {shard.path} do not make one model. Download them all again."
            )
    return ModelFile(shards[0].metadata, MappingProxyType(tensors), tuple(s.path for s in shards))


def _refuse_companions(file: ModelFile) -> None:
    """Repositories keep these beside their models, with the same extension."""
    kind = file.text("general.type", "model")
    if kind == "adapter" or "adapter.type" in file.metadata:
        raise QdiffError(
            f"{file.path} is a LoRA adapter, not a model. "
            "Merge it into its base model with llama-export-lora, and give that file."
        )
    if kind in ("mmproj", "projector") or file.text("general.architecture", "") == "clip":
        raise QdiffError(
            f"{file.path} is a multimodal projector (mmproj), not a language model. "
            "Give the GGUF that came with it."
        )
    if kind == "imatrix":
        raise QdiffError(
            f"{file.path} is an importance matrix, not a model. Give the GGUF that came with it."
        )


def open_gguf(path: Path) -> ModelFile:
    """Map the GGUF at a path, or the model that a shard belongs to."""
    file = _open_shard(path)
    if file.integer("split.count", 1) > 1:
        file = _join_shards(file)
    _refuse_companions(file)
    return file
