"""Which operations WebGPU runs, and the launches of each."""

from collections.abc import Callable, Iterator
from typing import Any

from qdiff import graph as ops
from qdiff.backends.interface import entry_for
from qdiff.backends.webgpu import mixers, products
from qdiff.backends.webgpu.plan import Launch, Planner
from qdiff.backends.webgpu.rows import ROW_KERNELS
from qdiff.graph import Node, Op
from qdiff.numerics.rounding import HALF, INT16

# Those with kernels of their own. The others are branches of rows.wgsl.
LOWERINGS: dict[type[Op], Callable[[Planner, Node, Any], Iterator[Launch]]] = {
    ops.MatMul: products.matmul,
    ops.ExpertMatMul: products.experts,
    ops.Route: products.route,
    ops.Attention: mixers.attention,
    ops.Convolve: mixers.convolve,
    ops.Scan: mixers.scan,
}


def can_run(op: Op, is_exact: bool) -> bool:
    """The roundings of presets are left to the CPU."""
    if type(op) not in LOWERINGS and entry_for(ROW_KERNELS, op) is None:
        return False
    match op:
        case ops.Quantize():
            return is_exact and op.rounding == INT16
        case ops.Round():
            return op.rounding == HALF
        case ops.MatMul():
            return op.weight_rounding == "none" and not op.half_total
        case ops.ExpertMatMul():
            return all(can_run(part, is_exact) for part in (op.product, op.rounding) if part)
        case ops.Attention():
            return is_exact or op.cache == "f32"
    return True


def launches(planner: Planner) -> Iterator[Launch]:
    for node in planner.graph.nodes:
        if node.inputs and node.name not in planner.absorbed:
            yield from LOWERINGS.get(type(node.op), _on_rows)(planner, node, node.op)


def _on_rows(planner: Planner, node: Node, op: Op) -> Iterator[Launch]:
    describe = entry_for(ROW_KERNELS, op)
    assert describe is not None
    kernel = describe(op, [planner.graph.named[name].width for name in node.inputs])
    vectors = (planner.vectors[tensor] for tensor in op.vectors)
    yield planner.rows(node, kernel, [*map(planner.value, node.inputs), *vectors])
