"""A forward pass that can be changed: the form of every rounding and every bug."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np

from qdiff.arrays import Floats
from qdiff.backends.interface import Segment
from qdiff.graph import Graph, Input, Last, Node, Op, Rope
from qdiff.numerics.rotation import Rotation

Kind = TypeVar("Kind", bound=Op)
# An operation that no back end has. It takes the step, whose cache is a dict, and its inputs.
Function = Callable[..., Floats]
Angles = Callable[[Rotation, int, int], Floats]


@dataclass(frozen=True)
class Turning:
    """How a RoPE gets its angles: its rotation is altered, and then they are computed."""

    alterations: tuple[Callable[[Rotation], Rotation], ...] = ()
    compute: Angles = Rotation.angles

    def __call__(self, rotation: Rotation, start: int, count: int) -> Floats:
        for alter in self.alterations:
            rotation = alter(rotation)
        return self.compute(rotation, start, count)


@dataclass(frozen=True)
class Forward:
    graph: Graph
    start: int = 0  # The position of the first token that it runs on.
    first_call: int = 0  # The tokens in the engine's first call.
    until: int | None = None  # From this position on, the change is asked for another pass.
    layers: frozenset[int] | None = None  # The layers that changes reach, if not all.
    part: str = ""  # They reach only the nodes that have this in their names.
    angles: Mapping[str, Turning] = field(default_factory=dict)  # For these inputs.
    functions: Mapping[str, Function] = field(default_factory=dict)  # In place of these nodes.
    prefix: tuple[int, ...] = ()  # Tokens that are fed first, and whose rows are dropped.
    cached: frozenset[str] = frozenset()  # The nodes that round keys and values for the cache.
    # The name in the model's own graph of each node that was renamed or copied.
    origins: Mapping[str, str] = field(default_factory=dict)

    def origin(self, name: str) -> str:
        return self.origins.get(name, name)

    def reached(self, kind: type[Op]) -> dict[str, Node]:
        """The nodes of a kind that a change is to reach."""
        return {
            node.name: node
            for node in self.graph.nodes
            if isinstance(node.op, kind) and self.part in node.name
            if self.layers is None or split_tap(node.name)[0] in self.layers
        }

    def only(self, part: str, change: "Change") -> "Forward":
        return replace(change(replace(self, part=part)), part=self.part)

    def rewrite(self, rewrite: Callable[[Node], Collection[Node]]) -> "Forward":
        """Put any number of nodes in the place of each."""
        nodes = tuple(new for node in self.graph.nodes for new in rewrite(node))
        return replace(self, graph=replace(self.graph, nodes=nodes))

    def alter(self, kind: type[Kind], alter: Callable[[Kind], Op]) -> "Forward":
        """Change every operation of a kind."""
        chosen = self.reached(kind)
        return self.rewrite(
            lambda node: [
                replace(node, op=alter(cast(Kind, node.op))) if node.name in chosen else node
            ]
        )

    def compute(
        self,
        kind: type[Kind],
        function: Function,
        where: Callable[[Kind], bool] = lambda op: True,
    ) -> "Forward":
        """Run operations of a kind as `function(op, segment, *inputs)`."""
        nodes = (node for node in self.reached(kind).values() if where(cast(Kind, node.op)))
        chosen = {node.name: partial(function, node.op) for node in nodes}
        return replace(self, functions={**self.functions, **chosen})

    def rotate(self, alter: Callable[[Rotation], Rotation]) -> "Forward":
        return self._turn(lambda x: replace(x, alterations=(*x.alterations, alter)), "")

    def with_angles(self, angles: Angles, ending: str = "") -> "Forward":
        """Give other angles to each RoPE whose name has this ending."""
        return self._turn(partial(replace, compute=angles), ending)

    def _turn(self, change: Callable[[Turning], Turning], ending: str) -> "Forward":
        chosen = {name: node for name, node in self.reached(Rope).items() if name.endswith(ending)}
        copies = {x.inputs[1]: f"{x.inputs[1]}~{len(self.angles)}" for x in chosen.values()}
        turnings = {new: change(self.angles.get(old, Turning())) for old, new in copies.items()}

        def rewrite(node: Node) -> list[Node]:
            if node.name in chosen:
                return [replace(node, inputs=(node.inputs[0], copies[node.inputs[1]]))]
            return [node, replace(node, name=copies[node.name])] if node.name in copies else [node]

        return replace(
            self.rewrite(rewrite),
            angles={**self.angles, **turnings},
            origins={**self.origins, **{new: self.origin(old) for old, new in copies.items()}},
        )

    def then(self, ops: Callable[[Node], Collection[Op]]) -> "Forward":
        """Pass each node's value through more operations. The last one takes its name."""
        moved: dict[str, str] = {}

        def chain(node: Node) -> list[Node]:
            nodes = [node]
            for count, op in enumerate(ops(node)):
                nodes[-1] = replace(nodes[-1], name=f"{node.name}~{len(self.graph.nodes)}.{count}")
                moved.setdefault(node.name, nodes[-1].name)
                nodes.append(Node(node.name, op, (nodes[-1].name,), node.width))
            return nodes

        return replace(
            self.rewrite(chain),
            angles={moved.get(name, name): x for name, x in self.angles.items()},
            functions={moved.get(name, name): x for name, x in self.functions.items()},
            origins={**self.origins, **{new: self.origin(old) for old, new in moved.items()}},
        )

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
        def read(node: Node) -> list[Node]:
            inputs = tuple(sources.get(x, x) for x in node.inputs)
            return [node if inputs == node.inputs else replace(node, inputs=inputs)]

        return self.rewrite(read)


Change = Callable[[Forward], Forward]


def unchanged(forward: Forward) -> Forward:
    return forward


def split_tap(name: str) -> tuple[int | None, str]:
    """A node's layer, and its name within the layer."""
    if not name.startswith("blk."):
        return None, name
    _, layer, op = name.split(".", 2)
    return int(layer), op


def given(tap: str) -> str:
    return f"{tap}~given"


def remembered(segment: Segment, key: Any, rows: Floats) -> Floats:
    """`rows` after those that earlier steps gave under `key`."""
    if segment.start:
        rows = np.concatenate([segment.cache[key][: segment.start], rows])
    segment.cache[key] = rows
    return rows
