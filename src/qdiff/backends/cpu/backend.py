"""Hands graphs and weights to the native executor."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import qdiff._native as _native
from qdiff.arrays import Floats
from qdiff.backends.cpu.blocks import CpuBlocks
from qdiff.backends.cpu.options import choose_isa, choose_threads
from qdiff.backends.cpu.plan import plan
from qdiff.backends.cpu.rows import ROW_KERNELS
from qdiff.backends.cpu.stages import STAGES, Stages
from qdiff.backends.interface import Cache, Pool, Segment, entry_for, require_kernels
from qdiff.errors import QdiffError
from qdiff.files.grids import GRID_FORMATS, grid
from qdiff.graph import Graph, Node
from qdiff.graph.weights import Weights
from qdiff.host import cpu_name
from qdiff.numerics import exact

NO_CACHE = Cache(Pool(None, None))  # For a graph with no state.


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
        return type(node.op) in STAGES or entry_for(ROW_KERNELS, node.op) is not None

    def compile(self, graph: Graph) -> "CpuProgram":
        require_kernels(graph, "the CPU", self.has_kernel)
        self._load([weights for weights in graph.matrices if weights not in self.matrices])
        return CpuProgram(graph, self)

    def new_pool(self, graph: Graph) -> Pool:
        return Pool(CpuBlocks(graph.page_bytes), CpuBlocks(graph.state_bytes))

    def row_bytes(self, weights: Weights) -> int:
        """In memory, where some formats take up to a quarter more than in the file."""
        blocks = weights.columns // max(weights.format.block, exact.BLOCK)  # Floats too.
        return blocks * int(self.machine.block_bytes(weights.format.name))

    def held_bytes(self, weights: Weights) -> int:
        panel: int = _native.PANEL_ROWS
        return -(-weights.rows // panel) * panel * self.row_bytes(weights)

    def _load(self, matrices: list[Weights]) -> None:
        """Repack the matrices end to end in the order of their use, for a step to stream."""
        sizes = [self.held_bytes(weights) for weights in matrices]
        try:
            pages, offset = _native.Memory(sum(sizes)), 0
        except MemoryError:
            raise QdiffError(
                f"the weights need {sum(sizes) / 1e9:.1f} GB of memory, which is not free. "
                "Use a smaller file, or the packed form."
            ) from None
        for weights, size in zip(matrices, sizes, strict=True):
            if (name := weights.format.name) in GRID_FORMATS:
                self.machine.load_grid(name, grid(name))
            shape = weights.rows, weights.columns
            matrix = _native.Matrix(self.machine, name, *shape, pages, offset)
            for first, rows in weights.slabs():
                matrix.pack(self.machine, first, rows)
            self.matrices[weights], offset = matrix, offset + size


class CpuProgram:
    def __init__(self, graph: Graph, backend: CpuBackend) -> None:
        self.graph, self.is_exact = graph, graph.arithmetic == "exact"
        self._plan = plan(graph)
        builder = Stages(graph, self._plan.buffers, backend.machine, backend.matrices)
        stages = [builder.build(nodes) for nodes in self._plan.stages]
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
        paged, recurs = bool(self.graph.page_bytes), bool(self.graph.state_bytes)
        caches = [s.cache if paged or recurs else NO_CACHE for s in segments]
        finite = self._program.run(
            [inputs[node.name] for node in self._plan.inputs],
            list(values.values()),
            caches[0].pool.pages.native if paged else None,
            caches[0].pool.states.native if recurs else None,
            [
                (cache.pages, cache.state, s.start, s.tokens, s.wanted)
                for cache, s in zip(caches, segments, strict=True)
            ],
        )
        if self.is_exact and not finite:
            raise QdiffError(exact.NOT_FINITE)
        return {
            name: values[name] if name in values else inputs[name] for name in self.graph.outputs
        }
