"""What every operation declares: its shapes, its weights, its state and its test cases."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from qdiff.files.tensor import Tensor
from qdiff.graph.weights import Weights
from qdiff.numerics.exact import BLOCK, TILE
from qdiff.numerics.rules import CacheType

PAGE = TILE  # Positions in a page of the KV cache. No tile of `exact` spans two pages.

Seeded = Callable[[str, tuple[int, int]], Tensor]  # Makes a matrix of a format and a shape.


class ShapeError(ValueError):
    """An operation cannot take inputs of these widths."""


@dataclass(frozen=True)
class KeysAndValues:
    """State that grows with the sequence, in pages. It can be cut back to any position."""

    layer: int
    heads: int
    head_size: int
    type: CacheType

    def page_bytes(self, is_exact: bool) -> int:
        # `exact` keeps 16-bit codes, and a float32 scale for each head.
        size = 2 * self.head_size + 4 if is_exact else self.head_size * (4 >> (self.type == "f16"))
        return 2 * PAGE * self.heads * size


@dataclass(frozen=True)
class Recurrent:
    """Floats that each token overwrites, so they cannot be cut back. At position 0 they are 0."""

    index: int  # Unique among a model's recurrent states.
    floats: int


@dataclass(frozen=True)
class Case:
    """An operation to test. An input is a width, to fill with test data, or another's result."""

    op: "Op"
    inputs: tuple["int | Case", ...]


@dataclass(frozen=True)
class Op:
    """An operation on values of [tokens, width]. The conformance suite finds every subclass."""

    def width(self, *inputs: int) -> int:
        """The result's width. It raises `ShapeError` for inputs that do not fit."""
        raise NotImplementedError

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        """The weights that it reads as floats."""
        return ()

    @property
    def matrices(self) -> tuple[Weights, ...]:
        return ()

    @property
    def state(self) -> KeysAndValues | Recurrent | None:
        """What it keeps for each sequence."""
        return None

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        """What every back end must get right to the bit. The probe runs the first."""
        raise NotImplementedError


def require(fits: bool, rule: str) -> None:
    if not fits:
        raise ShapeError(rule)


def whole_blocks(*widths: int) -> None:
    """The kernels have no code for a part of a block."""
    require(not any(width % BLOCK for width in widths), f"widths must be multiples of {BLOCK}")
