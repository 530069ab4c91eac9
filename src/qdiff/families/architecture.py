"""Model families, as data for the one forward pass."""

import math
from dataclasses import dataclass

import numpy as np

from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.graph import Activation, Pairing
from qdiff.numerics.rotation import Rotation, Yarn

MAX_LAYERS = 1024
MAX_WIDTH = 1 << 20
MAX_CONTEXT = 1 << 30
HEAD_SIZES = range(32, 257, 32)  # What the attention kernels take.


@dataclass(frozen=True)
class Family:
    """What a file does not say about itself. Biases and extra norms are used where it has them."""

    pairing: Pairing = "halves"
    activation: Activation = "silu"
    scales_embeddings: bool = False
    # Every nth layer sees the whole context; the others slide, and rotate with their own base.
    global_every: int | None = None


FAMILIES = {
    "llama": Family(pairing="neighbours"),
    "qwen2": Family(),
    "qwen3": Family(),
    "gemma3": Family(activation="gelu", scales_embeddings=True, global_every=6),
}


@dataclass(frozen=True)
class Layer:
    heads: int
    kv_heads: int
    hidden: int
    rotation: Rotation
    window: int | None


@dataclass(frozen=True)
class Architecture:
    name: str
    family: Family
    vocabulary: int
    context: int
    width: int
    head_size: int
    epsilon: float
    attention_scale: float
    embedding_scale: float
    layers: tuple[Layer, ...]


