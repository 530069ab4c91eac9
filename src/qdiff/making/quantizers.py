"""Floats to packed blocks, with the same bytes on every machine.

Only single IEEE operations are used, and sums fold halves, so neither a maths library nor the
width of a vector unit has a say. Q8_0, Q4_0 and Q5_0 leave no choice, and give llama-quantize's
weights. The K-quants search for their scales, and find others that are about as good.

Arrays here are [weights of a group, groups], so that NumPy's inner loops are long.
"""

from collections.abc import Callable

import numpy as np

from qdiff.arrays import Array, Bytes, Floats
from qdiff.files.formats import Format

PIECE = 1 << 16  # Weights at a time: a search passes over them often, so they must stay in cache.


def quantize(rows: Floats, format: Format) -> Bytes:
    """Pack float32 [rows, columns] into uint8 [rows, bytes]."""
    pack, flat = QUANTIZERS[format.name], rows.reshape(-1)
    pieces = [pack(flat[first : first + PIECE]) for first in range(0, len(flat), PIECE)]
    return np.concatenate(pieces).reshape(len(rows), -1)


def _bf16(values: Floats) -> Bytes:
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).view(np.uint8)


def _q8_0(values: Floats) -> Bytes:
    groups = _groups(values, 32)
    scales = np.abs(groups).max(axis=0) / 127
    scaled = groups * _ratio(np.ones_like(scales), scales)
    # Ties go away from zero. Adding a whole half would also carry the float just below a tie.
    almost_half = np.nextafter(np.float32(0.5), np.float32(0))
    codes = (scaled + np.copysign(almost_half, scaled)).astype(np.int8)
    return np.hstack([_half_bytes(scales), codes.T.view(np.uint8)])


def _q4_0(values: Floats) -> Bytes:
    scales, codes = _peak_at_lowest_code(values, 8)
    return np.hstack([scales, _pack(codes, 4, 16)])


def _q5_0(values: Floats) -> Bytes:
    scales, codes = _peak_at_lowest_code(values, 16)
    return np.hstack([scales, _pack(codes >> 4, 1, 1), _pack(codes & 15, 4, 16)])


def _peak_at_lowest_code(values: Floats, middle: int) -> tuple[Bytes, Bytes]:
    groups = _groups(values, 32)
    scales = _peaks(groups) / -middle
    codes = (groups * _ratio(np.ones_like(scales), scales) + (middle + 0.5)).astype(np.uint8)
    return _half_bytes(scales), np.minimum(codes, 2 * middle - 1).T


def _q4_k(values: Floats) -> Bytes:
    groups = _groups(values, 32)
    scales, minimums = _fit_with_minimum(groups, 15)
    scale_unit, scale_codes, scales = _share_unit(scales, 8, 0, 63)
    minimum_unit, minimum_codes, minimums = _share_unit(minimums, 8, 0, 63)
    codes = _nearest(_ratio(groups + minimums, scales), 0, 15).astype(np.uint8)
    first = np.hstack([scale_codes[:, :4], minimum_codes[:, :4]])
    second = np.hstack([scale_codes[:, 4:], minimum_codes[:, 4:]])
    six_bit = [first | second >> 4 << 6, _pack(second & 15, 4, 4)]
    return np.hstack([scale_unit, minimum_unit, *six_bit, _pack(codes.T.reshape(-1, 256), 4, 32)])


def _q6_k(values: Floats) -> Bytes:
    groups = _groups(values, 16)
    unit, scale_codes, scales = _share_unit(_fit_symmetric(groups, 32), 16, -128, 127)
    codes = (_nearest(_ratio(groups, scales), -32, 31) + 32).astype(np.uint8).T.reshape(-1, 256)
    return np.hstack([_pack(codes & 15, 4, 64), _pack(codes >> 4, 2, 32), scale_codes, unit])


