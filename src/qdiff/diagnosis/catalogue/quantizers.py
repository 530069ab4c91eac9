"""Roundings that no back end has. They run in NumPy."""

from dataclasses import dataclass

import numpy as np

from qdiff.arrays import Floats
from qdiff.files.formats import IQ4_LEVELS
from qdiff.numerics.rounding import BlockRounding

WHOLE_ROW = 0  # As a block's size: one scale for each token.


@dataclass(frozen=True)
class Quantizer(BlockRounding):
    """Symmetric integers, with a float32 scale for each block."""

    def floats(self, x: Floats) -> Floats:
        block = self.block if self.block and x.shape[-1] % self.block == 0 else x.shape[-1]
        return np.nan_to_num(self._round(x.reshape(-1, block))).reshape(x.shape)

    def _round(self, blocks: Floats) -> Floats:
        step = np.abs(blocks).max(1, keepdims=True) / self.limit
        return np.rint(blocks / step) * step


@dataclass(frozen=True)
class Affine(Quantizer):
    """Integers from 0 to `limit`, between each block's least and largest value."""

    def _round(self, blocks: Floats) -> Floats:
        least = blocks.min(1, keepdims=True)
        step = (blocks.max(1, keepdims=True) - least) / self.limit
        return np.rint(np.nan_to_num((blocks - least) / step)) * step + least


@dataclass(frozen=True)
class Anchored(Quantizer):
    """MLX's: as `Affine`, but the step is stretched until both 0 and the extreme are levels."""

    def _round(self, blocks: Floats) -> Floats:
        least, most = blocks.min(1, keepdims=True), blocks.max(1, keepdims=True)
        extreme = np.where(-least > most, least, most)
        step = extreme / np.rint(np.abs(extreme) * self.limit / (most - least))
        return extreme - np.rint((extreme - blocks) / step).clip(0, self.limit) * step


@dataclass(frozen=True)
class Uneven(Quantizer):
    """IQ4_NL's levels."""

    def _round(self, blocks: Floats) -> Floats:
        extreme = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1)
        scaled = np.nan_to_num(blocks / extreme * IQ4_LEVELS[0])
        edges = (IQ4_LEVELS[1:].astype(np.float32) + IQ4_LEVELS[:-1]) / 2
        codes = IQ4_LEVELS[np.searchsorted(edges, scaled)].astype(np.float32)
        weighted = np.square(blocks) * codes
        return ((weighted * blocks).sum(1) / (weighted * codes).sum(1))[:, None] * codes


@dataclass(frozen=True)
class Float8(Quantizer):
    """E4M3 or E5M2, which end at `limit`. With `scaled`, each block's extreme is put there."""

    limit: int = 448
    mantissa: int = 3
    least_exponent: int = -6
    scaled: bool = True

    def _round(self, blocks: Floats) -> Floats:
        scale = np.abs(blocks).max(1, keepdims=True) / self.limit if self.scaled else np.float32(1)
        values = blocks / scale
        exponents = np.maximum(np.frexp(values)[1] - 1, self.least_exponent)
        step = np.ldexp(np.float32(1), exponents - self.mantissa)
        return (np.rint(values / step) * step).clip(-self.limit, self.limit) * scale
