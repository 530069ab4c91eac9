"""The launches of matrix products, and the shapes of their thread blocks."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from qdiff import graph as ops
from qdiff.backends.cuda.compiler import Source, formula_macro
from qdiff.backends.cuda.device import Device, Launch
from qdiff.backends.cuda.frame import Frame
from qdiff.backends.cuda.fusion import MOST_MATRICES, Products, matmul_of
from qdiff.backends.cuda.weights import BAND, covering
from qdiff.files.formats import Format
from qdiff.graph import Node
from qdiff.graph.weights import WIDE
from qdiff.numerics.exact import BLOCK, CHUNK

FEW_TOKENS = 4  # Up to here, each token reads the weights by itself.
OCTET_BYTES = 640  # Eight rounded blocks of activations.
NO_MATRIX = struct.pack("<3Q2I", 0, 0, 0, 0, 2**32 - 1)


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


def scratch_bytes(task: Products, tokens: int) -> int:
    """Room for the rounded activations."""
    octets = covering(tokens, MOST_TILE_TOKENS) * MOST_TILE_TOKENS // 8
    return covering(task.x.width, CHUNK) * CHUNK // BLOCK * octets * OCTET_BYTES


def exact_launches(frame: Frame, task: Products) -> list[Launch]:
    chunks = covering(task.x.width, CHUNK)
    shared = chunks * (OCTET_BYTES + 4 * BAND * (2 if task.gate else 1))
    # The norm's running sums take the last kilobyte.
    if frame.rows[task.x.name] <= FEW_TOKENS and shared + 1024 <= frame.device.shared_bytes:
        return [_matvec(frame, task, chunks, shared)]
    return _matmul(frame, task, chunks)


def float_launch(frame: Frame, node: Node) -> Launch:
    tokens, weights = frame.rows[node.name], matmul_of(node).weights
    together = 1 if tokens == 1 else 8
    source = Source.of("float_matmul.cu", EXACT=0, FORMAT=weights.format.name, TOKENS=together)
    matrix = _matrix(frame, node, frame.address(node.name), 0)
    grid = covering(tokens, together), covering(weights.rows, BAND)
    arguments = matrix, frame.address(node.inputs[0]), tokens, weights.columns
    return Launch(source, "float_matmul", grid, 256, arguments)


def _matvec(frame: Frame, task: Products, chunks: int, shared: int) -> Launch:
    sides = 2 if task.gate else 1
    matrices, bands = _matrices(frame, task, sides * BAND)
    # A processor holds 16 warps: as one thread block if there are too few to give it two.
    warps = 16 if bands <= frame.device.processors and sides * chunks >= 16 else 8
    source = Source.of("matvec.cu", WARPS=warps, **_row_macros(task), **_product_macros(task))
    x, residual = frame.address(task.x.name), frame.address(task.residual)
    arguments = matrices, x, frame.norm(task.norm), residual, frame.failed
    return Launch(source, "matvec", (frame.rows[task.x.name], bands), 32 * warps, arguments, shared)


def _matmul(frame: Frame, task: Products, chunks: int) -> list[Launch]:
    tokens, formats = frame.rows[task.x.name], _formats(task)
    tiling = choose_tiling(frame.device, formats, sum(n.width for n in task.matmuls), tokens)
    across = covering(tokens, tiling.tokens)

    source = Source.of("quantize.cu", **_row_macros(task))
    stride, x = across * tiling.tokens // 8, frame.address(task.x.name)
    rounding = frame.scratch, stride, x, frame.norm(task.norm), frame.failed
    quantize = Launch(source, "quantize", (tokens,), 256, rounding)

    shape = {name.upper(): value for name, value in vars(tiling).items()}
    source = Source.of("matmul.cu", **shape, **_product_macros(task))
    matrices, down = _matrices(frame, task, tiling.rows)
    arguments = matrices, frame.scratch, tokens, chunks, frame.address(task.residual)
    threads, shared = 32 * tiling.warps_m * tiling.warps_n, tiling.shared_bytes(formats)
    return [quantize, Launch(source, "matmul", (across, down), threads, arguments, shared)]


def _formats(task: Products) -> tuple[Format, Format]:
    return matmul_of(task.matmuls[0]).weights.format, matmul_of(task.matmuls[-1]).weights.format


def _row_macros(task: Products) -> dict[str, int | str]:
    return {"COLUMNS": task.x.width, "NORMED": task.norm is not None}


def _product_macros(task: Products) -> dict[str, int | str]:
    (first, others), gate = _formats(task), task.gate and task.gate.op
    formula = gate.formula if isinstance(gate, ops.Pointwise) else ops.Add().formula
    return {
        "FIRST": first.name,
        "OTHERS": others.name,
        "GATED": gate is not None,
        "GATE": formula_macro(formula, ("x0", "x1")),
    }


def _matrix(frame: Frame, node: Node, out: int, first_block: int) -> bytes:
    op = matmul_of(node)
    weights, bias = frame.weights.matrix(op.weights), frame.weights.vector(op.bias, frame.is_exact)
    return struct.pack("<3Q2I", weights, bias, out, node.width, first_block)


def _matrices(frame: Frame, task: Products, rows: int) -> tuple[bytes, int]:
    """A `Matrices` struct for thread blocks of `rows` rows, and how many of those cover it."""
    structs, blocks = [], 0
    if task.gate:  # A thread block takes half of its rows from each side.
        out, blocks = frame.address(task.gate.name), covering(2 * task.gate.width, rows)
        structs = [_matrix(frame, node, out, 0) for node in task.matmuls]
    else:
        for node, result in zip(task.matmuls, task.writes, strict=True):
            structs.append(_matrix(frame, node, frame.address(result.name), blocks))
            blocks += covering(node.width, rows)
    return b"".join(structs) + NO_MATRIX * (MOST_MATRICES - len(structs)), blocks
