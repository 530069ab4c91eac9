"""Runs a graph's launches: gives its values buffers, records commands and reads results back."""

from collections import Counter
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qdiff.arrays import Floats
from qdiff.backends.drawing import Drawn
from qdiff.backends.interface import Pool, Segment, cut_into_steps
from qdiff.backends.webgpu.device import Buffer, Device, Kernel, native_calls
from qdiff.backends.webgpu.layout import pitch
from qdiff.backends.webgpu.lowering import launches
from qdiff.backends.webgpu.plan import Grid, Launch, Options, Planner, Value
from qdiff.backends.webgpu.sampler import HostSampler
from qdiff.backends.webgpu.step import Rows, Step
from qdiff.errors import QdiffError
from qdiff.graph import ExpertMatMul, Input
from qdiff.graph.buffers import share_buffers
from qdiff.graph.operation import KeysAndValues
from qdiff.numerics import exact
from qdiff.numerics.sampling import Draw

# Up to here, attention has too few queries to fill a GPU without its tiles: tokens, or sequences
# of one token each.
SPLIT_TOKENS, SPLIT_SEQUENCES = 4, 32
# A step goes to the queue in pieces: the GPU works while the next is recorded, and no submission
# holds it for so long that the system resets it. Recording a step ahead is no option, since wgpu
# never frees a command buffer that goes unsubmitted, nor the weights that it binds.
FIRST_LAUNCHES, MOST_LAUNCHES = 24, 128  # Each piece is twice as long as the one before.
FAULT_BYTES = 4

Dispatch = tuple[Kernel, Any, Grid, Launch]  # The second is its bind group.
# Buffers by their size and number. Programs run one at a time, so those of a back end share them.
Workspace = MutableMapping[tuple[int, int], Buffer]


