"""Each quantized format's blocks, uint8 [blocks, bytes], as integers and scales."""

from dataclasses import dataclass

import numpy as np

from qdiff.arrays import Array, Bytes, Floats
from qdiff.files.grids import grid


@dataclass(frozen=True)
class Groups:
    """Weights as `scales * codes - minimums`. Every scale and minimum is exact in float32."""

    codes: Array  # int8 [rows, groups, 16 or 32]
    scales: Floats  # [rows, groups]
    minimums: Floats | None = None

    def floats(self) -> Floats:
        values = self.scales[..., None] * self.codes
        if self.minimums is not None:
            values -= self.minimums[..., None]
        return values.reshape(len(values), -1)


def halves(pairs: Bytes) -> Floats:
    return pairs.view(np.float16).astype(np.float32)


def _fields(packed: Bytes, bits: int, run: int) -> Array:
    """Cut bytes into fields of `bits`: the lowest field of `run` bytes, then their next field..."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    runs = packed.reshape(len(packed), -1, 1, run)
    return ((runs >> shifts) & (2**bits - 1)).reshape(len(packed), -1)


def _five_bits(blocks: Bytes) -> Array:
    return _fields(blocks[:, 4:], 4, 16) | _fields(blocks[:, :4], 1, 1) << 4


def _six_bit_scales(blocks: Bytes, codes: Bytes) -> Groups:
    """Q4_K and Q5_K: eight scales and eight minimums of six bits, in twelve bytes."""
    tops, nibbles = blocks[:, 4:12], _fields(blocks[:, 12:16], 4, 4)
    first, second = tops & 63, nibbles | tops >> 6 << 4
    scales = np.hstack([first[:, :4], second[:, :4]])
    minimums = np.hstack([first[:, 4:], second[:, 4:]])
    return Groups(codes, halves(blocks[:, :2]) * scales, halves(blocks[:, 2:4]) * minimums)


def q8_0(b: Bytes) -> Groups:
    return Groups(b[:, 2:], halves(b[:, :2]))


def q4_0(b: Bytes) -> Groups:
    return Groups(_fields(b[:, 2:], 4, 16) - 8, halves(b[:, :2]))


def q4_1(b: Bytes) -> Groups:
    return Groups(_fields(b[:, 4:], 4, 16), halves(b[:, :2]), -halves(b[:, 2:4]))


def q5_0(b: Bytes) -> Groups:
    return Groups(_five_bits(b[:, 2:]) - 16, halves(b[:, :2]))


def q5_1(b: Bytes) -> Groups:
    return Groups(_five_bits(b[:, 4:]), halves(b[:, :2]), -halves(b[:, 2:4]))


def q2_k(b: Bytes) -> Groups:
    scales = halves(b[:, 80:82]) * (b[:, :16] & 15)
    return Groups(_fields(b[:, 16:80], 2, 32), scales, halves(b[:, 82:]) * (b[:, :16] >> 4))


def q3_k(b: Bytes) -> Groups:
    codes = _fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2
    scales = _fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4
    return Groups(codes - 4, halves(b[:, 108:]) * (scales - 32).view(np.int8))


def q4_k(b: Bytes) -> Groups:
    return _six_bit_scales(b, _fields(b[:, 16:], 4, 32))


def q5_k(b: Bytes) -> Groups:
    return _six_bit_scales(b, _fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4)


def q6_k(b: Bytes) -> Groups:
    codes = _fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4
    return Groups(codes - 32, halves(b[:, 208:]) * b[:, 192:208].view(np.int8))


IQ4_LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8
)


def iq4_nl(b: Bytes) -> Groups:
    return Groups(IQ4_LEVELS[_fields(b[:, 2:], 4, 16)], halves(b[:, :2]))


def iq4_xs(b: Bytes) -> Groups:
    scales = _fields(b[:, 4:8], 4, 1) | _fields(b[:, 2:4], 2, 1) << 4
    codes = IQ4_LEVELS[_fields(b[:, 8:], 4, 16)]
    return Groups(codes, halves(b[:, :2]) * (scales - 32).view(np.int8))


def _signed(codes: Array, signs: Bytes) -> Array:
    """`codes`, negated where `signs` has a bit set."""
    negative = np.unpackbits(signs, axis=1, bitorder="little").view(np.int8)
    return codes.reshape(negative.shape) * (1 - 2 * negative)


def _with_parity(sevens: Array) -> Array:
    """Eight signs from the low seven bits: an even number of them is set."""
    sevens = sevens.astype(np.uint8) & 127
    parity = sevens ^ sevens << 4
    parity ^= parity << 2
    return sevens | (parity ^ parity << 1) & 128


def _odd(d: Array, steps: Array, unit: float) -> Floats:
    """The grid formats' scales are odd multiples of a fraction of `d`."""
    return halves(d) * np.float32(unit) * (2 * steps + 1).astype(np.uint8)


def _signs_and_step(words: Array) -> tuple[Bytes, Array]:
    """The XXS formats' word for 32 weights: four times seven signs, then the scale."""
    sevens = words[..., None] >> np.arange(0, 28, 7, dtype=np.uint32)
    return _with_parity(sevens).reshape(len(words), -1), words >> 28


