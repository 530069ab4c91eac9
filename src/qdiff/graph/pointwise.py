"""Operations on each element by itself. A new one is a class here, and runs on every back end."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, Literal, get_args

import numpy as np

from qdiff.arrays import Floats
from qdiff.graph.operation import Case, Op, Seeded, require
from qdiff.numerics import activations
from qdiff.numerics.formula import Formula, Term

Activation = Literal["silu", "gelu"]


@dataclass(frozen=True)
class Pointwise(Op):
    """Its arguments are its inputs, then its `vectors`, all of one width."""

    inputs: ClassVar[int] = 1

    def exact(self, x: Term, /, *others: Term) -> Term:
        """The definition under `exact`, which the kernels also use for float32."""
        raise NotImplementedError

    def ideal(self, x: Floats, /, *others: Floats) -> Floats:
        """The function itself, for `reference`."""
        raise NotImplementedError

    @property
    def formula(self) -> Formula:
        if self.vectors:  # A cache of these would keep their files mapped.
            return Formula.trace(self.exact, self.inputs + len(self.vectors))
        return _traced(self)

    def width(self, *inputs: int) -> int:
        widths = {*inputs, *(vector.columns for vector in self.vectors)}
        require(len(inputs) == self.inputs and len(widths) == 1, "all must be of one width")
        return inputs[0]


@lru_cache(maxsize=256)
def _traced(op: Pointwise) -> Formula:
    return Formula.trace(op.exact, op.inputs)


@dataclass(frozen=True)
class Add(Pointwise):
    inputs = 2

    def exact(self, x: Term, /, *others: Term) -> Term:
        return x + others[0]

    def ideal(self, x: Floats, /, *others: Floats) -> Floats:
        return x + others[0]

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        for width in 576, 7:
            yield Case(cls(), (width, width))


@dataclass(frozen=True)
class Gate(Pointwise):
    """`activation(gate) * up`."""

    activation: Activation
    inputs = 2

    def exact(self, x: Term, /, *others: Term) -> Term:
        return {"silu": activations.silu, "gelu": activations.gelu}[self.activation](x) * others[0]

    def ideal(self, x: Floats, /, *others: Floats) -> Floats:
        if self.activation == "silu":
            return x / (1 + np.exp(-x)) * others[0]
        return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) * others[0]

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        return (Case(cls(activation), (576, 576)) for activation in get_args(Activation))
