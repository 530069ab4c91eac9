"""Runs a graph's launches: gives its values buffers, records commands and reads results back."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qdiff.arrays import Floats
from qdiff.backends.interface import Pool, Segment, cut_into_steps
from qdiff.backends.webgpu.device import Buffer, Device, Kernel, native_calls
from qdiff.backends.webgpu.layout import pitch
from qdiff.backends.webgpu.lowering import launches
from qdiff.backends.webgpu.plan import Grid, Launch, Options, Planner, Value
from qdiff.backends.webgpu.results import FAULT_BYTES, Results, Span
from qdiff.backends.webgpu.step import Rows, Step
from qdiff.errors import QdiffError
from qdiff.graph import ExpertMatMul, Input
from qdiff.graph.buffers import share_buffers
from qdiff.graph.operation import KeysAndValues

# Up to here, attention has too few queries to fill a GPU without its tiles: tokens, or sequences
# of one token each.
SPLIT_TOKENS, SPLIT_SEQUENCES = 4, 32
# A step goes to the queue in pieces: the GPU works while the next is recorded, and no submission
# holds it for so long that the system resets it. Every piece must be submitted, or wgpu never
# frees it, nor the weights that it binds.
FIRST_LAUNCHES, MOST_LAUNCHES = 24, 128  # Each piece is twice as long as the one before.

Dispatch = tuple[Kernel, Any, Grid, Launch]  # The second is its bind group.
# Buffers by their size and number. Programs run one at a time, so those of a back end share them.
Workspace = MutableMapping[tuple[int, int], Buffer]


class WebGpuProgram:
    def __init__(
        self, device: Device, planner: Planner, workspace: Workspace, extra: Sequence[Value] = ()
    ) -> None:
        """`extra` values get buffers of their own, for launches that follow the graph's."""
        self._device, self._graph, self._workspace = device, planner.graph, workspace
        self._launches = list(launches(planner))
        nodes = self._graph.nodes
        self._inputs = [planner.value(node.name) for node in nodes if isinstance(node.op, Input)]
        self._outputs = [planner.value(name) for name in dict.fromkeys(self._graph.outputs)]
        used = [[x for x in a.buffers.values() if isinstance(x, Value)] for a in self._launches]
        kept = [*self._inputs, *self._outputs, *extra]
        self._homes = share_buffers(used, lambda x: (x.rows, x.row_bytes), kept)
        self._most = {rows: self._most_rows(rows) for rows in ("tokens", "wanted", "parts")}

        self._room: dict[Rows, int] = {"tokens": 0, "wanted": 0, "parts": 0}
        self._buffers: dict[Value, Buffer] = {}
        self._groups: dict[tuple[Launch, Kernel], Any] = {}
        self._recent: tuple[object, list[Dispatch]] = None, []
        self._now = device.buffer(32, "UNIFORM|COPY_DST")
        self._tables = device.buffer(4096)
        self._fault = device.buffer(FAULT_BYTES)
        self._spares: list[Buffer] = []

    def run(self, inputs: Mapping[str, Floats], segments: Sequence[Segment]) -> dict[str, Floats]:
        parts, row = [], 0
        for step in self._steps(segments):
            self._prepare(step)
            self._write({name: x[row : row + step.tokens] for name, x in inputs.items()})
            spans = [self._span(x, range(step.count(x.rows))) for x in self._outputs]
            results = self._results(spans)
            self._submit(self._pieces(step, self._dispatches(step), results))
            parts.append(results.wait())
            row += step.tokens
        joined = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
        return {value.name: x for value, x in zip(self._outputs, joined, strict=True)}

    def _span(self, value: Value, rows: range) -> Span:
        node = self._graph.named.get(value.name)
        width = node.width if node else value.row_bytes // 4
        return Span(self._buffers[value], value.row_bytes, rows, width)

    def _results(self, spans: Sequence[Span]) -> Results:
        return Results(self._device, self._fault, spans, self._spares)

    def _most_rows(self, rows: Rows) -> int:
        """How many rows of this kind the device's limits allow in a step."""
        sizes = [x.row_bytes for x in self._homes.values() if x.rows == rows]
        # All outputs come back in one buffer, which both kinds of rows share.
        sizes.append(2 * sum(x.row_bytes for x in self._outputs if x.rows == rows) + FAULT_BYTES)
        # A product by expert may take a workgroup for each of a token's slots.
        nodes = self._graph.nodes
        slots = [1, *(x.width // x.op.rows for x in nodes if isinstance(x.op, ExpertMatMul))]
        most = min(self._device.buffer_limit // max(sizes), self._device.grid_limit // max(slots))
        if most < 1:
            raise QdiffError(
                f"this model's rows are too wide for {self._device.description}. Run on the CPU."
            )
        return most

    def _steps(self, segments: Sequence[Segment]) -> Iterator[Step]:
        """One step, unless the device's limits ask for more."""
        limits = min(self._most["tokens"], self._most["parts"]), self._most["wanted"]
        for parts in cut_into_steps([(s.tokens, s.wanted) for s in segments], *limits):
            yield self._step(
                [
                    Segment(segments[i].cache, segments[i].start + done, tokens, wanted)
                    for i, done, tokens, wanted in parts
                ]
            )

    def _step(self, segments: Sequence[Segment]) -> Step:
        step = Step(segments, split=True)
        few = step.tokens <= SPLIT_TOKENS or step.tokens == len(segments) <= SPLIT_SEQUENCES
        fits = few and step.count("parts") <= self._most["parts"]
        return step if fits else replace(step, split=False)

    def _prepare(self, step: Step) -> None:
        queue, (now, tables) = self._device.queue, step.tables()
        self._reserve(step)
        if tables.nbytes > self._tables.size:
            with self._device.allocating(2 * tables.nbytes, "a step's tables", "Use fewer tokens."):
                self._tables = self._device.buffer(2 * tables.nbytes)
            self._groups, self._recent = {}, (None, [])
        queue.write_buffer(self._now, 0, now)
        queue.write_buffer(self._tables, 0, tables)

    def _write(self, inputs: Mapping[str, Floats]) -> None:
        for value in self._inputs:
            if (x := inputs.get(value.name)) is None:
                continue
            if padding := pitch(x.shape[1]) - x.shape[1]:
                x = np.pad(x, ((0, 0), (0, padding)))
            self._device.queue.write_buffer(self._buffers[value], 0, x)

    def _reserve(self, step: Step) -> None:
        """Grow the buffers, by doubling, until the step fits."""
        if all(step.count(rows) <= room for rows, room in self._room.items()):
            return
        room = {
            rows: min(
                max(old, 1 << max(0, step.count(rows) - 1).bit_length()),
                self._most[rows],
            )
            for rows, old in self._room.items()
        }
        self._room = dict.fromkeys(room, 0)
        self._buffers, self._groups, self._recent = {}, {}, (None, [])
        sizes = {home: room[home.rows] * home.row_bytes for home in self._homes.values()}
        total, cure = sum(sizes.values()), "Use a smaller model or context (-c)."
        with self._device.allocating(total, "a step's activations", cure):
            buffers, counts = {}, Counter[int]()
            for home, size in sizes.items():
                counts[size] += 1
                key = size, counts[size]
                buffers[home] = self._workspace.get(key) or self._device.buffer(size)
                self._workspace[key] = buffers[home]
        self._buffers = {value: buffers[home] for value, home in self._homes.items()}
        self._room = room

    def _dispatches(self, step: Step) -> list[Dispatch]:
        # Steps differ in their dispatches only when a tile of keys begins or leaves a window.
        windows = {op.window for op in self._graph.attentions} if step.split else ()
        tiles = [step.tiles(window) for window in windows]
        key = (
            step.tokens,
            step.wanted,
            step.split,
            step.runs,
            step.longest,
            len(step.segments),
            tiles,
        )
        if key != self._recent[0]:
            plans = ((x, *x.configure(step)) for x in self._launches if step.count(x.rows))
            self._recent = key, [self._dispatch(*plan) for plan in plans if all(plan[2])]
        return self._recent[1]

    def _dispatch(self, launch: Launch, options: Options, grid: Grid) -> Dispatch:
        kernel = self._device.kernel(launch.kernel, **options)
        if (launch, kernel) not in self._groups:
            buffers = {
                name: self._buffers[x] if isinstance(x, Value) else x
                for name, x in launch.buffers.items()
            }
            shape = self._device.shape(kernel, launch.shape)
            buffers |= {
                "now": self._now,
                "tables": self._tables,
                "fault": self._fault,
                "shape": shape,
            }
            self._groups[launch, kernel] = self._device.bind(kernel, 0, buffers)
        return kernel, self._groups[launch, kernel], grid, launch

    def _pieces(
        self,
        step: Step,
        dispatches: Sequence[Dispatch],
        results: Results,
        cleared: Sequence[Buffer] = (),
    ) -> Iterator[Any]:
        """The step's command buffers, each recorded when it is asked for."""
        pool = cache.pool if (cache := step.segments[0].cache) else None
        first, count = 0, FIRST_LAUNCHES
        while first <= len(dispatches):
            encoder = self._device.gpu.create_command_encoder()
            for buffer in () if first else (self._fault, *cleared):
                encoder.clear_buffer(buffer)
            _encode(encoder.begin_compute_pass(), dispatches[first : first + count], pool)
            if first + count > len(dispatches):
                results.record(encoder)
            yield encoder.finish()
            first, count = first + count, min(2 * count, MOST_LAUNCHES)

    def _submit(self, pieces: Iterable[Any]) -> None:
        for piece in pieces:
            self._device.queue.submit([piece])


def _encode(compute: Any, dispatches: Sequence[Dispatch], pool: Pool | None) -> None:
    set_pipeline, set_group, dispatch, no_offsets = native_calls()
    handle, current = compute._internal, None
    for kernel, group, (x, y, z), launch in dispatches:
        if kernel is not current:
            set_pipeline(handle, kernel.pipeline._internal)
            current = kernel
        set_group(handle, 0, group._internal, 0, no_offsets)
        if state := launch.state:
            assert pool is not None
            if isinstance(state, KeysAndValues):
                group = pool.pages.group(state.layer, kernel)
            else:
                group = pool.states.group(state.index, kernel)
            set_group(handle, 1, group._internal, 0, no_offsets)
        dispatch(handle, x, y, z)
    compute.end()