def _indices(low: Bytes, high: Array) -> Array:
    return low | high.astype(np.uint16).reshape(low.shape) << 8


def iq3_s(b: Bytes) -> Groups:
    codes = grid("IQ3_S").take(_indices(b[:, 2:66], _fields(b[:, 66:74], 1, 1)), 0)
    return Groups(_signed(codes, b[:, 74:106]), _odd(b[:, :2], _fields(b[:, 106:], 4, 1), 1))


def iq3_xxs(b: Bytes) -> Groups:
    signs, steps = _signs_and_step(b[:, 66:].view(np.uint32))
    codes = grid("IQ3_XXS").take(b[:, 2:66], 0)
    return Groups(_signed(codes, signs), _odd(b[:, :2], steps, 1 / 4))


def iq2_s(b: Bytes) -> Groups:
    codes = grid("IQ2_S").take(_indices(b[:, 2:34], _fields(b[:, 66:74], 2, 1)), 0)
    return Groups(_signed(codes, b[:, 34:66]), _odd(b[:, :2], _fields(b[:, 74:], 4, 1), 1 / 8))


def iq2_xs(b: Bytes) -> Groups:
    entries = b[:, 2:66].view(np.uint16)
    codes = _signed(grid("IQ2_XS").take(entries & 511, 0), _with_parity(entries >> 9))
    return Groups(codes, _odd(b[:, :2], _fields(b[:, 66:], 4, 1), 1 / 8))


def iq2_xxs(b: Bytes) -> Groups:
    signs, steps = _signs_and_step(b[:, 2:].view(np.uint32)[:, 1::2])
    codes = grid("IQ2_XXS").take(b[:, 2:].reshape(-1, 8, 8)[..., :4], 0)
    return Groups(_signed(codes, signs), _odd(b[:, :2], steps, 1 / 8))


def _triples(words: Array) -> Array:
    """The four fields of three bits at the bottom of each 16-bit word."""
    return (words[..., None] >> np.arange(0, 12, 3, dtype=np.uint16) & 7).reshape(len(words), -1)


def _iq1_codes(indices: Array, negative: Array) -> Array:
    """An IQ1 weight is -1, 0 or 1, plus or minus 1/8. Counted in eighths, that is an integer."""
    eighths = 8 * grid("IQ1_S").take(indices, 0).reshape(*negative.shape, -1)
    return eighths + (1 - 2 * negative.astype(np.int8))[..., None]


def iq1_s(b: Bytes) -> Groups:
    words = b[:, 34:].view(np.uint16)
    codes = _iq1_codes(_indices(b[:, 2:34], _triples(words)), words >> 15)
    return Groups(codes, _odd(b[:, :2], words >> 12 & 7, 1 / 8))


def iq1_m(b: Bytes) -> Groups:
    nibbles, words = _fields(b[:, 32:48], 4, 1), b[:, 48:].view(np.uint16)
    d = b[:, 49::4] >> 4 | b[:, 51::4] & 0xF0  # It lies in the top nibbles of the four words.
    codes = _iq1_codes(_indices(b[:, :32], nibbles & 7), nibbles >> 3)
    return Groups(codes, _odd(d, _triples(words), 1 / 8))


def _ternary(digits: Bytes, d: Bytes) -> Groups:
    """One scale serves 256 weights, but a group may not span two blocks of activations."""
    return Groups(digits - 1, halves(d).repeat(8, axis=1))


def _trits(fractions: Bytes, count: int) -> Bytes:
    """The first digits, in base 3, of bytes that count 256ths: all the first, all the second..."""
    rest = fractions[:, None] * (3 ** np.arange(count, dtype=np.uint8))[:, None]
    return (rest.astype(np.uint16) * 3 >> 8).astype(np.uint8).reshape(len(fractions), -1)


def tq1_0(b: Bytes) -> Groups:
    digits = _trits(b[:, :32], 5), _trits(b[:, 32:48], 5), _trits(b[:, 48:52], 4)
    return _ternary(np.hstack(digits), b[:, 52:])


def tq2_0(b: Bytes) -> Groups:
    return _ternary(_fields(b[:, :64], 2, 32), b[:, 64:])


# The values of E2M1, doubled to be integers. The scales are halved to make up for it.
FP4_LEVELS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)


def mxfp4(b: Bytes) -> Groups:
    scales = np.ldexp(np.float32(1), b[:, :1].astype(np.int32) - 128)
    return Groups(FP4_LEVELS[_fields(b[:, 1:], 4, 16)], scales)


def nvfp4(b: Bytes) -> Groups:
    """The scales are unsigned E4M3, whose NaN ggml reads as zero."""
    exponents, fractions = (b[:, :4] >> 3 & 15).astype(np.int32), b[:, :4] & 7
    significands = np.where(b[:, :4] == 0x7F, 0, fractions + 8 * (exponents > 0))
    scales = np.ldexp(significands.astype(np.float32), np.maximum(exponents, 1) - 11)
    return Groups(FP4_LEVELS[_fields(b[:, 4:], 4, 8)], scales)
