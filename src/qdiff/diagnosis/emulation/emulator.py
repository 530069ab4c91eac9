"""Runs changed passes: natively, but for the operations that a pass computes in NumPy."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import groupby
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from qdiff.arrays import Array, Floats
from qdiff.backends import open_backend
from qdiff.backends.interface import Cache, Program, Segment
from qdiff.diagnosis.emulation.forward import Change, Forward
from qdiff.engine.runner import Feed, Runner
from qdiff.families.forward import angle_inputs
from qdiff.files.formats import Groups
from qdiff.files.model_file import ModelFile
from qdiff.files.tensor import Tensor
from qdiff.graph import Attention, Graph, Input, Node, Quantize, Route
from qdiff.numerics import exact
from qdiff.numerics.presets import LLAMA_CPP, NUMERICS
from qdiff.numerics.rotation import Rotation
from qdiff.numerics.rules import Numerics
from qdiff.numerics.setup import Setup
from qdiff.text.tokenizer import Tokenizer

F32_NUMERICS = NUMERICS["f32"]
REFERENCE = NUMERICS["reference"]

Call = tuple[int, int]  # The tokens of one of an engine's calls, and how many got logits.
UNPACKED = 200_000_000  # The most weights that are kept a second time, at a byte each.
# Passes that differ in their angles, or in what they compute in NumPy, share programs. Compiling is
# most of a small model's pass over a few tokens. So many are kept, whole and in parts,
# for up to so many tokens.
PROGRAMS, FEW_TOKENS = (2, 64), 32
_WHOLE_GRAPHS: WeakKeyDictionary[Graph, Graph] = WeakKeyDictionary()


@dataclass(frozen=True)
class Past:
    """The right keys and values of the first tokens, for passes that change only later ones."""

    tokens: int
    cache: Cache
    memory: Mapping[Any, Floats]  # The same, for attention in NumPy.


class Emulator:
    """One model under any numerics. All of them share one copy of the weights."""

    def __init__(
        self, file: ModelFile, threads: int | None = None, as_llama_cpp: bool = False
    ) -> None:
        self.file, self._emulates = file, LLAMA_CPP if as_llama_cpp else None
        self._backend = open_backend(Setup(F32_NUMERICS), threads)
        self._runners: dict[Numerics, Runner] = {}
        self._programs = [lru_cache(count)(self._program) for count in PROGRAMS]
        self.architecture = self.runner(F32_NUMERICS).architecture
        self.graph = self.runner(F32_NUMERICS).graph()
        self.routers = [node.name for node in self.graph.nodes if isinstance(node.op, Route)]
        self._groups: dict[Tensor, Iterable[Groups]] = {}
        self.is_small = sum(x.rows * x.columns for x in self.graph.matrices) < UNPACKED
        self._rotations = {name: r for r, name in angle_inputs(self.architecture).items()}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.file)

    def runner(self, numerics: Numerics) -> Runner:
        if numerics not in self._runners:
            # A preset would bring its engine's dialect, and all must share one.
            setup = Setup(replace(numerics, emulates=self._emulates))
            backend = open_backend(setup) if numerics == REFERENCE else self._backend
            self._runners[numerics] = Runner(self.file, setup, backend)
        return self._runners[numerics]

    def logits(self, numerics: Numerics, tokens: Sequence[int], first: int) -> Iterator[Floats]:
        """The whole vocabulary's logits from position `first` on, a few rows at a time."""
        runner = self.runner(numerics)
        feed = Feed(runner.new_cache(len(tokens)), 0, tokens, len(tokens) - first)
        return (values["logits"] for _, values in runner.call([feed]))

    def graphs(self, numerics: Numerics, calls: Sequence[Call]) -> tuple[tuple[Graph, int], ...]:
        """The graph and the tokens of each run of calls that round alike."""
        runner = self.runner(numerics)
        alike = groupby(calls, lambda call: runner.graph(call[0], max(call[1], 1)))
        return tuple((graph, sum(tokens for tokens, _ in group)) for graph, group in alike)

    def groups(self, matrix: Tensor) -> Iterable[Groups]:
        """A matrix's codes and scales, slab by slab. A small model's are kept."""
        slabs = (matrix.format.unpack(rows) for _, rows in matrix.slabs())
        if matrix not in self._groups and self.is_small:
            self._groups[matrix] = list(map(_by_columns, slabs))
        return self._groups.get(matrix, slabs)

    def past(self, tokens: Sequence[int], count: int) -> Past:
        """The first `count` of `tokens` in float32, with room for the rest."""
        read = {
            (node.op.layer, part): name
            for node in self.graph.nodes
            if isinstance(node.op, Attention)
            for part, name in zip("kv", node.inputs[1:], strict=True)
        }
        last = [node.name for node in self.graph.nodes if isinstance(node.op, Attention)][-1:]
        empty = Past(0, self.runner(F32_NUMERICS).new_cache(len(tokens)), {})

        def watch(forward: Forward) -> Forward:
            return forward.forced([*dict.fromkeys(read.values()), *last], ())

        values = self.run(F32_NUMERICS, [(count, count)], watch, tokens[:count], past=empty)
        return Past(count, empty.cache, {key: values[name] for key, name in read.items()})

    def run(
        self,
        numerics: Numerics,
        calls: Sequence[Call],
        change: Change,
        tokens: Sequence[int],
        inputs: Mapping[str, Floats] | None = None,
        past: Past | None = None,
    ) -> dict[str, Floats]:
        """The changed pass's outputs for each token after `past`. `inputs` have a row for all."""
        runner, start = self.runner(numerics), past.tokens if past else 0
        graphs = self.graphs(numerics, calls)
        forwards = list(_forwards(graphs, calls[0][0], change, start, len(tokens)))
        extra = len(forwards[0][0].prefix)
        tokens = [*forwards[0][0].prefix, *tokens]

        cache = past.cache if past else runner.new_cache(len(tokens))
        memory, steps = dict(past.memory if past else {}), []
        is_brief = self.is_small and len(tokens) - start <= FEW_TOKENS and numerics != REFERENCE
        for forward, end in forwards:
            kept = partial(self._kept, bool(forward.functions))
            compiler = kept if is_brief else runner.backend.compile
            stages, end = list(_stages(forward, compiler)), end + extra
            while start < end:
                size = min(end - start, runner.backend.step_tokens)
                feed = Feed(cache, start, tokens[start : start + size], size)
                values = self._inputs(runner, forward, feed, inputs or {})
                for stage, names in stages:
                    if isinstance(stage, Node):
                        segment = Segment(memory, start, size, size)
                        with np.errstate(all="ignore"):
                            y = forward.functions[stage.name](segment, *map(values.get, names))
                        values[stage.name] = np.ascontiguousarray(y, runner.dtype)
                    else:
                        read = {name: values[name] for name in names}
                        values |= stage.run(read, [Segment(cache, start, size, size)])
                steps.append({name: values[name] for name in forward.graph.outputs})
                start += size
        return {name: np.vstack([step[name] for step in steps])[extra:] for name in steps[0]}

    def _kept(self, in_parts: bool, graph: Graph) -> Program:
        """Graphs compare by identity, and each pass makes its own."""
        return self._programs[in_parts](graph.nodes, graph.outputs, graph.arithmetic, graph.version)

    def _program(self, *fields: Any) -> Program:
        return self._backend.compile(Graph(*fields))

    def _inputs(
        self, runner: Runner, forward: Forward, feed: Feed, given: Mapping[str, Floats]
    ) -> dict[str, Floats]:
        values, count = {}, len(feed.ids)
        for node in forward.graph.nodes:
            if isinstance(node.op, Input):
                source = forward.origin(node.name)
                if node.name in given:
                    x = given[node.name][feed.start : feed.start + count]
                elif source in self._rotations:
                    angles = forward.angles.get(node.name, Rotation.angles)
                    x = angles(self._rotations[source], feed.start, count)
                else:
                    x = runner.inputs([feed])[source]
                x = np.ascontiguousarray(x, runner.dtype)
                values[node.name] = exact.flush(x) if runner.setup.is_exact else x
        return values


