"""The ways in which engines round activations."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from qdiff.arrays import Floats, Integers
from qdiff.numerics import exact

f32 = np.float32


def to_half(x: Floats) -> Floats:
    with np.errstate(over="ignore"):
        return x.astype(np.float16).astype(x.dtype)


def to_bfloat(x: Floats) -> Floats:
    bits = x.astype(f32).view(np.uint32)
    rounded = (bits + (0x7FFF + (bits >> 16 & 1))) & 0xFFFF0000
    return np.where(np.isnan(x), x, rounded.view(f32))


@dataclass(frozen=True)
class FloatRounding:
    """Rounding to a narrower float."""

    name: Literal["f16", "bf16"]

    def floats(self, x: Floats) -> Floats:
        return to_half(x) if self.name == "f16" else to_bfloat(x)


@dataclass(frozen=True)
class Blocks:
    """Activations as integers."""

    codes: Integers  # [tokens, columns]
    scales: Floats  # [tokens, columns / 32], whatever the size of the block
    totals: Floats | None = None  # Of each 32, where they are not the scale times the codes' sum.

    def floats(self) -> Floats:
        return np.repeat(self.scales, 32, axis=1) * self.codes.astype(f32)


@dataclass(frozen=True)
class BlockRounding:
    """Rounding to integers: `round(x * factor)`, with a scale for each block."""

    name: str
    block: int = 32
    limit: int = 127
    # The signed extreme becomes `-limit`, and the codes stop at `limit - 1`.
    lopsided: bool = False
    # What comes from the block's extreme; the other is its reciprocal.
    from_extreme: Literal["scale", "factor", "both"] = "scale"
    ties: Literal["even", "away"] = "away"
    half_scale: bool = True
    # The sum of 32 activations, which multiplies the weights' minimums: the codes' sum times the
    # scale; that in half; that with each operand in half too; or the inputs' own sum, in half.
    # Minimums of 16 weights always take the first.
    totals: Literal["codes", "half", "half-operands", "inputs"] = "codes"

    def blocks(self, x: Floats) -> Blocks:
        tokens = len(x)
        x = x.astype(f32).reshape(tokens, x.shape[1] // self.block, self.block)
        if self == INT16:
            codes, scales = exact.round_blocks(x)
            return Blocks(codes.reshape(tokens, scales.shape[1] * 32), scales)
        extreme = np.take_along_axis(x, np.abs(x).argmax(-1)[..., None], -1)
        extreme = -extreme if self.lopsided else np.abs(extreme)
        with np.errstate(all="ignore"):
            scale, factor = extreme / f32(self.limit), f32(self.limit) / extreme
            if self.from_extreme == "scale":
                factor = 1 / scale
            elif self.from_extreme == "factor":
                scale = 1 / factor
            scaled = np.where(np.isfinite(factor), x * factor, 0)
            away = np.trunc(scaled + np.copysign(f32(0.49999997), scaled))
            rounded = np.rint(scaled) if self.ties == "even" else away
            codes = np.minimum(rounded, self.limit - self.lopsided).astype(np.int16)
        scale = np.repeat(scale[..., 0], self.block // 32, axis=1)
        stored = to_half(scale) if self.half_scale else scale
        sums = codes.reshape(*scale.shape, 32).sum(-1).astype(f32)
        totals = None
        if self.totals == "half":
            totals = to_half(sums * scale)
        elif self.totals == "half-operands":
            totals = to_half(to_half(sums) * stored)
        elif self.totals == "inputs":
            totals = to_half(x.reshape(*scale.shape, 32).sum(-1))
        return Blocks(codes.reshape(tokens, scale.shape[1] * 32), stored, totals)

    def floats(self, x: Floats) -> Floats:
        return self.blocks(x).floats().astype(x.dtype)


Rounding = FloatRounding | BlockRounding

HALF = FloatRounding("f16")
BFLOAT = FloatRounding("bf16")
INT16 = BlockRounding("int16", limit=32639, from_extreme="both", ties="even", half_scale=False)
Q8_0 = BlockRounding("Q8_0")
Q8_1 = BlockRounding("Q8_1", totals="half")
Q8_K = BlockRounding("Q8_K", block=256, from_extreme="factor", half_scale=False)
Q4_0 = BlockRounding("Q4_0", limit=8, lopsided=True)  # For a quantized cache.
