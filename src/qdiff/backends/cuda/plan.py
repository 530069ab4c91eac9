"""One shape of step: where its values lie, and the kernels that compute them."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qdiff import graph as ops
from qdiff.arrays import Bytes, Floats
from qdiff.backends.cuda import attention, elementwise, experts, products, recurrence, tables
from qdiff.backends.cuda.device import Buffer, Device, Launch
from qdiff.backends.cuda.frame import Frame
from qdiff.backends.cuda.tasks import Attend, Products, Recur, Task
from qdiff.backends.cuda.weights import WeightStore, aligned, covering, tiled_bytes
from qdiff.backends.interface import PackedRows, Segment, entry_for
from qdiff.errors import QdiffError
from qdiff.files.formats import Format
from qdiff.graph import Graph
from qdiff.graph.buffers import share_buffers
from qdiff.numerics import exact

# A step's tokens and its wanted rows are each padded to one of these, so that a few plans serve
# every mix of sequences. The products work in tiles of 16 to 128 tokens anyway.
PADDED = (0, 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 512)
# By the most tokens of a step, the share of L1 that its kernels take as they overlap. Larger
# kernels gain nothing from starting early, and would spread unevenly.
OVERLAPS = (products.FEW_TOKENS, 14), (8, 43)
DIRECT_BYTES = 4 << 20  # Kernels write outputs up to this size straight into the host's memory.


@dataclass(frozen=True)
class Shape:
    """All that a step's launches depend on. Its sequences and their positions are data."""

    tokens: int
    wanted: int
    runs: int  # Room for this many runs of tokens; 0 if each sequence has one token.
    inputs: tuple[tuple[str, Format | None, float], ...]  # With their packing, if any.
    pool: tuple[tuple[tuple[int, int], ...], ...] = ((), ())  # The offsets in a page and a state.
    fetches: bool = True  # Whether the host reads all of the outputs.

    @classmethod
    def of(
        cls,
        inputs: Mapping[str, Floats | PackedRows],
        segments: Sequence[Segment],
        fetches: bool = True,
    ) -> "Shape":
        count = sum(segment.tokens for segment in segments)
        tokens, wanted, runs = _padded(count), _padded(sum(s.wanted for s in segments)), 0
        if count > len(segments):
            # Each sequence adds at most one short run, and few sequences want no row.
            runs = min(tokens, covering(tokens, tables.RUN_TOKENS) + wanted + 1)
            runs = runs if tables.count_runs(segments) <= runs else tokens
        given = tuple(
            (name, x.format, x.scale) if isinstance(x, PackedRows) else (name, None, 1)
            for name, x in inputs.items()
        )
        pool = segments[0].cache and segments[0].cache.pool
        offsets = (pool.pages.offsets, pool.states.offsets) if pool else ((), ())
        return cls(tokens, wanted, runs, given, offsets, fetches)


def _padded(count: int) -> int:
    return PADDED[bisect_left(PADDED, count)]


class Layout:
    """Offsets in the workspace, whose start is a copy of the host's pinned memory."""

    def __init__(self, graph: Graph, tasks: Sequence[Task], shape: Shape) -> None:
        self.rows = {x: shape.wanted if x in graph.narrow else shape.tokens for x in graph.named}
        self.sizes = {node.name: 4 * self.rows[node.name] * node.width for node in graph.nodes}

        self._end, scratch = 0, [0]
        self.failed, self.places = self._take(4), self._span(tables.PLACE.size * shape.tokens)
        self.wanted, self.runs = self._span(4 * shape.wanted), self._span(8 * shape.runs)
        self.given: dict[str, slice] = {}
        for name, held, _ in shape.inputs:
            rows, width = shape.tokens, graph.named[name].width
            self.given[name] = self._span(
                rows * held.row_bytes(width) if held else self.sizes[name]
            )
            scratch.append(tiled_bytes(held, rows, width) if held else 0)
        self.uploaded = self._end

        read = {*self.given, *(name for task in tasks for name in task.reads)}
        unread = (name for name in graph.outputs if name not in read)
        small = [name for name in unread if shape.fetches and self.sizes[name] <= DIRECT_BYTES]
        self.direct = {name: self._take(self.sizes[name]) for name in small}
        self.pinned = self._end

        self.offsets = {
            name: self._take(self.sizes[name]) if held else self.given[name].start
            for name, held, _ in shape.inputs
        }
        used = [[*task.reads, *(node.name for node in task.writes)] for task in tasks]
        homes = share_buffers(used, self.sizes.get, [*self.offsets, *graph.outputs])
        for name, home in homes.items():
            if name not in self.offsets and name not in self.direct:
                self.offsets[name] = (
                    self._take(self.sizes[name]) if home == name else self.offsets[home]
                )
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

    def _span(self, size: int) -> slice:
        return slice(start := self._take(size), start + size)


