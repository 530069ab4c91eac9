"""The launches of products by matrices, and of the routers that choose among them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from qdiff import graph as ops
from qdiff.backends.webgpu.device import STORAGE_BUFFERS, Buffer
from qdiff.backends.webgpu.layout import ceil_div, head_bytes, leading_grid, pitch
from qdiff.backends.webgpu.plan import Grid, Launch, Options, Planner, Value
from qdiff.backends.webgpu.step import Step
from qdiff.backends.webgpu.tuning import Tile
from qdiff.files.formats import Format
from qdiff.graph import Node
from qdiff.graph.weights import integer_parts
from qdiff.numerics.exact import BLOCK, CHUNK

# If each expert's slots would fill less of a sorted tile, each slot goes alone.
SORTED_SHARE = 0.25


@dataclass(frozen=True)
class _Result:
    op: ops.MatMul
    y: Value
    pitch: int


def matmul(planner: Planner, node: Node, op: ops.MatMul) -> Iterator[Launch]:
    values = {"x": planner.value(node.inputs[0])}
    if total := planner.partners.get(node.name):
        (values["residual"],) = (planner.value(x) for x in total.inputs if x != node.name)
        results = [_Result(op, planner.value(total.name), pitch(node.width))]
    else:
        results = _with_siblings(planner, node)

    def spread(step: Step, rows: list[int]) -> tuple[Tile, int, list[int]]:
        tokens = step.count(values["x"].rows)
        tile = planner.tiles.of(tokens)
        return tile, ceil_div(tokens, tile.tokens), rows

    return _products(planner, results, values, {}, spread)


def experts(planner: Planner, node: Node, op: ops.ExpertMatMul) -> Iterator[Launch]:
    """The planner has made its rounding a node, whose blocks are also each slot's."""
    x, routes = map(planner.value, node.inputs)
    used, many = node.width // op.rows, planner.tiles.sorted
    shape = {"experts": op.experts, "used": used, "routes_pitch": pitch(2 * used)}
    shape["sharers"] = used if planner.graph.named[x.name].width == op.columns else 1
    tiles = Value(f"{routes.name}~sorted{op.experts}", x.rows, 4 * used * (many.tokens + 1))

    def spread(step: Step, rows: list[int]) -> tuple[Tile, int, list[int]]:
        slots = step.count(x.rows) * used
        if slots < max(2, SORTED_SHARE * many.tokens) * op.experts:
            return planner.tiles.of(1), slots, [op.rows]
        return many, min(slots, slots // many.tokens + op.experts), [op.rows]

    def sort(step: Step) -> tuple[Options, Grid]:
        options = {"exact": planner.exact, "tokens": many.tokens, "rows": x.rows}
        return options, (int(spread(step, [])[0] is many), 1, 1)

    slots = {"routes": routes, "sorted": tiles}
    if tiles not in planner.made:
        planner.made.add(tiles)
        yield Launch("sort_slots", sort, shape, slots, x.rows)
    result = _Result(op.product, planner.value(node.name), op.rows)
    yield from _products(planner, [result], {"x": x, **slots}, shape, spread)


def route(planner: Planner, node: Node, op: ops.Route) -> Iterator[Launch]:
    fields = "experts", "used", "scoring", "normalizes", "groups", "groups_used", "leaders"
    options = {name: getattr(op, name) for name in fields}
    options |= {"exact": planner.exact, "has_bias": bool(op.bias)}
    options["threads"] = min(256, pitch(op.experts))
    x, y = planner.value(node.inputs[0]), planner.value(node.name)
    yield Launch(
        "route",
        lambda step: (options, (step.count(y.rows), 1, 1)),
        {"x_pitch": pitch(op.experts), "pitch": pitch(node.width)},
        {"x": x, "y": y, **planner.weights(scales=op.scales, bias=op.bias)},
        y.rows,
    )


def _with_siblings(planner: Planner, node: Node) -> list[_Result]:
    """The node's result, and those of the later products of its input that can share its launch."""
    results: list[_Result] = []
    for other in planner.graph.nodes[planner.order[node.name] :]:
        is_free = other.name not in planner.partners and other.name not in planner.absorbed
        if other.inputs == node.inputs and isinstance(other.op, ops.MatMul) and is_free:
            more = [*results, _Result(other.op, planner.value(other.name), pitch(other.width))]
            if not results or _can_share(planner, [x.op for x in more]):
                results = more
                planner.absorbed.add(other.name)
    return results


def _can_share(planner: Planner, products: Sequence[ops.MatMul]) -> bool:
    buffers = 1 + len(products) * (3 if any(op.bias for op in products) else 2)
    return (
        planner.tuning.is_hardware
        and buffers <= STORAGE_BUFFERS
        and all(len(planner.matrices[op.weights].pieces) == 1 for op in products)
        and len({_layout(op.weights.format).parts for op in products}) == 1
    )


def _products(
    planner: Planner,
    results: Sequence[_Result],
    values: Mapping[str, Value],
    shape: Mapping[str, int],
    spread: Callable[[Step, list[int]], tuple[Tile, int, list[int]]],
) -> Iterator[Launch]:
    """One for each buffer of a matrix, or one for several matrices.

    From a step and each buffer's rows, `spread` gives a tile, how many, and the rows to cover.
    """
    x, columns = values["x"], results[0].op.weights.columns
    layouts = tuple(_layout(result.op.weights.format) for result in results)
    fixed = {"exact": planner.exact, "routed": "routes" in values, "matrices": layouts}
    fixed["parts"] = layouts[0].parts
    fixed["biased"] = len(results) == 1 or any(result.op.bias for result in results)
    shared = {"blocks": columns // BLOCK, "is_narrow": x.rows == "wanted", **shape}
    shared["has_residual"] = "residual" in values

    def configure(own_rows: list[int], step: Step) -> tuple[Options, Grid]:
        tile, count, rows = spread(step, own_rows)
        groups = sum(ceil_div(each, tile.lanes * tile.rows) for each in rows)
        fitted = tile.for_matrix(sum(rows), ceil_div(columns, CHUNK))
        return fixed | vars(fitted), (count, groups, 1)

    matrices = [planner.matrices[result.op.weights] for result in results]
    for pieces in zip(*(matrix.pieces for matrix in matrices), strict=True):
        fields, buffers = dict(shared), dict[str, Value | Buffer](values)
        for n, (result, matrix, (rows, packed)) in enumerate(
            zip(results, matrices, pieces, strict=True)
        ):
            own = {
                "tile_vectors": matrix.tile_vectors,
                "body_vectors": matrix.body_vectors,
                "rows": len(rows),
                "first_row": rows.start,
                "pitch": result.pitch,
                "has_bias": result.op.bias is not None,
            }
            # A binding that goes unread still needs some buffer.
            bound = {"packed": packed, "y": result.y, "bias": packed}
            bound |= {"residual": values.get("residual", packed)}
            bound |= planner.weights(bias=result.op.bias)
            fields |= {f"{name}_{n}": value for name, value in own.items()}
            buffers |= {f"{name}_{n}": buffer for name, buffer in bound.items()}
        own_rows = [len(rows) for rows, _ in pieces]
        yield Launch("matmul", partial(configure, own_rows), fields, buffers, x.rows)


@dataclass(frozen=True)
class _Layout:
    """What the kernel must know of a format."""

    format: str
    head_bytes: int
    body_bytes: int
    grid_bytes: int
    parts: int = 1  # Blocks of weights that meet the same activations.
    group: int = BLOCK  # Weights with one scale.
    minimums: bool = False


@cache
def _layout(format: Format) -> _Layout:
    """Read off a block of zeros."""
    head = head_bytes(format)
    sizes = format.name, head, format.block_bytes - head, len(leading_grid(format))
    if format.is_float:
        return _Layout(*sizes)
    parts = integer_parts(np.zeros((1, format.block_bytes), np.uint8), format)
    return _Layout(*sizes, len(parts), parts[0].codes.shape[-1], parts[0].minimums is not None)
