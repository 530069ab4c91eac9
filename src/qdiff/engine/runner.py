"""Runs the forward pass on a back end: picks the graph, makes its inputs, cuts calls into steps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from qdiff.arrays import Floats
from qdiff.backends import probe_operations
from qdiff.backends.drawing import Drawn, Flight, draw_on_host
from qdiff.backends.interface import (
    Backend,
    Cache,
    PackedRows,
    Program,
    Segment,
    cut_into_steps,
    new_cache,
)
from qdiff.errors import QdiffError
from qdiff.families.architecture import read_architecture
from qdiff.families.forward import ForwardPass, angle_inputs, embedding_inputs
from qdiff.files.model_file import ModelFile
from qdiff.graph import ExpertMatMul, Graph, MatMul
from qdiff.graph.builder import matmul_plan
from qdiff.host import default_floats
from qdiff.numerics import exact
from qdiff.numerics.sampling import Draw
from qdiff.numerics.setup import Setup

STEP_LOGITS = 1 << 24  # The most logits that one step returns.
UNLOCKED = nullcontext()
RESIDENT_EMBEDDINGS = 64  # Rows looked up before the table's pages are released.


@dataclass(frozen=True)
class Feed:
    """Tokens for one sequence, from position `start`, wanting the logits of the last `wanted`."""

    cache: Cache
    start: int
    ids: Sequence[int]
    wanted: int


class Runner:
    def __init__(self, file: ModelFile, setup: Setup, backend: Backend) -> None:
        self.file, self.setup, self.backend = file, setup, backend
        with default_floats():
            self.architecture = read_architecture(file, setup.numerics)
        self.dtype = np.float64 if setup.numerics.arithmetic == "float64" else np.float32
        self._angles = angle_inputs(self.architecture)
        self._tables = embedding_inputs(self.architecture)
        self._looked_up = 0
        self._samples = {t.format: t for t in file.tensors.values() if len(t.shape) > 1}.values()
        self._by_rules: dict[object, Graph] = {}
        self._by_counts: dict[tuple[int, int], Graph] = {}
        self._programs: dict[tuple[Graph, tuple[str, ...]], Program] = {}

    def graph(self, tokens: int = 1, wanted: int = 1) -> Graph:
        """The graph for a call. Calls that round alike share one."""
        if (tokens, wanted) not in self._by_counts:
            rules = tuple(
                matmul_plan(tensor, self.setup, count)[1]
                for tensor in self._samples
                for count in (tokens, wanted)
            )
            if rules not in self._by_rules:
                forward = ForwardPass(self.file, self.architecture, self.setup, tokens, wanted)
                with default_floats():
                    self._by_rules[rules] = forward.build()
            self._by_counts[tokens, wanted] = self._by_rules[rules]
        return self._by_counts[tokens, wanted]

    def program(self, graph: Graph, taps: tuple[str, ...] = ()) -> Program:
        if (graph, taps) not in self._programs:
            part = graph.part(("logits", *taps)) if taps else graph
            with default_floats():
                probe_operations(self.setup, self.backend, part)
                self._programs[graph, taps] = self.backend.compile(part)
        return self._programs[graph, taps]

    def new_cache(self, capacity: int) -> Cache:
        """For one sequence that runs outside any model's pool."""
        return new_cache(self.backend, self.graph(), capacity)

    def step_bytes(self) -> int:
        """Of the weights that one token's step reads."""
        nodes = self.graph().nodes
        dense = sum(node.op.weights.bytes for node in nodes if isinstance(node.op, MatMul))
        return dense + sum(
            op.product.weights.bytes // op.experts * (node.width // op.rows)
            for node in nodes
            if isinstance(op := node.op, ExpertMatMul)
        )

    def inputs(self, feeds: Sequence[Feed], packed: bool = False) -> dict[str, Any]:
        """The graph's inputs for one step. They are made here so that no back end has to."""
        inputs = self._embeddings([token for feed in feeds for token in feed.ids], packed)
        for rotation, name in self._angles.items():
            angles = [rotation.angles(feed.start, len(feed.ids)) for feed in feeds]
            inputs[name] = self._flush(np.concatenate(angles, dtype=self.dtype))
        return inputs

    def _embeddings(self, ids: list[int], packed: bool) -> dict[str, Any]:
        self._looked_up += len(ids)
        inputs: dict[str, Any] = {}
        for name, (tensor, scale) in self._tables.items():
            table = self.file.tensors[tensor]
            rows = table.data[ids]
            # A GPU's host holds no other weights, and mapping pages again would slow its steps.
            if self._looked_up >= RESIDENT_EMBEDDINGS and not packed:
                table.release(table.data)
            if packed and name == "embed":
                # Decoding a prompt's rows in NumPy can take as long as a GPU's whole step.
                inputs[name] = PackedRows(table.format, rows, scale)
            else:
                embedded = self._flush(table.format.decode(rows).astype(self.dtype, copy=False))
                inputs[name] = embedded if scale == 1 else self._flush(embedded * scale)
        if self._looked_up >= RESIDENT_EMBEDDINGS:
            self._looked_up = 0
        return inputs

    def _flush(self, x: Floats) -> Floats:
        return exact.flush(x) if self.setup.is_exact else x

    def call(
        self,
        feeds: Sequence[Feed],
        taps: tuple[str, ...] = (),
        lock: AbstractContextManager[None] = UNLOCKED,
    ) -> Iterator[tuple[int, dict[str, Floats]]]:
        """One call of the engine. Yields a feed's index and its next rows of logits and taps.

        Only the wanted tokens' logits come back. With taps, every token must be wanted.
        Each step holds `lock`.
        """
        tokens, wanted = sum(len(feed.ids) for feed in feeds), sum(feed.wanted for feed in feeds)
        for step in self._steps(feeds, self._most_rows):
            parts = list(step.values())
            segments = [Segment(p.cache, p.start, len(p.ids), p.wanted) for p in parts]
            with lock, default_floats():
                program = self.program(self.graph(tokens, max(wanted, 1)), taps)
                values = program.run(self.inputs(parts, self.backend.unpacks_inputs), segments)
            if self.setup.is_exact and not np.isfinite(values["logits"]).all():
                raise QdiffError(exact.NOT_FINITE)
            row = 0
            for index, part in step.items():
                if part.wanted:
                    yield index, {name: x[row : row + part.wanted] for name, x in values.items()}
                    row += part.wanted

    def draw(self, feeds: Sequence[Feed], draws: Sequence[Draw], hashed: bool) -> Iterator[Drawn]:
        """As `call`, but draws a token from each wanted row. Hold the lock and `default_floats`."""
        backend, done = self.backend, 0
        program = self.program(self.graph(sum(len(f.ids) for f in feeds), max(len(draws), 1)))
        on_device = getattr(program, "draw", None)
        for step in self._steps(feeds, backend.step_tokens if on_device else self._most_rows):
            parts = list(step.values())
            segments = [Segment(p.cache, p.start, len(p.ids), p.wanted) for p in parts]
            own = draws[done : (done := done + sum(part.wanted for part in parts))]
            inputs = self.inputs(parts, backend.unpacks_inputs)
            if on_device and own:
                yield on_device(inputs, segments, own, hashed)
            else:
                logits = program.run(inputs, segments)["logits"]
                pool = getattr(backend, "machine", None), getattr(backend, "threads", 1)
                yield draw_on_host(logits, own, hashed, *pool)

    @cached_property
    def can_start(self) -> bool:
        return self.setup.is_exact and hasattr(self.program(self.graph()), "start")

    def start(
        self,
        feeds: Sequence[Feed],
        draws: Sequence[Draw],
        hashed: bool,
        ids: Callable[[], list[int] | None] | None = None,
    ) -> Flight | None:
        """As `draw`, for feeds that fit one step, but without waiting for it.

        `ids` is called when all else is ready. It gives the feeds' true ids, or None if the step
        is of no use. Then it may not start.
        """
        packed = self.backend.unpacks_inputs
        segments = [Segment(f.cache, f.start, len(f.ids), f.wanted) for f in feeds]
        program: Any = self.program(self.graph())

        def late() -> dict[str, Any] | None:
            return self._embeddings(found, packed) if ids and (found := ids()) else None

        return program.start(self.inputs(feeds, packed), segments, draws, hashed, ids and late)

    @property
    def _most_rows(self) -> int:
        return max(1, STEP_LOGITS // self.architecture.vocabulary)

    def _steps(self, feeds: Sequence[Feed], most_rows: int) -> Iterator[dict[int, Feed]]:
        """Cut feeds, by their index, into steps that the back end and the memory can hold."""
        runs = [(len(feed.ids), feed.wanted) for feed in feeds]
        if sum(count for count, _ in runs) <= min(self.backend.step_tokens, most_rows):
            yield dict(enumerate(feeds))
            return
        for parts in cut_into_steps(runs, self.backend.step_tokens, most_rows):
            yield {
                i: Feed(feeds[i].cache, feeds[i].start + at, feeds[i].ids[at : at + count], wanted)
                for i, at, count, wanted in parts
            }
