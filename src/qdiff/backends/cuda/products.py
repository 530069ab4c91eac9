"""The launches of matrix products, by experts too."""

import struct

from qdiff import graph as ops
from qdiff.backends.cuda import tilings
from qdiff.backends.cuda.compiler import Source, formula_macro
from qdiff.backends.cuda.device import Launch
from qdiff.backends.cuda.experts import Slots
from qdiff.backends.cuda.frame import Frame
from qdiff.backends.cuda.fusion import MOST_MATRICES
from qdiff.backends.cuda.tasks import Products, matmul_of, rows_of
from qdiff.backends.cuda.tilings import MOST_TILE_TOKENS, OCTET_BYTES, Skinny, Tiling
from qdiff.backends.cuda.weights import BAND, covering
from qdiff.files.formats import Format
from qdiff.graph import Node
from qdiff.numerics.exact import BLOCK, CHUNK

FEW_TOKENS = 1  # Up to here, each token reads the weights by itself.
SKINNY_TOKENS = 128  # Up to here, for each matrix or on average for each expert, skinny.cu runs.
NO_MATRIX = struct.pack("<3Q2I", 0, 0, 0, 0, 2**32 - 1)
EARLY, LATE = 1, 2  # When matvec.cu may read its routes.


def scratch_bytes(task: Products, tokens: int) -> int:
    """Room for the rounded activations and the sorted slots, under any tiling."""
    slots = Slots.of(task.matmuls[0], tokens)
    # Small tiles need the most entries, and large ones the most padding.
    tables = sum(slots.table_bytes(8)) + sum(slots.table_bytes(MOST_TILE_TOKENS))
    octets = (slots.tiles(MOST_TILE_TOKENS) + 1) * MOST_TILE_TOKENS // 8
    return tables + _chunks(task) * CHUNK // BLOCK * octets * OCTET_BYTES


def exact_launches(frame: Frame, task: Products) -> list[Launch]:
    tokens = frame.rows[task.x.name]
    slots = Slots.of(task.matmuls[0], tokens)
    shared = _chunks(task) * (OCTET_BYTES + 4 * BAND * (2 if task.is_gated else 1))
    is_few = tokens <= FEW_TOKENS or slots.count <= slots.experts
    # The norm's running sums take the last kilobyte.
    if is_few and shared + 1024 <= frame.device.shared_bytes:
        return [_matvec(frame, task, slots, shared)]
    return _matmul(frame, task, slots)


def float_launch(frame: Frame, node: Node) -> Launch:
    slots, weights = Slots.of(node, frame.rows[node.name]), matmul_of(node).weights
    together, routed = 1 if slots.count == 1 or slots.experts else 8, bool(slots.experts)
    source = Source.of(
        "float_matmul.cu", EXACT=0, FORMAT=weights.format.name, TOKENS=together, ROUTED=routed
    )
    matrix, x = _matrix(frame, node, frame.address(node.name), 0), frame.address(node.inputs[0])
    grid = covering(slots.count, together), covering(rows_of(node), BAND)
    arguments = matrix, x, slots.count, weights.columns, slots.routes(frame, node)
    return Launch(source, "float_matmul", grid, 256, arguments)


def _matvec(frame: Frame, task: Products, slots: Slots, shared: int) -> Launch:
    sides = 2 if task.is_gated else 1
    matrices, bands = _matrices(frame, task, sides * BAND)
    # A processor holds 16 warps: as one thread block if there are too few to give it two.
    parts, is_sparse = sides * _chunks(task), bands * slots.used <= frame.device.processors
    warps, routed = 16 if is_sparse and parts >= 16 else 8, 0
    if task.routes:
        warps = min(warps, 1 << (parts - 1).bit_length())  # Experts are narrow.
        routed = EARLY if task.routes in frame.awaited else LATE
        frame.awaited.add(task.routes)
    macros = _row_macros(task) | _product_macros(task)
    source = Source.of("matvec.cu", WARPS=warps, ROUTED=routed, **macros)
    x, residual = frame.address(task.x.name), frame.address(task.residual)
    routes = slots.routes(frame, task.matmuls[0])
    arguments = matrices, x, frame.norm(task.norm), residual, routes, frame.failed
    return Launch(source, "matvec", (slots.count, bands), 32 * warps, arguments, shared)


