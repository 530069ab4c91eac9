"""Seeded weights in any format, drawn straight as packed bytes.

Every field of a block is random but its scale, which is set to give the wanted spread. Only PCG64's
raw stream and single IEEE operations are used: NumPy's distributions may change between versions.
"""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qdiff.arrays import Bytes, Floats
from qdiff.files.formats import F32, FORMATS, Format
from qdiff.files.tensor import Tensor
from qdiff.making.quantizers import quantize

SLAB_ROWS = 256  # A multiple of 8, so that no slab ends inside a word of the stream.


@dataclass(frozen=True)
class Scale:
    """A format's scale field."""

    offset: int
    spread: float  # The RMS of random weights under a scale of one.
    # The scale of the minimums, which follows it, is this multiple of it: the mean code.
    minimum: float | None = None


SCALES = {
    "Q8_0": Scale(0, 73.9),
    "Q4_0": Scale(0, 4.64),
    "Q4_1": Scale(0, 4.61, -7.5),
    "Q5_0": Scale(0, 9.25),
    "Q5_1": Scale(0, 9.23, -15.5),
    "Q2_K": Scale(80, 13.9, 1.5),
    "Q3_K": Scale(108, 43.3),
    "Q4_K": Scale(0, 258, 7.5),
    "Q5_K": Scale(0, 527, 15.5),
    "Q6_K": Scale(208, 1366),
    "IQ4_NL": Scale(0, 67.6),
    "IQ4_XS": Scale(0, 1249),
    "IQ2_XXS": Scale(0, 54),
    "IQ2_XS": Scale(0, 56.3),
    "IQ2_S": Scale(0, 57.4),
    "IQ3_XXS": Scale(0, 143),
    "IQ3_S": Scale(0, 141),
    "IQ1_S": Scale(0, 7.18),
    "IQ1_M": Scale(48, 7.37),
    "TQ1_0": Scale(52, 0.826),
    "TQ2_0": Scale(64, 1.22),
    "MXFP4": Scale(0, 2.93),
    "NVFP4": Scale(0, 2.93),
}


def seeded_tensor(
    name: str, format: Format | str, shape: tuple[int, int], seed: int = 0, gain: float = 1.0
) -> Tensor:
    """A zero-mean matrix whose product has about `gain` times the RMS of its input."""
    format = FORMATS[format] if isinstance(format, str) else format
    slabs = list(random_slabs(name, format, shape, seed, gain))
    return Tensor(name, format, shape, np.concatenate(slabs))


def random_slabs(
    name: str, format: Format, shape: tuple[int, ...], seed: int, gain: float
) -> Iterator[Bytes]:
    """The rows of `seeded_tensor`, a few at a time."""
    rows, columns = shape
    assert columns % format.block == 0
    stream, spread = _stream(name, seed), gain / math.sqrt(columns)
    for first in range(0, rows, SLAB_ROWS):
        count = min(SLAB_ROWS, rows - first)
        if format.is_float:
            yield quantize(_floats(stream, count * columns, spread).reshape(count, -1), format)
        else:
            slab = _bytes(stream, count * format.row_bytes(columns))
            _set_scales(slab.reshape(-1, format.block_bytes), format, spread)
            yield slab.reshape(count, -1)


def random_vector(name: str, length: int, seed: int, mean: float, spread: float) -> Floats:
    return np.float32(mean) + _floats(_stream(name, seed), length, spread)


def _stream(name: str, seed: int) -> np.random.PCG64:
    return np.random.PCG64([seed, zlib.crc32(name.encode())])


def _bytes(stream: np.random.PCG64, count: int) -> Bytes:
    return stream.random_raw(-(-count // 8)).view(np.uint8)[:count]


def _floats(stream: np.random.PCG64, count: int, spread: float) -> Floats:
    """Each is the difference of two uniform draws, so that small values are the most common."""
    draws = _bytes(stream, count * F32.block_bytes).view(np.int16).astype(np.float32)
    return (draws[::2] - draws[1::2]) * np.float32(spread * math.sqrt(6) / 2**16)


def _set_scales(blocks: Bytes, format: Format, spread: float) -> None:
    field = SCALES[format.name]
    typical = spread / field.spread
    exponent = math.frexp(typical)[1] - 1
    if format.name == "MXFP4":  # A power of two.
        blocks[:, 0] = 127 + exponent + (blocks[:, 0] & 1)
        return
    if format.name == "NVFP4":  # Four scales of 8 bits. Subnormal ones count in steps of 2**-9.
        least = (exponent + 7) * 8 if exponent >= -6 else max(1, int(typical * 2**9) - 3)
        blocks[:, :4] = least + (blocks[:, :4] & 7)
        return

    words = blocks[:, field.offset : field.offset + 8].view(np.uint16)
    drawn = words[:, 0]
    scales = ((drawn & 1023) + 512).astype(np.float32) * np.float32(typical / 1024)
    if field.minimum is not None:
        words[:, 1] = _half_bits(scales * np.float32(field.minimum))
        words[:, 0] = _half_bits(scales)
    elif format.name == "Q8_0":  # As quantizers write it: no negative scale, and no -128.
        np.maximum(blocks.view(np.int8), -127, out=blocks.view(np.int8))
        words[:, 0] = _half_bits(scales)
    elif format.name == "IQ1_M":  # The scale's nibbles lie at the tops of four words.
        nibbles = _half_bits(scales)[:, None] >> np.array([0, 4, 8, 12], np.uint16)
        words[:] = words & 0xFFF | nibbles << 12
    else:  # Keeping the random sign cancels the mean of lopsided codes, such as -8 to 7.
        words[:, 0] = _half_bits(scales) | drawn & 0x8000


def _half_bits(values: Floats) -> np.typing.NDArray[np.uint16]:
    return values.astype(np.float16).view(np.uint16)
