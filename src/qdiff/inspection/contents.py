"""`qdiff inspect`."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass

from qdiff.errors import QdiffError
from qdiff.families.architecture import Architecture, read_architecture
from qdiff.families.forward import ForwardPass
from qdiff.files.model_file import ModelFile
from qdiff.graph import PAGE
from qdiff.inspection.roundings import held_bytes, matrices, rounding_words, weight_bytes
from qdiff.numerics.presets import NUMERICS
from qdiff.numerics.setup import Setup
from qdiff.runs.recording import as_prompt
from qdiff.sources import open_model
from qdiff.text.prompt import Prompt
from qdiff.text.tokenizer import Tokenizer

PREFILL_TOKENS = 512
USUAL_CONTEXT = 4096
FORMS = ("exact", "f32", "f32+deq16", "f32+deq")


@dataclass(frozen=True)
class TensorInfo:
    name: str
    format: str
    shape: tuple[int, ...]
    bytes: int


@dataclass(frozen=True)
class FormatInfo:
    format: str
    tensors: int
    weights: int
    bytes: int
    tuned: bool = True  # Every format has kernels. Scripts that ask still get their answer.


@dataclass(frozen=True)
class RoundingInfo:
    """What one set of numerics rounds in the products with these formats."""

    numerics: str
    formats: tuple[str, ...]
    decode: str
    prefill: str
    cache: str


@dataclass(frozen=True)
class MemoryInfo:
    setup: str
    weight_bytes: int
    cache_bytes: int | None  # For `Inspection.cache_tokens`.


@dataclass(frozen=True)
class ShapeInfo:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    rope_base: float  # 0 without RoPE.
    epsilon: float
    recurrent_layers: int = 0
    experts: int = 0
    experts_used: int = 0


@dataclass(frozen=True)
class PromptInfo:
    text: str
    tokens: tuple[int, ...]
    pieces: tuple[str, ...]


@dataclass(frozen=True)
class Inspection:
    path: str
    name: str | None
    family: str | None
    bytes: int
    shards: int
    shape: ShapeInfo | None
    problem: str | None  # Why qdiff cannot run it, where `shape` is None.
    tokenizer: str | None
    pretokenizer: str | None
    chat_template: bool
    formats: tuple[FormatInfo, ...]  # Largest first.
    tensors: tuple[TensorInfo, ...]
    roundings: tuple[RoundingInfo, ...]
    memory: tuple[MemoryInfo, ...]
    cache_tokens: int | None
    prompt: PromptInfo | None
    notes: tuple[str, ...] = ()  # What is passed over, and where engines read the file otherwise.


def inspect(
    model: str | os.PathLike[str] | ModelFile,
    prompt: str | Prompt | Iterable[int] | None = None,
    *,
    context: int | None = None,
) -> Inspection:
    """Describe a GGUF from its header alone, even one of a family that qdiff does not run."""
    file = open_model(model)
    try:
        architecture, problem = read_architecture(file), None
        ForwardPass(file, architecture, Setup.parse("f32"), 1, 1).build()
    except QdiffError as error:
        architecture, problem = None, str(error)
    tokens = (context or min(architecture.context, USUAL_CONTEXT)) if architecture else None
    return Inspection(
        path=str(file.path),
        name=file.text("general.name", None),
        family=file.text("general.architecture", None),
        bytes=file.size,
        shards=len(file.paths),
        shape=_shape(architecture) if architecture else None,
        problem=problem,
        tokenizer=file.text("tokenizer.ggml.model", None),
        pretokenizer=file.text("tokenizer.ggml.pre", None),
        chat_template="tokenizer.chat_template" in file.metadata,
        formats=_formats(file),
        tensors=tuple(
            TensorInfo(t.name, t.format.name, t.shape, t.data.nbytes) for t in file.tensors.values()
        ),
        roundings=_roundings(file),
        memory=tuple(_memory(file, Setup.parse(form), architecture, tokens) for form in FORMS),
        cache_tokens=tokens,
        prompt=None if prompt is None else _prompt(file, prompt),
        notes=architecture.notes if architecture else (),
    )


def _shape(architecture: Architecture) -> ShapeInfo:
    layers = architecture.layers
    mixtures = [layer.experts for layer in layers if layer.experts]
    return ShapeInfo(
        layers=len(layers),
        width=architecture.width,
        heads=max(layer.heads for layer in layers),
        kv_heads=max(layer.kv_heads for layer in layers),
        head_size=architecture.head_size,
        vocabulary=architecture.vocabulary,
        context=architecture.context,
        rope_base=max((layer.rotation.base for layer in layers if layer.rotation), default=0.0),
        epsilon=architecture.epsilon,
        recurrent_layers=sum(bool(layer.mixer and not layer.heads) for layer in layers),
        experts=max((experts.count for experts in mixtures), default=0),
        experts_used=max((experts.used for experts in mixtures), default=0),
    )


def _formats(file: ModelFile) -> tuple[FormatInfo, ...]:
    found = []
    for format in dict.fromkeys(tensor.format for tensor in file.tensors.values()):
        tensors = [tensor for tensor in file.tensors.values() if tensor.format == format]
        weights = sum(math.prod(tensor.shape) for tensor in tensors)
        size = sum(tensor.data.nbytes for tensor in tensors)
        found.append(FormatInfo(format.name, len(tensors), weights, size))
    return tuple(sorted(found, key=lambda info: -info.bytes))


def _roundings(file: ModelFile) -> tuple[RoundingInfo, ...]:
    samples = {tensor.format.name: tensor for tensor in matrices(file)}
    found = []
    for name, numerics in NUMERICS.items():
        if ":" in name or numerics.arithmetic == "float64":
            continue
        setup, alike = Setup(numerics), dict[tuple[str, str], list[str]]()
        for format, tensor in sorted(samples.items()):
            words = rounding_words(tensor, setup, 1), rounding_words(tensor, setup, PREFILL_TOKENS)
            alike.setdefault(words, []).append(format)
        cache = "int16" if setup.is_exact else numerics.cache
        found += [RoundingInfo(name, tuple(names), *words, cache) for words, names in alike.items()]
    return tuple(found)


def _memory(
    file: ModelFile, setup: Setup, architecture: Architecture | None, tokens: int | None
) -> MemoryInfo:
    if not (architecture and tokens):
        return MemoryInfo(str(setup), weight_bytes(file, setup), None)
    graph = ForwardPass(file, architecture, setup, 1, 1).build()
    cache = sum(graph.page_bytes.values()) * tokens // PAGE + sum(graph.state_bytes.values())
    return MemoryInfo(str(setup), held_bytes(graph.matrices, setup), cache)


def _prompt(file: ModelFile, source: str | Prompt | Iterable[int]) -> PromptInfo:
    tokenizer = Tokenizer(file)
    prompt = source if isinstance(source, Prompt) else as_prompt(source, file, tokenizer)
    text = prompt.text or tokenizer.decode(prompt.ids)
    return PromptInfo(text, prompt.ids, tuple(map(tokenizer.piece, prompt.ids)))
