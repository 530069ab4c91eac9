"""Cuts a graph into the stages of the native executor, and gives each value a buffer."""

from collections import defaultdict
from dataclasses import dataclass

import qdiff._native as _native
from qdiff import graph as ops
from qdiff.graph import Graph, Node
from qdiff.numerics import exact

ROW_OPS = (ops.Norm, ops.Quantize, ops.Round, ops.Rope, ops.Gate, ops.Add)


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
    buffers = {node.name: index for index, node in enumerate(inputs + outputs)}
    stages, external = _stages(graph), len(buffers)

    # A buffer is free once the last stage that reads it has ended: within one, tokens overlap.
    last_stage = {
        name: index
        for index, stage in enumerate(stages)
        for node in stage
        for name in (node.name, *node.inputs)
    }
    token_bytes: list[int] = []
    free: dict[int, list[int]] = defaultdict(list)
    ending: dict[int, list[Node]] = defaultdict(list)
    for index, stage in enumerate(stages):
        for node in stage:
            if node.name not in buffers:
                if not (spare := free[_token_bytes(node)]):
                    spare.append(external + len(token_bytes))
                    token_bytes.append(_token_bytes(node))
                buffers[node.name] = spare.pop()
                ending[last_stage[node.name]].append(node)
        for node in ending.pop(index, ()):
            free[_token_bytes(node)].append(buffers[node.name])
    return Plan(stages, inputs, outputs, token_bytes, buffers)


def _stages(graph: Graph) -> list[list[Node]]:
    """Runs of row operations, and runs of products that do not read each other."""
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
    return isinstance(node.op, ROW_OPS) and isinstance(first.op, ROW_OPS)


def _token_bytes(node: Node) -> int:
    if isinstance(node.op, ops.Quantize):
        return -(-node.width // exact.CHUNK) * _native.QUANTIZED_CHUNK_BYTES
    return 4 * node.width
