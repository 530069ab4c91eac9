"""The bugs and texts behind the published figures. They were fixed before the rules were frozen.

No test uses them, and no rule may be tuned on them. Once one has shaped a rule, the list is spent:
move it to `reported_bugs.py`, and write another.
"""

import numpy as np
from support.engine.numpy_engine import bfloat, f32, half, rms, sigmoid, softmax, turn
from support.engine.reported_bugs import (
    base,
    bug,
    decode,
    epsilon,
    gelu,
    halves,
    interleaved,
    later,
    prefill,
    swapped,
    tiled,
)

# Each text, and the sizes of the calls that feed it.
SCRIPTS = (
    (
        "<|im_start|>user\nMy sourdough comes out dense and flat, though the starter bubbles. I "
        "keep the kitchen at about 17 degrees. What should I change?<|im_end|>\n<|im_start|>"
        "assistant\nAt that temperature the dough needs much longer to rise. Leave it until it has "
        "grown by half, and then shape it tightly, so that the loaf holds its gas in the oven.",
        [32, 12] + [1] * 20,
    ),
    (
        "def merge(left, right):\n    result = []\n    while left and right:\n        if left[0] <="
        " right[0]:\n            result.append(left.pop(0))\n        else:\n            result."
        "append(right.pop(0))\n    return result + left + right\n\n\nprint(merge([1, 4], [2, 3]))",
        [16, 16, 16] + [1] * 16,
    ),
    (
        "The ferry left the harbour an hour late, because a lorry had stalled on the ramp. By noon "
        "the wind had turned to the north, and most of the passengers had gone below. Only an old "
        "woman stayed at the rail, counting the gannets and writing each number in a small book.",
        [20, 9] + [1] * 23,
    ),
    (
        "Question: A tank holds 240 litres. One pipe fills it in 6 hours, and another empties it "
        "in 8 hours. How long does it take to fill with both open?\nAnswer: The first pipe adds 40 "
        "litres an hour, and the second removes 30, so the tank gains 10 litres an hour. It is "
        "full after 24 hours.",
        [32, 26] + [1] * 22,
    ),
)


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
BUGS = (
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
