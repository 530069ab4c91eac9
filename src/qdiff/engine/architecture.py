"""Model families, as data for the one forward pass."""

import math
from dataclasses import dataclass, replace

from qdiff.engine.graph import Activation, Pairing
from qdiff.engine.rotation import Rotation, Yarn
from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile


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
    name = file.text("general.architecture")
    if name not in FAMILIES:
        raise QdiffError(
            f"the model family {name!r} is not supported. Use one of {', '.join(FAMILIES)}."
        )
    family = FAMILIES[name]
    if "token_embd.weight" not in file.tensors:
        raise QdiffError("the file has no token_embd.weight, so it is not a whole model.")
    count = file.integer(f"{name}.block_count")
    width = file.integer(f"{name}.embedding_length")
    heads = file.per_layer(f"{name}.attention.head_count", count)
    kv_heads = file.per_layer(f"{name}.attention.head_count_kv", count, default=heads[0])
    hidden = file.per_layer(f"{name}.feed_forward_length", count)
    head_size = file.integer(f"{name}.attention.key_length", default=width // heads[0])
    rotation = _read_rotation(file, name, head_size)
    window = file.integer(f"{name}.attention.sliding_window", default=0)

    layers = []
    for index in range(count):
        layer = Layer(heads[index], kv_heads[index], hidden[index], rotation, None)
        if window and family.global_every and (index + 1) % family.global_every:
            base = file.number(f"{name}.rope.freq_base_swa", default=10_000.0)
            layer = replace(layer, rotation=Rotation(head_size, base), window=window)
        layers.append(layer)

    # Gemma 3 27B scales scores by the width per head, and its file does not say so.
    scaled_by = width // heads[0] if (name, count) == ("gemma3", 62) else head_size
    return Architecture(
        name=name,
        family=family,
        vocabulary=file.tensors["token_embd.weight"].rows,
        context=file.integer(f"{name}.context_length"),
        width=width,
        head_size=head_size,
        epsilon=file.number(f"{name}.attention.layer_norm_rms_epsilon"),
        attention_scale=1 / math.sqrt(scaled_by),
        embedding_scale=math.sqrt(width) if family.scales_embeddings else 1.0,
        layers=tuple(layers),
    )


def _read_rotation(file: ModelFile, name: str, head_size: int) -> Rotation:
    kind = file.text(f"{name}.rope.scaling.type", default="linear")
    stretch = file.number(f"{name}.rope.scaling.factor", default=0.0) or 1.0
    divisors = file.tensors.get("rope_freqs.weight")
    original = f"{name}.rope.scaling.original_context_length"
    return Rotation(
        head_size,
        file.number(f"{name}.rope.freq_base", default=10_000.0),
        1.0 if kind == "none" else stretch,
        tuple(divisors.floats().tolist()) if divisors else None,
        Yarn(file.integer(original)) if kind == "yarn" else None,
    )
