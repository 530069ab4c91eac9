"""Named arrays and notes, in safetensors or `.npz`. Nothing here unpickles."""

import mmap
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from qdiff.arrays import Array
from qdiff.errors import QdiffError
from qdiff.files.safetensors import read_safetensors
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
                    value = np.lib.format.read_array(stream, allow_pickle=False)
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


def release(array: Array) -> None:
    """Drop the pages of the file that `array` maps, if it does. They come back when next read."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, memoryview) and isinstance(owner.obj, mmap.mmap):
        owner.obj.madvise(mmap.MADV_DONTNEED)


def write_container(path: Path, arrays: Mapping[str, Array], notes: Mapping[str, str]) -> None:
    """Write `.npz` if the name says so, else safetensors."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    with replacing(path) as scratch, scratch.open("wb") as stream:
        if path.suffix.lower() == ".npz":
            np.savez(stream, **arrays, **notes)  # type: ignore[arg-type]
            return
        mode = scratch.stat().st_mode
        try:
            save_file({n: np.asarray(x, order="C") for n, x in arrays.items()}, scratch, {**notes})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        scratch.chmod(mode)  # The package makes its files private, and runs are for sharing.
