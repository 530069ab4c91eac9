"""Operations on one token's row. Each back end has one kernel for each."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

import numpy as np

from qdiff.arrays import Floats
from qdiff.files.tensor import Tensor
from qdiff.graph.operation import Case, Op, Seeded, require, whole_blocks
from qdiff.numerics import exact

Pairing = Literal["neighbours", "halves"]
MAX_HEAD_SIZE = 576


@dataclass(frozen=True)
class RowOp(Op):
    def ideal(self, x: Floats, /, *others: Floats) -> Floats:
        """The function itself, in the inputs' float type."""
        raise NotImplementedError

    def exact(self, x: Floats, /, *others: Floats) -> Floats:
        """The definition under `exact`, where `ideal` leaves an order or a rounding open."""
        return self.ideal(x, *others)


@dataclass(frozen=True)
class Norm(RowOp):
    """RMS norm of each run of `weight.columns` values: the whole row, or each head."""

    weight: Tensor
    epsilon: float

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        return (self.weight,)

    def width(self, *inputs: int) -> int:
        whole_blocks(self.weight.columns)
        require(inputs[0] % self.weight.columns == 0, "the weight's length must divide the row")
        return inputs[0]

    def ideal(self, x: Floats, /, *others: Floats) -> Floats:
        runs = x.reshape(len(x), -1, self.weight.columns)
        mean = np.square(runs).mean(-1, keepdims=True)
        return (runs / np.sqrt(mean + self.epsilon) * self.weight.floats()).reshape(x.shape)

    def exact(self, x: Floats, /, *others: Floats) -> Floats:
        runs = x.reshape(len(x), -1, self.weight.columns)
        return exact.rms_norm(runs, self.weight.floats(), self.epsilon).reshape(x.shape)

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        yield Case(cls(Tensor.from_floats("w", np.linspace(-2, 2, 576)), 1e-6), (576,))
        yield Case(cls(Tensor.from_floats("w", np.geomspace(1e-12, 1, 96)), 1e-5), (576,))


@dataclass(frozen=True)
class Rope(RowOp):
    """Rotate each head's pairs. Inputs: the heads, and the angles (cosines, then sines)."""

    head_size: int
    pairing: Pairing
    unrotated: int = 0  # So many values at each head's end are only copied. They have no angles.

    @property
    def rotated(self) -> int:
        return self.head_size - self.unrotated

    def width(self, *inputs: int) -> int:
        heads, angles = inputs
        whole_blocks(self.head_size)
        require(self.head_size <= MAX_HEAD_SIZE, f"a head holds at most {MAX_HEAD_SIZE} values")
        require(heads % self.head_size == 0 and angles == self.rotated, "it takes whole heads")
        require(0 < angles <= self.head_size and angles % 2 == 0, "it rotates whole pairs")
        return heads

    def ideal(self, x: Floats, /, *others: Floats) -> Floats:
        half, heads = self.rotated // 2, x.reshape(len(x), -1, self.head_size)
        cos, sin = others[0][:, None, :half], others[0][:, None, half:]
        shape, axis = ((half, 2), -1) if self.pairing == "neighbours" else ((2, half), -2)
        a, b = np.moveaxis(heads[..., : self.rotated].reshape(len(x), -1, *shape), axis, 0)
        turned = np.stack([a * cos - b * sin, a * sin + b * cos], axis)
        parts = turned.reshape(len(x), -1, self.rotated), heads[..., self.rotated :]
        return np.concatenate(parts, -1).reshape(x.shape)

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        yield from (Case(cls(96, pairing), (576, 96)) for pairing in get_args(Pairing))
        yield Case(cls(256, "halves", 192), (512, 64))
        yield from (Case(cls(96, pairing, 22), (288, 74)) for pairing in get_args(Pairing))
        yield Case(cls(512, "halves"), (1024, 512))


@dataclass(frozen=True)
class Gather(RowOp):
    """Picks columns from one input, or from two side by side. Column -1 is a zero.

    It takes fused rows apart, joins and repeats heads, and pads them.
    """

    columns: tuple[int, ...]

    @cached_property
    def vectors(self) -> tuple[Tensor, ...]:
        return (Tensor.from_floats("columns", np.array(self.columns)),)

    def width(self, *inputs: int) -> int:
        require(len(inputs) <= 2, "it takes one row or two")
        require(-1 <= min(self.columns) <= max(self.columns) < sum(inputs), "a column is missing")
        return len(self.columns)

    def ideal(self, x: Floats, /, *others: Floats) -> Floats:
        return np.hstack([x, *others, np.zeros_like(x[:, :1])]).take(self.columns, axis=1)

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        yield Case(cls(tuple(11 * i % 108 - 1 for i in range(300))), (7, 100))
        yield Case(cls(tuple(range(64, 101))), (576,))
