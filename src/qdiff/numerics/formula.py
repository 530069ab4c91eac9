"""Pointwise arithmetic as data, so that a function is written once for every back end.

Python's operators on a `Term` build an expression. Each instruction of it is one float32 operation
of `exact`: NumPy evaluates it, the CPU kernels interpret it, and a GPU compiles its text.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qdiff.arrays import Floats
from qdiff.numerics import exact

# What each instruction means. A NaN in the first operand of `min` or `max` is kept.
PRIMITIVES: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,  # The divisor is positive, and the quotient zero or a normal number.
    "min": lambda a, b: np.where(b < a, b, a),
    "max": lambda a, b: np.where(b > a, b, a),
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "exp2": exact.exp2,
}

Number = float | np.floating[Any]


@dataclass(frozen=True)
class Term:
    kind: str  # A key of `PRIMITIVES`, "argument" or "constant".
    operands: tuple["Term", ...] = ()
    value: float = 0  # A constant's value, or an argument's index.

    __array_ufunc__ = None  # Or a NumPy scalar on the left would take the operator.

    def __add__(self, other: "Term | Number") -> "Term":
        return apply("add", self, other)

    def __sub__(self, other: "Term | Number") -> "Term":
        return apply("sub", self, other)

    def __mul__(self, other: "Term | Number") -> "Term":
        return apply("mul", self, other)

    def __truediv__(self, other: "Term | Number") -> "Term":
        return apply("div", self, other)

    def __radd__(self, other: Number) -> "Term":
        return apply("add", other, self)

    def __rsub__(self, other: Number) -> "Term":
        return apply("sub", other, self)

    def __rmul__(self, other: Number) -> "Term":
        return apply("mul", other, self)

    def __rtruediv__(self, other: Number) -> "Term":
        return apply("div", other, self)

    def __neg__(self) -> "Term":
        return apply("neg", self)

    def __abs__(self) -> "Term":
        return apply("abs", self)


def apply(kind: str, *operands: Term | Number) -> Term:
    terms = (
        x if isinstance(x, Term) else Term("constant", value=float(np.float32(x))) for x in operands
    )
    return Term(kind, tuple(terms))


def exp2(x: Term) -> Term:
    return apply("exp2", x)


def sqrt(x: Term) -> Term:
    return apply("sqrt", x)


def minimum(x: Term, bound: Term | Number) -> Term:
    return apply("min", x, bound)


def maximum(x: Term, bound: Term | Number) -> Term:
    return apply("max", x, bound)


@dataclass(frozen=True)
class Instruction:
    kind: str
    operands: tuple[int, ...]  # Earlier instructions.
    value: float


@dataclass(frozen=True)
class Formula:
    """A function of `arguments` floats. Its result is that of its last instruction."""

    arguments: int
    instructions: tuple[Instruction, ...]

    @classmethod
    def trace(cls, function: Callable[..., Term], arguments: int) -> "Formula":
        places: dict[Instruction, int] = {}

        def place(term: Term) -> int:
            instruction = Instruction(term.kind, tuple(map(place, term.operands)), term.value)
            return places.setdefault(instruction, len(places))

        place(function(*(Term("argument", value=index) for index in range(arguments))))
        return cls(arguments, tuple(places))

    def __call__(self, *arguments: Floats) -> Floats:
        values: list[Any] = []
        for step in self.instructions:
            if step.kind == "argument":
                values.append(arguments[int(step.value)])
            elif step.kind == "constant":
                values.append(np.float32(step.value))
            else:
                values.append(PRIMITIVES[step.kind](*(values[i] for i in step.operands)))
        return values[-1]

    def source(self, declare: str, spellings: Mapping[str, str], arguments: Sequence[str]) -> str:
        """The body of a function in a language like C, which spells each primitive as given."""
        lines = []
        for index, step in enumerate(self.instructions):
            if step.kind == "argument":
                value = arguments[int(step.value)]
            elif step.kind == "constant":
                value = f"{step.value.hex()}f"
            else:
                value = spellings[step.kind].format(*(f"t{i}" for i in step.operands))
            lines.append(f"{declare} t{index} = {value};")
        return " ".join([*lines, f"return t{len(lines) - 1};"])
