"""A graph: named operations in the order in which they run.

Every value is [tokens, width]. After a `Last` node only the wanted tokens remain.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from qdiff.errors import QdiffError
from qdiff.files.tensor import Tensor
from qdiff.graph.attention import Attention
from qdiff.graph.operation import Case, KeysAndValues, Op, Recurrent, Seeded, ShapeError, require
from qdiff.graph.weights import WIDE, Weights
from qdiff.numerics.exact import OWN_INTEGERS
from qdiff.numerics.rules import Arithmetic


@dataclass(frozen=True)
class Input(Op):
    """A value that the caller gives: embeddings, RoPE's angles, or another engine's tap."""

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        return iter(())  # It computes nothing.


@dataclass(frozen=True)
class Last(Op):
    """Keep the last `Segment.wanted` tokens of each segment."""

    def width(self, *inputs: int) -> int:
        return inputs[0]

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        yield Case(cls(), (96,))


@dataclass(frozen=True)
class Node:
    name: str
    op: Op
    inputs: tuple[str, ...]
    width: int


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: tuple[Node, ...]  # Each comes after its inputs.
    outputs: tuple[str, ...]
    arithmetic: Arithmetic
    version: int | None = None  # Of `exact`.

    @cached_property
    def named(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def narrow(self) -> frozenset[str]:
        """The values that hold only the wanted tokens."""
        names: set[str] = set()
        for node in self.nodes:
            if isinstance(node.op, Last) or names.intersection(node.inputs):
                names.add(node.name)
        return frozenset(names)

    @cached_property
    def last_use(self) -> dict[str, int]:
        """For each value, the index of the last node that reads it. Outputs outlive them all."""
        uses = {name: i for i, node in enumerate(self.nodes) for name in (node.name, *node.inputs)}
        return uses | dict.fromkeys(self.outputs, len(self.nodes))

    @cached_property
    def attentions(self) -> tuple[Attention, ...]:
        return tuple(node.op for node in self.nodes if isinstance(node.op, Attention))

    @cached_property
    def matrices(self) -> tuple[Weights, ...]:
        """Each once, in the order of their use."""
        return tuple(dict.fromkeys(w for node in self.nodes for w in node.op.matrices))

    @cached_property
    def vectors(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(t for node in self.nodes for t in node.op.vectors))

    @cached_property
    def page_bytes(self) -> dict[int, int]:
        """By layer, its share of one page of the KV cache."""
        states, is_exact = (node.op.state for node in self.nodes), self.arithmetic == "exact"
        return {s.layer: s.page_bytes(is_exact) for s in states if isinstance(s, KeysAndValues)}

    @cached_property
    def state_bytes(self) -> dict[int, int]:
        """By index, the recurrent states of one sequence."""
        states = (node.op.state for node in self.nodes)
        return {s.index: 4 * s.floats for s in states if isinstance(s, Recurrent)}

    def check_shapes(self) -> None:
        """The kernels trust these."""
        for node in self.nodes:
            if node.inputs:
                widths = [self.named[name].width for name in node.inputs]
                result_width(node.name, node.op, widths, node.width)

    def check_formats(self) -> None:
        """A kernel may read a format as it is only if this version of `exact` says so."""
        defined = OWN_INTEGERS[self.version] if self.version else None
        for weights in self.matrices:
            held = weights.format
            if defined and not held.is_float and held is not WIDE and held.name not in defined:
                raise ValueError(f"exact:{self.version} widens {held.name}: {weights.tensor.name}")

    def part(self, outputs: Iterable[str], given: Iterable[str] = ()) -> "Graph":
        """The nodes that compute `outputs`, with the values in `given` turned into inputs."""
        outputs, given = tuple(outputs), set(given)
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if node.name in needed:
                nodes.append(replace(node, op=Input(), inputs=()) if node.name in given else node)
                needed.update(nodes[-1].inputs)
        return replace(self, nodes=tuple(reversed(nodes)), outputs=outputs)


def result_width(name: str, op: Op, inputs: list[int], expected: int | None = None) -> int:
    try:
        width = op.width(*inputs)
        require(expected in (None, width), f"it gives {width} values, not {expected}")
    except ShapeError as error:
        raise QdiffError(
            f"{type(op).__name__} ({name}) cannot take rows of {', '.join(map(str, inputs))} "
            f"values: {error}. Choose another model."
        ) from None
    return width
