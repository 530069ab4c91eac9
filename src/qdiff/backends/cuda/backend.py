"""Executes graphs on an NVIDIA GPU."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from qdiff import graph as ops
from qdiff.arrays import Floats
from qdiff.backends.cuda.blocks import CudaBlocks
from qdiff.backends.cuda.device import Buffer, Device
from qdiff.backends.cuda.elementwise import ROW_LAUNCHES
from qdiff.backends.cuda.fusion import fuse
from qdiff.backends.cuda.plan import PADDED, Layout, Memory, Plan, Shape
from qdiff.backends.cuda.sampler import MOST_VOCABULARY, CudaFlight, Sampler
from qdiff.backends.cuda.tables import PageTables
from qdiff.backends.cuda.tasks import Task
from qdiff.backends.cuda.weights import WeightStore, aligned, tiled_bytes
from qdiff.backends.drawing import Drawn
from qdiff.backends.interface import (
    OutOfMemory,
    PackedRows,
    Pool,
    Segment,
    entry_for,
    require_kernels,
)
from qdiff.graph import Graph, Node
from qdiff.graph.weights import Weights
from qdiff.numerics.rounding import HALF, INT16
from qdiff.numerics.sampling import Draw

KEPT_PLANS = 160  # For each graph. A busy server meets most pairs of padded tokens and rows.
RESERVED_ROWS = 64  # Of logits, in a server.
OWN_KERNELS = {ops.Route, ops.Convolve, ops.Scan}  # Beside the products, attention and the rows.


class CudaBackend:
    step_tokens = 512
    unpacks_inputs = True

    def __init__(self, device: Device | None = None) -> None:
        self.device = device or Device()
        capability = self.device.target.features / 10
        self.description = f"{self.device.name}, CUDA kernels for compute capability {capability}"
        self._weights = WeightStore(self.device)
        self._memory = self._no_memory = Memory(
            Buffer(0, 0), np.empty(0, np.uint8), PageTables(self.device)
        )
        self._plans: dict[tuple[Graph, Shape], Plan] = {}  # The last used comes last.
        self._samplers: dict[int, Sampler] = {}  # By vocabulary.
        self.flight: CudaFlight | None = None  # The last step that drew. It may still be running.

    def has_kernel(self, graph: Graph, node: Node) -> bool:
        """The roundings of presets are left to the CPU."""
        is_exact = graph.arithmetic == "exact"
        if graph.arithmetic == "float64":
            return False
        op = node.op
        if type(op) is ops.ExpertMatMul:
            if op.rounding != (ops.Quantize(INT16) if is_exact else None):
                return False
            op = op.product
        if type(op) is ops.Quantize:
            return is_exact and op.rounding == INT16
        if type(op) is ops.Round:
            return op.rounding == HALF
        if type(op) is ops.MatMul:
            return op.weight_rounding == "none" and not op.half_total
        if type(op) is ops.Attention:
            return is_exact or op.cache == "f32"
        return type(op) in OWN_KERNELS or entry_for(ROW_LAUNCHES, op) is not None

    def compile(self, graph: Graph) -> "CudaProgram":
        require_kernels(graph, "CUDA", self.has_kernel)
        self.device.activate()
        self._weights.load(graph)
        draws = "logits" in graph.named and graph.named["logits"].width <= MOST_VOCABULARY
        return (DrawingProgram if draws else CudaProgram)(self, graph, fuse(graph))

    def new_pool(self, graph: Graph) -> Pool:
        return Pool(*(CudaBlocks(self.device, x) for x in (graph.page_bytes, graph.state_bytes)))

    def held_bytes(self, weights: Weights) -> int:
        return aligned(tiled_bytes(weights.format, weights.rows, weights.columns))

    def room(self) -> int:
        """For weights, with those that it holds."""
        return self.device.free_bytes() + self._weights.bytes

    def plan(self, graph: Graph, tasks: Sequence[Task], shape: Shape) -> Plan:
        plan = self._plans.pop((graph, shape), None)
        if plan is None:
            layout = Layout(graph, tasks, shape)
            self._make_room(layout)
            plan = Plan(graph, tasks, shape, layout, self.device, self._weights, self._memory)
            if len(own := [key for key in self._plans if key[0] is graph]) == KEPT_PLANS:
                del self._plans[own[0]]
        self._plans[graph, shape] = plan
        return plan

    def land(self) -> None:
        """Before anything else uses the memory in which the last flight leaves its results."""
        if self.flight:
            self.flight.land_tokens()
            self.flight.hashes()
            self.flight = None

    def sampler(self, vocabulary: int, rows: int) -> Sampler:
        sampler = self._samplers.pop(vocabulary, None)
        if sampler is None or sampler.rows < rows:
            self.land()
            del sampler  # Its memory goes first.
            sampler = Sampler(self.device, vocabulary, 1 << (rows - 1).bit_length())
        return self._samplers.setdefault(vocabulary, sampler)

    def load_kernels(self, graph: Graph, tasks: Sequence[Task]) -> None:
        pool, sources = self.new_pool(graph), []
        inputs = tuple((node.name, None, 1) for node in graph.nodes if not node.inputs)
        for tokens in PADDED[1:]:
            offsets = pool.pages.offsets, pool.states.offsets
            shape = Shape(tokens, tokens, tokens * (tokens > 1), inputs, offsets, fetches=False)
            layout = Layout(graph, tasks, shape)
            plan = Plan(graph, tasks, shape, layout, self.device, self._weights, self._no_memory)
            sources += [launch.source for launch in plan.launches]
        self.device.activate()
        self.device.load(sources)
        with suppress(OutOfMemory):  # More memory for a later step would cost every plan so far.
            self._make_room(Layout(graph, tasks, replace(shape, wanted=RESERVED_ROWS)))

    def _make_room(self, layout: Layout) -> None:
        workspace, pinned = self._memory.workspace.size, len(self._memory.pinned)
        if layout.workspace > workspace or layout.pinned > pinned:
            self.land()
            # Plans hold addresses, so they go with the old memory, and before the new is taken.
            self._plans, self._memory = {}, self._no_memory
            cure = "Ask for fewer taps, or stop other programs that use the GPU"
            self._memory = Memory(
                self.device.allocate(max(layout.workspace, workspace), "one step", cure),
                self.device.allocate_pinned(max(layout.pinned, pinned)),
                self._no_memory.page_tables,
            )


@dataclass(frozen=True)
class CudaProgram:
    backend: CudaBackend
    graph: Graph
    tasks: Sequence[Task]

    def run(
        self, inputs: Mapping[str, Floats | PackedRows], segments: Sequence[Segment]
    ) -> dict[str, Floats]:
        used = self._used(inputs)
        plan = self._plan(Shape.of(used, segments))
        self.backend.land()
        return plan.run(used, segments)

    def load_kernels(self) -> None:
        """Compile for every size of step now, side by side. Else each new size waits for that."""
        self.backend.load_kernels(self.graph, self.tasks)

    def _used(self, inputs: Mapping[str, Floats | PackedRows]) -> dict[str, Floats | PackedRows]:
        return {name: x for name, x in inputs.items() if name in self.graph.named}

    def _plan(self, shape: Shape) -> Plan:
        self.backend.device.activate()
        return self.backend.plan(self.graph, self.tasks, shape)


class DrawingProgram(CudaProgram):
    """It can draw from each row of "logits", which then stay on the GPU."""

    def draw(
        self,
        inputs: Mapping[str, Floats | PackedRows],
        segments: Sequence[Segment],
        draws: Sequence[Draw],
        hashed: bool,
    ) -> Drawn:
        flight = self.start(inputs, segments, draws, hashed, None)
        assert flight
        plan = self._plan(Shape.of(self._used(inputs), segments, fetches=False))
        return Drawn(flight.tokens(), flight.hashes(), lambda row: plan.read("logits", 1, row)[0])

    def start(
        self,
        inputs: Mapping[str, Floats | PackedRows],
        segments: Sequence[Segment],
        draws: Sequence[Draw],
        hashed: bool,
        late: Callable[[], Mapping[str, Floats | PackedRows] | None] | None,
    ) -> CudaFlight | None:
        """The GPU is idle from the last step's tokens to `plan.launch`, so little is done there."""
        backend, used = self.backend, self._used(inputs)
        plan = self._plan(Shape.of(used, segments, fetches=False))
        sampler = backend.sampler(self.graph.named["logits"].width, len(draws))
        try:
            sampler.stage(draws)
            staged = plan.stage(used, segments, aside=True)
            if (replaced := late() if late else {}) is None:
                backend.device.synchronize()
                return None
            if backend.flight:
                backend.flight.land_tokens()
            plan.launch(staged, replaced)
            backend.land()
            backend.flight = sampler.queue(plan.address("logits"), draws, hashed, plan.check)
        except BaseException:
            backend.device.synchronize()  # Nothing may still be reading what the next step stages.
            raise
        return backend.flight
