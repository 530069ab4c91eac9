"""The shapes of matmul.cu's thread blocks, and the choice among them."""

from collections.abc import Sequence
from dataclasses import dataclass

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
    unrolled: int  # Of a stage's blocks.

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
    Tiling(warps_m=1, warps_n=4, m=4, n=4, stage=4, resident=2, unrolled=1),
    Tiling(warps_m=2, warps_n=2, m=2, n=4, stage=4, resident=3, unrolled=4),
    # The only one that fits float weights into the 64 KB of compute capability 7.5.
    Tiling(warps_m=2, warps_n=2, m=2, n=2, stage=2, resident=3, unrolled=2),
    Tiling(warps_m=2, warps_n=2, m=1, n=2, stage=8, resident=3, unrolled=8),
    Tiling(warps_m=2, warps_n=2, m=1, n=1, stage=8, resident=3, unrolled=8),
    Tiling(warps_m=4, warps_n=1, m=1, n=2, stage=4, resident=4, unrolled=4),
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
