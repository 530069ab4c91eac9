"""Models with seeded random weights, in real architectures: for benchmarks and for tests."""

import itertools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from qdiff.arrays import Floats
from qdiff.errors import QdiffError
from qdiff.files.formats import F32
from qdiff.making.mixes import choose_format, labels
from qdiff.making.random_weights import random_slabs, random_vector, seeded_tensor
from qdiff.making.rotation import Llama3Scaling
from qdiff.making.writer import PlannedTensor, write_gguf

__all__ = ["SHAPES", "Shape", "seeded_tensor", "write_seeded"]


@dataclass(frozen=True)
class Shape:
    family: str = "llama"
    layers: int = 2
    width: int = 256
    ffn_width: int = 768
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    vocabulary: int = 517
    context: int = 8192
    tied: bool = False  # Whether the embeddings are also the output head.
    epsilon: float = 1e-5
    rope_base: float = 10_000.0
    rope_scaling: Llama3Scaling | None = None
    window: int | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict, hash=False)  # Keys to add or change.


_LLAMA_3 = Shape(heads=32, kv_heads=8, vocabulary=128_256, rope_base=500_000.0)
_LATER = Shape(epsilon=1e-6, rope_base=1_000_000.0, ffn_width=512)

SHAPES = {
    "1b": replace(
        _LLAMA_3,
        layers=16,
        width=2048,
        ffn_width=8192,
        context=131_072,
        tied=True,
        rope_scaling=Llama3Scaling(32, 8192),
    ),
    "8b": replace(_LLAMA_3, layers=32, width=4096, ffn_width=14_336, head_size=128),
    "llama": Shape(),
    "llama3": Shape(tied=True, rope_base=500_000.0, rope_scaling=Llama3Scaling(8, 128)),
    "qwen2": replace(_LATER, family="qwen2", width=512, heads=8),
    "qwen3": replace(_LATER, family="qwen3", head_size=128, tied=True),
    # Only every sixth layer sees past the window.
    "gemma3": replace(
        _LATER, family="gemma3", layers=6, heads=2, kv_heads=1, head_size=256, tied=True, window=40
    ),
}

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# Enough for attention and the next token to have favourites, as in a trained model.
GAINS = {"token_embd": 2.0, "output": 2.0, "attn_q": 2.0, "attn_q_norm": 2.5}


def write_seeded(
    path: str | os.PathLike[str], shape: str | Shape, quantization: str, seed: int = 0
) -> Path:
    """Write a GGUF of random weights. `quantization` is a format, or a mix such as Q4_K_M."""
    if isinstance(shape, str):
        if shape not in SHAPES:
            raise QdiffError(f"unknown shape {shape!r}. Choose one of {', '.join(SHAPES)}.")
        shape = SHAPES[shape]
    metadata = _settings(shape) | labels(quantization) | _tokenizer(shape.vocabulary)
    tensors = [_plan(name, sizes, shape, quantization, seed) for name, sizes in _tensors(shape)]
    if shape.rope_scaling:
        divisors = shape.rope_scaling.divisors(shape.rope_base, shape.head_size)
        tensors.append(_vector("rope_freqs.weight", divisors))
    return write_gguf(Path(path), metadata | dict(shape.metadata), tensors)


def _tensors(shape: Shape) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, ffn = shape.width, shape.ffn_width
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    layer: dict[str, tuple[int, ...]] = {
        "attn_norm.weight": (width,),
        "attn_q.weight": (queries, width),
        "attn_k.weight": (keys, width),
        "attn_v.weight": (keys, width),
        "attn_output.weight": (width, queries),
        "ffn_norm.weight": (width,),
        "ffn_gate.weight": (ffn, width),
        "ffn_up.weight": (ffn, width),
        "ffn_down.weight": (width, ffn),
    }
    if shape.family == "qwen2":
        layer |= {"attn_q.bias": (queries,), "attn_k.bias": (keys,), "attn_v.bias": (keys,)}
    if shape.family in ("qwen3", "gemma3"):
        layer |= dict.fromkeys(["attn_q_norm.weight", "attn_k_norm.weight"], (shape.head_size,))
    if shape.family == "gemma3":
        layer |= dict.fromkeys(["post_attention_norm.weight", "post_ffw_norm.weight"], (width,))

    yield "token_embd.weight", (shape.vocabulary, width)
    for number in range(shape.layers):
        yield from ((f"blk.{number}.{name}", sizes) for name, sizes in layer.items())
    yield "output_norm.weight", (width,)
    if not shape.tied:
        yield "output.weight", (shape.vocabulary, width)


def _plan(
    name: str, sizes: tuple[int, ...], shape: Shape, quantization: str, seed: int
) -> PlannedTensor:
    role, kind = name.split(".")[-2:]
    if len(sizes) == 2:
        format = choose_format(quantization, name, sizes, shape.layers, shape.tied)
        slabs = random_slabs(name, format, sizes, seed, GAINS.get(role, 1.0))
        return PlannedTensor(name, format, sizes, slabs)
    if kind == "bias":
        mean, spread = 0.0, 0.5
    elif role == "output_norm" and shape.tied:  # Mixed signs, or each token would predict itself.
        mean, spread = 0.0, 1.0
    else:
        gain = GAINS.get(role, 1.0)
        mean, spread = gain, gain / 4
    return _vector(name, random_vector(name, sizes[0], seed, mean, spread))


def _vector(name: str, values: Floats) -> PlannedTensor:
    return PlannedTensor(name, F32, values.shape, [values.view(np.uint8)])


def _settings(shape: Shape) -> dict[str, Any]:
    settings = {
        "block_count": shape.layers,
        "context_length": shape.context,
        "embedding_length": shape.width,
        "feed_forward_length": shape.ffn_width,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "attention.layer_norm_rms_epsilon": float(shape.epsilon),
        "attention.sliding_window": shape.window,
        "rope.freq_base": float(shape.rope_base),
        "rope.dimension_count": shape.head_size,
        "vocab_size": shape.vocabulary,
    }
    return {"general.architecture": shape.family, "general.name": f"Seeded {shape.family}"} | {
        f"{shape.family}.{key}": value for key, value in settings.items() if value is not None
    }


def _tokenizer(size: int) -> dict[str, Any]:
    """Byte-level BPE: the special tokens, every byte, then ever longer runs of letters."""
    stand_ins = map(chr, itertools.count(256))  # For bytes that do not print, as in GPT-2.
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    alphabet = [chr(byte) if byte in printable else next(stand_ins) for byte in range(256)]
    if size <= len(SPECIAL_TOKENS) + len(alphabet):
        raise QdiffError(f"a vocabulary of {size} cannot hold every byte. Use 260 or more.")
    letters = "etaoinshrdlcumwfgypbvkjxqz"
    runs = (
        "".join(run)
        for length in itertools.count(1)
        for run in itertools.product(alphabet[ord(" ")] + letters, *[letters] * length)
    )
    words = list(itertools.islice(runs, size - len(SPECIAL_TOKENS) - len(alphabet)))
    normal, control = 1, 3
    types = np.full(size, normal, np.int32)
    types[: len(SPECIAL_TOKENS)] = control
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": SPECIAL_TOKENS + alphabet + words,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": [f"{word[:-1]} {word[-1]}" for word in words],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }
