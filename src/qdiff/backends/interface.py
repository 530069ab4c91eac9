"""What a back end does: execute graphs, and keep their weights and caches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from qdiff.arrays import Bytes, Floats
from qdiff.files.formats import Format
from qdiff.graph import Graph


@dataclass(frozen=True)
class Segment:
    """A run of one sequence's tokens. The rows of a step are its segments', in order."""

    cache: Any  # From the same back end's `new_cache`; None for a graph without attention.
    start: int  # The first token's position. What the cache holds from there on is overwritten.
    tokens: int
    wanted: int  # How many of the last tokens pass a `Last` node. It may be 0.


@dataclass(frozen=True)
class PackedRows:
    """Embeddings as the file holds them, for a back end that decodes them itself.

    They stand for `decode(data) * scale`, under `exact` flushed before and after the product.
    """

    format: Format
    data: Bytes
    scale: float


class Program(Protocol):
    def run(self, inputs: Mapping[str, Floats], segments: Sequence[Segment]) -> dict[str, Floats]:
        """One step: the graph's outputs, in new arrays, from a value for each `Input` node.

        Inputs are contiguous and of the graph's float type, and under `exact` already flushed.
        """


class Backend(Protocol):
    description: str  # The hardware and the kernels that run, for people.
    step_tokens: int  # The most tokens in a step. Longer calls are cut into steps.
    unpacks_inputs: bool  # Whether it takes the embeddings as `PackedRows`.

    def compile(self, graph: Graph) -> Program:
        """Load the graph's weights, unless an earlier graph did, and plan its steps."""

    def new_cache(self, graph: Graph, capacity: int) -> Any:
        """Room for `capacity` positions in each of the graph's attention layers."""
