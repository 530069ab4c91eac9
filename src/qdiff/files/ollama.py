"""Finds models in Ollama's store, which needs no server: manifests name blobs by their hash."""

import json
import os
import re
from pathlib import Path

from qdiff.errors import QdiffError
from qdiff.host import ollama_stores

_REGISTRY, _NAMESPACE, _TAG = "registry.ollama.ai", "library", "latest"
_LAYER = "application/vnd.ollama.image."


def _stores() -> list[Path]:
    if folder := os.environ.get("OLLAMA_MODELS"):
        return [Path(folder).expanduser()]
    return ollama_stores()


def _short(name: str) -> str:
    """A name as `ollama list` shows it."""
    if ":" not in name.rpartition("/")[2]:
        name += f":{_TAG}"
    return name.removeprefix(f"{_REGISTRY}/").removeprefix(f"{_NAMESPACE}/")


def _manifests() -> dict[str, Path]:
    found: dict[str, Path] = {}
    for store in _stores():
        try:
            for path in sorted(store.glob("manifests/*/*/*/[!.]*")):
                found.setdefault(_short("{}/{}/{}:{}".format(*path.parts[-4:])), path)
        except PermissionError:  # another user's store
            continue
    return found


def names() -> list[str]:
    return list(_manifests())


def find(name: str) -> Path | None:
    """The GGUF of the model `[HOST/][NAMESPACE/]NAME[:TAG]`, in upper or lower case."""
    for known, manifest in _manifests().items():
        if known.lower() == _short(name.lower()):
            return _blob(known, manifest)
    return None


def _blob(name: str, manifest: Path) -> Path:
    again = f"Run `ollama pull {name}`, or create it again."
    try:
        layers = json.loads(manifest.read_bytes())["layers"] or []
        digests = {layer["mediaType"]: str(layer["digest"]) for layer in layers}
    except OSError as error:
        raise QdiffError(f"cannot read {manifest}: {error.strerror}. {again}") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise QdiffError(f"Ollama's manifest {manifest} is damaged. {again}") from error
    if _LAYER + "adapter" in digests:
        raise QdiffError(
            f"Ollama's {name} has a LoRA adapter, which qdiff does not apply. "
            "Name its base model, or merge the two with llama-export-lora."
        )
    if _LAYER + "model" not in digests:
        raise QdiffError(f"Ollama keeps no GGUF for {name}. Name a model that is a local GGUF.")
    digest = digests[_LAYER + "model"]
    if not re.fullmatch("sha256[:-][0-9a-f]{64}", digest):
        raise QdiffError(f"Ollama's manifest {manifest} is damaged. {again}")
    blob = manifest.parents[4] / "blobs" / digest.replace(":", "-")
    if not blob.is_file():
        raise QdiffError(f"the weights of {name} are missing from Ollama's store. {again}")
    return blob
