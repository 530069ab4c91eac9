"""The form of a fault: a cause, the ways in which a model can have it, and its fix."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from qdiff.arrays import Integers
from qdiff.diagnosis.catalogue.fixes import Fix
from qdiff.diagnosis.emulation.emulator import Emulator
from qdiff.diagnosis.emulation.forward import Change, Forward, Kind
from qdiff.diagnosis.emulation.scope import EVERYWHERE, Scope


@dataclass(frozen=True)
class Conditions:
    """What a fault's variants may depend on."""

    model: Emulator
    calls: tuple[int, ...]  # The tokens in each of the engine's calls.
    onset: int | None = None  # The position from which the run's error is much larger.
    ruined: bool = True  # Whether the run may be as wrong as one with nonsense for weights.

    @property
    def tokens(self) -> int:
        return sum(self.calls)

    def ops(self, kind: type[Kind]) -> list[Kind]:
        return [node.op for node in self.model.graph.nodes if isinstance(node.op, kind)]

    @cached_property
    def call_starts(self) -> Integers:
        """For each position, where its call starts."""
        return np.repeat(np.cumsum(self.calls) - self.calls, self.calls)

    @cached_property
    def call_ends(self) -> Integers:
        return np.repeat(np.cumsum(self.calls), self.calls)

    @property
    def decode(self) -> int | None:
        """The position from which tokens were fed one at a time."""
        batched = np.flatnonzero(self.call_ends - self.call_starts > 1)
        start = int(batched[-1]) + 1 if len(batched) else 1
        return start if start < self.tokens else None

    @property
    def edges(self) -> list[int]:
        """Where another kernel may take over. A run that lists no calls may show it by a step."""
        second = self.calls[0] if len(self.calls) > 1 else self.onset
        return [edge for edge in dict.fromkeys((self.decode, second)) if edge]

    @property
    def starts(self) -> list[int]:
        """Where a fault may start: at an edge, or where a counter or a buffer runs out."""
        return [start for start in dict.fromkeys((*self.edges, self.onset)) if start]


@dataclass(frozen=True)
class Parameter:
    """A number that an engine can have wrong by any amount. The search finds the amount."""

    name: str
    true: float
    words: str  # With a place for the number.
    change: Callable[[float, Forward], Forward]
    logarithmic: bool = True
    whole: bool = False
    least: float = 0.0
    most: float = math.inf  # Beyond this it would be another fault.

    def place(self, value: float) -> float:
        """On the scale on which the effect is most nearly linear."""
        return math.log(value) if self.logarithmic else value

    def value(self, place: float) -> float:
        return math.exp(place) if self.logarithmic else place

    def at(self, value: float, subtle: bool = False, fitted: bool = False) -> "Variant":
        value = min(max(value, self.least), self.most)
        value = round(value) if self.whole else float(f"{value:.{3 if fitted else 6}g}")
        number = f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"
        words = self.words.format("about " * (fitted and not self.whole) + number)
        change = partial(self.change, value)
        return Variant((self.name, value), words, change, subtle, parameter=self, value=value)


@dataclass(frozen=True)
class Variant:
    """One way to have a fault."""

    key: Hashable  # What it changes and by how much. Variants are the same if this and `scope` are.
    what: str = field(compare=False)
    unscoped: Change = field(compare=False)
    # It may hide under rounding noise, and so is tried even where the error's size is a rounding's.
    subtle: bool = field(default=False, compare=False)
    parameter: Parameter | None = field(default=None, compare=False)
    value: float = field(default=math.nan, compare=False)
    # It rounds, so an emulation shares only the systematic part of the engine's error.
    rough: bool = field(default=False, compare=False)
    rare: bool = field(default=False, compare=False)  # It is tried after all the others.
    # It may be far under the noise, and so is sought by retracing position 0.
    traced: bool = field(default=False, compare=False)
    # Where rows depend on later tokens: for each position, the end of those.
    reach: Integers | None = field(default=None, compare=False)
    scope: Scope = EVERYWHERE

    @property
    def is_right(self) -> bool:
        """Whether its amount is the file's own, as nearly as float32 holds that."""
        return bool(self.parameter and math.isclose(self.value, self.parameter.true, rel_tol=1e-6))

    @property
    def words(self) -> str:
        return self.what + self.scope.words

    def change(self, forward: Forward) -> Forward:
        return self.scope.apply(self.unscoped, forward)

    def under(self, key: Hashable, change: Change) -> "Variant":
        """In a pass that is changed in another way too."""
        return Variant(
            (self, key), self.words, lambda forward: self.change(change(forward)), reach=self.reach
        )

    def within(self, scope: Scope) -> "Variant":
        return replace(self, scope=scope)


def rarely(variants: Iterable[Variant]) -> Iterator[Variant]:
    return (replace(variant, rare=True) for variant in variants)


def traced(variants: Iterable[Variant]) -> Iterator[Variant]:
    return (replace(variant, traced=True) for variant in variants)


Variants = Callable[[Conditions], Iterable[Variant]]


@dataclass(frozen=True)
class Fault:
    cause: str
    fix: Fix
    variants: Variants
    in_kernels: bool = True  # Whether it can be in only some calls or layers.
    fluent: bool = False  # Whether it can change a text and leave it as likely as a sample.
    faint: bool = False  # Whether it is only a matter of precision, and never large in a few rows.


def fault(
    cause: str, fix: Fix, in_kernels: bool = True, fluent: bool = False, faint: bool = False
) -> Callable[[Variants], Fault]:
    return lambda variants: Fault(cause, fix, variants, in_kernels, fluent, faint)