def _matmul(frame: Frame, task: Products, slots: Slots) -> list[Launch]:
    formats, routed, sides = _formats(task), bool(slots.experts), 2 if task.is_gated else 1
    tiling: Tiling | Skinny
    if (tokens := slots.count / max(slots.experts, 1)) <= SKINNY_TOKENS:
        bands = _matrices(frame, task, sides * BAND)[1] * max(slots.experts, 1)
        tiling = tilings.choose_skinny(frame.device, tokens, bands, _chunks(task), sides)
    elif routed:
        tiling = tilings.choose_expert_tiling(frame.device, formats, tokens)
    else:
        rows = sum(node.width for node in task.matmuls)
        tiling = tilings.choose_tiling(frame.device, formats, rows, slots.count)
    across, tables = slots.tiles(tiling.tokens), slots.sorted(frame.scratch, tiling.tokens)
    rounded = frame.scratch + sum(slots.table_bytes(tiling.tokens))
    routes = slots.routes(frame, task.matmuls[0])
    sort = [slots.sort_launch(tables, routes, tiling.tokens)] if routed else []

    source = Source.of("quantize.cu", ROUTED=routed, **_row_macros(task))
    stride, x = across * tiling.tokens // 8, frame.address(task.x.name)
    rounding = rounded, stride, x, frame.norm(task.norm), routes, tables, frame.failed
    quantize = Launch(source, "quantize", (slots.count,), 256, rounding)

    shape = {name.upper(): value for name, value in vars(tiling).items()}
    if isinstance(tiling, Skinny):
        columns = matmul_of(task.matmuls[0]).weights.columns
        source = Source.of(
            "skinny.cu", ROUTED=routed, COLUMNS=columns, **shape, **_product_macros(task)
        )
        matrices, down = _matrices(frame, task, sides * BAND)
        given = matrices, rounded, slots.count, frame.address(task.residual), tables
        launch = Launch(
            source, "skinny", (across, down), 32 * tiling.warps, given, tiling.shared_bytes
        )
        return [*sort, quantize, launch]
    source = Source.of("matmul.cu", ROUTED=routed, **shape, **_product_macros(task))
    matrices, down = _matrices(frame, task, tiling.rows)
    arguments = matrices, rounded, slots.count, _chunks(task), frame.address(task.residual), tables
    threads, shared = 32 * tiling.warps_m * tiling.warps_n, tiling.shared_bytes(formats)
    return [*sort, quantize, Launch(source, "matmul", (across, down), threads, arguments, shared)]


def _chunks(task: Products) -> int:
    return covering(matmul_of(task.matmuls[0]).weights.columns, CHUNK)


def _formats(task: Products) -> tuple[Format, Format]:
    return matmul_of(task.matmuls[0]).weights.format, matmul_of(task.matmuls[-1]).weights.format


def _row_macros(task: Products) -> dict[str, int | str]:
    return {"COLUMNS": matmul_of(task.matmuls[0]).weights.columns, "NORMED": task.norm is not None}


def _product_macros(task: Products) -> dict[str, int | str]:
    first, others = _formats(task)
    # With no residual, matvec.cu adds a zero.
    ending = task.ending.macro if task.ending else formula_macro(ops.Add().formula, ("x0", "x1"))
    return {"FIRST": first.name, "OTHERS": others.name, "GATED": task.is_gated, "ENDING": ending}


def _matrix(frame: Frame, node: Node, out: int, first_block: int) -> bytes:
    op = matmul_of(node)
    weights, bias = frame.weights.matrix(op.weights), frame.vector(op.bias)
    return struct.pack("<3Q2I", weights, bias, out, rows_of(node), first_block)


def _matrices(frame: Frame, task: Products, rows: int) -> tuple[bytes, int]:
    """A `Matrices` struct for thread blocks of `rows` rows, and how many of those cover it."""
    structs, blocks = [], 0
    if task.is_gated:  # A thread block takes half of its rows from each side.
        out = frame.address(task.writes[0].name)
        blocks = covering(2 * rows_of(task.matmuls[0]), rows)
        structs = [_matrix(frame, node, out, 0) for node in task.matmuls]
    else:
        for node, result in zip(task.matmuls, task.writes, strict=True):
            structs.append(_matrix(frame, node, frame.address(result.name), blocks))
            blocks += covering(rows_of(node), rows)
    return b"".join(structs) + NO_MATRIX * (MOST_MATRICES - len(structs)), blocks
