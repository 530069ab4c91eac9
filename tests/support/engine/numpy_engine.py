"""A Llama engine in NumPy, with a KV cache, whose every kernel can be replaced by a wrong one.

It shares no code with qdiff: the `gguf` package reads the file.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import groupby

import gguf
import numpy as np

f32 = np.float32


@dataclass(frozen=True)
class Call:
    start: int
    end: int
    prompt: int  # The length of the prompt.

    @property
    def span(self):
        return np.arange(self.start, self.end)

    @property
    def ages(self):
        """[queries, keys]: how far each key is behind each query."""
        return self.span[:, None] - np.arange(self.end)

    @property
    def decodes(self):
        return self.start >= self.prompt


def same(x):
    return x


def half(x):
    return x.astype(np.float16).astype(f32)


def bfloat(x):
    mantissa, exponent = np.frexp(x)
    return np.ldexp(np.rint(mantissa * 256) / 256, exponent).astype(f32)


def q8_0(x):
    blocks = x.reshape(-1, 32)
    step = np.maximum(np.abs(blocks).max(1, keepdims=True), f32(1e-30)) / f32(127)
    return (np.rint(blocks / step) * half(step)).reshape(x.shape)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def rms(x, epsilon):
    return np.sqrt(np.square(x).mean(-1, keepdims=True) + f32(epsilon))


def softmax(scores):
    odds = np.exp(scores - scores.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def turn(x, cos, sin, first=np.s_[..., ::2], second=np.s_[..., 1::2]):
    y = x.copy()
    y[first], y[second] = x[first] * cos - x[second] * sin, x[first] * sin + x[second] * cos
    return y


@dataclass(frozen=True)
class Kernels:
    embed: Callable = same
    norm: Callable = lambda x, weight, epsilon: x / rms(x, epsilon) * weight
    last_norm: Callable | None = None  # In place of `norm`, before the head.
    matrix: Callable = lambda weights, steps: weights  # `steps` are the blocks' scales.
    operand: Callable = same  # The rounding of a product's input.
    multiply: Callable = lambda x, weights, steps: x @ weights.T
    result: Callable = same
    projected: Callable = lambda q, k, v: (q, k, v)  # Each is [positions, heads, size].
    positions: Callable = lambda call: call.span
    query_delay: Callable = lambda call: 0
    frequencies: Callable = lambda base, size: base ** -(np.arange(0, size, 2) / size)
    angles: Callable = lambda positions, frequencies: positions * frequencies
    table: Callable = same  # The rounding of cosines and sines.
    rotate: Callable = turn
    store: Callable = same  # The rounding of the KV cache, [positions, heads, size].
    reads_cache: Callable = lambda call: True
    own_keys: Callable = lambda rotated, plain: rotated  # For a call that does not read the cache.
    read: Callable = lambda k, v, call: (k, v)
    scale: Callable = lambda size, width: size**-0.5
    layer_scale: Callable = lambda layer: 1
    visible: Callable = lambda call: call.ages >= 0
    kv_head: Callable = lambda heads, kv_heads: np.arange(heads) * kv_heads // heads
    softmax: Callable = softmax
    merge: Callable = lambda x: x.transpose(1, 0, 2)  # From [heads, positions, size].
    carry: Callable = lambda x, normed: x  # What attention's output is added to.
    gate: Callable = lambda gate, up: gate * sigmoid(gate) * up
    residual: Callable = lambda x, y: x + y
    head: Callable = same


@dataclass(frozen=True)
class Change:
    """Other kernels, in some layers and calls."""

    kernels: dict = field(default_factory=dict)
    layers: Callable | None = None  # Of a layer's index and the count of layers.
    calls: Callable = lambda call: True


NOTHING = Change()


class Engine:
    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        fields = reader.fields
        self.base = fields["llama.rope.freq_base"].contents()
        self.epsilon = fields["llama.attention.layer_norm_rms_epsilon"].contents()
        self.depth = fields["llama.block_count"].contents()
        self.weights = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}
        self.weights.setdefault("output.weight", self.weights["token_embd.weight"])
        self.width = self.weights["token_embd.weight"].shape[1]
        self.size = self.width // fields["llama.attention.head_count"].contents()
        self.steps = {
            t.name: t.data.reshape(-1, 18)[:, :2].copy().view(np.float16).astype(f32)
            for t in reader.tensors
            if t.tensor_type.name == "Q4_0" and t.name.startswith("blk.")
        }

    def logits(self, tokens, sizes, change=NOTHING, **roundings):
        """A row for each token, fed in calls of `sizes`. `roundings` are kernels for all of it."""
        ends = np.cumsum(sizes).tolist()
        prompt = sum(size for size in sizes if size > 1)
        calls = [Call(end - size, end, prompt) for size, end in zip(sizes, ends, strict=True)]
        right = Kernels(**roundings)
        wrong, cache, rows = replace(right, **change.kernels), {}, []
        # Only attention reads other rows, so calls with the same kernels share their products.
        for is_changed, alike in groupby(calls, change.calls):
            group, outer = list(alike), wrong if is_changed and not change.layers else right
            x = outer.embed(
                self.weights["token_embd.weight"][tokens[group[0].start : group[-1].end]]
            )
            for layer in range(self.depth):
                is_here = is_changed and change.layers and change.layers(layer, self.depth)
                x = self._layer(wrong if is_here else outer, layer, x, group, cache)
            x = self._norm(replace(outer, norm=outer.last_norm or outer.norm), "output_norm", x)
            rows.append(outer.head(self._product(outer, "output", x)))
        return np.vstack(rows).astype(f32)

    def _norm(self, use, name, x):
        return use.result(use.norm(x, self.weights[f"{name}.weight"], self.epsilon))

    def _product(self, use, name, x):
        weights, steps = self.weights[f"{name}.weight"], self.steps.get(f"{name}.weight")
        weights = weights if steps is None else use.matrix(weights, steps)
        return use.result(use.multiply(use.operand(x.astype(f32)), weights, steps))

    def _layer(self, use, layer, x, calls, cache):
        at, past = f"blk.{layer}.", cache.setdefault(layer, [])
        h = self._norm(use, at + "attn_norm", x)
        q, k, v = (
            self._product(use, f"{at}attn_{name}", h).reshape(len(x), -1, self.size)
            for name in "qkv"
        )
        mixed = []
        for call in calls:
            rows = call.span - calls[0].start
            own = use.projected(q[rows], k[rows], v[rows])
            mixed.append(self._attend(use, layer, call, past, *own))
        x = use.carry(x, h)
        x = use.result(use.residual(x, self._product(use, at + "attn_output", np.vstack(mixed))))
        h = self._norm(use, at + "ffn_norm", x)
        gated = use.gate(
            self._product(use, at + "ffn_gate", h), self._product(use, at + "ffn_up", h)
        )
        return use.result(use.residual(x, self._product(use, at + "ffn_down", gated)))

    def _rotate(self, use, x, positions):
        frequencies = use.frequencies(self.base, self.size) / self.weights.get(
            "rope_freqs.weight", 1
        )
        angles = use.angles(positions[:, None, None].astype(f32), frequencies.astype(f32))
        return use.result(use.rotate(x, use.table(np.cos(angles)), use.table(np.sin(angles))))

    def _attend(self, use, layer, call, cache, q, plain, v):
        q = self._rotate(use, q, use.positions(call) + use.query_delay(call))
        k = self._rotate(use, plain, use.positions(call))
        stored = use.store(k), use.store(v)
        parts = [*cache, stored if use.reads_cache(call) else (use.own_keys(k, plain), v)]
        cache.append(stored)
        heads = use.kv_head(q.shape[1], k.shape[1])
        k, v = use.read(*map(np.concatenate, zip(*parts, strict=True)), call)
        k, v = k[:, heads], v[:, heads]
        scale = f32(use.scale(self.size, self.width) * use.layer_scale(layer))
        scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) * scale
        odds = use.softmax(np.where(use.visible(call), scores, f32(-np.inf)))
        return use.merge(odds @ v.transpose(1, 0, 2)).reshape(len(q), -1)
