"""Models with seeded random weights, in real architectures: for benchmarks and for tests."""

import itertools
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from qdiff.arrays import Floats
from qdiff.errors import QdiffError
from qdiff.families.architecture import read_architecture
from qdiff.families.dialects import OWN_TENSORS
from qdiff.families.forward import ForwardPass
from qdiff.files.formats import F32
from qdiff.files.model_file import ModelFile
from qdiff.files.tensor import Tensor
from qdiff.making.mixes import choose_format, labels
from qdiff.making.random_weights import random_slabs, random_vector, seeded_tensor
from qdiff.making.shapes import OPTIONAL_TENSORS, SHAPES, Shape
from qdiff.making.writer import PlannedTensor, write_gguf
from qdiff.numerics.setup import Setup

__all__ = ["SHAPES", "Shape", "seeded_tensor", "write_seeded"]

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# Enough for attention and the next token to have favourites, as in a trained model.
GAINS = {"token_embd": 2.0, "output": 2.0, "attn_q": 2.0, "attn_q_norm": 2.5}
# The mean and the spread of the small tensors that are no norm's weights.
SPREADS = {
    **dict.fromkeys(["ssm_conv1d.weight", "conv.weight"], (0.0, 0.5)),
    "exp_probs_b.bias": (0.0, 0.1),
    "attn_sinks.weight": (2.0, 1.0),
}
# Files are known by their hashes, so the order of a layer's tensors must not follow the graph's.
ORDER = [
    *(f"attn_{role}.weight" for role in ("norm", "q", "k", "v", "output")),
    *(f"ffn_{role}.weight" for role in ("norm", "gate", "up", "down")),
]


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
    if shape.family == "gemma4":  # Only a quarter of the pairs turn.
        turns = np.arange(shape.head_size // 2) < shape.head_size // 8
        tensors.append(_vector("rope_freqs.weight", np.where(turns, 1, 1e30).astype(np.float32)))
    return write_gguf(Path(path), metadata | dict(shape.metadata), tensors)


class _Inventory(ForwardPass):
    """A forward pass that notes each tensor that it asks for."""

    def __init__(self, shape: Shape) -> None:
        embeddings = _blank("token_embd.weight", (shape.vocabulary, shape.width))
        file = ModelFile(_settings(shape), {embeddings.name: embeddings})
        super().__init__(file, read_architecture(file), Setup.parse("f32"), 1, 1)
        self.extras = OPTIONAL_TENSORS.get(shape.family, "").split()
        self.extras += [] if shape.tied else ["output.weight"]
        self.sizes: dict[str, tuple[int, ...]] = {}

    def has(self, name: str) -> bool:
        return name.split(".", 2 * name.startswith("blk."))[-1] in self.extras

    def tensor(self, name: str, *shape: int) -> Tensor:
        self.unread.discard(name)
        self.sizes[name] = shape
        return _blank(name, shape)


def _blank(name: str, shape: tuple[int, ...]) -> Tensor:
    """Zeros, in the memory of one row."""
    row = np.zeros(F32.row_bytes(shape[-1]), np.uint8)
    return Tensor(name, F32, shape, np.broadcast_to(row, (math.prod(shape[:-1]), len(row))))


def _tensors(shape: Shape) -> list[tuple[str, tuple[int, ...]]]:
    def place(name: str) -> tuple[float, int]:
        if not name.startswith("blk."):
            return math.inf if name.startswith("output") else -1, 0
        _, layer, role = name.split(".", 2)
        return int(layer), ORDER.index(role) if role in ORDER else len(ORDER)

    (inventory := _Inventory(shape)).build()
    written = {ours: theirs for theirs, ours in OWN_TENSORS.get(shape.family, {}).items()}
    return [(written.get(n, n), inventory.sizes[n]) for n in sorted(inventory.sizes, key=place)]


def _plan(
    name: str, sizes: tuple[int, ...], shape: Shape, quantization: str, seed: int
) -> PlannedTensor:
    role, kind = name.split(".")[-2:]
    count, gain = math.prod(sizes), GAINS.get(role, 1.0)
    if kind == "ssm_a":  # From heads that remember a hundred tokens to heads that remember one.
        return _vector(name, -np.ldexp(np.float32(1), np.arange(count) * 3 % 8 - 7).reshape(sizes))
    if f"{role}.{kind}" in SPREADS:
        mean, spread = SPREADS[f"{role}.{kind}"]
    elif kind == "weight" and role.startswith("ffn_gate_inp"):  # No quantizer touches a router.
        mean, spread = 0.0, 1 / math.sqrt(sizes[-1])
    elif kind == "weight" and len(sizes) > 1 and role != "ssm_norm":
        format = choose_format(quantization, name, sizes, shape.layers, shape.tied)
        slabs = random_slabs(name, format, (count // sizes[-1], sizes[-1]), seed, gain)
        return PlannedTensor(name, format, sizes, slabs)
    elif kind == "bias":
        mean, spread = 0.0, 0.5
    elif role in ("output_norm", "token_embd_norm") and shape.tied:
        mean, spread = 0.0, 1.0  # Mixed signs, or each token would predict itself.
    else:
        if (shape.family, role) == ("gemma4", "attn_q_norm"):  # Nothing else scales its scores.
            gain /= math.sqrt(count)
        mean, spread = gain, gain / 4
    return _vector(name, random_vector(name, count, seed, mean, spread).reshape(sizes))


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
        **shape.keys,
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
