"""A checkpoint's files, through the Hugging Face cache."""

import os
import re
from pathlib import Path

from qdiff.errors import QdiffError
from qdiff.files.hub import NoSuchFile, download
from qdiff.making.folder import INDEX, SINGLE, shard_names
from qdiff.progress import Progress


def checkpoint_folder(source: str | os.PathLike[str], progress: Progress | None = None) -> Path:
    """A folder as it is. For a name on the hub, its folder in the cache, filled if need be."""
    name = os.fspath(source)
    if name and os.path.isdir(folder := os.path.expanduser(name)):  # noqa: PTH111, PTH112
        return Path(folder)
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or os.path.exists(name):  # noqa: PTH110
        raise QdiffError(
            f"{name!r} is neither a folder nor a name such as HuggingFaceTB/SmolLM2-135M-Instruct. "
            "Give the folder that holds config.json and the safetensors."
        )
    folder_in_cache = download(name, "config.json", progress).parent
    revision = folder_in_cache.name  # Every file must come from one commit.
    sharded = (folder_in_cache / INDEX).exists()
    if sharded or not _download_if_there(name, SINGLE, progress, revision):
        for shard in shard_names(download(name, INDEX, progress, revision)):
            download(name, shard, progress, revision)
    _download_if_there(name, "tokenizer.json", progress, revision)
    return folder_in_cache


def _download_if_there(repo: str, name: str, progress: Progress | None, revision: str) -> bool:
    try:
        download(repo, name, progress, revision)
    except NoSuchFile:
        return False
    return True
