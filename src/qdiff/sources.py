"""From what a user calls a model to a file on this machine."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from qdiff.errors import QdiffError
from qdiff.files import hub, ollama
from qdiff.files.model_file import ModelFile, open_gguf
from qdiff.files.shards import shard_names
from qdiff.progress import Progress

DEMO_PREFIX = "demo:"
# Projectors, importance matrices and draft models. A whole model may have MTP later in its name.
_COMPANION = re.compile(
    r"mmproj|imatrix|(^|/)(mtp|draft)[-_./]|(?<![a-z0-9])(eagle3|dflash|dspark)[-_./]|mtp\.gguf$",
    re.IGNORECASE,
)
_USUAL_QUANTS = ("Q4_K_M", "Q8_0")  # llama.cpp's order, so that `-hf REPO` means the same file


def open_model(model: str | os.PathLike[str] | ModelFile) -> ModelFile:
    """Map the model that `resolve` finds. One that is open already comes back as it is."""
    return model if isinstance(model, ModelFile) else open_gguf(resolve(model))


def resolve(model: str | os.PathLike[str], progress: Progress | None = None) -> Path:
    """The file at a path or, if there is none, the demo's or Ollama's model of that name."""
    name = os.fspath(model)
    if not name:
        raise QdiffError("the model's name is empty. Give a GGUF's path, or an Ollama model.")
    # `os.path` answers False for a name that is too long or a home that is unknown; `Path` raises.
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if os.path.isfile(path):  # noqa: PTH113
        return path
    if name.startswith(DEMO_PREFIX):
        from qdiff.making.demo import demo_file

        return demo_file(name.removeprefix(DEMO_PREFIX).upper(), progress)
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


def from_hub(name: str, progress: Progress | None = None) -> Path:
    """The GGUF `OWNER/REPO[:QUANT]` in the Hugging Face cache, downloaded if it is not there.

    A cached file is used without asking for a newer one, so that runs stay comparable.
    """
    repo, _, quant = re.sub(r"^(https://)?(hf|huggingface)\.co/", "", name).partition(":")
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", repo, re.ASCII):
        raise QdiffError(f"{name!r} is no Hugging Face repository. Write OWNER/REPO[:QUANT].")
    quant = "" if quant == "latest" else quant
    cached = _cached_files(repo)
    if chosen := _choose(cached, quant or _USUAL_QUANTS[0]):
        return cached[chosen]
    try:
        listed = hub.file_names(repo)
    except hub.Unreachable as error:
        if chosen := _choose(cached, quant):
            return cached[chosen]
        have = f", which has {_summary(cached)}" if _models(cached) else ""
        raise QdiffError(
            f"cannot reach Hugging Face, and {name} is not in its cache{have}. "
            "Connect (and unset HF_HUB_OFFLINE), or give a file with -m."
        ) from error
    if not _models(listed):
        raise QdiffError(f"{repo} has no GGUF model. Name a repository that has, often REPO-GGUF.")
    if not (chosen := _choose(listed, quant)):
        raise QdiffError(f"{repo} has no {quant} file. Name one of {_summary(listed)}.")
    first, *_ = [hub.download(repo, shard, progress) for shard in shard_names(chosen)]
    return first


def _models(files: Iterable[str]) -> list[str]:
    """The models among `files`: whole files, and the first shards of complete sets."""
    names = {name for name in files if name.endswith(".gguf") and not _COMPANION.search(name)}
    return sorted({shards[0] for shards in map(shard_names, names) if names.issuperset(shards)})


def _choose(files: Iterable[str], quant: str) -> str | None:
    models = _models(files)
    for wanted in [quant] if quant else _USUAL_QUANTS:
        # Whole words only: F16 is not BF16, and Q4_K is not Q4_K_S.
        word = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}([.-]|$)", re.IGNORECASE)
        if chosen := next(filter(word.search, models), None):
            return chosen
    return models[0] if models and not quant else None


def _summary(files: Iterable[str]) -> str:
    quant = re.compile(r"(?<![a-z0-9])([it]?q\d(_[a-z0-9]+)*|b?fp?(16|32))(?=[.-])", re.IGNORECASE)
    labels = [found[0] if (found := quant.search(name)) else repr(name) for name in _models(files)]
    return ", ".join(dict.fromkeys(labels))


def _cached_files(repo: str) -> dict[str, Path]:
    """Each whole model in the cache, from the latest snapshot that has it."""
    found: dict[str, Path] = {}
    for snapshot in hub.snapshots(repo):
        files = [path for path in snapshot.rglob("*.gguf") if path.is_file()]
        for model in _models(path.relative_to(snapshot).as_posix() for path in files):
            found |= {shard: snapshot / shard for shard in shard_names(model)}
    return found
