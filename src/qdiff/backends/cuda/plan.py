"""One shape of step: where its values lie, and the kernels that compute them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qdiff import graph as ops
from qdiff.arrays import Bytes, Floats
from qdiff.backends.cuda import attention, elementwise, products
from qdiff.backends.cuda.device import Buffer, Device, Launch
from qdiff.backends.cuda.frame import Frame
from qdiff.backends.cuda.fusion import Attend, Products, Task
from qdiff.backends.cuda.weights import WeightStore, aligned, tiled_bytes
from qdiff.backends.interface import PackedRows, Segment
from qdiff.errors import QdiffError
from qdiff.files.formats import Format
from qdiff.graph import Graph
from qdiff.numerics import exact

PLACE_BYTES = 16
DIRECT_BYTES = 4 << 20  # Kernels write outputs up to this size straight into the host's memory.


@dataclass(frozen=True)
class Shape:
    """All that a step's launches depend on. Positions and caches are data."""

    segments: tuple[tuple[int, int], ...]  # Tokens, and wanted tokens.
    inputs: tuple[tuple[str, int, Format | None, float], ...]  # Rows, and their packing if any.

    @classmethod
    def of(cls, inputs: Mapping[str, Floats | PackedRows], segments: Sequence[Segment]) -> "Shape":
        given = (
            (name, len(x.data), x.format, x.scale)
            if isinstance(x, PackedRows)
            else (name, len(x), None, 1)
            for name, x in inputs.items()
        )
        return cls(tuple((s.tokens, s.wanted) for s in segments), tuple(given))

    @property
    def tokens(self) -> int:
        return sum(tokens for tokens, _ in self.segments)


class Layout:
    """Offsets in the workspace, whose start is a copy of the host's pinned memory."""

    def __init__(self, graph: Graph, tasks: Sequence[Task], shape: Shape) -> None:
        self.rows = {name: rows for name, rows, _, _ in shape.inputs}
        for node in graph.nodes:
            if isinstance(node.op, ops.Last):
                self.rows[node.name] = sum(wanted for _, wanted in shape.segments)
            elif node.inputs:
                self.rows[node.name] = self.rows[node.inputs[0]]
        self.sizes = {node.name: 4 * self.rows[node.name] * node.width for node in graph.nodes}

        self._end, scratch = 0, [0]
        self.failed, self.places = self._take(4), self._take(PLACE_BYTES * shape.tokens)
        self.given: dict[str, slice] = {}
        for name, rows, held, _ in shape.inputs:
            width = graph.named[name].width
            size = rows * held.row_bytes(width) if held else self.sizes[name]
            self.given[name] = slice(start := self._take(size), start + size)
            scratch.append(tiled_bytes(held, rows, width) if held else 0)
        self.uploaded = self._end

        last_read = {name: index for index, task in enumerate(tasks) for name in task.reads}
        unread = (name for name in graph.outputs if name not in last_read | self.given)
        small = [name for name in unread if self.sizes[name] <= DIRECT_BYTES]
        self.direct = {name: self._take(self.sizes[name]) for name in small}
        self.pinned = self._end

        self.offsets = {
            name: self._take(self.sizes[name]) if held else self.given[name].start
            for name, _, held, _ in shape.inputs
        }
        self._share(tasks, last_read | dict.fromkeys(graph.outputs, len(tasks)))
        for task in tasks:
            tokens = self.rows[task.writes[0].name]
            if isinstance(task, Products):
                scratch.append(products.scratch_bytes(task, tokens))
            elif isinstance(task, Attend):
                scratch.append(attention.scratch_bytes(task, tokens))
        self.scratch = self._take(max(scratch))
        self.workspace = self._end

    def _take(self, size: int) -> int:
        self._end += aligned(size)
        return self._end - aligned(size)

    def _share(self, tasks: Sequence[Task], last_read: Mapping[str, int]) -> None:
        """Give each task's results the room of values of their size that nothing reads again."""
        free: dict[int, list[int]] = defaultdict(list)
        for index, task in enumerate(tasks):
            for name in (node.name for node in task.writes if node.name not in self.direct):
                size = self.sizes[name]
                self.offsets[name] = free[size].pop() if free[size] else self._take(size)
            for name in dict.fromkeys(task.reads):
                if last_read[name] == index:
                    free[self.sizes[name]].append(self.offsets[name])


