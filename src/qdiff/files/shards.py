"""The names of a model that is split over several files."""

import re
from pathlib import Path

from qdiff.errors import QdiffError

_SHARD = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf", re.DOTALL)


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