class WebGpuProgram:
    def __init__(
        self, device: Device, planner: Planner, workspace: Workspace, sampler: HostSampler
    ) -> None:
        self._sampler = sampler
        self._device, self._graph, self._workspace = device, planner.graph, workspace
        self._launches = list(launches(planner))
        nodes = self._graph.nodes
        self._inputs = [planner.value(node.name) for node in nodes if isinstance(node.op, Input)]
        self._outputs = [planner.value(name) for name in dict.fromkeys(self._graph.outputs)]
        used = [[x for x in a.buffers.values() if isinstance(x, Value)] for a in self._launches]
        kept = [*self._inputs, *self._outputs]
        self._homes = share_buffers(used, lambda x: (x.rows, x.row_bytes), kept)
        self._most = {rows: self._most_rows(rows) for rows in ("tokens", "wanted", "parts")}

        self._room: dict[Rows, int] = {"tokens": 0, "wanted": 0, "parts": 0}
        self._buffers: dict[Value, Buffer] = {}
        self._groups: dict[tuple[Launch, Kernel], Any] = {}
        self._recent: tuple[object, list[Dispatch]] = None, []
        self._now = device.buffer(32, "UNIFORM|COPY_DST")
        self._tables = device.buffer(4096)
        self._fault = device.buffer(FAULT_BYTES)
        self._results: Buffer = None

    def run(self, inputs: Mapping[str, Floats], segments: Sequence[Segment]) -> dict[str, Floats]:
        wanted, tokens = sum(s.wanted for s in segments), sum(s.tokens for s in segments)
        outputs = {
            x.name: np.empty((wanted if x.rows == "wanted" else tokens, self._width(x)), np.float32)
            for x in self._outputs
        }
        self._fill(outputs, inputs, segments)
        return outputs

    def draw(
        self,
        inputs: Mapping[str, Floats],
        segments: Sequence[Segment],
        draws: Sequence[Draw],
        hashed: bool,
    ) -> Drawn:
        logits = self._sampler.room(len(draws), self._graph.named["logits"].width)
        self._fill({"logits": logits}, inputs, segments)
        return self._sampler.draw(logits, draws, hashed)

    def _width(self, value: Value) -> int:
        return self._graph.named[value.name].width

    def _fill(
        self, outputs: dict[str, Floats], inputs: Mapping[str, Floats], segments: Sequence[Segment]
    ) -> None:
        row = 0
        for step in self._steps(segments):
            self._start(step, {x.name: inputs[x.name][row:][: step.tokens] for x in self._inputs})
            outputs = self._read(step, outputs)
            row += step.tokens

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

    def _start(self, step: Step, inputs: Mapping[str, Floats]) -> None:
        queue, (now, tables) = self._device.queue, step.tables()
        self._reserve(step)
        if tables.nbytes > self._tables.size:
            with self._device.allocating(2 * tables.nbytes, "a step's tables", "Use fewer tokens."):
                self._tables = self._device.buffer(2 * tables.nbytes)
            self._groups, self._recent = {}, (None, [])
        queue.write_buffer(self._now, 0, now)
        queue.write_buffer(self._tables, 0, tables)
        for value in self._inputs:
            x = inputs[value.name]
            if padding := pitch(x.shape[1]) - x.shape[1]:
                x = np.pad(x, ((0, 0), (0, padding)))
            queue.write_buffer(self._buffers[value], 0, x)

        self._submit(step, cache.pool if (cache := step.segments[0].cache) else None)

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
        self._buffers, self._groups, self._recent, self._results = {}, {}, (None, []), None
        sizes = {home: room[home.rows] * home.row_bytes for home in self._homes.values()}
        results = FAULT_BYTES + sum(room[x.rows] * x.row_bytes for x in self._outputs)
        total, cure = results + sum(sizes.values()), "Use a smaller model or context (-c)."
        with self._device.allocating(total, "a step's activations", cure):
            buffers, counts = {}, Counter[int]()
            for home, size in sizes.items():
                counts[size] += 1
                key = size, counts[size]
                buffers[home] = self._workspace.get(key) or self._device.buffer(size)
                self._workspace[key] = buffers[home]
            self._results = self._device.buffer(results, "MAP_READ|COPY_DST")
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

    def _submit(self, step: Step, pool: Pool | None) -> None:
        dispatches, first, count = self._dispatches(step), 0, FIRST_LAUNCHES
        while first <= len(dispatches):
            encoder = self._device.gpu.create_command_encoder()
            if first == 0:
                encoder.clear_buffer(self._fault)
            _encode(encoder.begin_compute_pass(), dispatches[first : first + count], pool)
            if first + count > len(dispatches):
                encoder.copy_buffer_to_buffer(self._fault, 0, self._results, 0, FAULT_BYTES)
                for value, offset, size in self._spans(step):
                    if size:
                        source = self._buffers[value]
                        encoder.copy_buffer_to_buffer(source, 0, self._results, offset, size)
            self._device.queue.submit([encoder.finish()])
            first, count = first + count, min(2 * count, MOST_LAUNCHES)

    def _spans(self, step: Step) -> Iterator[tuple[Value, int, int]]:
        """Where each output lies in the buffer of results."""
        offset = FAULT_BYTES
        for value in self._outputs:
            size = step.count(value.rows) * value.row_bytes
            yield value, offset, size
            offset += size

    def _read(self, step: Step, outputs: Mapping[str, Floats]) -> dict[str, Floats]:
        """Into the first rows of `outputs`. It returns the rows that are left."""
        results, left = self._results, {}
        self._room, room = dict.fromkeys(self._room, 0), self._room  # In case the wait is cut off.
        try:
            results.map_sync("READ_NOSYNC")
        except RuntimeError as error:
            raise QdiffError(
                f"{self._device.description} stopped answering. Run on the CPU, or try again."
            ) from error
        memory = np.frombuffer(results.read_mapped(copy=False), np.float32)
        faulted = bool(memory[:1].view(np.uint32)[0])
        for value, offset, size in self._spans(step):
            rows = memory[offset // 4 : (offset + size) // 4].reshape(-1, value.row_bytes // 4)
            outputs[value.name][: len(rows)] = rows[:, : self._width(value)]
            left[value.name] = outputs[value.name][len(rows) :]
        del memory, rows  # The mapping cannot end while arrays view it.
        results.unmap()
        self._room = room
        if faulted:
            raise QdiffError(exact.NOT_FINITE)
        return left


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
