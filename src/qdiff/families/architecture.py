"""One file's model, as data for the one forward pass."""

import math
import re
from dataclasses import dataclass, field, replace

import numpy as np

from qdiff.errors import QdiffError
from qdiff.families import rope
from qdiff.families.family import SCALED_BY_WIDTH, Family, Mixer
from qdiff.families.header import MAX_CONTEXT, Header
from qdiff.families.sizes import Experts, Latent, State, read_experts, read_latent, read_state
from qdiff.files.model_file import ModelFile
from qdiff.graph.rows import MAX_HEAD_SIZE
from qdiff.numerics.presets import LLAMA_CPP
from qdiff.numerics.rotation import Rotation, yarn_gain
from qdiff.numerics.rules import Numerics

MAX_LAYERS = 1024
# What the forward pass must read, if a file has it. Other tensors belong to other models.
TEXT_TENSORS = ("blk.", "output", "token_", "position_", "per_layer_", "rope_")


@dataclass(frozen=True)
class Layer:
    heads: int  # This and the next are 0 in a layer with no attention.
    kv_heads: int
    hidden: int  # Of the dense feed-forward block, or 0.
    rotation: Rotation | None
    window: int | None
    mixer: Mixer | None = "attention"
    head_size: int | None = None  # Where it is not the model's.
    query_rotation: Rotation | None = None  # Where it is not the keys'.
    cache_of: int | None = None  # An earlier layer, whose keys and values it takes.
    experts: Experts | None = None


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
    residual_scale: float = 1.0  # Of what a block adds.
    logit_divisor: float = 1.0
    score_cap: float | None = None
    logit_cap: float | None = None
    layer_input: int = 0  # The width of the embedding that each layer has of its own.
    latent: Latent | None = None
    state: State | None = None
    long_rope_from: int = 0  # The least context at which llama.cpp takes the same LongRoPE factors.
    # Tensors that are no part of the text model, and what a user would not expect.
    passed_over: frozenset[str] = field(default=frozenset(), repr=False)
    notes: tuple[str, ...] = field(default=(), repr=False)


