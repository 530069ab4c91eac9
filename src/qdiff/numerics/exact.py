"""The definition of `exact`. Every back end gives these bits; docs/exact.md explains it.

All floats are float32, and each `+ - * /` and `sqrt` below is one IEEE operation, rounded to
nearest even, never fused or reordered. Sums of integers are exact, so they may run in any order.
The pointwise functions are in activations.py.
"""

from collections.abc import Callable

import numpy as np

from qdiff.arrays import Array, Floats, Integers
from qdiff.errors import QdiffError
from qdiff.files.formats import Groups

# By version, the formats that are multiplied by their own integers. All others are decoded, and
# rounded as floats are. Which formats have kernels is no part of the definition.
OWN_INTEGERS = {
    1: frozenset(
        {"Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "IQ4_XS"}
        | {"Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"}
    )
}
OWN_INTEGERS[2] = OWN_INTEGERS[1].union(
    {"IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"},
    {"TQ1_0", "TQ2_0", "MXFP4", "NVFP4"},
)
VERSION = max(OWN_INTEGERS)  # What plain `exact` means.

f32 = np.float32
LIMIT = f32(32639)  # The most that two signed bytes hold: 127 * 256 + 127.
FLOOR = f32(2.0**-32)  # Smaller values are zero, so no subnormal number reaches a result.
# Smaller scales of weights are zero, for the same reason. Only MXFP4 can hold one.
SCALE_FLOOR = f32(2.0**-48)
BLOCK = 32  # Activations that share a scale.
CHUNK = 256  # Columns whose terms are summed before they join the row's total.
TILE = 64  # Keys whose probabilities share a scale.

LOG2_E = f32(1.4426950408889634)
EXP2 = np.array([1.0, 0.69314700, 0.24022242, 0.05550734, 0.00967151, 0.00132647], f32)

NOT_FINITE = (
    "the model's weights or activations hold an infinity or a NaN, which has no exact answer. "
    "Its taps under f32 show the first layer that does."
)


def flush(x: Floats) -> Floats:
    """Zero what is under the floor. Inputs, vectors of weights and all results pass through it."""
    return np.where(np.abs(x) < FLOOR, f32(0), x)


def exp2(x: Floats) -> Floats:
    x = np.clip(x, f32(-64), f32(64))
    whole = np.rint(x)
    fraction, value = x - whole, EXP2[-1]
    for coefficient in EXP2[-2::-1]:
        value = value * fraction + coefficient
    return np.ldexp(value, whole.astype(np.int32))


def sum_of_squares(x: Floats) -> Floats:
    """Along the last axis: 256 running sums, then folded by halves."""
    lanes = np.zeros((*x.shape[:-1], 256), f32)
    for first in range(0, x.shape[-1], 256):
        part = x[..., first : first + 256]
        lanes[..., : part.shape[-1]] += part * part
    while (half := lanes.shape[-1] // 2) > 0:
        lanes = lanes[..., :half] + lanes[..., half:]
    return lanes[..., 0]


def to_integers(x: Floats, bound: Floats, floor: np.float32 = FLOOR) -> tuple[Integers, Floats]:
    """Codes and scales for the last axis of `x`, such that `bound` would be `LIMIT`."""
    if not np.isfinite(bound).all():
        raise QdiffError(NOT_FINITE)
    live = bound >= floor
    factor = np.where(live, LIMIT / np.maximum(bound, floor), f32(0))
    codes = np.rint(x * factor[..., None]).astype(np.int16)
    return codes, np.where(live, bound / LIMIT, f32(0))


def round_blocks(x: Floats) -> tuple[Integers, Floats]:
    """Round the last axis by its largest magnitude: a block of activations, or a head's values."""
    return to_integers(x, np.abs(x).max(-1))


def round_heads(x: Floats) -> tuple[Integers, Floats]:
    """Round queries or keys. The codes' length stays under 46,340, so a score fits 32 bits."""
    length = np.sqrt(sum_of_squares(x))
    return to_integers(x, np.maximum(np.abs(x).max(-1), length * f32(91 / 128)))


def round_weights(x: Floats) -> tuple[Integers, Floats]:
    """Round blocks of float weights. The scale is a power of two, which most BF16s survive."""
    largest = np.abs(x).max(-1)
    if not np.isfinite(largest).all():
        raise QdiffError(NOT_FINITE)
    fraction, exponent = np.frexp(np.maximum(largest, FLOOR))
    scales = np.ldexp(f32(1), exponent - 15 + (fraction * f32(32768) > LIMIT))
    return np.rint(flush(x) / scales[..., None]).astype(np.int16), scales


def _dots(a: Integers, b: Integers) -> Floats:
    """Each row of `a` times each row of `b`. Float64 sums them exactly; the result rounds once."""
    return (a.astype(np.float64) @ b.astype(np.float64).swapaxes(-1, -2)).astype(f32)


def matmul(codes: Integers, scales: Floats, weights: tuple[Groups, ...]) -> Floats:
    """Activations (codes [tokens, columns], scales [tokens, blocks]) times the weights' rows.

    `weights` has one part, or for float weights two: their high bytes, then their low bytes.
    """
    rows, groups, size = weights[0].codes.shape
    floored = [np.where(np.abs(part.scales) < SCALE_FLOOR, f32(0), part.scales) for part in weights]
    total = np.zeros((len(codes), rows), f32)
    for first in range(0, groups, CHUNK // size):
        chunk = np.zeros_like(total)
        for group in range(first, min(first + CHUNK // size, groups)):
            x = codes[:, group * size : (group + 1) * size]
            scale = scales[:, group * size // BLOCK, None]
            for part, row_scales in zip(weights, floored, strict=True):
                chunk += _dots(x, part.codes[:, group]) * (row_scales[:, group] * scale)
                if part.minimums is not None:
                    chunk -= part.minimums[:, group] * (x.sum(1, keepdims=True).astype(f32) * scale)
        total += chunk
    return total


def rms_norm(x: Floats, weight: Floats, epsilon: float) -> Floats:
    mean = sum_of_squares(x) / f32(x.shape[-1])
    if not np.isfinite(mean).all():
        raise QdiffError(NOT_FINITE)
    return x * (f32(1) / np.sqrt(mean + f32(epsilon)))[..., None] * flush(weight)


def _shrink(exponent: Floats) -> Floats:
    """2 to a whole power that is at most 0, or zero under the floor."""
    return flush(np.ldexp(f32(1), np.maximum(exponent, f32(-33)).astype(np.int32)))


def _attend_tile(
    scores: Floats, seen: Array, values: Integers, value_scales: Floats
) -> tuple[Floats, Floats, Floats, Floats]:
    """One tile's peak, mass, integer mix of values, and that mix's scale, for each query."""
    peak = np.ceil(np.where(seen, scores, f32(-np.inf)).max(-1))
    odds = np.where(seen, exp2(scores - peak[:, None]), f32(0))
    mass = np.rint(odds * f32(2**24)).astype(np.int32).sum(-1).astype(f32) * f32(2**-24)
    weights, floor = odds * value_scales, f32(2.0**-48)
    # A trial rounding measures the weights' sum. Scaled to about 2^16 at most, the mix fits
    # 32 bits.
    top = weights.max(-1)
    trial = to_integers(weights, top, floor)[0].sum(-1).astype(f32)
    codes, scale = to_integers(weights, top * np.maximum(f32(1), trial * f32(2**-16)), floor)
    return peak, mass, _dots(codes, values.T), scale


def sink_states(sinks: Floats) -> Floats:
    """For each head, the peak and the mass of a tile that has only its sink: [heads, 2]."""
    scores = flush(sinks) * LOG2_E
    if not np.isfinite(scores).all():
        raise QdiffError(NOT_FINITE)
    return np.stack([np.ceil(scores), exp2(scores - np.ceil(scores))], -1)


def attention(
    queries: Floats,
    keys: tuple[Integers, Floats],
    values: tuple[Integers, Floats],
    visible: Array,
    scale: float,
    start: tuple[float, float] = (-np.inf, 0.0),
    cap: Callable[[Floats], Floats] = lambda scores: scores,
) -> Floats:
    """One head. `keys` and `values` are rounded and start at position 0; `visible` is the mask.

    `start` is the peak and the mass before any tile: see `sink_states`.
    """
    codes, scales = round_heads(queries)
    scales = scales * (f32(scale) * LOG2_E)
    peak, mass = (np.full(len(queries), value, f32) for value in start)
    mix = np.zeros(queries.shape, f32)
    for first in range(0, visible.shape[1], TILE):
        tile = slice(first, first + TILE)
        who = visible[:, tile].any(1)
        scores = cap(_dots(codes[who], keys[0][tile]) * (scales[who, None] * keys[1][tile]))
        tile_peak, tile_mass, tile_mix, mix_scale = _attend_tile(
            scores, visible[who, tile], values[0][tile], values[1][tile]
        )
        # Tiles are independent, and join in order. The factors are powers of two.
        new_peak = np.maximum(peak[who], tile_peak)
        old, new = _shrink(peak[who] - new_peak), _shrink(tile_peak - new_peak)
        peak[who] = new_peak
        mass[who] = mass[who] * old + tile_mass * new
        mix[who] = mix[who] * old[:, None] + tile_mix * (mix_scale * new)[:, None]
    return mix * (f32(1) / mass)[:, None]
