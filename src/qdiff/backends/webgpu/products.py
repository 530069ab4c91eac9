"""The launches of products by matrices, and of the routers that choose among them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from functools import partial

import numpy as np

from qdiff import graph as ops
from qdiff.backends.webgpu.layout import ceil_div, head_bytes, leading_grid, pitch
from qdiff.backends.webgpu.plan import Grid, Launch, Options, Planner, Tile, Value
from qdiff.backends.webgpu.step import Step
from qdiff.graph import Node
from qdiff.graph.weights import Weights, integer_parts
from qdiff.numerics.exact import BLOCK

# With fewer slots for each expert, most of a sorted tile would be empty. Each slot then goes alone.
SORTED_SLOTS = 2


def matmul(planner: Planner, node: Node, op: ops.MatMul) -> Iterator[Launch]:
    tuning, total = planner.tuning, planner.partners.get(node.name)
    values = {"x": planner.value(node.inputs[0]), "y": planner.value((total or node).name)}
    if total:
        (values["residual"],) = (planner.value(x) for x in total.inputs if x != node.name)

    def spread(step: Step, rows: int) -> tuple[Tile, int, int]:
        tokens = step.count(values["y"].rows)
        tile = tuning.tile(tokens)
        return tile, ceil_div(tokens, tile.tokens), rows

    return _products(planner, op, values, {"pitch": pitch(node.width)}, spread)


def experts(planner: Planner, node: Node, op: ops.ExpertMatMul) -> Iterator[Launch]:
    """The planner has made its rounding a node, whose blocks are also each slot's."""
    (x, routes), tuning = map(planner.value, node.inputs), planner.tuning
    used, many = node.width // op.rows, tuning.many
    shape = {"experts": op.experts, "used": used, "routes_pitch": pitch(2 * used), "pitch": op.rows}
    shape["sharers"] = used if planner.graph.named[x.name].width == op.columns else 1
    tiles = Value(f"{routes.name}~sorted{op.experts}", x.rows, 4 * used * (many.tokens + 1))

    def spread(step: Step, rows: int = 0) -> tuple[Tile, int, int]:
        tokens = step.count(x.rows)
        slots = tokens * used
        if tokens < many.tokens or slots < SORTED_SLOTS * op.experts:
            return tuning.one, slots, op.rows
        return many, min(slots, slots // many.tokens + op.experts), op.rows

    def sort(step: Step) -> tuple[Options, Grid]:
        options = {"exact": planner.exact, "tokens": many.tokens, "rows": x.rows}
        return options, (int(spread(step)[0] is many), 1, 1)

    slots = {"routes": routes, "sorted": tiles}
    if tiles not in planner.made:
        planner.made.add(tiles)
        yield Launch("sort_slots", sort, shape, slots, x.rows)
    values = {"x": x, "y": planner.value(node.name), **slots}
    yield from _products(planner, op.product, values, shape, spread)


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


def _products(
    planner: Planner,
    op: ops.MatMul,
    values: Mapping[str, Value],
    shape: Mapping[str, int],
    spread: Callable[[Step, int], tuple[Tile, int, int]],
) -> Iterator[Launch]:
    """One for each buffer of the matrix.

    From a step and the buffer's rows, `spread` gives a tile, how many, and the rows that each has.
    """
    matrix = planner.matrices[op.weights]
    fixed = {"exact": planner.exact, "routed": "routes" in values, **_format_options(op.weights)}

    def configure(own_rows: int, step: Step) -> tuple[Options, Grid]:
        tile, count, rows = spread(step, own_rows)
        return fixed | asdict(tile), (count, ceil_div(rows, tile.lanes * tile.rows), 1)

    for rows, buffer in matrix.pieces:
        own = {
            "tile_vectors": matrix.tile_vectors,
            "body_vectors": matrix.body_vectors,
            "blocks": op.weights.columns // BLOCK,
            "rows": len(rows),
            "first_row": rows.start,
            "has_bias": op.bias is not None,
            "has_residual": "residual" in values,
        }
        # A binding that goes unread still needs some buffer.
        buffers = dict.fromkeys(("bodies", "heads", "bias", "residual"), buffer)
        buffers |= {**values, **planner.weights(bias=op.bias)}
        yield Launch(
            "matmul", partial(configure, len(rows)), {**own, **shape}, buffers, values["y"].rows
        )


def _format_options(weights: Weights) -> Options:
    """What the kernel must know of a format, read off a block of zeros."""
    format = weights.format
    options: Options = {"format": format.name, "head_bytes": head_bytes(format)}
    options["body_bytes"] = format.block_bytes - head_bytes(format)
    options["grid_bytes"] = len(leading_grid(format))
    if not format.is_float:
        parts = integer_parts(np.zeros((1, format.block_bytes), np.uint8), format)
        options["parts"], options["group"] = len(parts), parts[0].codes.shape[-1]
        options["minimums"] = parts[0].minimums is not None
    return options
