"""Cuts a graph into the stages of the native executor, and gives each value a buffer."""

from dataclasses import dataclass

import qdiff._native as _native
from qdiff import graph as ops
from qdiff.graph import Graph, Node
from qdiff.graph.buffers import share_buffers
from qdiff.numerics import exact

ROW_OPS = (ops.Pointwise, ops.RowOp, ops.Quantize, ops.Round)


@dataclass(frozen=True)
class Plan:
    stages: list[list[Node]]
    inputs: list[Node]  # The first buffers are the caller's: these, then the outputs.
    outputs: list[Node]
    token_bytes: list[int]  # The size of each further buffer, for one token.
    buffers: dict[str, int]


def plan(graph: Graph) -> Plan:
    inputs = [node for node in graph.nodes if not node.inputs]
    outputs = [node for node in graph.nodes if node.inputs and node.name in graph.outputs]
    stages, external = _stages(graph), [node.name for node in inputs + outputs]

    def size(name: str) -> int:
        return _token_bytes(graph.named[name])

    # A buffer is free once the last stage that reads it has ended: within one, tokens overlap.
    used = [[name for node in stage for name in (*node.inputs, node.name)] for stage in stages]
    homes = share_buffers(used, size, external)
    places = {home: index for index, home in enumerate(dict.fromkeys(homes.values()))}
    token_bytes = [size(home) for home in places if home not in external]
    return Plan(stages, inputs, outputs, token_bytes, {x: places[homes[x]] for x in homes})


def _stages(graph: Graph) -> list[list[Node]]:
    """Runs of row operations, and runs of products that do not read each other.

    Products by expert share a stage only if they can share their sorted inputs.
    """
    stages: list[list[Node]] = []
    for node in graph.nodes:
        if not node.inputs:
            continue
        if stages and _joins(node, stages[-1], graph):
            stages[-1].append(node)
        else:
            stages.append([node])
    return stages


def _joins(node: Node, stage: list[Node], graph: Graph) -> bool:
    first = stage[0]
    if (node.name in graph.narrow) != (first.name in graph.narrow):
        return False
    if isinstance(node.op, ops.MatMul) and isinstance(first.op, ops.MatMul):
        return all(other.name not in node.inputs for other in stage)
    if isinstance(node.op, ops.ExpertMatMul) and isinstance(first.op, ops.ExpertMatMul):
        a, b = ((op.experts, op.columns, op.rounding) for op in (node.op, first.op))
        return node.inputs == first.inputs and a == b
    return isinstance(node.op, ROW_OPS) and isinstance(first.op, ROW_OPS)


def _token_bytes(node: Node) -> int:
    if isinstance(node.op, ops.Quantize):
        return -(-node.width // exact.CHUNK) * _native.QUANTIZED_CHUNK_BYTES
    return 4 * node.width
