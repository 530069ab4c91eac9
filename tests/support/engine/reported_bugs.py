"""Bugs of the kinds that engines' issue trackers report, and roundings that are no bug.

The rules were tuned on these. The published figures are those of `held_out_bugs.py`.
"""

from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np
from support.engine.numpy_engine import Change, bfloat, f32, half, q8_0, rms, sigmoid, softmax, turn


@dataclass(frozen=True)
class Bug:
    cause: str | None  # None if it has no name among the causes. Spaces part those of two bugs.
    words: str
    change: Change


def bug(cause, words, layers=None, calls=Change.calls, **kernels):
    return Bug(cause, words, Change(kernels, layers, calls))


def decode(call):
    return call.decodes


def prefill(call):
    return not call.decodes


def later(call):
    return call.start > 0


def base(alter):
    return lambda true, size: alter(true) ** -(np.arange(0, size, 2) / size)


def epsilon(alter):
    return lambda x, weight, true: x / rms(x, alter(true)) * weight


def halves(x, cos, sin):
    middle = x.shape[-1] // 2
    return turn(x, cos, sin, np.s_[..., :middle], np.s_[..., middle:])


def first_half_of_each_head(x, cos, sin):
    turns = np.arange(cos.shape[-1]) < cos.shape[-1] // 2
    return turn(x, np.where(turns, cos, f32(1)), sin * turns)


def layer_norm(x, weight, epsilon):
    centred = x - x.mean(-1, keepdims=True)
    return centred / rms(centred, epsilon) * weight


def half_squares(x, weight, epsilon):
    with np.errstate(over="ignore"):
        return x / np.sqrt(half(np.square(x)).mean(-1, keepdims=True) + f32(epsilon)) * weight


def gelu(x):
    return x * sigmoid(f32(1.5957691) * (x + f32(0.044715) * x**3))


def bfloat_softmax(scores):
    scores = np.where(np.isfinite(scores), bfloat(np.nan_to_num(scores, neginf=0)), scores)
    odds, total = bfloat(np.exp(scores - scores.max(-1, keepdims=True))), 0
    for term in np.moveaxis(odds, -1, 0):
        total = bfloat(total + term)
    return bfloat(odds / total[..., None])


def with_empty_slots(scores, multiple):
    """The cache is read up to a multiple of some length, and its unwritten keys score 0."""
    slots = np.zeros((*scores.shape[:-1], -scores.shape[-1] % multiple), f32)
    return softmax(np.concatenate([scores, slots], -1))[..., : scores.shape[-1]]


def capped_softmax(scores):
    return softmax(np.where(np.isfinite(scores), 30 * np.tanh(scores / 30), scores))


def tiled(heads, kv_heads):
    return np.arange(heads) % kv_heads


def interleaved(weights, steps):
    return weights.reshape(-1, 2, 16).swapaxes(1, 2).reshape(weights.shape)


def swapped(weights, steps):
    return weights.reshape(-1, 2, 16)[:, ::-1].reshape(weights.shape)


def zero_point_7(weights, steps):
    return (weights.reshape(-1, 32) + steps).reshape(weights.shape)


def without_last_block(weights, steps):
    return weights * (np.arange(weights.shape[1]) < weights.shape[1] - 32)


def last(layer, depth):
    return layer == depth - 1


def middle(layer, depth):
    return layer == depth // 2


def every_fourth(layer, depth):
    return layer % 4 == 3


def llama_3_scaling(true, size):
    plain = true ** -(np.arange(0, size, 2) / size)
    kept = ((8192 * plain / (2 * np.pi) - 1) / 3).clip(0, 1)
    return plain * (kept + (1 - kept) / 8)


def unpermuted(x, cos, sin):
    return turn(np.concatenate([x[..., ::2], x[..., 1::2]], -1), cos, sin)


def bfloat_sum(scores):
    odds, total = np.exp(scores - scores.max(-1, keepdims=True)), f32(0)
    for term in np.moveaxis(odds, -1, 0):
        total = bfloat(total + term)
    return odds / total[..., None]


def half_exponentials(scores):
    with np.errstate(all="ignore"):
        odds = half(np.exp(scores))
        return odds / odds.sum(-1, keepdims=True)


def half_sum_of_squares(x, weight, epsilon):
    with np.errstate(over="ignore"):
        total = half(np.square(x).sum(-1, keepdims=True))
    return x / np.sqrt(total / x.shape[-1] + f32(epsilon)) * weight


