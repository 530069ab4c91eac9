"""Named arrays and notes, in safetensors or `.npz`. Nothing here unpickles."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from qdiff.arrays import Array
from qdiff.errors import QdiffError
from qdiff.files.safetensors import read_safetensors
from qdiff.runs.rows import BLOCK_BYTES, IN_MEMORY_BYTES, RowStore, blocks
from qdiff.storage import replacing

Contents = tuple[dict[str, Array], dict[str, str]]

BFLOAT = np.dtype("V2")  # NumPy has no BF16. This is how it stores MLX's and JAX's.
_TYPES = {
    "BF16": BFLOAT,
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
}
_CURE = "Save the arrays with safetensors or numpy.savez."


def read_container(path: Path) -> Contents | None:
    """The file's arrays and notes, or None if it is neither kind. Its name does not matter."""
    try:
        with path.open("rb") as stream:
            start = stream.read(9)
        if start.startswith(b"PK"):
            return _read_npz(path)
        if start[4:] == b"\0\0\0\0{":
            return _read_safetensors(path)
    except OSError as error:
        reason = error.strerror or error
        raise QdiffError(f"cannot read {path}: {reason}. Check the path.") from error
    if start.startswith(b"\x80"):
        raise QdiffError(f"{path} is a pickle, which qdiff never loads. {_CURE}")
    if start.startswith(b"\x93NUMPY"):
        raise QdiffError(
            f"{path} holds one array, and a run needs its tokens too. "
            "Write numpy.savez(path, tokens=..., logits=...)."
        )
    return None


def _read_npz(path: Path) -> Contents:
    arrays, notes = {}, {}
    try:
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith(".pkl") for name in archive.namelist()):
                raise QdiffError(f"{path} is torch.save's pickle, which qdiff never loads. {_CURE}")
            for member in archive.namelist():
                with archive.open(member) as stream:
                    is_long = archive.getinfo(member).file_size > IN_MEMORY_BYTES
                    value = (
                        _read_long(stream)
                        if is_long
                        else npy.read_array(stream, allow_pickle=False)
                    )
                name = member.removesuffix(".npy")
                if value.dtype.kind == "U" and value.size == 1:
                    notes[name] = value.item()
                else:
                    arrays[name] = value
    except (ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error) as e:
        if "allow_pickle" in str(e):
            raise QdiffError(
                f"{path} holds Python objects, which qdiff never unpickles. "
                "Save plain arrays, with rows of one length."
            ) from None
        raise QdiffError(f"{path} is cut off, or is no .npz file. Save it again.") from None
    return arrays, notes


def _read_long(stream: IO[bytes]) -> Array:
    """An archive's member cannot be mapped where it lies, so it is copied to a scratch file."""
    version = npy.read_magic(stream)
    read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    shape, by_columns, dtype = read_header(stream)
    if dtype.hasobject:
        raise ValueError("it needs allow_pickle")
    store = RowStore()
    while data := stream.read(BLOCK_BYTES):
        store.append(np.frombuffer(data, np.uint8))
    return store.finish(dtype, *shape[::-1]).T if by_columns else store.finish(dtype, *shape)


def _read_safetensors(path: Path) -> Contents:
    stored, notes = read_safetensors(path, "Save it again.")
    # An unknown type becomes one that no field takes, so that only an array in use is refused.
    arrays = {
        name: x.data.view(_TYPES[x.dtype]).reshape(x.shape)
        if x.dtype in _TYPES
        else np.empty(0, bool)
        for name, x in stored.items()
    }
    return arrays, notes


def write_container(path: Path, arrays: Mapping[str, Array], notes: Mapping[str, str]) -> None:
    """Write `.npz` if the name says so, else safetensors.

    NumPy's and the `safetensors` package's writers would bring a long run into memory whole.
    """
    write = _write_npz if path.suffix.lower() == ".npz" else _write_safetensors
    with replacing(path) as scratch, scratch.open("wb") as stream:
        write(stream, {name: np.asarray(array) for name, array in arrays.items()}, notes)


def _write_npz(stream: IO[bytes], arrays: Mapping[str, Array], notes: Mapping[str, str]) -> None:
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in {**arrays, **{n: np.array(note) for n, note in notes.items()}}.items():
            header = npy.header_data_from_array_1_0(array) | {"fortran_order": False}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, header)
                member.writelines(block.tobytes() for block in blocks(array))


def _write_safetensors(
    stream: IO[bytes], arrays: Mapping[str, Array], notes: Mapping[str, str]
) -> None:
    names = {dtype: name for name, dtype in _TYPES.items()}
    # With the widest type first, every array starts at a multiple of its own item's size.
    ordered = sorted(arrays.items(), key=lambda item: -item[1].itemsize)
    header: dict[str, object] = {"__metadata__": dict(notes)}
    end = 0
    for name, array in ordered:
        if (dtype := array.dtype.newbyteorder("<")) not in names:
            raise QdiffError(f"cannot store {name} as {array.dtype}. Give floats or integers.")
        start, end = end, end + array.nbytes
        header[name] = {"dtype": names[dtype], "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
    text += b" " * (-len(text) % 8)
    stream.write(len(text).to_bytes(8, "little") + text)
    for _, array in ordered:
        little = array.dtype.newbyteorder("<")
        stream.writelines(block.astype(little, copy=False).tobytes() for block in blocks(array))
