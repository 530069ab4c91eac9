"""What kernels/rows.wgsl must be told of each operation on rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from qdiff import graph as ops
from qdiff.backends.webgpu.layout import pitch
from qdiff.numerics.formula import Formula

SPELLINGS = {
    "add": "add({}, {})",
    "sub": "sub({}, {})",
    "mul": "mul({}, {})",
    "div": "divide({}, {})",
    "min": "select({0}, {1}, {1} < {0})",
    "max": "select({0}, {1}, {1} > {0})",
    "neg": "-{}",
    "abs": "abs({})",
    "sqrt": "square_root({})",
    "exp2": "two_to({})",
}


@dataclass(frozen=True)
class RowKernel:
    op: str  # Its branch of the template.
    bindings: tuple[str, ...] = ("x",)  # For the operation's inputs, then its vectors.
    run: int | None = None  # The values that belong together, if not the whole row.
    shape: Mapping[str, float] = field(default_factory=dict)  # More fields of `struct Shape`.
    options: Mapping[str, object] = field(default_factory=dict)  # More variables of the template.


def formula_source(formula: Formula) -> str:
    """The body of a function of `a0`, `a1` and so on."""
    return formula.source("let", SPELLINGS, [f"a{k}" for k in range(formula.arguments)])


def rotation_options(op: ops.Rope, *bindings: str) -> dict[str, object]:
    """For lanes.wgsl, which then has a function that rotates each of `bindings`."""
    angles = {"turned": op.rotated, "angles_pitch": pitch(op.rotated)}
    return {"rotated": bindings, "pairing": op.pairing, **angles}


def _pointwise(op: ops.Pointwise, widths: Sequence[int]) -> RowKernel:
    count = op.formula.arguments
    options = {"formula": formula_source(op.formula), "arguments": count, "inputs": op.inputs}
    return RowKernel("pointwise", ("x", *(f"x{k}" for k in range(1, count))), options=options)


def _norm(op: ops.Norm, widths: Sequence[int]) -> RowKernel:
    return RowKernel("norm", ("x", "weight"), op.weight.columns, {"epsilon": op.epsilon})


def _rope(op: ops.Rope, widths: Sequence[int]) -> RowKernel:
    return RowKernel("rope", ("x", "angles"), op.head_size, options=rotation_options(op, "x"))


def _gather(op: ops.Gather, widths: Sequence[int]) -> RowKernel:
    shape = {"columns": len(op.columns), "split": widths[0], "x_pitch": pitch(widths[0])}
    bindings = (*("x", "x1")[: len(widths)], "columns")
    shape["x1_pitch"] = pitch(widths[-1])
    return RowKernel("gather", bindings, shape=shape, options={"inputs": len(widths)})


def _combine(op: ops.Combine, widths: Sequence[int]) -> RowKernel:
    bindings = ("x", "routes", "always", "gate")[: len(widths)]
    shape = {"used": widths[1] // 2, "routes_pitch": pitch(widths[1]), "gate_pitch": pitch(1)}
    return RowKernel("combine", bindings, shape=shape, options={"inputs": len(widths)})


# Each takes an operation and the widths of its inputs.
ROW_KERNELS: dict[type[ops.Op], Callable[[Any, Sequence[int]], RowKernel]] = {
    ops.Pointwise: _pointwise,
    ops.Norm: _norm,
    ops.Rope: _rope,
    ops.Gather: _gather,
    ops.Combine: _combine,
    ops.Last: lambda op, widths: RowKernel("last"),
    ops.Quantize: lambda op, widths: RowKernel("copy"),
    ops.Round: lambda op, widths: RowKernel("half"),
}