def _fit_symmetric(groups: Floats, middle: int) -> Floats:
    """Each group's best scale: round on several grids, and refit each by least squares."""
    importance = groups * groups  # Large weights matter most to a model's output.
    weighted, peaks = importance * groups, _peaks(groups)
    best, best_gain = np.zeros_like(peaks), np.zeros_like(peaks)
    unit = _ratio(groups, peaks)
    for eighths in range(-8, 9):
        codes = _nearest(unit * (eighths / 8 - middle), -middle, middle - 1)
        along = _sum(weighted * codes)
        scales = _ratio(along, _sum(importance * codes * codes))
        gain = scales * along  # What the fit takes off the squared error.
        best, best_gain = np.where(gain > best_gain, scales, best), np.maximum(gain, best_gain)
    return best


def _fit_with_minimum(groups: Floats, top: int) -> tuple[Floats, Floats]:
    """The same for `scale * code - minimum`, where the format wants neither to be negative."""
    importance = np.abs(groups) + np.sqrt(_sum(groups * groups) / len(groups))
    total = _sum(importance)
    mean = _ratio(_sum(importance * groups), total)
    centred = importance * (groups - mean)
    low = np.minimum(groups.min(axis=0), 0)
    span = groups.max(axis=0) - low
    unit = _ratio(groups - low, span)
    best, best_gain = np.stack([span / top, -low]), np.zeros_like(span)
    for eighths in range(-8, 9):
        codes = _nearest(unit * (top + eighths / 8), 0, top)
        weighted = importance * codes
        mean_code = _ratio(_sum(weighted), total)
        along = _sum(centred * codes)
        scales = _ratio(along, _sum(weighted * codes) - total * mean_code * mean_code)
        fit, gain = np.stack([scales, scales * mean_code - mean]), scales * along
        better = (gain > best_gain) & (fit.min(axis=0) >= 0)
        best, best_gain = np.where(better, fit, best), np.where(better, gain, best_gain)
    return best[0], best[1]


def _share_unit(scales: Floats, count: int, low: int, high: int) -> tuple[Bytes, Bytes, Floats]:
    """Store each `count` scales as integers times one f16: its bytes, theirs, and the products."""
    blocks = _groups(scales, count)
    unit = (_peaks(blocks) / (low or high)).astype(np.float16).astype(np.float32)
    codes = _nearest(_ratio(blocks, unit), low, high)
    return _half_bytes(unit), codes.T.astype(np.int8).view(np.uint8), (codes * unit).T.reshape(-1)


def _groups(values: Floats, size: int) -> Floats:
    return np.ascontiguousarray(values.reshape(-1, size).T)


def _peaks(groups: Floats) -> Floats:
    """Each group's first value of the greatest magnitude, with its sign."""
    return groups[np.abs(groups).argmax(axis=0), np.arange(groups.shape[1])]


def _sum(groups: Floats) -> Floats:
    while len(groups) > 1:
        half = len(groups) // 2
        groups = groups[:half] + groups[half:]
    return groups[0]


def _ratio(above: Floats, below: Floats) -> Floats:
    """`above / below`, or zero where there is nothing to divide by."""
    return above / np.where(np.abs(below) < 1e-37, np.float32(np.inf), below)


def _nearest(values: Floats, low: int, high: int) -> Floats:
    return np.clip(np.rint(values, out=values), low, high, out=values)


def _half_bytes(scales: Floats) -> Bytes:
    return scales.astype(np.float16)[:, None].view(np.uint8)


def _pack(fields: Array, bits: int, run: int) -> Bytes:
    """Fill the lowest `bits` of `run` bytes, then their next field, and so on."""
    runs = fields.reshape(len(fields), -1, 8 // bits, run)
    packed = runs[:, :, 0].copy()
    for index in range(1, 8 // bits):
        packed |= runs[:, :, index] << index * bits
    return packed.reshape(len(fields), -1)


QUANTIZERS: dict[str, Callable[[Floats], Bytes]] = {
    "F32": lambda values: values.view(np.uint8),
    "F16": lambda values: values.astype(np.float16).view(np.uint8),
    "BF16": _bf16,
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q5_0": _q5_0,
    "Q4_K": _q4_k,
    "Q6_K": _q6_k,
}
