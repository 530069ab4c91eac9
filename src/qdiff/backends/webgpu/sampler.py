"""Chooses tokens and hashes logits where they are computed, so that they need not leave the GPU."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qdiff.arrays import Floats
from qdiff.backends.drawing import DRAW, Drawn, draw_on_host, packed, split_hashes
from qdiff.backends.interface import Segment
from qdiff.backends.webgpu.device import Device
from qdiff.backends.webgpu.layout import ceil_div
from qdiff.backends.webgpu.plan import Launch, Planner, Value
from qdiff.backends.webgpu.program import Dispatch, WebGpuProgram, Workspace
from qdiff.backends.webgpu.results import Results
from qdiff.backends.webgpu.step import Step
from qdiff.graph import Graph
from qdiff.numerics.digest import STEP_HASH_BYTES
from qdiff.numerics.sampling import Draw

SLICE, BINS = 4096, 1024  # Of sample.wgsl.
CHUNK, CHAIN_BYTES = 256, 32  # Of hash.wgsl.
DRAWS = Value("logits~draws", "wanted", DRAW.size)
WORKS = Value("logits~works", "wanted", 16 + 20 * BINS)
TOKENS = Value("logits~tokens", "wanted", 4)
HASHES = Value("logits~hashes", "wanted", STEP_HASH_BYTES)


def can_draw(graph: Graph) -> bool:
    is_output = "logits" in graph.outputs and "logits" in graph.narrow
    return is_output and graph.named["logits"].width <= SLICE * BINS


@dataclass(frozen=True)
class WebGpuFlight:
    results: Results
    hashed: bool

    def tokens(self) -> list[int]:
        tokens: list[int] = self.results.wait()[0].view(np.int32)[:, 0].tolist()
        return tokens

    def hashes(self) -> list[bytes] | None:
        return split_hashes(self.results.wait()[1].tobytes()) if self.hashed else None


class DrawingProgram(WebGpuProgram):
    """It can draw from each row of "logits", which then stay on the GPU."""

    def __init__(self, device: Device, planner: Planner, workspace: Workspace) -> None:
        self._logits, vocabulary = planner.value("logits"), planner.graph.named["logits"].width
        shape = {"vocabulary": vocabulary, "vectors": self._logits.row_bytes // 16}
        chains = Value("logits~chains", "wanted", CHAIN_BYTES * ceil_div(vocabulary, CHUNK))
        own = {"draws": DRAWS, "works": WORKS, "tokens": TOKENS, "hashes": HASHES, "chains": chains}
        super().__init__(device, planner, workspace, list(own.values()))

        def launch(stage: str) -> Launch:
            groups = 1 if stage in ("cut", "pick", "hash") else ceil_div(vocabulary, SLICE)
            return Launch(
                "hash" if stage == "hash" else "sample",
                lambda step: ({"stage": stage}, (groups, step.wanted, 1)),
                shape,
                {"logits": planner.value("logits"), **own},
                "wanted",
            )

        self._stages = {x: launch(x) for x in ("survey", "tally", "cut", "hash", "weigh", "pick")}

    def draw(
        self,
        inputs: Mapping[str, Floats],
        segments: Sequence[Segment],
        draws: Sequence[Draw],
        hashed: bool,
    ) -> Drawn:
        if flight := self.start(inputs, segments, draws, hashed, None):
            return Drawn(flight.tokens(), flight.hashes(), self._fetch)
        return draw_on_host(self.run(inputs, segments)["logits"], draws, hashed)

    def start(
        self,
        inputs: Mapping[str, Floats],
        segments: Sequence[Segment],
        draws: Sequence[Draw],
        hashed: bool,
        late: Callable[[], Mapping[str, Floats] | None] | None,
    ) -> WebGpuFlight | None:
        """It does not start a step that the device's limits would cut up."""
        step, *more = self._steps(segments)
        if more:
            return None
        self._prepare(step)
        self._write(inputs)
        self._device.queue.write_buffer(self._buffers[DRAWS], 0, packed(draws))
        results = self._results([self._span(x, range(step.wanted)) for x in (TOKENS, HASHES)])
        dispatches = self._dispatches(step) + self._drawing(step, draws, hashed)
        pieces = self._pieces(step, dispatches, results, [self._buffers[WORKS]])
        if late is None:
            self._submit(pieces)
            return WebGpuFlight(results, hashed)

        recorded: list[Any] = []
        try:
            recorded += pieces  # While the GPU works on the step before.
            self._write(late() or {})
        finally:
            self._submit(recorded)  # Even if it is of no use.
        return WebGpuFlight(results, hashed)

    def _drawing(self, step: Step, draws: Sequence[Draw], hashed: bool) -> list[Dispatch]:
        """The hash needs nothing from the stage before it, so the two run side by side."""
        filters = any(draw.top_k or draw.top_p < 1 for draw in draws)
        stages = "survey", *["tally", "cut"] * filters, *["hash"] * hashed, "weigh", "pick"
        launches = [self._stages[stage] for stage in stages]
        return [self._dispatch(launch, *launch.configure(step)) for launch in launches]

    def _fetch(self, row: int) -> Floats:
        results = self._results([self._span(self._logits, range(row, row + 1))])
        results.record(encoder := self._device.gpu.create_command_encoder())
        self._submit([encoder.finish()])
        return results.wait()[0][0]
