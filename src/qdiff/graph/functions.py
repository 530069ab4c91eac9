"""The pointwise operations that only some families have. pointwise.py says what one must do."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qdiff.arrays import Floats
from qdiff.files.tensor import Tensor
from qdiff.graph.operation import Case, Seeded
from qdiff.graph.pointwise import Pointwise
from qdiff.numerics import activations
from qdiff.numerics.exact import LOG2_E
from qdiff.numerics.formula import Term, exp2, maximum, minimum


def _ramp(width: int, low: float, high: float) -> Tensor:
    return Tensor.from_floats("ramp", np.linspace(low, high, width))


@dataclass(frozen=True)
class Scale(Pointwise):
    factor: float

    def exact(self, x: Term, /, *others: Term) -> Term:
        return x * self.factor

    def ideal(self, x: Floats, /, *others: Floats) -> Floats:
        return x * self.factor

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        yield Case(cls(1 / 6), (75,))


@dataclass(frozen=True)
class AddScaled(Pointwise):
    """`(x + y * inner) * outer`: a residual sum, in families that scale a part of it."""

    inner: float = 1.0
    outer: float = 1.0
    inputs = 2

    def exact(self, x: Term, /, *others: Term) -> Term:
        total = x + (others[0] if self.inner == 1 else others[0] * self.inner)
        return total if self.outer == 1 else total * self.outer

    def ideal(self, x: Floats, /, *others: Floats) -> Floats:
        return (x + others[0] * self.inner) * self.outer

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        return (Case(op, (96, 96)) for op in (cls(0.22, 0.7), cls(0.22), cls(outer=0.7)))


@dataclass(frozen=True)
class Multiply(Pointwise):
    inputs = 2

    def exact(self, x: Term, /, *others: Term) -> Term:
        return x * others[0]

    def ideal(self, x: Floats, /, *others: Floats) -> Floats:
        return x * others[0]

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        yield Case(cls(), (96, 96))


@dataclass(frozen=True)
class Weigh(Pointwise):
    """Multiply by a vector: the weights of a norm by groups."""

    weight: Tensor

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        return (self.weight,)

    def exact(self, x: Term, /, *others: Term) -> Term:
        return x * others[0]

    def ideal(self, x: Floats, /, *others: Floats) -> Floats:
        return x * others[0]

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        yield Case(cls(_ramp(96, -2, 2)), (96,))


@dataclass(frozen=True)
class Shift(Pointwise):
    """Add a vector."""

    offsets: Tensor

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        return (self.offsets,)

    def exact(self, x: Term, /, *others: Term) -> Term:
        return x + others[0]

    def ideal(self, x: Floats, /, *others: Floats) -> Floats:
        return x + others[0]

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        yield Case(cls(_ramp(40, -2, 2)), (40,))


@dataclass(frozen=True)
class Sigmoid(Pointwise):
    def exact(self, x: Term, /, *others: Term) -> Term:
        return activations.sigmoid(x)

    def ideal(self, x: Floats, /, *others: Floats) -> Floats:
        return 1 / (1 + np.exp(-x))

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        yield Case(cls(), (48,))


@dataclass(frozen=True)
class SigmoidGate(Pointwise):
    """`sigmoid(gate) * y`."""

    inputs = 2

    def exact(self, x: Term, /, *others: Term) -> Term:
        return activations.sigmoid(x) * others[0]

    def ideal(self, x: Floats, /, *others: Floats) -> Floats:
        return others[0] / (1 + np.exp(-x))

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        yield Case(cls(), (96, 96))


@dataclass(frozen=True)
class ClampedGate(Pointwise):
    """gpt-oss's: `gate * sigmoid(slope * gate) * (up + 1)`, with both inputs clamped first."""

    limit: float = 7.0
    slope: float = 1.702
    inputs = 2

    def exact(self, x: Term, /, *others: Term) -> Term:
        gate, up = minimum(x, self.limit), maximum(minimum(others[0], self.limit), -self.limit)
        return gate / (1 + exp2(-(gate * self.slope * LOG2_E))) * (up + 1)

    def ideal(self, x: Floats, /, *others: Floats) -> Floats:
        gate, up = np.minimum(x, self.limit), np.clip(others[0], -self.limit, self.limit)
        return gate / (1 + np.exp(-self.slope * gate)) * (up + 1)

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        return (Case(op, (96, 96)) for op in (cls(limit=0.5), cls()))


@dataclass(frozen=True)
class SquaredRelu(Pointwise):
    def exact(self, x: Term, /, *others: Term) -> Term:
        return maximum(x, 0) * maximum(x, 0)

    def ideal(self, x: Floats, /, *others: Floats) -> Floats:
        return np.square(np.maximum(x, 0))

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        yield Case(cls(), (96,))


@dataclass(frozen=True)
class SoftCap(Pointwise):
    """`cap * tanh(x / cap)`."""

    cap: float

    def exact(self, x: Term, /, *others: Term) -> Term:
        return activations.soft_cap(x, self.cap)

    def ideal(self, x: Floats, /, *others: Floats) -> Floats:
        return self.cap * np.tanh(x / self.cap)

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        return (Case(cls(cap), (75,)) for cap in (2.0, 30.0))


@dataclass(frozen=True)
class Softplus(Pointwise):
    """`log(1 + exp(x + bias))`: the length of a recurrence's step."""

    bias: Tensor

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        return (self.bias,)

    def exact(self, x: Term, /, *others: Term) -> Term:
        return activations.softplus(x + others[0])

    def ideal(self, x: Floats, /, *others: Floats) -> Floats:
        return np.logaddexp(0, x + others[0])

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        yield Case(cls(_ramp(48, -40, 8)), (48,))


@dataclass(frozen=True)
class Decay(Pointwise):
    """`exp(softplus(x + bias) * rate)`: the share of a state that outlasts a step."""

    bias: Tensor
    rates: Tensor  # Negative.

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        return self.bias, self.rates

    def exact(self, x: Term, /, *others: Term) -> Term:
        return exp2(activations.softplus(x + others[0]) * others[1] * LOG2_E)

    def ideal(self, x: Floats, /, *others: Floats) -> Floats:
        return np.exp(np.logaddexp(0, x + others[0]) * others[1])

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        yield Case(cls(_ramp(48, -8, 8), _ramp(48, 0, -16)), (48,))
