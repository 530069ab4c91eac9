"""Cuts a graph into graphs that run one after another, each perhaps on another device."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Generic, TypeVar

from qdiff.graph.nodes import Graph, Input, Last, Node
from qdiff.graph.products import Quantize

Place = TypeVar("Place", bound=Hashable)


@dataclass(frozen=True)
class Stage(Generic[Place]):
    place: Place
    graph: Graph
    # By the name of each input, the value that it takes. An input has a row for every token, so a
    # value of only the wanted tokens goes into their rows, and a `Last` node takes it out again.
    sources: Mapping[str, str]
    kept: frozenset[str]  # The values that are still needed after it.


def cut_into_stages(graph: Graph, place_of: Callable[[Node], Place]) -> list[Stage[Place]]:
    """A stage for each run of nodes in one place. Only floats pass from one to another."""
    computed = (x for x in graph.nodes if x.inputs and not isinstance(x.op, Quantize))
    runs = [(place, list(nodes)) for place, nodes in groupby(computed, place_of)]
    stages, needed = [], frozenset(graph.outputs)
    for place, own in reversed(runs):
        nodes, sources = _with_inputs(graph, own)
        outputs = tuple(node.name for node in own if node.name in needed)
        stages.append(Stage(place, replace(graph, nodes=nodes, outputs=outputs), sources, needed))
        needed = needed.difference(outputs).union(sources.values())
    return stages[::-1]


def _with_inputs(graph: Graph, own: list[Node]) -> tuple[tuple[Node, ...], dict[str, str]]:
    nodes: dict[str, Node] = {}
    sources: dict[str, str] = {}

    def add(node: Node) -> None:
        for x in (graph.named[name] for name in node.inputs if name not in nodes):
            if isinstance(x.op, Quantize):  # Each back end keeps integers in its own way.
                add(x)
                continue
            given = f"{x.name}~all" if x.name in graph.narrow else x.name
            nodes[given], sources[given] = Node(given, Input(), (), x.width), x.name
            nodes.setdefault(x.name, Node(x.name, Last(), (given,), x.width))
        nodes[node.name] = node

    for node in own:
        add(node)
    return tuple(nodes.values()), sources
