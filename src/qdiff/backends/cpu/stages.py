"""Turns each stage of a plan into the structs of native/program.h."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import qdiff._native as _native
from qdiff import graph as ops
from qdiff.arrays import Floats
from qdiff.backends.cpu.rows import ROW_KERNELS, Arguments, formula_arguments
from qdiff.backends.interface import entry_for
from qdiff.files.tensor import Tensor
from qdiff.graph import Graph, Node, Op
from qdiff.graph.weights import Weights
from qdiff.numerics import exact
from qdiff.numerics.rounding import INT16, Q8_0, BlockRounding, Rounding

MAX_POSITIONS = 1 << 30  # The executor counts positions in 32 bits.


@dataclass(frozen=True)
class Stages:
    graph: Graph
    buffers: Mapping[str, int]
    machine: Any
    matrices: Mapping[Weights, Any]

    def build(self, nodes: Sequence[Node]) -> Any:
        stage: Callable[..., Any] = STAGES.get(type(nodes[0].op), Stages.chain)
        return stage(self, *nodes)

    def chain(self, *nodes: Node) -> Any:
        return [self._link(node) for node in nodes]

    def products(self, *nodes: Node) -> Any:
        return [
            self._product(node, node.op, self.graph.named[node.inputs[0]].op)
            for node in nodes
            if isinstance(node.op, ops.MatMul)
        ]

    def experts(self, *nodes: Node) -> Any:
        return [
            _native.Experts(
                self._product(node, op.product, op.rounding),
                self._value(node.inputs[1]),
                op.experts,
                op.rounding and _rounding(op.rounding.rounding),
            )
            for node in nodes
            if isinstance(op := node.op, ops.ExpertMatMul)
        ]

    def attention(self, node: Node) -> Any:
        op, values = node.op, self._values(node)
        assert isinstance(op, ops.Attention)
        window = min(op.window or 0, MAX_POSITIONS)
        shape = _native.AttentionShape(op.heads, op.kv_heads, op.head_size, op.scale, window)
        cache = _native.CacheType["exact" if self.graph.arithmetic == "exact" else op.cache]
        sinks = exact.sink_states(self._vector(op.sinks)).ravel()
        cap = self._row(formula_arguments(op.capping, []), values[-1:]) if op.cap else None
        return _native.Attention(*values, op.layer, shape, cache, sinks, cap)

    def convolve(self, node: Node) -> Any:
        op = node.op
        assert isinstance(op, ops.Convolve)
        shape = _native.Convolution(op.channels, op.taps, op.silu)
        vectors = self._vector(op.weights), self._vector(op.bias)
        return _native.Convolve(*self._values(node), op.index, shape, *vectors)

    def scan(self, node: Node) -> Any:
        op = node.op
        assert isinstance(op, ops.Scan)
        sizes = op.heads, op.key_heads, op.key_size, op.value_size
        corrects = op.epsilon is not None
        shape = _native.ScanShape(*sizes, corrects, op.tiled, op.epsilon or 0, op.scale)
        return _native.Scan(*self._values(node), op.index, shape, self._vector(op.skip))

    def last(self, node: Node) -> Any:
        return _native.Last(*self._values(node))

    def _link(self, node: Node) -> Any:
        op, values = node.op, self._values(node)
        if isinstance(op, ops.Quantize | ops.Round):
            return _native.Round(*values, _rounding(op.rounding), isinstance(op, ops.Quantize))
        arguments = entry_for(ROW_KERNELS, op)
        assert arguments is not None
        return self._row(arguments(op, [self._vector(tensor) for tensor in op.vectors]), values)

    def _row(self, arguments: Arguments, values: Sequence[Any]) -> Any:
        (kernel, integers, floats), (*inputs, y) = arguments, values
        floats = np.ascontiguousarray(floats, np.float32)
        return _native.Row(self.machine, kernel, inputs, y, list(map(int, integers)), floats)

    def _product(self, node: Node, op: ops.MatMul, source: Op | None) -> Any:
        """`source` is what made, or rounds, its input."""
        bits = (16 if source.rounding == INT16 else 8) if isinstance(source, ops.Quantize) else 0
        x, *_, y = self._values(node)
        weights = self.matrices[op.weights], self._vector(op.bias)
        rounding = _native.WeightRounding[op.weight_rounding]
        return _native.MatMul(x, y, *weights, bits, rounding, op.span, op.half_total)

    def _values(self, node: Node) -> list[Any]:
        return [self._value(name) for name in (*node.inputs, node.name)]

    def _value(self, name: str) -> Any:
        width = self.graph.named[name].width
        return _native.Value(self.buffers[name], width, name in self.graph.narrow)

    def _vector(self, tensor: Tensor | None) -> Floats:
        values = np.empty(0, np.float32) if tensor is None else tensor.floats()
        return exact.flush(values) if self.graph.arithmetic == "exact" else values


# The operations that have a struct of their own. Those of rows.py run in chains.
STAGES: dict[type[Op], Callable[..., Any]] = {
    ops.Quantize: Stages.chain,
    ops.Round: Stages.chain,
    ops.MatMul: Stages.products,
    ops.ExpertMatMul: Stages.experts,
    ops.Attention: Stages.attention,
    ops.Convolve: Stages.convolve,
    ops.Scan: Stages.scan,
    ops.Last: Stages.last,
}


def _rounding(rounding: Rounding) -> Any:
    blocks = rounding if isinstance(rounding, BlockRounding) else Q8_0
    return _native.Rounding(
        _native.RoundingKind["blocks" if blocks is rounding else rounding.name],
        blocks.block,
        blocks.limit,
        blocks.lopsided,
        _native.FromExtreme[blocks.from_extreme],
        blocks.ties == "away",
        blocks.half_scale,
        _native.Totals[blocks.totals],
    )
