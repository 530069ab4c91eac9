"""The files in a checkpoint's folder."""

import json
import math
from pathlib import Path
from typing import Any

from qdiff.errors import QdiffError
from qdiff.files.formats import FORMATS
from qdiff.files.safetensors import read_safetensors
from qdiff.files.tensor import Tensor

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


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


def read_weights(path: Path) -> list[Tensor]:
    """The file's tensors, under their own names, as views of its mapping."""
    tensors = []
    for name, stored in read_safetensors(path, "Download it again.")[0].items():
        if stored.dtype not in ("BF16", "F16", "F32"):
            raise QdiffError(
                f"{path} holds {stored.dtype!r} tensors. "
                "Give the unquantized checkpoint, in BF16, F16 or F32."
            )
        format, shape = FORMATS[stored.dtype], stored.shape or (1,)
        rows = stored.data.reshape(math.prod(shape[:-1]), format.row_bytes(shape[-1]))
        tensors.append(Tensor(name, format, shape, rows, stored.release))
    return tensors
