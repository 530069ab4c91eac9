"""Hands graphs and weights to the native executor."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import qdiff._native as _native
from qdiff import graph as ops
from qdiff.arrays import Floats
from qdiff.backends.cpu.blocks import CpuBlocks
from qdiff.backends.cpu.options import choose_isa, choose_threads
from qdiff.backends.cpu.plan import ROW_OPS, plan
from qdiff.backends.cpu.rows import ROW_KERNELS
from qdiff.backends.interface import Pool, Segment, entry_for, require_kernels
from qdiff.errors import QdiffError
from qdiff.files.tensor import Tensor
from qdiff.graph import Graph, Node
from qdiff.graph.weights import Weights
from qdiff.host import cpu_name
from qdiff.numerics import exact
from qdiff.numerics.rounding import INT16, Q8_0, BlockRounding, Rounding

MAX_POSITIONS = 1 << 30  # The executor counts positions in 32 bits.
STAGE_OPS = ops.Quantize, ops.Round, ops.MatMul, ops.Attention, ops.Last  # Each has its own struct.


class CpuBackend:
    step_tokens: int = _native.STEP_TOKENS
    unpacks_inputs = False

    def __init__(self, threads: int | None = None, isa: str | None = None) -> None:
        self.isa, self.threads = choose_isa(isa), choose_threads(threads)
        plural = "s" * (self.threads > 1)
        self.description = f"{cpu_name()}, {self.isa}, {self.threads} thread{plural}"
        try:
            self.machine = _native.Machine(self.isa, self.threads)
        except RuntimeError as error:
            raise QdiffError(f"cannot start {self.threads} threads: {error}. Use fewer.") from None
        self.matrices: dict[Weights, Any] = {}

    def has_kernel(self, graph: Graph, node: Node) -> bool:
        if isinstance(node.op, ops.Attention | ops.Rope) and not node.op.is_plain:
            return False
        return type(node.op) in STAGE_OPS or entry_for(ROW_KERNELS, node.op) is not None

    def compile(self, graph: Graph) -> "CpuProgram":
        require_kernels(graph, "the CPU", self.has_kernel)
        self._load([weights for weights in graph.matrices if weights not in self.matrices])
        return CpuProgram(graph, self)

    def new_pool(self, graph: Graph) -> Pool:
        return Pool(CpuBlocks(graph.page_bytes), CpuBlocks(graph.state_bytes))

    def _load(self, matrices: list[Weights]) -> None:
        """Repack the matrices end to end in the order of their use, for a step to stream."""
        padded = [-(-w.rows // _native.PANEL_ROWS) * _native.PANEL_ROWS for w in matrices]
        sizes = [w.bytes // w.rows * rows for w, rows in zip(matrices, padded, strict=True)]
        try:
            pages, offset = _native.Memory(sum(sizes)), 0
        except MemoryError:
            raise QdiffError(
                f"the weights need {sum(sizes) / 1e9:.1f} GB of memory, which is not free. "
                "Use a smaller file, or the packed form."
            ) from None
        for weights, size in zip(matrices, sizes, strict=True):
            shape = weights.rows, weights.columns
            matrix = _native.Matrix(self.machine, weights.format.name, *shape, pages, offset)
            for first, rows in weights.slabs():
                matrix.pack(self.machine, first, rows)
            self.matrices[weights], offset = matrix, offset + size


class CpuProgram:
    def __init__(self, graph: Graph, backend: CpuBackend) -> None:
        self.graph, self.is_exact = graph, graph.arithmetic == "exact"
        self._machine, self._matrices, self._plan = backend.machine, backend.matrices, plan(graph)
        stages = []
        for nodes in self._plan.stages:
            stage = [self._operation(node) for node in nodes]
            stages.append(stage if isinstance(nodes[0].op, (*ROW_OPS, ops.MatMul)) else stage[0])
        external = len(self._plan.inputs) + len(self._plan.outputs)
        self._program = _native.Program(
            backend.machine, self.is_exact, external, self._plan.token_bytes, stages
        )

    def run(self, inputs: Mapping[str, Floats], segments: Sequence[Segment]) -> dict[str, Floats]:
        tokens, wanted = sum(s.tokens for s in segments), sum(s.wanted for s in segments)
        for node in self._plan.inputs:
            if inputs[node.name].shape != (tokens, node.width):
                raise ValueError(f"{node.name} should have the shape {(tokens, node.width)}")
        values = {
            node.name: np.empty(
                (wanted if node.name in self.graph.narrow else tokens, node.width), np.float32
            )
            for node in self._plan.outputs
        }
        paged = bool(self.graph.page_bytes)
        finite = self._program.run(
            [inputs[node.name] for node in self._plan.inputs],
            list(values.values()),
            segments[0].cache.pool.pages.native if paged else None,
            [(s.cache.pages if paged else [], s.start, s.tokens, s.wanted) for s in segments],
        )
        if self.is_exact and not finite:
            raise QdiffError(exact.NOT_FINITE)
        return {
            name: values[name] if name in values else inputs[name] for name in self.graph.outputs
        }

    def _operation(self, node: Node) -> Any:
        values = [self._value(name) for name in (*node.inputs, node.name)]
        match op := node.op:
            case ops.Quantize() | ops.Round():
                return _native.Round(*values, _rounding(op.rounding), isinstance(op, ops.Quantize))
            case ops.MatMul():
                source = self.graph.named[node.inputs[0]].op
                bits = (
                    (16 if source.rounding == INT16 else 8)
                    if isinstance(source, ops.Quantize)
                    else 0
                )
                matrix, rounding = (
                    self._matrices[op.weights],
                    _native.WeightRounding[op.weight_rounding],
                )
                return _native.MatMul(
                    *values, matrix, self._vector(op.bias), bits, rounding, op.span, op.half_total
                )
            case ops.Attention():
                window = min(op.window or 0, MAX_POSITIONS)
                shape = _native.AttentionShape(
                    op.heads, op.kv_heads, op.head_size, op.scale, window
                )
                cache = _native.CacheType["exact" if self.is_exact else op.cache]
                return _native.Attention(*values, op.layer, shape, cache)
            case ops.Last():
                return _native.Last(*values)
        arguments = entry_for(ROW_KERNELS, op)
        assert arguments is not None
        kernel, integers, floats = arguments(op, [self._vector(tensor) for tensor in op.vectors])
        *inputs, y = values
        floats = np.ascontiguousarray(floats, np.float32)
        return _native.Row(self._machine, kernel, inputs, y, list(map(int, integers)), floats)

    def _value(self, name: str) -> Any:
        width = self.graph.named[name].width
        return _native.Value(self._plan.buffers[name], width, name in self.graph.narrow)

    def _vector(self, tensor: Tensor | None) -> Floats:
        values = np.empty(0, np.float32) if tensor is None else tensor.floats()
        return exact.flush(values) if self.is_exact else values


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
