"""From what a user calls a model to a file on this machine."""

import os
import re
from pathlib import Path

from qdiff.errors import QdiffError
from qdiff.files import ollama

_SHARD = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf", re.DOTALL)


def resolve(model: str | os.PathLike[str]) -> Path:
    """The file at a path or, if there is none, the model of that name in Ollama's store."""
    name = os.fspath(model)
    if not name:
        raise QdiffError("the model's name is empty. Give a GGUF's path, or an Ollama model.")
    # `os.path` answers False for a name that is too long or a home that is unknown; `Path` raises.
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if os.path.isfile(path):  # noqa: PTH113
        return path
    if blob := ollama.find(name):
        return blob
    if os.path.isdir(path):  # noqa: PTH112
        if inside := min(path.glob("*.gguf"), default=None):
            raise QdiffError(f"{path} is a folder. Name a file in it, such as {inside}.")
        raise QdiffError(f"{path} is a folder with no GGUF in it. Give a .gguf model file.")
    if os.path.exists(path):  # noqa: PTH110
        raise QdiffError(f"{path} is a pipe or a device. Save the model to a file, and give that.")
    if "://" in name:
        raise QdiffError(f"{name} is a URL. Download the file, or use -hf REPO[:QUANT].")
    if path.suffix == ".gguf" or path.is_absolute():
        raise QdiffError(f"there is no file {path}. Check the path.")
    known = ", ".join(ollama.names()[:8])
    raise QdiffError(
        f"{name} is neither a file nor a model in Ollama's store"
        + (f", which has {known}" if known else "")
        + ". Check the name, or use -hf REPO[:QUANT] for Hugging Face."
    )


def shard_names(name: str) -> list[str]:
    """The names of all the shards that go with `name`, or just `name` if it is no shard's."""
    if not (match := _SHARD.fullmatch(name)) or not (count := int(match["count"])):
        return [name]
    return [f"{match['stem']}-{index:05}-of-{count:05}.gguf" for index in range(1, count + 1)]


def shard_paths(path: Path, count: int) -> list[Path]:
    """The `count` shards of the model that has one at `path`."""
    paths = [path.with_name(name) for name in shard_names(path.name)]
    if len(paths) != count:
        raise QdiffError(
            f"{path} is one of {count} shards, but is not named as one. "
            f"Put them in one folder, as NAME-00001-of-{count:05}.gguf and so on."
        )
    for shard in paths:
        if not shard.is_file():
            raise QdiffError(f"the shard {shard} is missing. Download all {count} to that folder.")
    return paths
