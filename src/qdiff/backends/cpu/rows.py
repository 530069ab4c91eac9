"""The arguments of each kernel in native/kernels/rows.h: its name, its integers and its floats."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import qdiff._native as _native
from qdiff import graph as ops
from qdiff.arrays import Floats
from qdiff.numerics.formula import Formula

# `vectors` are the operation's, as floats.
Arguments = tuple[str, Sequence[int], Sequence[float] | Floats]


def formula_arguments(formula: Formula, vectors: Sequence[Floats]) -> Arguments:
    inputs = formula.arguments - len(vectors)
    integers, floats = [], [np.empty(0, np.float32)]
    assert len(formula.instructions) <= _native.MAX_INSTRUCTIONS
    for step in formula.instructions:
        kind, operands = step.kind, step.operands
        if kind == "argument" and step.value < inputs:
            kind, operands = "input", (int(step.value),)
        elif kind == "argument":
            kind, operands = "vector", (sum(map(len, floats)),)
            floats.append(vectors[int(step.value) - inputs].ravel())
        elif kind == "constant":
            operands = (sum(map(len, floats)),)
            floats.append(np.array([step.value], np.float32))
        integers += [_native.PRIMITIVES.index(kind), operands[0], operands[-1]]
    return "pointwise", integers, np.concatenate(floats)


def _norm(op: ops.Norm, vectors: Sequence[Floats]) -> Arguments:
    return "norm", [op.weight.columns], np.append(op.epsilon, vectors[0])


def _rope(op: ops.Rope, vectors: Sequence[Floats]) -> Arguments:
    return "rope", [op.head_size, op.pairing == "neighbours"], []


def _route(op: ops.Route, vectors: Sequence[Floats]) -> Arguments:
    integers = op.scoring == "sigmoid", op.normalizes, op.groups, op.groups_used, op.leaders
    return "route", integers, np.concatenate([*vectors, np.zeros(0 if op.bias else op.experts)])


ROW_KERNELS: dict[type[ops.Op], Callable[[Any, Sequence[Floats]], Arguments]] = {
    ops.Pointwise: lambda op, vectors: formula_arguments(op.formula, vectors),
    ops.Norm: _norm,
    ops.Rope: _rope,
    ops.Gather: lambda op, vectors: ("gather", op.columns, []),
    ops.Route: _route,
    ops.Combine: lambda op, vectors: ("combine", [], []),
}
