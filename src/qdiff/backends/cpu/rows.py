"""The arguments of each kernel in native/kernels/rows.h: its name, its integers and its floats."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import qdiff._native as _native
from qdiff import graph as ops
from qdiff.arrays import Floats

# `vectors` are the operation's, as floats.
Arguments = tuple[str, Sequence[int], Sequence[float] | Floats]


def _pointwise(op: ops.Pointwise, vectors: Sequence[Floats]) -> Arguments:
    integers, floats = [], [np.empty(0, np.float32)]
    assert len(op.formula.instructions) <= _native.MAX_INSTRUCTIONS
    for step in op.formula.instructions:
        kind, operands = step.kind, step.operands
        if kind == "argument" and step.value < op.inputs:
            kind, operands = "input", (int(step.value),)
        elif kind == "argument":
            kind, operands = "vector", (sum(map(len, floats)),)
            floats.append(vectors[int(step.value) - op.inputs].ravel())
        elif kind == "constant":
            operands = (sum(map(len, floats)),)
            floats.append(np.array([step.value], np.float32))
        integers += [_native.PRIMITIVES.index(kind), operands[0], operands[-1]]
    return "pointwise", integers, np.concatenate(floats)


def _norm(op: ops.Norm, vectors: Sequence[Floats]) -> Arguments:
    return "norm", [op.weight.columns], np.append(op.epsilon, vectors[0])


def _rope(op: ops.Rope, vectors: Sequence[Floats]) -> Arguments:
    return "rope", [op.head_size, op.pairing == "neighbours"], []


ROW_KERNELS: dict[type[ops.Op], Callable[[Any, Sequence[Floats]], Arguments]] = {
    ops.Pointwise: _pointwise,
    ops.Norm: _norm,
    ops.Rope: _rope,
    ops.Gather: lambda op, vectors: ("gather", op.columns, []),
}
