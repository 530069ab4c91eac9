"""Maps the tensors of a checkpoint's safetensors files.

The `safetensors` package copies what it reads, and cannot give NumPy a BF16 array.
"""

import json
import math
import mmap
from pathlib import Path
from typing import Any

from qdiff.errors import QdiffError
from qdiff.files.formats import FORMATS
from qdiff.files.model_file import MappedFile
from qdiff.files.tensor import Tensor

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


def read_json(path: Path) -> dict[str, Any]:
    """One of a checkpoint's JSON files."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise QdiffError(
            f"cannot read {path}: {error.strerror}. Give a whole Hugging Face checkpoint."
        ) from error
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise QdiffError(f"{path} is not a JSON object. Download it again.")
    return content


def shard_names(index: Path) -> list[str]:
    """The files that a sharded checkpoint's index lists."""
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(name, str) and name == Path(name).name for name in shards.values()
    ):
        raise QdiffError(f"{index} does not list files beside it. Download it again.")
    return sorted(set(shards.values()))


def weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    if (folder / INDEX).exists():
        return [folder / name for name in shard_names(folder / INDEX)]
    raise QdiffError(f"{folder} has no {SINGLE} or {INDEX}. Give a safetensors checkpoint.")


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """The file's tensors, under their own names, as views of its mapping."""
    tensors = {}
    try:
        with path.open("rb") as stream:
            mapped = MappedFile(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
        start = 8 + int.from_bytes(mapped.pages[:8], "little")
        if start > min(len(mapped.bytes), MAX_HEADER_BYTES):
            raise ValueError
        entries = json.loads(mapped.pages[8:start])
        entries.pop("__metadata__", None)
        for name, entry in entries.items():
            if entry["dtype"] not in ("BF16", "F16", "F32"):
                raise QdiffError(
                    f"{path} holds {entry['dtype']!r} tensors. "
                    "Give the unquantized checkpoint, in BF16, F16 or F32."
                )
            format, shape = FORMATS[entry["dtype"]], tuple(entry["shape"]) or (1,)
            first, end = entry["data_offsets"]
            if min(first, *shape) < 0:
                raise ValueError
            data = mapped.bytes[start:][first:end]
            rows = data.reshape(math.prod(shape[:-1]), format.row_bytes(shape[-1]))
            tensors[name] = Tensor(name, format, shape, rows, mapped.release)
    except OSError as error:
        raise QdiffError(f"cannot read {path}: {error.strerror}. Download it again.") from error
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise QdiffError(
            f"{path} is cut off, or is not a safetensors file. Download it again."
        ) from None
    return tensors
