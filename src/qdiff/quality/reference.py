"""The unquantized model, and whether a GGUF was made from it."""

import os

from qdiff.errors import QdiffError
from qdiff.families.architecture import read_architecture
from qdiff.families.dialects import standard
from qdiff.files.model_file import ModelFile
from qdiff.making.checkpoint import open_checkpoint
from qdiff.making.like_gguf import BORROWED
from qdiff.making.vocabulary import NORMAL
from qdiff.progress import Progress
from qdiff.sources import DEMO_PREFIX, open_model, resolve

TOKENS, TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
# Converters differ in whether they write these.
OPTIONAL = ("output.weight", "rope_freqs.weight")


def open_reference(source: str, like: ModelFile, progress: Progress | None = None) -> ModelFile:
    """A checkpoint's folder or name on the hub, or else a GGUF. `like` was made from it."""
    if source.endswith(".safetensors"):
        raise QdiffError(f"{source} is only a checkpoint's weights. Give the folder that holds it.")
    is_file = os.path.isfile(source)  # noqa: PTH113
    if is_file or source.endswith(".gguf") or source.startswith(DEMO_PREFIX):
        return open_model(resolve(source, progress))
    return open_checkpoint(source, progress, like)


def check_origin(file: ModelFile, name: str, reference: ModelFile, source: str) -> None:
    """Raise unless the two models have one vocabulary and one shape."""
    if difference := _other_vocabulary(file, reference) or _other_shape(file, reference):
        raise QdiffError(
            f"{name} and the reference {source} {difference}. "
            "Give the checkpoint that this GGUF was made from."
        )


def _other_vocabulary(file: ModelFile, reference: ModelFile) -> str | None:
    sizes = [read_architecture(model).vocabulary for model in (file, reference)]
    other_size = f"have vocabularies of {sizes[0]} and {sizes[1]} tokens"
    if TOKENS not in file.metadata or TOKENS not in reference.metadata:
        return other_size if sizes[0] != sizes[1] else None
    # Converters rename special tokens, and some drop the padding after the last word.
    ours, theirs = _words(file), _words(reference)
    if max(ours | theirs, default=0) >= min(sizes):
        return other_size
    for id, word in ours.items():
        if theirs.get(id, word) != word:
            return f"have other vocabularies: token {id} is {word!r:.40} and {theirs[id]!r:.40}"
    return None


def _words(file: ModelFile) -> dict[int, str]:
    tokens, types = file.strings(TOKENS), file.numbers(TYPES)
    kinds = [NORMAL] * len(tokens) if types is None else types.tolist()
    pairs = enumerate(zip(tokens, kinds, strict=False))
    return {id: token for id, (token, kind) in pairs if kind == NORMAL}


def _other_shape(file: ModelFile, reference: ModelFile) -> str | None:
    ours, theirs = read_architecture(file), read_architecture(reference)
    sizes: dict[str, tuple[object, object]] = {
        "family": (ours.name, theirs.name),
        "width": (ours.width, theirs.width),
        "depth": (len(ours.layers), len(theirs.layers)),
        "head size": (ours.head_size, theirs.head_size),
    }
    file, reference = standard(file), standard(reference)
    names = {*file.tensors, *reference.tensors} - ours.passed_over - theirs.passed_over
    if BORROWED in reference.metadata:  # Its tensors fit that header, under names of their own.
        names &= file.tensors.keys() & reference.tensors.keys()
    for name in sorted(names - {"token_embd.weight", *OPTIONAL}):
        tensors = file.tensors.get(name), reference.tensors.get(name)
        shapes = [tensor.shape if tensor else "absent" for tensor in tensors]
        sizes[name] = shapes[0], shapes[1]
    for what, (first, second) in sizes.items():
        if first != second:
            return f"differ in shape: {what} is {first} and {second}"
    return None
