"""Executes graphs on an NVIDIA GPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qdiff import graph as ops
from qdiff.arrays import Floats
from qdiff.backends.cuda import attention
from qdiff.backends.cuda.device import Buffer, Device
from qdiff.backends.cuda.fusion import Task, fuse
from qdiff.backends.cuda.plan import Layout, Memory, Plan, Shape
from qdiff.backends.cuda.weights import WeightStore
from qdiff.backends.interface import PackedRows, Segment
from qdiff.errors import QdiffError
from qdiff.graph import Graph, Node
from qdiff.numerics.rounding import HALF, INT16

KEPT_PLANS = 16
NO_MEMORY = Memory(Buffer(0, 0), np.empty(0, np.uint8))


class CudaBackend:
    step_tokens = 512
    unpacks_inputs = True

    def __init__(self, device: Device | None = None) -> None:
        self.device = device or Device()
        capability = self.device.target.features / 10
        self.description = f"{self.device.name}, CUDA kernels for compute capability {capability}"
        self._weights = WeightStore(self.device)
        self._memory = NO_MEMORY
        self._plans: dict[tuple[Graph, Shape], Plan] = {}  # The last used comes last.

    def compile(self, graph: Graph) -> "CudaProgram":
        for node in graph.nodes:
            if not _has_kernel(graph, node):
                raise QdiffError(
                    f"{node.name} rounds in a way that only the CPU emulates. Run it there."
                )
        self.device.activate()
        self._weights.load(graph)
        return CudaProgram(self, graph, fuse(graph))

    def new_cache(self, graph: Graph, capacity: int) -> Buffer:
        self.device.activate()
        return attention.new_cache(self.device, graph, capacity)

    def plan(self, graph: Graph, tasks: Sequence[Task], shape: Shape) -> Plan:
        plan = self._plans.pop((graph, shape), None)
        if plan is None:
            layout = Layout(graph, tasks, shape)
            self._make_room(layout)
            plan = Plan(graph, tasks, shape, layout, self.device, self._weights, self._memory)
            if len(self._plans) == KEPT_PLANS:
                del self._plans[next(iter(self._plans))]
        self._plans[graph, shape] = plan
        return plan

    def _make_room(self, layout: Layout) -> None:
        workspace, pinned = self._memory.workspace.size, len(self._memory.pinned)
        if layout.workspace > workspace or layout.pinned > pinned:
            # Plans hold addresses, so they go with the old memory, and before the new is taken.
            self._plans, self._memory = {}, NO_MEMORY
            cure = "Ask for fewer taps, or stop other programs that use the GPU"
            self._memory = Memory(
                self.device.allocate(max(layout.workspace, workspace), "one step", cure),
                self.device.allocate_pinned(max(layout.pinned, pinned)),
            )


@dataclass(frozen=True)
class CudaProgram:
    backend: CudaBackend
    graph: Graph
    tasks: Sequence[Task]

    def run(
        self, inputs: Mapping[str, Floats | PackedRows], segments: Sequence[Segment]
    ) -> dict[str, Floats]:
        used = {name: x for name, x in inputs.items() if name in self.graph.named}
        self.backend.device.activate()
        return self.backend.plan(self.graph, self.tasks, Shape.of(used, segments)).run(
            used, segments
        )


def _has_kernel(graph: Graph, node: Node) -> bool:
    is_exact = graph.arithmetic == "exact"
    match op := node.op:
        case ops.Quantize():
            return is_exact and op.rounding == INT16
        case ops.Round():
            return op.rounding == HALF
        case ops.MatMul():
            return op.weight_rounding == "none" and not op.half_total
        case ops.Attention():
            return is_exact or op.cache == "f32"
    return graph.arithmetic != "float64"
