"""Maps a safetensors file: a checkpoint's weights, or a run's arrays.

The `safetensors` package checks the header. It does not read the arrays, since it would copy
them, and cannot give NumPy BF16.
"""

import json
import mmap
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from qdiff.arrays import Bytes
from qdiff.errors import QdiffError
from qdiff.files.model_file import MappedFile


@dataclass(frozen=True, eq=False)
class StoredArray:
    dtype: str  # As the format spells it: "BF16", "I32".
    shape: tuple[int, ...]
    data: Bytes = field(repr=False)  # Flat, and a view of the mapped file.
    release: Callable[[Bytes], None] = field(repr=False)  # As `Tensor.release`.


def read_safetensors(path: Path, cure: str) -> tuple[dict[str, StoredArray], dict[str, str]]:
    """The file's arrays in the header's order, and its notes. `cure` ends any error's message."""
    from safetensors import SafetensorError, safe_open

    try:
        with path.open("rb") as stream, safe_open(path, "numpy") as checked:
            notes = checked.metadata() or {}
            mapped = MappedFile(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise QdiffError(f"cannot read {path}: {error.strerror or error}. {cure}") from error
    except SafetensorError:
        raise QdiffError(f"{path} is cut off, or is no safetensors file. {cure}") from None
    start = 8 + int.from_bytes(mapped.pages[:8], "little")
    arrays = {}
    for name, entry in json.loads(mapped.pages[8:start]).items():
        if name != "__metadata__":
            first, end = entry["data_offsets"]
            data = mapped.bytes[start + first : start + end]
            arrays[name] = StoredArray(entry["dtype"], tuple(entry["shape"]), data, mapped.release)
    return arrays, notes