@dataclass(frozen=True)
class Memory:
    """What every plan of a back end works in."""

    workspace: Buffer
    pinned: Bytes


class Plan:
    """Its first run launches kernel by kernel. Later runs replay them as one CUDA graph."""

    def __init__(
        self,
        graph: Graph,
        tasks: Sequence[Task],
        shape: Shape,
        layout: Layout,
        device: Device,
        weights: WeightStore,
        memory: Memory,
    ) -> None:
        self._graph, self._layout, self._device, self._memory = graph, layout, device, memory
        base, pinned = memory.workspace.address, memory.pinned
        addresses = {name: base + at for name, at in layout.offsets.items()}
        addresses |= {name: pinned.ctypes.data + at for name, at in layout.direct.items()}
        self._frame = frame = Frame(
            device,
            weights,
            is_exact=graph.arithmetic == "exact",
            segments=shape.segments,
            rows=layout.rows,
            addresses=addresses,
            places=base + layout.places,
            scratch=base + layout.scratch,
            failed=pinned.ctypes.data + layout.failed,
        )
        self.launches: list[Launch] = []
        for name, _, held, scale in shape.inputs:
            if held:
                node, packed = graph.named[name], base + layout.given[name].start
                self.launches += elementwise.embed_launches(frame, node, packed, held, scale)
        for task in tasks:
            if layout.rows[task.writes[0].name]:
                self.launches += _launches(frame, task)

        self._failed = pinned[layout.failed :][:4].view(np.int32)
        self._places = pinned[layout.places :][: PLACE_BYTES * shape.tokens].view(np.uint64)
        # Large kernels gain nothing from starting early, and would spread unevenly.
        self._overlap = shape.tokens <= products.FEW_TOKENS
        self._has_run = False
        self._replay: Callable[[], None] | None = None

    def run(
        self, inputs: Mapping[str, Floats | PackedRows], segments: Sequence[Segment]
    ) -> dict[str, Floats]:
        self._stage(inputs, segments)
        try:
            if self._has_run and not self._replay:
                self._replay = self._device.record(self._queue)
            (self._replay or self._queue)()
            self._has_run = True
        finally:
            # Even after an interrupt, nothing may still be reading what the next step stages.
            self._device.synchronize()
        if self._failed[0]:
            raise QdiffError(exact.NOT_FINITE)
        return {name: self._read(name) for name in self._graph.outputs}

    def _stage(
        self, inputs: Mapping[str, Floats | PackedRows], segments: Sequence[Segment]
    ) -> None:
        self._failed[0], first = 0, 0
        for segment in segments:
            places = self._places[2 * first : 2 * (first + segment.tokens)]
            places[0::2] = segment.cache.address if segment.cache else 0
            places[1::2] = np.arange(segment.start, segment.start + segment.tokens)
            first += segment.tokens
        for name, x in inputs.items():
            values = x.data if isinstance(x, PackedRows) else x.astype(np.float32, copy=False)
            self._memory.pinned[self._layout.given[name]] = values.reshape(-1).view(np.uint8)

    def _queue(self) -> None:
        staged = self._memory.pinned[: self._layout.uploaded]
        self._device.upload(self._memory.workspace.address, staged)
        self._device.launch(self.launches, self._overlap)

    def _read(self, name: str) -> Floats:
        values = np.empty((self._layout.rows[name], self._graph.named[name].width), np.float32)
        if (at := self._layout.direct.get(name)) is not None:
            values.reshape(-1).view(np.uint8)[:] = self._memory.pinned[at : at + values.nbytes]
        elif values.size:
            self._device.download(values, self._frame.address(name))
            self._device.synchronize()
        return values


def _launches(frame: Frame, task: Task) -> list[Launch]:
    if isinstance(task, Products):
        return products.exact_launches(frame, task)
    if isinstance(task, Attend):
        return attention.attention_launches(frame, task)
    if isinstance(task.result.op, ops.MatMul):
        return [products.float_launch(frame, task.result)]
    return elementwise.node_launches(frame, task.result)
