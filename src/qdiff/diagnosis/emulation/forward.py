"""A forward pass that can be changed: the form of every rounding and every bug."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from qdiff.arrays import Floats
from qdiff.backends.interface import Segment
from qdiff.graph import Graph, Input, Last, Node, Op
from qdiff.numerics.rotation import Rotation

Kind = TypeVar("Kind", bound=Op)
# An operation that no back end has. It takes the step, whose cache is a dict, and its inputs.
Function = Callable[..., Floats]
Angles = Callable[[Rotation, int, int], Floats]


@dataclass(frozen=True)
class Forward:
    graph: Graph
    angles: Angles = Rotation.angles
    functions: Mapping[str, Function] = field(default_factory=dict)  # In place of these nodes.
    prefix: tuple[int, ...] = ()  # Tokens that are fed first, and whose rows are dropped.
    cached: frozenset[str] = frozenset()  # The nodes that round keys and values for the cache.
    # The name in the model's own graph of each node that was renamed or copied.
    origins: Mapping[str, str] = field(default_factory=dict)

    def origin(self, name: str) -> str:
        return self.origins.get(name, name)

    def rewrite(self, rewrite: Callable[[Node], Collection[Node]]) -> "Forward":
        """Put any number of nodes in the place of each."""
        nodes = tuple(new for node in self.graph.nodes for new in rewrite(node))
        return replace(self, graph=replace(self.graph, nodes=nodes))

    def alter(self, kind: type[Kind], alter: Callable[[Kind], Op]) -> "Forward":
        """Change every operation of a kind."""
        return self.rewrite(
            lambda node: [replace(node, op=alter(node.op)) if isinstance(node.op, kind) else node]
        )

    def compute(
        self,
        kind: type[Kind],
        function: Function,
        where: Callable[[Kind], bool] = lambda op: True,
    ) -> "Forward":
        """Run operations of a kind as `function(op, segment, *inputs)`."""

        def bound(op: Op) -> Function:
            return lambda segment, *inputs: function(op, segment, *inputs)

        chosen = {
            node.name: bound(node.op)
            for node in self.graph.nodes
            if isinstance(node.op, kind) and where(node.op)
        }
        return replace(self, functions={**self.functions, **chosen})

    def rotate(self, alter: Callable[[Rotation], Rotation]) -> "Forward":
        return replace(self, angles=lambda rotation, *span: self.angles(alter(rotation), *span))

    def then(self, ops: Callable[[Node], Collection[Op]]) -> "Forward":
        """Pass each node's value through more operations. The last one takes its name."""
        origins = dict(self.origins)

        def chain(node: Node) -> list[Node]:
            nodes = [node]
            for count, op in enumerate(ops(node)):
                nodes[-1] = replace(nodes[-1], name=f"{node.name}~{len(self.graph.nodes)}.{count}")
                origins[nodes[-1].name] = self.origin(node.name)
                nodes.append(Node(node.name, op, (nodes[-1].name,), node.width))
            return nodes

        return replace(self.rewrite(chain), origins=origins)

    def for_all_tokens(self) -> "Forward":
        """Without the nodes that drop tokens, so that every value has a row for each."""
        sources = {n.name: n.inputs[0] for n in self.graph.nodes if isinstance(n.op, Last)}
        return self._reading(sources).rewrite(lambda node: [] if node.name in sources else [node])

    def forced(self, outputs: Collection[str], taps: Collection[str]) -> "Forward":
        """Compute each of `outputs` from the nearest `taps`, which come in as `given(tap)`."""
        known = self.graph.named
        inputs = tuple(Node(given(tap), Input(), (), known[tap].width) for tap in taps)
        graph = self._reading({tap: given(tap) for tap in taps}).graph
        return replace(self, graph=replace(graph, nodes=inputs + graph.nodes).part(outputs))

    def _reading(self, sources: Mapping[str, str]) -> "Forward":
        return self.rewrite(
            lambda node: [replace(node, inputs=tuple(sources.get(x, x) for x in node.inputs))]
        )


Change = Callable[[Forward], Forward]


def unchanged(forward: Forward) -> Forward:
    return forward


def given(tap: str) -> str:
    return f"{tap}~given"


def remembered(segment: Segment, key: Any, rows: Floats) -> Floats:
    """`rows` after those that earlier steps gave under `key`."""
    if segment.start:
        rows = np.concatenate([segment.cache[key], rows])
    segment.cache[key] = rows
    return rows