def read_architecture(file: ModelFile, numerics: Numerics | None = None) -> Architecture:
    """The file's model, with every number checked: native code trusts what comes from here.

    It is the publisher's model, but for the `numerics` of an engine that is known to run another.
    """
    header = Header(file)
    as_llama_cpp = numerics is not None and numerics.emulates == LLAMA_CPP
    blocks = header.count("block_count", MAX_LAYERS)
    count = blocks - header.size("nextn_predict_layers", blocks - 1)
    width = header.count("embedding_length")
    context = header.count("context_length", MAX_CONTEXT)
    if not header.flag("attention.causal", True):
        raise header.unsupported("attention in both directions")
    embeddings = file.tensors.get("token_embd.weight")
    if embeddings is None or embeddings.shape[1:] != (width,):
        raise QdiffError(
            f"{file.path} has no token_embd.weight of width {width}. Download or convert it again."
        )

    layers = _read_layers(header, blocks)[:count]
    heads = next((layer.heads for layer in layers if layer.heads), 1)
    if latent := read_latent(header):
        head_size = latent.key_size
    else:
        head_size = _read_head_size(header, "", width // heads or 1)
    layers = _with_attention(header, layers, blocks, head_size, context, as_llama_cpp)

    scaled_by = width / heads if (header.name, count) in SCALED_BY_WIDTH else head_size
    scale = header.real("attention.scale", 0, 16, 0.0) or 1 / math.sqrt(scaled_by)
    if latent and (rotation := layers[0].rotation) and rotation.yarn:
        gain = yarn_gain(rotation.stretch, rope.log_multiplier(header))
        scale *= gain * gain
    own_scale = math.sqrt(width) if header.family.scales_embeddings else 1.0
    architecture = Architecture(
        name=header.name,
        family=header.family,
        vocabulary=embeddings.rows,
        context=context,
        width=width,
        head_size=head_size,
        epsilon=header.real("attention.layer_norm_rms_epsilon", 1e-20, 1),
        attention_scale=scale,
        embedding_scale=header.own("embedding_scale", 1e-6, 1e6) or own_scale,
        layers=tuple(layers),
        residual_scale=header.own("residual_scale", 1e-6, 1e6) or 1.0,
        logit_divisor=header.own("logit_scale", 1e-6, 1e6) or 1.0,
        score_cap=header.own("attn_logit_softcapping", 0.1, 1000) or None,
        logit_cap=header.own("final_logit_softcapping", 0.1, 1000) or None,
        layer_input=int(header.own("embedding_length_per_layer_input", 1, 1 << 12)),
        latent=latent,
        state=read_state(header, {layer.mixer for layer in layers}),
        long_rope_from=rope.long_from(header, context),
        passed_over=_passed_over(header, count, blocks),
    )
    header.check_unread()
    return replace(architecture, notes=tuple(header.notes))


def _read_layers(header: Header, blocks: int) -> list[Layer]:
    """Each layer's mixer and feed-forward block."""
    family = header.family
    least = 0 if family.recurrence else 1
    heads = header.counts("attention.head_count", blocks, least=least)
    kv_heads = header.counts("attention.head_count_kv", blocks, heads, least)
    if family.recurrence == "delta" and (all(kv_heads) or header.has("attention.recurrent_layers")):
        period = header.count("full_attention_interval")
        usual = tuple(int((index + 1) % period > 0) for index in range(blocks))
        recurs = header.counts("attention.recurrent_layers", blocks, usual, least=0)
        kv_heads = tuple(0 if skip else n for n, skip in zip(kv_heads, recurs, strict=True))
    header.pass_over("full_attention_interval")
    hidden = header.counts("feed_forward_length", blocks, default=0, least=0)
    experts = read_experts(header, hidden)

    layers = []
    for queries, keys, dense, own in zip(heads, kv_heads, hidden, experts, strict=True):
        if keys and (not queries or queries % keys):
            raise header.invalid("attention.head_count_kv", keys, f"a divisor of {queries}")
        mixer = family.attention if keys else family.recurrence
        if family.one_block_a_layer:
            mixer, own = (None, own) if dense else (mixer, None)
        elif not dense and (not own or family.experts == "beside"):
            raise header.invalid("feed_forward_length", dense, "1 or more")
        queries, keys = (queries, keys) if mixer == family.attention else (0, 0)
        dense = 0 if own and family.experts == "instead" else dense
        layers.append(Layer(queries, keys, dense, None, None, mixer, experts=own))
    return layers


def _read_head_size(header: Header, suffix: str, default: int) -> int:
    size = header.count(f"attention.key_length{suffix}", default=default)
    if size % 2 or size > MAX_HEAD_SIZE:
        raise header.unsupported(f"heads of size {size} (not even, or over {MAX_HEAD_SIZE})")
    if (values := header.count(f"attention.value_length{suffix}", default=size)) != size:
        raise header.unsupported(f"attention.value_length{suffix} {values} in heads of size {size}")
    return size


def _read_rotated(header: Header, suffix: str, head_size: int, default: int) -> int:
    size = header.count(name := f"rope.dimension_count{suffix}", head_size, default, least=2)
    # No Llama has partial RoPE. Ollama's converter can write this from the width by mistake.
    if size % 2 or (size != head_size and header.name == "llama"):
        raise header.unsupported(f"{name} {size} in heads of size {head_size}")
    return size


def _with_attention(
    header: Header, layers: list[Layer], blocks: int, size: int, context: int, as_llama_cpp: bool
) -> list[Layer]:
    """The layers with their windows, their RoPE and their caches."""
    family, windows = header.family, _read_windows(header, blocks, context)
    if as_llama_cpp and header.name == "phi3":
        windows = [None] * blocks
    elif header.name == "phi3" and windows[0] and windows[0] < context:
        header.notes.append(f"The window of {windows[0]} tokens is applied. llama.cpp ignores it.")
    local_size = _read_head_size(header, "_swa", size)
    full = local = None
    switch = "rope.scaling.finetuned"
    if family.rotates and (switch not in family.keys or header.flag(switch, True)):
        rotated = _read_rotated(header, "", size, size)
        full = rope.read_rotation(header, rotated, context, as_llama_cpp)
        rotated = _read_rotated(
            header, "_swa", local_size, rotated if local_size == size else local_size
        )
        local = rope.read_local_rotation(header, full, rotated)
    else:
        header.pass_over("rope.")
    if header.family.attention == "latent" and full and full.head_size == size:
        raise header.invalid("attention.key_length_mla", size, "more than rope.dimension_count")
    temperature = rope.read_temperature(header, context)
    if temperature and (not full or full.head_size != size):
        raise header.unsupported("an attention.temperature_scale with partial RoPE")

    owners = len(layers) - int(header.own("attention.shared_kv_layers", 1, len(layers) - 1))
    for index, (layer, window) in enumerate(zip(layers, windows, strict=False)):
        if not layer.heads:
            continue
        rotation = local if window else full
        layer = replace(layer, rotation=rotation, window=window)
        if window and local_size != size:
            layer = replace(layer, head_size=local_size)
        if rotation and temperature:
            layer = replace(layer, query_rotation=replace(rotation, temperature=temperature))
        if index >= owners:
            alike = [earlier for earlier in range(owners) if windows[earlier] == window]
            if not alike:
                raise header.unsupported("attention.shared_kv_layers with no cache to share")
            layer = replace(layer, cache_of=alike[-1], kv_heads=layers[alike[-1]].kv_heads)
        layers[index] = layer
    return layers


def _read_windows(header: Header, count: int, context: int) -> list[int | None]:
    """How far back each layer sees, where that is not the whole context."""
    file, name, usual = header.file, "attention.sliding_window", header.family.global_every
    window, pattern = header.size(name, MAX_CONTEXT), header.key(f"{name}_pattern")
    if usual is None and 0 < window < context:
        raise header.unsupported(f"an {name} of {window}")
    if usual is None or not window:
        return [None] * count
    if np.isscalar(file.metadata.get(pattern, 0)):
        period = file.integer(pattern, usual)
        slides = tuple((index + 1) % period if period else 1 for index in range(count))
    else:
        slides = file.per_layer(pattern, count)
    return [window if sliding else None for sliding in slides]


def _passed_over(header: Header, count: int, blocks: int) -> frozenset[str]:
    names = header.file.tensors
    layer = {
        name: int(found[1]) for name in names if (found := re.match(r"blk\.(\d{1,9})\.", name))
    }
    drafts = {n for n in names if n.startswith("mtp.") or count <= layer.get(n, -1) < blocks}
    if drafts and min(layer.values(), default=count) >= count:
        raise QdiffError(
            f"{header.file.path} holds only a model's draft block (MTP). "
            "Give the GGUF that came with it."
        )
    others = {name for name in names if not name.startswith(TEXT_TENSORS)} - drafts
    if drafts:
        header.notes.append(f"The {len(drafts)} tensors of the draft block (MTP) are passed over.")
    if others:
        header.notes.append(
            f"{len(others)} tensors, such as {min(others)!r:.60}, are for vision, audio or "
            "another task than continuing a text. They are passed over."
        )
    return frozenset(drafts | others)
