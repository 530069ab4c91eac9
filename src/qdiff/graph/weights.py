"""A matrix in the form in which a back end holds it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qdiff.arrays import Bytes, Floats
from qdiff.files.formats import F16, F32, FORMATS, Format, Groups
from qdiff.files.tensor import Tensor
from qdiff.numerics import exact
from qdiff.numerics.rounding import to_half
from qdiff.numerics.rules import WeightRounding

# Float weights under `exact`. A block is the top half of its float32 scale, 32 signed high bytes
# and 32 signed low bytes: a weight is `scale * (256 * high + low)`.
WIDE = Format("WIDE", -1, 32, 66)

# Formats with a zero point, and their twins that keep it as a minimum.
UNCENTRED = {"Q4_0": (FORMATS["Q4_1"], 8), "Q5_0": (FORMATS["Q5_1"], 16)}
# Formats whose high nibbles Metal scales apart: the run of weights in each nibble, and the zero.
NIBBLE_RUNS = {"Q4_0": (16, 8), "Q4_1": (16, 0), "Q4_K": (32, 0)}


@dataclass(frozen=True)
class Weights:
    """A tensor and the formats it is converted through at load. Equal values share memory."""

    tensor: Tensor
    conversions: tuple[Format, ...] = ()

    @property
    def format(self) -> Format:
        return self.conversions[-1] if self.conversions else self.tensor.format

    @property
    def rows(self) -> int:
        return self.tensor.rows

    @property
    def columns(self) -> int:
        return self.tensor.columns

    @property
    def bytes(self) -> int:
        return self.rows * self.format.row_bytes(self.columns)

    def to(self, target: Format) -> "Weights":
        return self if target == self.format else Weights(self.tensor, (*self.conversions, target))

    def slabs(self) -> Iterator[tuple[int, Bytes]]:
        """The first row and the converted bytes of each run of rows: a multiple of 256 rows."""
        # Unconverted slabs are only mapped, so they can be larger.
        for first, rows in self.tensor.slabs(1 << 20 if self.conversions else 1 << 24):
            source = self.tensor.format
            for target in self.conversions:
                rows, source = _convert(rows, source, target), target
            yield first, rows


def _convert(rows: Bytes, source: Format, target: Format) -> Bytes:
    if target is F32:
        return source.decode(rows).view(np.uint8)
    if target is F16:
        return source.decode(rows).astype(np.float16).view(np.uint8)
    if target is WIDE:
        codes, scales = exact.round_weights(source.decode(rows).reshape(-1, 32))
        top = (scales.view(np.uint32) >> 16).astype(np.uint16)[:, None]
        fields = [top.view(np.uint8), ((codes + 128) >> 8).astype(np.uint8), codes.astype(np.uint8)]
    else:
        blocks = rows.reshape(-1, source.block_bytes)
        minimum = blocks[:, :2].view(np.float16) * np.float16(-UNCENTRED[source.name][1])
        fields = [blocks[:, :2], minimum.view(np.uint8), blocks[:, 2:]]
    return np.hstack(fields).reshape(len(rows), -1)


def integer_parts(rows: Bytes, held: Format) -> tuple[Groups, ...]:
    """The weights as integers, in the parts that `exact.matmul` takes."""
    if held is not WIDE:
        return (held.unpack(rows),)
    blocks = rows.reshape(len(rows), -1, WIDE.block_bytes)
    scales = (blocks[..., :2].view(np.uint16)[..., 0].astype(np.uint32) << 16).view(np.float32)
    codes = blocks[..., 2:].view(np.int8)
    return Groups(codes[..., :32], scales * 256), Groups(codes[..., 32:], scales)


def float_weights(rows: Bytes, held: Format, rounding: WeightRounding) -> Floats:
    """The weights as a float kernel sees them."""
    values = held.decode(rows)
    if rounding == "f16-nibbles" and held.name in NIBBLE_RUNS:
        run, zero = NIBBLE_RUNS[held.name]
        blocks = rows.reshape(-1, held.block_bytes).copy()
        scale = blocks[:, :2].view(np.float16)
        original = scale.astype(np.float32)
        scale[:] = scale / np.float16(16) * np.float16(16)
        coarse = held.decode(blocks) + zero * (scale - original)
        values.reshape(-1, 2, run)[:, 1] = coarse.reshape(-1, 2, run)[:, 1]
    return values if rounding == "none" else to_half(values)
