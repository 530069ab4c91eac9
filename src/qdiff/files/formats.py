"""The formats of GGUF tensors, one declaration each.

Every tuned format is the same thing in different packing: small integers, with a scale and
perhaps a minimum for each group of 16 or 32. `Format.unpack` returns that form.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from qdiff.arrays import Array, Bytes, Floats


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


@dataclass(frozen=True)
class Format:
    name: str
    id: int  # ggml's number for it
    block: int  # weights in a block
    block_bytes: int
    unpacker: Callable[[Bytes], Groups] | None = field(default=None, repr=False, compare=False)

    @property
    def is_float(self) -> bool:
        return self.block == 1

    @property
    def is_tuned(self) -> bool:
        """Whether the kernels read this format as it is. The rest are converted at load."""
        return self.is_float or self.unpacker is not None

    def row_bytes(self, columns: int) -> int:
        return columns // self.block * self.block_bytes

    def unpack(self, rows: Bytes) -> Groups:
        """The integers and scales in `rows`, uint8 [rows, bytes]."""
        assert self.unpacker is not None
        blocks = self.unpacker(rows.reshape(-1, self.block_bytes))
        scales = blocks.scales.reshape(len(rows), -1)
        minimums = None if blocks.minimums is None else blocks.minimums.reshape(scales.shape)
        return Groups(blocks.codes.view(np.int8).reshape(*scales.shape, -1), scales, minimums)

    def decode(self, rows: Bytes) -> Floats:
        """The float32 weights in `rows`, uint8 [rows, bytes]."""
        if self is F32:
            return rows.view(np.float32)
        if self is F16:
            return _half(rows)
        if self is BF16:
            return (rows.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        if self.unpacker is not None:
            with np.errstate(invalid="ignore"):
                return self.unpack(rows).floats()
        import gguf

        return gguf.quants.dequantize(rows, gguf.GGMLQuantizationType(self.id))


def _half(pairs: Bytes) -> Floats:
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
    return Groups(codes, _half(blocks[:, :2]) * scales, _half(blocks[:, 2:4]) * minimums)


def _q8_0(b: Bytes) -> Groups:
    return Groups(b[:, 2:], _half(b[:, :2]))


def _q4_0(b: Bytes) -> Groups:
    return Groups(_fields(b[:, 2:], 4, 16) - 8, _half(b[:, :2]))


def _q4_1(b: Bytes) -> Groups:
    return Groups(_fields(b[:, 4:], 4, 16), _half(b[:, :2]), -_half(b[:, 2:4]))


def _q5_0(b: Bytes) -> Groups:
    return Groups(_five_bits(b[:, 2:]) - 16, _half(b[:, :2]))


def _q5_1(b: Bytes) -> Groups:
    return Groups(_five_bits(b[:, 4:]), _half(b[:, :2]), -_half(b[:, 2:4]))


def _q2_k(b: Bytes) -> Groups:
    scales = _half(b[:, 80:82]) * (b[:, :16] & 15)
    return Groups(_fields(b[:, 16:80], 2, 32), scales, _half(b[:, 82:]) * (b[:, :16] >> 4))


def _q3_k(b: Bytes) -> Groups:
    codes = _fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2
    scales = _fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4
    return Groups(codes - 4, _half(b[:, 108:]) * (scales - 32).view(np.int8))


def _q4_k(b: Bytes) -> Groups:
    return _six_bit_scales(b, _fields(b[:, 16:], 4, 32))


def _q5_k(b: Bytes) -> Groups:
    return _six_bit_scales(b, _fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4)


def _q6_k(b: Bytes) -> Groups:
    codes = _fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4
    return Groups(codes - 32, _half(b[:, 208:]) * b[:, 192:208].view(np.int8))


IQ4_LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8
)


def _iq4_nl(b: Bytes) -> Groups:
    return Groups(IQ4_LEVELS[_fields(b[:, 2:], 4, 16)], _half(b[:, :2]))


def _iq4_xs(b: Bytes) -> Groups:
    scales = _fields(b[:, 4:8], 4, 1) | _fields(b[:, 2:4], 2, 1) << 4
    codes = IQ4_LEVELS[_fields(b[:, 8:], 4, 16)]
    return Groups(codes, _half(b[:, :2]) * (scales - 32).view(np.int8))


F32 = Format("F32", 0, 1, 4)
F16 = Format("F16", 1, 1, 2)
BF16 = Format("BF16", 30, 1, 2)

FORMATS = {
    declared.name: declared
    for declared in (
        F32,
        F16,
        BF16,
        Format("Q8_0", 8, 32, 34, _q8_0),
        Format("Q4_0", 2, 32, 18, _q4_0),
        Format("Q4_1", 3, 32, 20, _q4_1),
        Format("Q5_0", 6, 32, 22, _q5_0),
        Format("Q5_1", 7, 32, 24, _q5_1),
        Format("Q2_K", 10, 256, 84, _q2_k),
        Format("Q3_K", 11, 256, 110, _q3_k),
        Format("Q4_K", 12, 256, 144, _q4_k),
        Format("Q5_K", 13, 256, 176, _q5_k),
        Format("Q6_K", 14, 256, 210, _q6_k),
        Format("IQ4_NL", 20, 32, 18, _iq4_nl),
        Format("IQ4_XS", 23, 256, 136, _iq4_xs),
        # Decoded by the `gguf` package.
        Format("IQ2_XXS", 16, 256, 66),
        Format("IQ2_XS", 17, 256, 74),
        Format("IQ2_S", 22, 256, 82),
        Format("IQ3_XXS", 18, 256, 98),
        Format("IQ3_S", 21, 256, 110),
        Format("IQ1_S", 19, 256, 50),
        Format("IQ1_M", 29, 256, 56),
        Format("TQ1_0", 34, 256, 54),
        Format("TQ2_0", 35, 256, 66),
        Format("MXFP4", 39, 32, 17),
        Format("NVFP4", 40, 64, 36),
    )
}
