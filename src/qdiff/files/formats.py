"""The formats of GGUF tensors, one declaration each.

Every quantized format is the same thing in different packing: small integers, with a scale and
perhaps a minimum for each group of 16 or 32. `Format.unpack` returns that form.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from qdiff.arrays import Bytes, Floats
from qdiff.files import unpackers
from qdiff.files.unpackers import IQ4_LEVELS, Groups

__all__ = ["BF16", "F16", "F32", "FORMATS", "IQ4_LEVELS", "Format", "Groups"]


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
            return unpackers.halves(rows)
        if self is BF16:
            return (rows.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        with np.errstate(invalid="ignore", over="ignore"):
            return self.unpack(rows).floats()


F32 = Format("F32", 0, 1, 4)
F16 = Format("F16", 1, 1, 2)
BF16 = Format("BF16", 30, 1, 2)

FORMATS = {
    declared.name: declared
    for declared in (
        F32,
        F16,
        BF16,
        Format("Q8_0", 8, 32, 34, unpackers.q8_0),
        Format("Q4_0", 2, 32, 18, unpackers.q4_0),
        Format("Q4_1", 3, 32, 20, unpackers.q4_1),
        Format("Q5_0", 6, 32, 22, unpackers.q5_0),
        Format("Q5_1", 7, 32, 24, unpackers.q5_1),
        Format("Q2_K", 10, 256, 84, unpackers.q2_k),
        Format("Q3_K", 11, 256, 110, unpackers.q3_k),
        Format("Q4_K", 12, 256, 144, unpackers.q4_k),
        Format("Q5_K", 13, 256, 176, unpackers.q5_k),
        Format("Q6_K", 14, 256, 210, unpackers.q6_k),
        Format("IQ4_NL", 20, 32, 18, unpackers.iq4_nl),
        Format("IQ4_XS", 23, 256, 136, unpackers.iq4_xs),
        Format("IQ2_XXS", 16, 256, 66, unpackers.iq2_xxs),
        Format("IQ2_XS", 17, 256, 74, unpackers.iq2_xs),
        Format("IQ2_S", 22, 256, 82, unpackers.iq2_s),
        Format("IQ3_XXS", 18, 256, 98, unpackers.iq3_xxs),
        Format("IQ3_S", 21, 256, 110, unpackers.iq3_s),
        Format("IQ1_S", 19, 256, 50, unpackers.iq1_s),
        Format("IQ1_M", 29, 256, 56, unpackers.iq1_m),
        Format("TQ1_0", 34, 256, 54, unpackers.tq1_0),
        Format("TQ2_0", 35, 256, 66, unpackers.tq2_0),
        Format("MXFP4", 39, 32, 17, unpackers.mxfp4),
        Format("NVFP4", 40, 64, 36, unpackers.nvfp4),
    )
}
