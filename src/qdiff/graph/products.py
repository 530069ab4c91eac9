"""Matrix products, and the roundings of their inputs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qdiff.files.tensor import Tensor
from qdiff.graph.operation import Case, Op, Seeded, require, whole_blocks
from qdiff.graph.weights import Weights
from qdiff.numerics.rounding import INT16, BlockRounding, Rounding
from qdiff.numerics.rules import WeightRounding


@dataclass(frozen=True)
class Round(Op):
    """Round, and stay in floats."""

    rounding: Rounding

    def width(self, *inputs: int) -> int:
        return _rounded_width(self.rounding, inputs[0])

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        return iter(())  # `exact` has no such node.


@dataclass(frozen=True)
class Quantize(Op):
    """Round to blocks of integers, which only a `MatMul` reads."""

    rounding: BlockRounding

    def width(self, *inputs: int) -> int:
        return _rounded_width(self.rounding, inputs[0])

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        return iter(())  # Each of `MatMul`'s cases starts with one.


def _rounded_width(rounding: Rounding, width: int) -> int:
    if isinstance(rounding, BlockRounding):
        require(width % rounding.block == 0, f"blocks of {rounding.block} must divide the row")
    return width


@dataclass(frozen=True)
class MatMul(Op):
    """`x @ weights.T + bias`: in integers after `Quantize`, else in floats (see `MatMulRule`)."""

    weights: Weights
    bias: Tensor | None = None
    weight_rounding: WeightRounding = "none"
    span: int = 256
    half_total: bool = False

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        return () if self.bias is None else (self.bias,)

    @property
    def matrices(self) -> tuple[Weights, ...]:
        return (self.weights,)

    def width(self, *inputs: int) -> int:
        whole_blocks(*inputs)
        require(inputs == (self.weights.columns,), "the row must be as wide as the matrix")
        return self.weights.rows

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        bias = Tensor.from_floats("bias", np.linspace(-1, 1, 75))
        yield Case(cls(Weights(seeded("Q8_0", (75, 576))), bias), (Case(Quantize(INT16), (576,)),))
