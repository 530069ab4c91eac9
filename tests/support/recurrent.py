"""A tiny model with the simplest recurrent state: it adds up all the embeddings so far."""

from dataclasses import dataclass, replace

import numpy as np

from qdiff import graph as ops
from qdiff.backends.numpy import NumpyBackend, NumpyProgram
from qdiff.engine.model import Model
from qdiff.engine.runner import Runner
from qdiff.numerics.setup import Setup
from qdiff.sources import open_model


@dataclass(frozen=True)
class RunningSum(ops.Op):
    size: int

    @property
    def state(self):
        return ops.Recurrent(0, self.size)

    def width(self, *inputs):
        return self.size


class Program(NumpyProgram):
    def evaluate(self, node, segments, x, *others):
        if not isinstance(node.op, RunningSum):
            return super().evaluate(node, segments, x, *others)
        rows, sums = iter(x), []
        for segment in segments:
            state = segment.cache.pool.states.blocks[segment.cache.state]
            for position in range(segment.start, segment.start + segment.tokens):
                state["sum"] = next(rows) + (state["sum"] if position else 0)
                sums.append(state["sum"])
        return np.array(sums)


class Backend(NumpyBackend):
    def compile(self, graph):
        return Program(graph, self)


class RecurrentRunner(Runner):
    summed = None

    def graph(self, tokens=1, wanted=1):
        if self.summed is None:
            graph = super().graph()
            embed = graph.named["embed"]
            nodes = [embed, ops.Node("sums", RunningSum(embed.width), ("embed",), embed.width)]
            for node in graph.nodes:
                inputs = tuple("sums" if name == "embed" else name for name in node.inputs)
                nodes += [] if node is embed else [replace(node, inputs=inputs)]
            self.summed = replace(graph, nodes=tuple(nodes))
        return self.summed


def recurrent_model(path):
    return Model(RecurrentRunner(open_model(path), Setup.parse("exact"), Backend()))
