"""The launches of the small operations."""

import struct
from collections.abc import Callable
from typing import Any, get_args

from qdiff import graph as ops
from qdiff.backends.cuda.compiler import Source, formula_macro
from qdiff.backends.cuda.device import Launch
from qdiff.backends.cuda.frame import Frame
from qdiff.backends.cuda.tasks import Single
from qdiff.backends.cuda.weights import BAND, covering
from qdiff.files.formats import Format
from qdiff.graph import Node
from qdiff.numerics.exact import CHUNK

MOST_ARGUMENTS = 4  # Of a pointwise operation.


def _pointwise(frame: Frame, task: Single, op: ops.Pointwise) -> Launch:
    vectors = [frame.vector(tensor) for tensor in op.vectors]
    addresses = [*_inputs(frame, task), *vectors]
    arguments = [f"x{k}[i{'' if k < op.inputs else ' % width'}]" for k in range(len(addresses))]
    addresses += [0] * (MOST_ARGUMENTS - len(addresses))
    formula = formula_macro(op.formula, arguments)
    return _fill(frame, task, "pointwise", task.result.width, *addresses, FORMULA=formula)


def _norm(frame: Frame, task: Single, op: ops.Norm) -> Launch:
    size, x = op.weight.columns, frame.address(task.result.inputs[0])
    arguments = _out(frame, task), x, size, frame.norm(op), frame.failed
    grid = (frame.rows[task.result.name] * task.result.width // size,)
    return Launch(_source(frame, task), "rms_norm", grid, 256, arguments)


def _rope(frame: Frame, task: Single, op: ops.Rope) -> Launch:
    shape = task.result.width, op.head_size, op.rotated, get_args(ops.Pairing).index(op.pairing)
    return _fill(frame, task, "rope", *_inputs(frame, task), *shape)


def _gather(frame: Frame, task: Single, op: ops.Gather) -> Launch:
    first, last = task.result.inputs[0], task.result.inputs[-1]
    rows = frame.address(first), frame.widths[first], frame.address(last), frame.widths[last]
    columns = frame.vector(op.vectors[0])
    return _fill(frame, task, "gather", task.result.width, columns, *rows)


def _combine(frame: Frame, task: Single, op: ops.Combine) -> Launch:
    used, addresses = frame.widths[task.result.inputs[1]] // 2, [*_inputs(frame, task), 0, 0][:4]
    return _fill(frame, task, "combine", task.result.width, *addresses, USED=used)


def _round(frame: Frame, task: Single, op: ops.Round) -> Launch:
    return _fill(frame, task, "to_half", *_inputs(frame, task))


def _last(frame: Frame, task: Single, op: ops.Last) -> Launch:
    return _fill(frame, task, "keep_rows", *_inputs(frame, task), frame.wanted, task.result.width)


ROW_LAUNCHES: dict[type[ops.Op], Callable[[Frame, Single, Any], Launch]] = {
    ops.Pointwise: _pointwise,
    ops.Norm: _norm,
    ops.Rope: _rope,
    ops.Gather: _gather,
    ops.Combine: _combine,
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


def _inputs(frame: Frame, task: Single) -> list[int]:
    return [frame.address(name) for name in task.result.inputs]


def _out(frame: Frame, task: Single) -> bytes:
    """An `Out` struct."""
    other = task.ending.other if task.ending else None
    return struct.pack("<2Q", frame.address(task.writes[0].name), frame.address(other))


def _fill(frame: Frame, task: Single, kernel: str, *arguments: int, **macros: int | str) -> Launch:
    """A kernel that computes each element of a node by itself."""
    count = frame.rows[task.result.name] * task.result.width
    source, grid = _source(frame, task, **macros), (covering(count, 1024),)
    return Launch(source, kernel, grid, 256, (_out(frame, task), count, *arguments))


def _source(frame: Frame, task: Single, **macros: int | str) -> Source:
    ending = {"ENDING": task.ending.macro} if task.ending else {}
    return Source.of("elementwise.cu", EXACT=frame.is_exact, **macros, **ending)
