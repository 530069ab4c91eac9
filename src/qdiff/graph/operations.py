"""The forward pass as data: a list of named operations, which a back end executes.

Every value is [tokens, width]. After a `Last` node only the wanted tokens remain.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from qdiff.files.tensor import Tensor
from qdiff.graph.weights import Weights
from qdiff.numerics.rounding import BlockRounding, Rounding
from qdiff.numerics.rules import Arithmetic, CacheType, WeightRounding

Pairing = Literal["neighbours", "halves"]
Activation = Literal["silu", "gelu"]


@dataclass(frozen=True)
class Input:
    """A value that the caller gives: embeddings, rotation angles, or another engine's tap."""


@dataclass(frozen=True)
class Norm:
    """RMS norm of each run of `weight.columns` values: the whole row, or each head."""

    weight: Tensor
    epsilon: float


@dataclass(frozen=True)
class Quantize:
    """Round to blocks of integers, which only a `MatMul` reads."""

    rounding: BlockRounding


@dataclass(frozen=True)
class Round:
    """Round, and stay in floats."""

    rounding: Rounding


@dataclass(frozen=True)
class MatMul:
    """`x @ weights.T + bias`: in integers after `Quantize`, else in floats (see `MatMulRule`)."""

    weights: Weights
    bias: Tensor | None = None
    weight_rounding: WeightRounding = "none"
    span: int = 256
    half_total: bool = False


@dataclass(frozen=True)
class Rope:
    """Rotate each head's pairs. Inputs: the heads, and the angles (cosines, then sines)."""

    head_size: int
    pairing: Pairing


@dataclass(frozen=True)
class Attention:
    """Store keys and values in the layer's cache, then attend. Inputs: queries, keys, values."""

    layer: int
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None  # A query sees this many positions, its own included.
    cache: CacheType = "f32"  # `exact` keeps integers, whatever this says.


@dataclass(frozen=True)
class Gate:
    """`activation(gate) * up`."""

    activation: Activation


@dataclass(frozen=True)
class Add:
    """The sum of two values."""


@dataclass(frozen=True)
class Last:
    """Keep the last `Segment.wanted` tokens of each segment."""


Op = Input | Norm | Quantize | Round | MatMul | Rope | Attention | Gate | Add | Last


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

    def part(self, outputs: Iterable[str], given: Iterable[str] = ()) -> "Graph":
        """The nodes that compute `outputs`, with the values in `given` turned into inputs."""
        outputs, given = tuple(outputs), set(given)
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if node.name in needed:
                nodes.append(replace(node, op=Input(), inputs=()) if node.name in given else node)
                needed.update(nodes[-1].inputs)
        return Graph(tuple(reversed(nodes)), outputs, self.arithmetic)
