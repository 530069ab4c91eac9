"""Runs part of a model on a GPU and the rest on the CPU, as llama.cpp's -ngl and --cpu-moe do.

Under `exact` every device gives every value the same bits, so no split can change one.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qdiff.arrays import Floats
from qdiff.backends.cpu import CpuBackend
from qdiff.backends.drawing import Drawn
from qdiff.backends.interface import Backend, Blocks, Cache, Pool, Segment
from qdiff.graph import Graph, Node
from qdiff.graph.stages import cut_into_stages
from qdiff.numerics.sampling import Draw

LAYER = re.compile(r"blk\.(\d+)\.")
# By name, since latent attention has products by expert too, which stay with their layer.
EXPERTS = re.compile(r"blk\.\d+\.ffn_\w+_exps")


@dataclass(frozen=True)
class Split:
    gpu_layers: int | None = None  # The last so many, of which the output is one. None is all.
    cpu_moe: bool = False  # Whether the experts that a router chooses stay on the CPU.

    def on_gpu(self, graph: Graph) -> set[str]:
        """The names of the nodes that run there."""
        layers = layers_of(graph)
        first = 0 if self.gpu_layers is None else max(layers.values()) + 1 - self.gpu_layers
        names = (name for name, layer in layers.items() if layer >= first)
        return {name for name in names if not (self.cpu_moe and EXPERTS.match(name))}

    def part(self, graph: Graph, on_gpu: bool = True) -> Graph:
        """One device's nodes, to tell its weights and its cache by. It cannot be run."""
        names = self.on_gpu(graph)
        return replace(graph, nodes=tuple(x for x in graph.nodes if (x.name in names) == on_gpu))

    def __str__(self) -> str:
        flags = [] if self.gpu_layers is None else [f"-ngl {self.gpu_layers}"]
        return " ".join(flags + ["--cpu-moe"] * self.cpu_moe)


def layers_of(graph: Graph) -> dict[str, int]:
    """For each node that computes. The output's layer comes after the last block."""
    layers, block, is_output = {}, 0, False
    for node in graph.nodes:
        if found := LAYER.match(node.name):
            block = max(block, int(found[1]))  # A value may be named after an earlier block's.
        is_output |= node.name.startswith("output")
        if node.inputs:
            layers[node.name] = block + is_output
    return layers


class SplitBackend:
    unpacks_inputs = False

    def __init__(self, cpu: CpuBackend, gpu: Backend, split: Split) -> None:
        self.cpu, self.gpu, self.split = cpu, gpu, split
        self.description = f"{gpu.description} with {split}, and {cpu.description}"
        self.step_tokens = min(cpu.step_tokens, gpu.step_tokens)
        self.machine, self.threads, self.isa = cpu.machine, cpu.threads, cpu.isa

    def has_kernel(self, graph: Graph, node: Node) -> bool:
        return (self.gpu if node.name in self.split.on_gpu(graph) else self.cpu).has_kernel(
            graph, node
        )

    def compile(self, graph: Graph) -> "SplitProgram":
        return SplitProgram(self, graph)

    def new_pool(self, graph: Graph) -> Pool:
        """Each device keeps its own layers' share of every block."""
        graphs = self.split.part(graph, on_gpu=False), self.split.part(graph)
        cpu, gpu = self.cpu.new_pool(graphs[0]), self.gpu.new_pool(graphs[1])
        pages = _SplitBlocks((cpu.pages, gpu.pages), [bool(x.page_bytes) for x in graphs])
        states = _SplitBlocks((cpu.states, gpu.states), [bool(x.state_bytes) for x in graphs])
        return _SplitPool(pages, states, (cpu, gpu))


@dataclass(frozen=True, eq=False)
class _SplitPool(Pool):
    parts: tuple[Pool, Pool]  # The CPU's, and the GPU's.


@dataclass(frozen=True)
class _SplitBlocks:
    parts: Sequence[Blocks]
    hold_bytes: Sequence[bool]

    def most(self) -> int:
        return min(blocks.most() for blocks in self.parts)

    def reserve(self, count: int) -> None:
        for blocks in self.parts:
            blocks.reserve(count)

    def copy(self, source: int, target: int) -> None:
        for blocks, holds_bytes in zip(self.parts, self.hold_bytes, strict=True):
            if holds_bytes:
                blocks.copy(source, target)


class SplitProgram:
    def __init__(self, backend: SplitBackend, graph: Graph) -> None:
        self._graph, on_gpu = graph, backend.split.on_gpu(graph)
        self._stages = cut_into_stages(graph, lambda node: node.name in on_gpu)
        # The GPU's come first, so that too little memory there shows before the CPU has loaded.
        on_device = {x.graph: backend.gpu.compile(x.graph) for x in self._stages if x.place}
        self._programs: list[Any] = [
            on_device.get(x.graph) or backend.cpu.compile(x.graph) for x in self._stages
        ]
        if hasattr(self._programs[-1], "draw"):
            self.draw = self._draw

    def run(self, inputs: Mapping[str, Floats], segments: Sequence[Segment]) -> dict[str, Floats]:
        values = self._run(len(self._stages), inputs, segments)
        return {name: values[name] for name in self._graph.outputs}

    def _draw(
        self,
        inputs: Mapping[str, Floats],
        segments: Sequence[Segment],
        draws: Sequence[Draw],
        hashed: bool,
    ) -> Drawn:
        values = self._run(len(self._stages) - 1, inputs, segments)
        drawn: Drawn = self._programs[-1].draw(*self._given(-1, values, segments), draws, hashed)
        return drawn

    def _run(
        self, stages: int, values: Mapping[str, Floats], segments: Sequence[Segment]
    ) -> Mapping[str, Floats]:
        for index in range(stages):
            values = {**values, **self._programs[index].run(*self._given(index, values, segments))}
            values = {name: x for name, x in values.items() if name in self._stages[index].kept}
        return values

    def _given(
        self, index: int, values: Mapping[str, Floats], segments: Sequence[Segment]
    ) -> tuple[dict[str, Floats], list[Segment]]:
        """A stage's inputs, and the segments with its own device's cache."""
        stage = self._stages[index]
        inputs = {
            name: values[source] if name == source else _widened(values[source], segments)
            for name, source in stage.sources.items()
        }
        pool = segments[0].cache.pool.parts[stage.place]
        return inputs, [
            Segment(Cache(pool, s.cache.pages, s.cache.state), s.start, s.tokens, s.wanted)
            for s in segments
        ]


def _widened(wanted: Floats, segments: Sequence[Segment]) -> Floats:
    """The wanted tokens' rows, in their places among all tokens."""
    if all(s.wanted == s.tokens for s in segments):
        return wanted
    is_wanted = np.concatenate([np.arange(s.tokens) >= s.tokens - s.wanted for s in segments])
    rows = np.zeros((len(is_wanted), wanted.shape[1]), wanted.dtype)
    rows[is_wanted] = wanted
    return rows
