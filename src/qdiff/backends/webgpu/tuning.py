"""How the kernels share out their work. No choice here changes a bit under `exact`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

MANY_ROWS = 6144  # They fill a large GPU with half the slices.


@dataclass(frozen=True)
class Tile:
    """A workgroup of a product: `lanes` x `slices` threads, for `lanes * rows` rows by `tokens`."""

    kernel: Literal["direct", "sliced", "staged"]  # See kernels/matmul_*.wgsl.
    lanes: int
    slices: int
    rows: int
    tokens: int
    blocks: int = 1  # Of 32 columns, that it takes at a time.

    def for_matrix(self, rows: int, chunks: int) -> "Tile":
        """Without the slices that short rows would leave idle, or that many rows do not need."""
        if self.kernel != "sliced":
            return self
        useful = min(1 << (chunks - 1).bit_length(), 8 if rows >= MANY_ROWS else self.slices)
        return replace(self, slices=min(self.slices, max(4, useful)))


@dataclass(frozen=True)
class Tiles:
    by_tokens: Mapping[int, Tile]  # Each for steps of at least so many, from 1 up.
    sorted: Tile  # For the slots of one expert.

    def of(self, tokens: int) -> Tile:
        return self.by_tokens[max(least for least in self.by_tokens if least <= tokens)]


@dataclass(frozen=True)
class Tuning:
    exact: Tiles
    floats: Tiles
    is_hardware: bool  # Then attention's loops are unrolled, and products share launches.


HARDWARE = Tuning(
    Tiles(
        {
            1: Tile("sliced", 16, 16, 1, 1),
            2: Tile("sliced", 16, 16, 1, 4),
            5: Tile("sliced", 16, 8, 1, 16),
            97: Tile("staged", 32, 4, 2, 32, 2),
        },
        Tile("sliced", 16, 8, 1, 16),
    ),
    Tiles(
        {
            1: Tile("direct", 16, 16, 1, 1, 8),
            3: Tile("direct", 16, 16, 1, 4, 8),
            65: Tile("direct", 64, 1, 4, 4),
        },
        Tile("direct", 64, 1, 4, 4),
    ),
    is_hardware=True,
)
# A software adapter pays for every load and every idle thread, and compiles slowly.
_PLAIN = Tiles(
    {1: Tile("direct", 16, 2, 2, 1), 2: Tile("direct", 16, 1, 4, 2)}, Tile("direct", 16, 1, 4, 2)
)
SOFTWARE = Tuning(_PLAIN, _PLAIN, is_hardware=False)