def twos_complement(weights, steps):
    blocks = weights.reshape(-1, 32)
    nibbles = np.rint(blocks / np.where(steps == 0, 1, steps)) + 8
    return ((nibbles - 16 * (nibbles > 7)) * steps).reshape(weights.shape)


def offset_twice(weights, steps):
    return (weights.reshape(-1, 32) - 8 * steps).reshape(weights.shape)


def floored(x):
    blocks = x.reshape(-1, 32)
    step = np.maximum(np.abs(blocks).max(1, keepdims=True), f32(1e-30)) / f32(127)
    return (np.floor(blocks / step) * half(step)).reshape(x.shape)


def alibi(scores):
    slopes = np.exp2(-8 * np.arange(1, len(scores) + 1) / len(scores))
    return softmax(scores + (slopes[:, None, None] * np.arange(scores.shape[-1])).astype(f32))


def tiles_not_rescaled(scores):
    tiles = np.split(scores, range(32, scores.shape[-1], 32), -1)
    peaks = np.maximum.accumulate([tile.max(-1, keepdims=True) for tile in tiles])
    odds = np.concatenate([np.exp(t - peak) for t, peak in zip(tiles, peaks, strict=True)], -1)
    return odds / odds.sum(-1, keepdims=True)


def one_shard_of_down(weights, steps):
    rows, columns = weights.shape
    return weights * (np.arange(columns) < columns // 2) if columns > 2 * rows > 600 else weights


def last_rows_unwritten(weights, steps):
    return weights * (np.arange(len(weights)) < len(weights) // 128 * 128)[:, None]


def squares_transposed(weights, steps):
    return weights.T if weights.shape[0] == weights.shape[1] else weights


def last_head_lost(x):
    return x * (np.arange(x.shape[1]) < x.shape[1] - 1)[:, None]


def later_chunk(call):
    return later(call) and prefill(call)


def window(size):
    return lambda call: (call.ages >= 0) & (call.ages < size)


def keys(call):
    return np.arange(call.end)


# fmt: off
_FIRST = (
    bug("rope-base", "the default of 10,000", frequencies=base(lambda _: 1e4)),
    bug("rope-base", "a relative's base, five times as large", frequencies=base(lambda b: b * 5)),
    bug("rope-base", "0.3 of the base", frequencies=base(lambda b: b * 0.3)),
    bug("rope-base", "10,000 in every fourth layer", every_fourth, frequencies=base(lambda _: 1e4)),
    bug("rope-scaling", "a linear factor of 4", positions=lambda call: call.span / 4),
    bug("rope-scaling", "a linear factor of 1.25", positions=lambda call: call.span / 1.25),
    bug("rope-pairing", "NeoX pairs", rotate=halves),
    bug("rope-pairing", "each pair in reverse", rotate=lambda x, cos, sin: turn(x, cos, -sin)),
    bug("rope-position", "decode one late", calls=decode, positions=lambda call: call.span + 1),
    bug("rope-position", "decode one early", calls=decode, positions=lambda call: call.span - 1),
    bug("rope-position", "decode always at 0", calls=decode, positions=lambda call: call.span * 0),
    bug("rope-position", "the prompt counted twice", calls=decode,
        positions=lambda call: call.span + call.prompt),
    bug("rope-position", "each call starts at 0", positions=lambda call: call.span - call.start),
    bug("rope-position", "decode never advances", calls=decode,
        positions=lambda call: call.span * 0 + call.prompt),
    bug("rope-position", "decode's queries rotated after the cache grew", calls=decode,
        query_delay=lambda call: 1),
    bug("rope-position", "decode one late after the first layer", lambda layer, _: layer > 0,
        decode, positions=lambda call: call.span + 1),
    bug("rope-precision", "angles in BF16", angles=lambda p, f: bfloat(bfloat(p) * bfloat(f))),
    bug("rope-precision", "frequencies in BF16", angles=lambda p, f: p * bfloat(f)),
    bug("norm-epsilon", "a tenth", norm=epsilon(lambda e: e / 10)),
    bug("norm-epsilon", "ten times", norm=epsilon(lambda e: e * 10)),
    bug("norm-epsilon", "0.001", norm=epsilon(lambda _: 1e-3)),
    bug("norm-epsilon", "0.005", norm=epsilon(lambda _: 5e-3)),
    bug("norm-kind", "LayerNorm", norm=layer_norm),
    bug("norm-kind", "1 + weight", norm=lambda x, w, e: x / rms(x, e) * (1 + w)),
    bug("norm-kind", "a sum for the mean",
        norm=lambda x, w, e: x / np.sqrt(np.square(x).sum(-1, keepdims=True) + f32(e)) * w),
    bug("norm-kind", "no weights", norm=lambda x, w, e: x / rms(x, e)),
    bug("attention-scale", "none", scale=lambda size, width: 1),
    bug("attention-scale", "by the model's width", scale=lambda size, width: width**-0.5),
    bug("attention-scale", "by heads twice as large", scale=lambda size, _: (2 * size) ** -0.5),
    bug("attention-scale", "YaRN's multiplier left on", scale=lambda size, _: 1.3 * size**-0.5),
    bug("attention-scale", "applied twice in decode", calls=decode, scale=lambda size, _: 1 / size),
    bug("attention-scale", "none in one layer", middle, scale=lambda size, width: 1),
    bug("activation-function", "GELU", gate=lambda gate, up: gelu(gate) * up),
    bug("activation-function", "ReLU", gate=lambda gate, up: np.maximum(gate, 0) * up),
    bug("activation-function", "on the wrong branch", gate=lambda g, up: up * sigmoid(up) * g),
    bug("activation-function", "quick GELU", gate=lambda g, up: g * sigmoid(f32(1.702) * g) * up),
    bug("attention-mask", "one token ahead", visible=lambda call: call.ages >= -1),
    bug("attention-mask", "none", visible=lambda call: call.ages > -call.end),
    bug("attention-mask", "aligned top left in a later chunk", calls=prefill,
        visible=lambda call: call.ages >= call.start),
    bug("attention-mask", "a window of 20", visible=lambda c: (c.ages >= 0) & (c.ages < 20)),
    bug("attention-mask", "decode reads the cache before it writes", calls=decode,
        visible=lambda call: call.ages > 0),
    bug("attention-mask", "decode has lost the first token", calls=decode,
        visible=lambda call: call.ages < call.start),
    bug("attention-mask", "a later chunk sees only itself", calls=prefill,
        visible=lambda call: (call.ages >= 0) & (np.arange(call.end) >= call.start)),
    bug("attention-mask", "decode reads unwritten slots", calls=decode,
        softmax=partial(with_empty_slots, multiple=256)),
    bug("head-mapping", "tiled", kv_head=tiled),
    bug("head-mapping", "tiled in decode", calls=decode, kv_head=tiled),
    bug("softmax-precision", "in BF16", softmax=bfloat_softmax),
    bug("overflow", "a norm's squares in f16", norm=half_squares),
    bug("block-decoding", "nibbles interleaved", matrix=interleaved),
    bug("block-decoding", "nibbles swapped in decode", calls=decode, matrix=swapped),
    bug("block-decoding", "a zero point of 7", matrix=zero_point_7),
    bug("block-decoding", "nibbles swapped in one layer", middle, matrix=swapped),
    bug(None, "Gemma's scale on embeddings", embed=lambda x: x * f32(x.shape[1] ** 0.5)),
    bug(None, "the last layer left out", last, residual=lambda x, y: x),
    bug(None, "a middle layer left out", middle, residual=lambda x, y: x),
    bug(None, "a multiplier of 0.9 on residuals", residual=lambda x, y: x + f32(0.9) * y),
    bug(None, "a soft cap on logits", head=lambda x: 30 * np.tanh(x / 30)),
    bug(None, "a soft cap on scores", softmax=capped_softmax),
    bug(None, "half of each head rotated", rotate=first_half_of_each_head),
    bug(None, "decode drops a product's last block", calls=decode, matrix=without_last_block),
    bug(None, "a KV cache that saturates at 8", store=lambda x: x.clip(-8, 8)),
    bug(None, "a KV cache cut to 2 bits of mantissa, not rounded",
        store=lambda x: (x.astype(f32).view(np.uint32) & 0xFFE00000).view(f32)),
    bug(None, "one layer's output doubled in later calls", middle, later,
        residual=lambda x, y: x + 2 * y),
    bug(None, "one layer's keys and values stored as zeros in decode", middle, decode,
        store=np.zeros_like),
)
_SECOND = (
    bug("rope-base", "a relative's 1,000,000", frequencies=base(lambda _: 1e6)),
    bug("rope-base", "a local base of 10,000 in five layers of six", lambda n, _: n % 6 != 5,
        frequencies=base(lambda _: 1e4)),
    bug("rope-base", "dynamic NTK always on", frequencies=base(lambda b: b * 2 ** (64 / 62))),
    bug("rope-base", "10,000 fixed in decode's kernel", calls=decode,
        frequencies=base(lambda _: 1e4)),
    bug("rope-scaling", "a linear factor of 8 in every sixth layer", lambda n, _: n % 6 == 5,
        positions=lambda call: call.span / 8),
    bug("rope-scaling", "positions doubled", positions=lambda call: call.span * 2),
    bug("rope-scaling", "Llama 3.1's scaling left on", frequencies=llama_3_scaling),
    bug("rope-pairing", "NeoX pairs in decode", calls=decode, rotate=halves),
    bug("rope-pairing", "Q and K unpermuted for an interleaved kernel", rotate=unpermuted),
    bug("rope-pairing", "the sine's sign in the prompt's kernel", calls=prefill,
        rotate=lambda x, cos, sin: turn(x, cos, -sin)),
    bug("rope-position", "each chunk of the prompt starts at 0", calls=prefill,
        positions=lambda call: call.span - call.start),
    bug("rope-position", "decode counts the prompt's padding to 64", calls=decode,
        positions=lambda call: call.span + -call.prompt % 64),
    bug("rope-position", "decode starts again at 0", calls=decode,
        positions=lambda call: call.span - call.prompt),
    bug("rope-position", "the offset grows twice a step", calls=decode,
        positions=lambda call: 2 * call.span - call.prompt),
    bug("rope-precision", "angles in f16", angles=lambda p, f: half(half(p) * half(f))),
    bug("rope-precision", "the product of angles autocast to BF16",
        angles=lambda p, f: bfloat(p * f)),
    bug("attention-scale", "by a head of 72", scale=lambda size, _: (1.125 * size) ** -0.5),
    bug("attention-scale", "by the head's size, with no root", scale=lambda size, _: 1 / size),
    bug("attention-scale", "log2(e) twice in the prompt's kernel", calls=prefill,
        scale=lambda size, _: 1.442695 * size**-0.5),
    bug("attention-scale", "half of it, on the queries alone", scale=lambda size, _: size**-0.25),
    bug("activation-function", "squared ReLU", gate=lambda g, up: np.maximum(g, 0) ** 2 * up),
    bug("activation-function", "GELU in decode's fused kernel", calls=decode,
        gate=lambda gate, up: gelu(gate) * up),
    bug("activation-function", "gate and up swapped in the prompt", calls=prefill,
        gate=lambda gate, up: up * sigmoid(up) * gate),
    bug("norm-epsilon", "1e-12", norm=epsilon(lambda _: 1e-12)),
    bug("norm-epsilon", "BF16's machine epsilon", norm=epsilon(lambda _: 2**-7)),
    bug("norm-epsilon", "a default of 5e-6", norm=epsilon(lambda _: 5e-6)),
    bug("norm-kind", "1 + weight in decode's fused kernel", calls=decode,
        norm=lambda x, w, e: x / rms(x, e) * (1 + w)),
    bug("norm-kind", "the variance for the mean square",
        norm=lambda x, w, e: x / np.sqrt(x.var(-1, keepdims=True) + f32(e)) * w),
    bug("norm-kind", "a converter took 1 from the weights",
        norm=lambda x, w, e: x / rms(x, e) * (w - 1)),
    bug("softmax-precision", "the sum in BF16", softmax=bfloat_sum),
    bug("overflow", "f16 exponentials with no maximum taken away", softmax=half_exponentials),
    bug("overflow", "a norm's sum of squares in f16", norm=half_sum_of_squares),
    bug("block-decoding", "nibbles read as two's complement", matrix=twos_complement),
    bug("block-decoding", "the offset taken twice in the prompt", calls=prefill,
        matrix=offset_twice),
    bug("block-decoding", "nibbles interleaved in decode", calls=decode, matrix=interleaved),
    bug("attention-mask", "a window of 32 in every second layer", lambda n, _: n % 2 == 0,
        visible=window(32)),
    bug("attention-mask", "no causal mask in a later chunk", calls=later_chunk,
        visible=lambda call: call.ages > -call.end),
    bug("attention-mask", "decode's ring of 24 keeps 4 sinks", calls=decode,
        visible=lambda call: window(20)(call) | (keys(call) < 4)),
    bug("attention-mask", "the prompt's mask hides the diagonal", calls=prefill,
        visible=lambda call: (call.ages > 0) | (keys(call) == 0)),
    bug("attention-mask", "decode sees none of the prompt", calls=decode,
        visible=lambda call: (call.ages >= 0) & (keys(call) >= call.prompt)),
    bug("head-mapping", "decode reads the first KV head alone", calls=decode,
        kv_head=lambda heads, _: np.zeros(heads, int)),
    bug("head-mapping", "tiled in the prompt's kernel", calls=prefill, kv_head=tiled),
    bug("rope-base activation-function", "another family's defaults",
        frequencies=base(lambda _: 1e4), gate=lambda gate, up: gelu(gate) * up),
    bug("block-decoding", "nibbles swapped in the layers on a second device",
        lambda n, depth: n >= 2 * depth // 3, matrix=swapped),
    bug(None, "Granite's multiplier on embeddings", embed=lambda x: x * f32(12)),
    bug(None, "Granite's multiplier on residuals", residual=lambda x, y: x + f32(0.22) * y),
    bug(None, "the first layer loses its residual", lambda n, _: n == 0, residual=lambda x, y: y),
    bug(None, "activations floored, not rounded", operand=floored),
    bug(None, "ALiBi left on", softmax=alibi),
    bug(None, "an online softmax that does not rescale", softmax=tiles_not_rescaled),
    bug(None, "no all-reduce after the last layer's down", lambda n, depth: n == depth - 1,
        matrix=one_shard_of_down),
    bug(None, "a tile's remainder unwritten in a later chunk", calls=later_chunk,
        matrix=last_rows_unwritten),
    bug(None, "one layer's square weights transposed", lambda n, _: n == 7,
        matrix=squares_transposed),
    bug(None, "decode does not store the last KV head", calls=decode, store=last_head_lost),
    bug(None, "a product adds a tenth of a stale row", calls=prefill,
        head=lambda x: x + f32(0.1) * np.roll(x, 1, 0)),
)
# fmt: on
BUGS = (*_FIRST, *_SECOND)


def _half():
    random, halves = np.random.default_rng(0), ([], [])
    for _, group in groupby(_FIRST, lambda bug: bug.cause):
        for one in random.permutation(list(group)):
            min(halves, key=len).append(one)
    return tuple(halves[0])


IN_CI = _half()


def int8(x, group=None):
    runs = x.reshape(-1, group or x.shape[-1])
    step = np.maximum(np.abs(runs).max(1, keepdims=True), f32(1e-30)) / f32(127)
    return (np.rint(runs / step) * step).reshape(x.shape)


def uint8(x):
    least = x.min(-1, keepdims=True)
    step = np.maximum(x.max(-1, keepdims=True) - least, f32(1e-30)) / f32(255)
    return np.rint((x - least) / step) * step + least


def e4m3(x):
    step = np.exp2(np.floor(np.log2(np.maximum(np.abs(x), f32(2**-6)))) - 3)
    return (np.rint(x / step) * step).clip(-448, 448)


def scaled_e4m3(x, group=None):
    runs = x.reshape(-1, group or x.shape[-1])
    scale = np.maximum(np.abs(runs).max(1, keepdims=True), f32(1e-30)) / f32(448)
    return (e4m3(runs / scale) * scale).reshape(x.shape)


# For each correct engine, a cause that its verdict must have, and its kernels.
ACTIVATIONS, CACHE, HALF = "activation-quantization", "cache-quantization", "half-precision"
CORRECT = {
    "float32": ("summation-order", {}),
    "Q8_0 activations": (ACTIVATIONS, {"operand": q8_0}),
    "Q8_0 activations, f16 cache": (ACTIVATIONS, {"operand": q8_0, "store": half}),
    "int8 activations by token": (ACTIVATIONS, {"operand": int8}),
    "int8 activations by 64": (ACTIVATIONS, {"operand": partial(int8, group=64)}),
    "FP8 activations by token": (ACTIVATIONS, {"operand": scaled_e4m3}),
    "FP8 activations by 64": (ACTIVATIONS, {"operand": partial(scaled_e4m3, group=64)}),
    "FP8 cache": (CACHE, {"store": e4m3}),
    "int8 cache": (CACHE, {"store": int8}),
    "uint8 cache, unread at first": (CACHE, {"store": uint8, "reads_cache": later}),
    "f16 cache, unread at first": (HALF, {"store": half, "reads_cache": later}),
    "f16 tables": (HALF, {"table": half}),
    "f16 frequencies": (HALF, {"angles": lambda p, f: p * half(f)}),
    "f16 results": (HALF, {"result": half}),
    "BF16 results": (HALF, {"result": bfloat}),
}
