"""The shapes of the products' thread blocks, and the choice among them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from qdiff.backends.cuda.device import Device
from qdiff.backends.cuda.weights import covering
from qdiff.files.formats import Format
from qdiff.graph.weights import WIDE

OCTET_BYTES = 640  # Eight rounded blocks of activations.


@dataclass(frozen=True)
class Tiling:
    """A thread block of matmul.cu: its warps, the tiles of each, and the blocks in a stage."""

    warps_m: int
    warps_n: int
    m: int
    n: int
    stage: int
    resident: int  # Thread blocks that share a processor.
    unrolled: int  # Of a stage's turns.

    @property
    def rows(self) -> int:
        return 16 * self.m * self.warps_m

    @property
    def tokens(self) -> int:
        return 8 * self.n * self.warps_n

    def shared_bytes(self, formats: Sequence[Format]) -> int:
        parts = 2 if WIDE in formats else 1
        return 2 * self.stage * (self.tokens // 8 * OCTET_BYTES + parts * self.rows * 48)


TILINGS = (
    Tiling(warps_m=2, warps_n=4, m=2, n=4, stage=4, resident=2, unrolled=1),
    Tiling(warps_m=2, warps_n=2, m=2, n=4, stage=4, resident=3, unrolled=2),
    # The only one that fits float weights into the 64 KB of compute capability 7.5.
    Tiling(warps_m=2, warps_n=2, m=2, n=2, stage=2, resident=3, unrolled=2),
    Tiling(warps_m=2, warps_n=2, m=1, n=2, stage=8, resident=3, unrolled=2),
    Tiling(warps_m=2, warps_n=2, m=1, n=1, stage=8, resident=3, unrolled=2),
    Tiling(warps_m=4, warps_n=1, m=1, n=2, stage=4, resident=4, unrolled=2),
)
MOST_TILE_TOKENS = max(tiling.tokens for tiling in TILINGS)


def choose_tiling(device: Device, formats: Sequence[Format], rows: int, tokens: int) -> Tiling:
    """The tiling whose waves of thread blocks end soonest. A part of a wave counts as a whole."""

    def cost(tiling: Tiling) -> int:
        resident = min(tiling.resident, device.shared_bytes // tiling.shared_bytes(formats))
        blocks = covering(rows, tiling.rows) * covering(tokens, tiling.tokens)
        # Unpacking and loading a tile's edges cost about as much as 16 more rows and tokens.
        work = (tiling.rows + 16) * (tiling.tokens + 16)
        return covering(blocks, resident * device.processors) * resident * work

    return min((t for t in TILINGS if t.shared_bytes(formats) <= device.shared_bytes), key=cost)


def choose_expert_tiling(device: Device, formats: Sequence[Format], slots: float) -> Tiling:
    """For experts that get this many slots on average. There are thread blocks for many waves."""

    def cost(tiling: Tiling) -> float:
        tiles = max(1, slots / tiling.tokens + 0.5)  # The last is half empty on average.
        return tiles * (tiling.rows + 16) * (tiling.tokens + 16) / tiling.rows

    return min((t for t in TILINGS if t.shared_bytes(formats) <= device.shared_bytes), key=cost)


@dataclass(frozen=True)
class Skinny:
    """A thread block of skinny.cu: its warps, and its octets of tokens."""

    warps: int
    n: int
    resident: int
    rows = 32

    @property
    def tokens(self) -> int:
        return 8 * self.n

    @property
    def shared_bytes(self) -> int:
        return self.warps * max(3072, 144 * self.tokens)


MOST_OCTETS, HELD_WARPS = 4, {1: 16, 2: 16, 3: 12, 4: 12}  # By octets, as registers allow.


def choose_skinny(device: Device, tokens: float, bands: int, chunks: int, sides: int) -> Skinny:
    """The shape whose busiest processor ends soonest. `tokens` meet each band of 32 rows."""
    return _skinny(device.processors, device.shared_bytes, math.ceil(tokens), bands, sides * chunks)


@cache  # Every layer asks the same, while a step waits for its plan.
def _skinny(processors: int, shared_bytes: int, tokens: int, bands: int, parts: int) -> Skinny:
    def cost(shape: Skinny) -> float:
        blocks = covering(bands * covering(tokens, shape.tokens), processors)
        waves, rounds = covering(blocks, shape.resident), covering(parts, shape.warps)
        # Unpacking costs about as much as an octet, and fewer than 12 warps hide too few waits.
        warps = max(blocks * shape.warps, 12 * waves)
        return warps * (rounds + 0.25) * (shape.n + 1)

    shapes = (
        Skinny(warps, n, HELD_WARPS[n] // warps)
        for n in range(MOST_OCTETS, 0, -1)
        for warps in range(2, HELD_WARPS[n] + 1, 2)
    )
    return min((x for x in shapes if x.shared_bytes <= shared_bytes), key=cost)