def _by_columns(groups: Groups) -> Groups:
    """The same, with each column in one piece. NumPy is slow along runs as short as a group."""

    def laid(x: Array) -> Array:
        return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 0, -1)), -1, 0)

    minimums = None if groups.minimums is None else laid(groups.minimums)
    return Groups(laid(groups.codes), laid(groups.scales), minimums)


def has_integers(graph: Graph) -> bool:
    """Whether it rounds activations to blocks of integers."""
    return any(isinstance(node.op, Quantize) for node in graph.nodes)


def _forwards(
    graphs: Sequence[tuple[Graph, int]], first_call: int, change: Change, start: int, tokens: int
) -> Iterator[tuple[Forward, int]]:
    """Each changed pass and the position where it ends. The tokens may stop before the calls do."""
    end = 0
    for graph, count in graphs:
        end = min(end + count, tokens)
        while start < end:
            forward = change(Forward(_for_all_tokens(graph), start, first_call))
            start = min(forward.until or end, end)
            yield forward, start


def _for_all_tokens(graph: Graph) -> Graph:
    if graph not in _WHOLE_GRAPHS:
        _WHOLE_GRAPHS[graph] = Forward(graph).for_all_tokens().graph
    return _WHOLE_GRAPHS[graph]


def _stages(
    forward: Forward, compiler: Callable[[Graph], Program]
) -> Iterator[tuple[Program | Node, Sequence[str]]]:
    """The pass as programs and NumPy nodes, in order, each with the names that it reads."""
    graph = forward.graph
    # Blocks of integers cannot leave a program, so each program that reads them makes them anew.
    blocks = {node.name: node for node in graph.nodes if isinstance(node.op, Quantize)}
    last_use = dict(graph.last_use)
    for name, node in blocks.items():
        last_use[node.inputs[0]] = max(last_use[node.inputs[0]], last_use[name])
    order = {node.name: index for index, node in enumerate(graph.nodes)}
    working = [(i, n) for i, n in enumerate(graph.nodes) if not isinstance(n.op, Input | Quantize)]
    for in_numpy, group in groupby(working, lambda item: item[1].name in forward.functions):
        indices, own = zip(*group, strict=True)
        if in_numpy:
            yield from ((node, node.inputs) for node in own)
            continue
        made = {x for node in own for x in (node.name, *(y for y in node.inputs if y in blocks))}
        nodes = [graph.named[name] for name in sorted(made, key=order.__getitem__)]
        read = list(dict.fromkeys(x for node in nodes for x in node.inputs if x not in made))
        inputs = [replace(graph.named[name], op=Input(), inputs=()) for name in read]
        kept = tuple(node.name for node in own if last_use[node.name] > indices[-1])
        yield compiler(replace(graph, nodes=(*inputs, *nodes), outputs=kept)), read