def read_architecture(file: ModelFile) -> Architecture:
    """The file's model, with every number checked: native code trusts what comes from here."""
    header = _Header(file)
    family = FAMILIES[header.name]
    count = header.count("block_count", MAX_LAYERS)
    width = header.count("embedding_length", MAX_WIDTH)
    context = header.count("context_length", MAX_CONTEXT)
    heads = header.counts("attention.head_count", count)
    kv_heads = header.counts("attention.head_count_kv", count, default=heads)
    head_size = header.count("attention.key_length", MAX_WIDTH, default=width // heads[0] or 1)
    _refuse_unsupported(header, head_size)
    hidden = header.counts("feed_forward_length", count)
    for queries, keys in zip(heads, kv_heads, strict=True):
        if queries % keys:
            raise header.invalid("attention.head_count_kv", keys, f"a divisor of {queries}")

    embeddings = file.tensors.get("token_embd.weight")
    if embeddings is None or embeddings.shape[1:] != (width,):
        raise QdiffError(
            f"{file.path} has no token_embd.weight of width {width}. Download or convert it again."
        )

    full = _read_rotation(header, head_size, context)
    windows = _read_windows(header, family, count)
    local = Rotation(head_size, header.real("rope.freq_base_swa", 2, 1e15, default=10_000.0))
    rotations = [local if window else full for window in windows]

    # Gemma 3 27B scales scores by the width per head, and its file does not say so.
    scaled_by = width / heads[0] if (header.name, count) == ("gemma3", 62) else head_size
    return Architecture(
        name=header.name,
        family=family,
        vocabulary=embeddings.rows,
        context=context,
        width=width,
        head_size=head_size,
        epsilon=header.real("attention.layer_norm_rms_epsilon", 1e-20, 1),
        attention_scale=header.real("attention.scale", 0, 0.5, 0.0) or 1 / math.sqrt(scaled_by),
        embedding_scale=math.sqrt(width) if family.scales_embeddings else 1.0,
        layers=tuple(map(Layer, heads, kv_heads, hidden, rotations, windows)),
    )


class _Header:
    """A family's own keys, each read within limits."""

    def __init__(self, file: ModelFile) -> None:
        self.file, self.name = file, file.text("general.architecture")
        if self.name not in FAMILIES:
            raise QdiffError(
                f"the model family {self.name!r:.60} is not supported. "
                f"Use one of {', '.join(FAMILIES)}."
            )

    def key(self, name: str) -> str:
        return f"{self.name}.{name}"

    def count(self, name: str, most: int, default: int | None = None) -> int:
        key = self.key(name)
        value = self.file.integer(key) if default is None else self.file.integer(key, default)
        if not 1 <= value <= most:
            raise self.invalid(name, value, f"1 to {most}")
        return value

    def counts(self, name: str, layers: int, default: tuple[int, ...] = ()) -> tuple[int, ...]:
        key, read = self.key(name), self.file.per_layer
        values = read(key, layers, default) if default else read(key, layers)
        for value in values:
            if not 1 <= value <= MAX_WIDTH:
                raise self.invalid(name, value, f"1 to {MAX_WIDTH}")
        return values

    def real(self, name: str, least: float, most: float, default: float | None = None) -> float:
        key = self.key(name)
        value = self.file.number(key) if default is None else self.file.number(key, default)
        if not least <= value <= most:
            raise self.invalid(name, value, f"{least:g} to {most:g}")
        return value

    def invalid(self, name: str, value: float, wanted: str) -> QdiffError:
        return QdiffError(
            f"{self.file.path} has {value:g} for {self.key(name)!r}, where qdiff needs {wanted}. "
            "Download or convert it again."
        )

    def unsupported(self, what: str) -> QdiffError:
        return QdiffError(
            f"{self.file.path} has {what}, which qdiff does not run. Choose another model."
        )


def _refuse_unsupported(header: _Header, head_size: int) -> None:
    """To ignore one of these would give wrong logits in silence."""
    file, key = header.file, header.key
    if head_size not in HEAD_SIZES:
        raise header.unsupported(f"heads of size {head_size} (not a multiple of 32 up to 256)")
    for name in "attention.value_length", "rope.dimension_count":
        if (size := file.integer(key(name), head_size)) != head_size:
            raise header.unsupported(f"{name} {size} in heads of size {head_size}")
    if file.integer(key("expert_count"), 0) > 1:
        raise header.unsupported("a mixture of experts")
    if any(file.number(key(f"{where}_logit_softcapping"), 0) for where in ("attn", "final")):
        raise header.unsupported("soft-capped logits")
    if not file.flag(key("attention.causal"), True):
        raise header.unsupported("attention in both directions")
    for name in file.tensors:
        if not name.endswith((".weight", ".bias")) or ".attn_qkv." in name:
            raise header.unsupported(f"the tensor {name!r:.60}")


def _read_windows(header: _Header, family: Family, count: int) -> list[int | None]:
    """How far back each layer sees, where that is not the whole context."""
    file, name = header.file, "attention.sliding_window"
    if not family.global_every or not file.integer(header.key(name), 0):
        return [None] * count
    window, pattern = header.count(name, MAX_CONTEXT), header.key(f"{name}_pattern")
    if np.isscalar(file.metadata.get(pattern, 0)):
        period = file.integer(pattern, family.global_every)
        slides = tuple((index + 1) % period if period else 1 for index in range(count))
    else:
        slides = file.per_layer(pattern, count)
    return [window if sliding else None for sliding in slides]


def _read_rotation(header: _Header, head_size: int, context: int) -> Rotation:
    file = header.file
    kind = file.text(header.key("rope.scaling.type"), "linear")
    if kind not in ("none", "linear", "yarn"):
        raise header.unsupported(f"the rotation scaling {kind!r:.40}")
    older = header.real("rope.scale_linear", 0, 1e6, default=0.0)
    stretch = header.real("rope.scaling.factor", 0, 1e6, default=older)

    gain, yarn = header.real("rope.scaling.attn_factor", 0.01, 100, default=1.0), None
    if kind == "yarn":
        yarn = Yarn(
            header.count("rope.scaling.original_context_length", MAX_CONTEXT, default=context),
            header.real("rope.scaling.yarn_beta_fast", 1e-3, 1e6, default=Yarn.fast_turns),
            header.real("rope.scaling.yarn_beta_slow", 1e-3, 1e6, default=Yarn.slow_turns),
            gain,
        )
    elif gain != 1:
        raise header.unsupported("an attention factor without YaRN")

    divisors = None
    if tensor := file.tensors.get("rope_freqs.weight"):
        if tensor.shape == (head_size // 2,):
            divisors = tuple(tensor.floats().tolist())
        if not divisors or not all(0 < divisor < math.inf for divisor in divisors):
            raise QdiffError(
                f"rope_freqs.weight in {file.path} is not {head_size // 2} positive numbers. "
                "Download or convert it again."
            )
    base = header.real("rope.freq_base", 2, 1e15, default=10_000.0)
    return Rotation(head_size, base, stretch if stretch and kind != "none" else 1.0, divisors, yarn)
