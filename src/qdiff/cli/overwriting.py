"""Keeps every command's outputs off its inputs."""

import glob
import os
import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.storage import require_output

# Arguments, by their `dest`. Any other that names an existing file is taken for an input.
OUTPUTS = ("html", "save", "output", "reproducer")
TEXTS = ("prompt", "system", "text", "stop")


def require_outputs(args: Namespace, models: Sequence[ModelFile]) -> None:
    outputs = [path for name in OUTPUTS if (path := getattr(args, name, None))]
    if len({os.path.realpath(path) for path in outputs}) < len(outputs):
        raise QdiffError(f"two outputs are both {outputs[-1]}. Give each a name of its own.")
    for path in outputs:
        require_output(path, [*(p for model in models for p in model.paths), *_inputs(args)])


def _inputs(args: Namespace) -> Iterator[Path]:
    for name, value in vars(args).items():
        for word in value if isinstance(value, list) else [value]:
            if isinstance(word, str | Path) and word and name not in (*OUTPUTS, *TEXTS):
                with suppress(OSError, ValueError, RuntimeError):  # It names no file.
                    yield from _with_companions(Path(word).expanduser())


def _with_companions(path: Path) -> Iterator[Path]:
    """A checkpoint's folder, one shard or one of llama-debug's files stands for several files."""
    from qdiff.runs.readers import debug_files

    yield path
    if (path / "config.json").is_file():
        yield from (p for p in path.iterdir() if p.suffix in (".safetensors", ".json"))
    elif path.is_file():
        yield from debug_files(path)
        if shard := re.fullmatch(r"(.*)-\d{5}(-of-\d{5}\.gguf)", path.name):
            yield from path.parent.glob(f"{glob.escape(shard[1])}-*{shard[2]}")