@dataclass(frozen=True)
class Memory:
    """What every plan of a back end works in."""

    workspace: Buffer
    pinned: Bytes
    page_tables: tables.PageTables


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
            rows=layout.rows,
            widths={node.name: node.width for node in graph.nodes},
            addresses=addresses,
            places=base + layout.places.start,
            wanted=base + layout.wanted.start,
            runs=base + layout.runs.start,
            run_count=shape.runs,
            layers=dict(shape.pool[0]),
            states=dict(shape.pool[1]),
            scratch=base + layout.scratch,
            failed=pinned.ctypes.data + layout.failed,
        )
        self.launches: list[Launch] = []
        for name, held, scale in shape.inputs:
            if held:
                node, packed = graph.named[name], base + layout.given[name].start
                self.launches += elementwise.embed_launches(frame, node, packed, held, scale)
        for task in tasks:
            if layout.rows[task.writes[0].name]:
                self.launches += _launches(frame, task)

        self._staged = pinned[: layout.uploaded]
        self._failed = pinned[layout.failed :][:4].view(np.int32)
        self._page_scratch = 0 if shape.runs else attention.page_scratch_bytes(graph)
        self._overlap = next((share for most, share in OVERLAPS if shape.tokens <= most), 0)
        self._has_run = False
        self._replay: Callable[[], None] | None = None

    def run(
        self, inputs: Mapping[str, Floats | PackedRows], segments: Sequence[Segment]
    ) -> dict[str, Floats]:
        try:
            self.launch(self.stage(inputs, segments), {})
        finally:
            # Even after an interrupt, nothing may still be reading what the next step stages.
            self._device.synchronize()
        self.check()
        tokens, wanted = sum(s.tokens for s in segments), sum(s.wanted for s in segments)
        graph = self._graph
        return {x: self.read(x, wanted if x in graph.narrow else tokens) for x in graph.outputs}

    def stage(
        self,
        inputs: Mapping[str, Floats | PackedRows],
        segments: Sequence[Segment],
        aside: bool = False,
    ) -> Bytes:
        """All that the step uploads. If `aside`, it keeps out of the way of one that is running."""
        layout = self._layout
        staged = np.empty(layout.uploaded, np.uint8) if aside else self._staged
        if segments[0].cache is not None:
            places = staged[layout.places]
            self._memory.page_tables.write_places(places, segments, self._page_scratch)
        tables.write_wanted(staged[layout.wanted], segments)
        if self._frame.run_count:
            tables.write_runs(staged[layout.runs], segments)
        self._write_inputs(staged, inputs)
        return staged

    def launch(self, staged: Bytes, late: Mapping[str, Floats | PackedRows]) -> None:
        """`late` inputs replace those that were staged."""
        if staged is not self._staged:
            self._staged[:] = staged
        self._write_inputs(self._staged, late)
        self._failed[0] = 0
        if self._has_run and not self._replay:
            self._replay = self._device.record(self._queue)
        (self._replay or self._queue)()
        self._has_run = True

    def check(self) -> None:
        if self._failed[0]:
            raise QdiffError(exact.NOT_FINITE)

    def address(self, name: str) -> int:
        return self._frame.address(name)

    def _write_inputs(self, staged: Bytes, inputs: Mapping[str, Floats | PackedRows]) -> None:
        for name, x in inputs.items():
            values = x.data if isinstance(x, PackedRows) else x.astype(np.float32, copy=False)
            place = staged[self._layout.given[name]]
            place[: values.nbytes], place[values.nbytes :] = values.reshape(-1).view(np.uint8), 0

    def _queue(self) -> None:
        self._device.upload(self._memory.workspace.address, self._staged)
        self._device.launch(self.launches, self._overlap)

    def read(self, name: str, rows: int, first: int = 0) -> Floats:
        values = np.empty((rows, self._graph.named[name].width), np.float32)
        skipped = first * values.strides[0]
        if (at := self._layout.direct.get(name)) is not None:
            values.reshape(-1).view(np.uint8)[:] = self._memory.pinned[at + skipped :][
                : values.nbytes
            ]
        elif values.size:
            self._device.download(values, self._frame.address(name) + skipped)
            self._device.synchronize()
        return values


def _launches(frame: Frame, task: Task) -> list[Launch]:
    if isinstance(task, Products):
        return products.exact_launches(frame, task)
    if isinstance(task, Attend):
        return attention.attention_launches(frame, task)
    if isinstance(task, Recur):
        return [recurrence.scan_launch(frame, task)]
    match op := task.result.op:
        case ops.MatMul() | ops.ExpertMatMul():
            return [products.float_launch(frame, task.result)]
        case ops.Route():
            return [experts.route_launch(frame, task.result, op)]
        case ops.Convolve():
            return [recurrence.convolve_launch(frame, task.result, op)]
    launch = entry_for(elementwise.ROW_LAUNCHES, op)
    assert launch is not None
    return [launch(frame, task, op)]
