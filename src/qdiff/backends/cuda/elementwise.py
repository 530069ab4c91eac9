"""The launches of the small operations."""

from collections.abc import Callable
from typing import Any, get_args

from qdiff import graph as ops
from qdiff.backends.cuda.compiler import Source, formula_macro
from qdiff.backends.cuda.device import Launch
from qdiff.backends.cuda.frame import Frame
from qdiff.backends.cuda.weights import BAND, covering
from qdiff.files.formats import Format
from qdiff.graph import Node
from qdiff.numerics.exact import CHUNK

MOST_ARGUMENTS = 4  # Of a pointwise operation.


def _pointwise(frame: Frame, node: Node, op: ops.Pointwise) -> Launch:
    vectors = [frame.weights.vector(tensor, frame.is_exact) for tensor in op.vectors]
    addresses = [*_inputs(frame, node), *vectors]
    arguments = [f"x{k}[i{'' if k < op.inputs else ' % width'}]" for k in range(len(addresses))]
    addresses += [0] * (MOST_ARGUMENTS - len(addresses))
    formula = formula_macro(op.formula, arguments)
    return _fill(frame, node, "pointwise", node.width, *addresses, FORMULA=formula)


def _norm(frame: Frame, node: Node, op: ops.Norm) -> Launch:
    size = op.weight.columns
    out, x = frame.address(node.name), frame.address(node.inputs[0])
    arguments = out, x, size, frame.norm(op), frame.failed
    grid = (frame.rows[node.name] * node.width // size,)
    return Launch(_source(frame), "rms_norm", grid, 256, arguments)


def _rope(frame: Frame, node: Node, op: ops.Rope) -> Launch:
    shape = node.width, op.head_size, get_args(ops.Pairing).index(op.pairing)
    return _fill(frame, node, "rope", *_inputs(frame, node), *shape)


def _gather(frame: Frame, node: Node, op: ops.Gather) -> Launch:
    first, last = node.inputs[0], node.inputs[-1]
    rows = frame.address(first), frame.widths[first], frame.address(last), frame.widths[last]
    columns = frame.weights.vector(op.vectors[0], frame.is_exact)
    return _fill(frame, node, "gather", node.width, columns, *rows)


def _round(frame: Frame, node: Node, op: ops.Round) -> Launch:
    return _fill(frame, node, "to_half", *_inputs(frame, node))


def _last(frame: Frame, node: Node, op: ops.Last) -> Launch:
    return _fill(frame, node, "keep_rows", *_inputs(frame, node), frame.wanted, node.width)


ROW_LAUNCHES: dict[type[ops.Op], Callable[[Frame, Node, Any], Launch]] = {
    ops.Pointwise: _pointwise,
    ops.Norm: _norm,
    ops.Rope: _rope,
    ops.Gather: _gather,
    ops.Round: _round,
    ops.Last: _last,
}


def embed_launches(
    frame: Frame, node: Node, packed: int, held: Format, scale: float
) -> list[Launch]:
    """Decode an input that came as packed rows."""
    rows, tiles = frame.rows[node.name], frame.scratch
    source = Source.of("embed.cu", EXACT=frame.is_exact, FORMAT=held.name)
    grid = covering(node.width, CHUNK), covering(rows, BAND)
    arguments = frame.address(node.name), tiles, rows, node.width, float(scale)
    return [
        frame.weights.repack(tiles, packed, held, rows, node.width),
        Launch(source, "embed", grid, 256, arguments),
    ]


def _inputs(frame: Frame, node: Node) -> list[int]:
    return [frame.address(name) for name in node.inputs]


def _fill(frame: Frame, node: Node, kernel: str, *arguments: int, **macros: str) -> Launch:
    """A kernel that computes each element of a node by itself."""
    out, count = frame.address(node.name), frame.rows[node.name] * node.width
    grid = (covering(count, 1024),)
    return Launch(_source(frame, **macros), kernel, grid, 256, (out, count, *arguments))


def _source(frame: Frame, **macros: str) -> Source:
    return Source.of("elementwise.cu", EXACT=frame.is_exact, **macros)
