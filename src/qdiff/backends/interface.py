"""What a back end does: execute graphs, and keep their weights and their pools of memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from qdiff.arrays import Bytes, Floats
from qdiff.errors import QdiffError
from qdiff.files.formats import Format
from qdiff.graph import PAGE, Graph, Input, Node, Op, Pointwise

Entry = TypeVar("Entry")


class OutOfMemory(QdiffError):
    """The device has no room. What it held before is untouched."""


class Blocks(Protocol):
    """Numbered blocks of a device's memory, all of one size. A new one may hold anything."""

    def most(self) -> int:
        """How many there could be, with the memory that is free now."""

    def reserve(self, count: int) -> None:
        """Make those under `count` usable, or raise `OutOfMemory`. The old keep their contents."""

    def copy(self, source: int, target: int) -> None: ...


@dataclass(frozen=True, eq=False)
class Pool:
    """What the sequences of one model keep between steps."""

    pages: Any  # `Blocks`, each with `PAGE` positions of every layer's keys and values.
    states: Any  # `Blocks`, each with all the recurrent states of one sequence.


@dataclass
class Cache:
    """One sequence's share of a pool. Sequences may share the pages that they only read."""

    pool: Pool
    pages: list[int] = field(default_factory=list)  # In the order of their positions.
    state: int = 0


@dataclass(frozen=True)
class Segment:
    """A run of one sequence's tokens. The rows of a step are its segments', in order.

    The segments of a step are of different sequences, in one pool.
    """

    cache: Any  # A `Cache` with pages for these tokens; None for a graph with no state.
    # The first token's position. What the pages hold from there on is overwritten. A recurrent
    # state must be that of this position, unless it is 0.
    start: int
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
        A GPU's program may also have `draw`, which chooses tokens there: see `Runner.draw`.
        With `start` it can do so while the host goes on: see `Runner.start`.
        """


class Backend(Protocol):
    """It serves one thread at a time."""

    description: str  # The hardware and the kernels that run, for people.
    step_tokens: int  # The most tokens in a step. Longer calls are cut into steps.
    unpacks_inputs: bool  # Whether it takes the embeddings as `PackedRows`.

    def has_kernel(self, graph: Graph, node: Node) -> bool: ...

    def compile(self, graph: Graph) -> Program:
        """Load the graph's weights, unless an earlier graph did, and plan its steps."""

    def new_pool(self, graph: Graph) -> Pool:
        """An empty pool for the state of the graph, or of any part of it."""


def require_kernels(graph: Graph, name: str, has_kernel: Callable[[Graph, Node], bool]) -> None:
    """Every `compile` starts here, so that no operation runs as another."""
    for node in graph.nodes:
        if not isinstance(node.op, Input) and not has_kernel(graph, node):
            cure = "Use reference" if name == "the CPU" else "Run it on the CPU"
            raise QdiffError(
                f"{name} has no kernel for this {type(node.op).__name__} ({node.name}). {cure}."
            )
    graph.check_shapes()
    graph.check_formats()


def entry_for(table: Mapping[type[Op], Entry], op: Op) -> Entry | None:
    """One entry serves every pointwise operation. No other kind passes for the one it extends."""
    return table.get(Pointwise if isinstance(op, Pointwise) else type(op))


def cut_into_steps(
    runs: Sequence[tuple[int, int]], most_tokens: int, most_wanted: int
) -> Iterator[list[tuple[int, int, int, int]]]:
    """Cut runs of (tokens, wanted tokens) into steps of (index, tokens before, tokens, wanted)."""
    step, token_room, wanted_room = [], most_tokens, most_wanted
    for index, (tokens, all_wanted) in enumerate(runs):
        done = 0
        while done < tokens:
            unwanted = max(0, tokens - all_wanted - done)
            count = min(tokens - done, token_room, unwanted + wanted_room)
            wanted = max(0, count - unwanted)
            step.append((index, done, count, wanted))
            done, token_room, wanted_room = done + count, token_room - count, wanted_room - wanted
            if not token_room or not wanted_room:
                yield step
                step, token_room, wanted_room = [], most_tokens, most_wanted
    if step:
        yield step


def pages_for(positions: int) -> int:
    return -(-positions // PAGE)


def new_cache(backend: Backend, graph: Graph, capacity: int) -> Cache:
    """One sequence of up to `capacity` tokens, in a pool of its own."""
    pool, pages = backend.new_pool(graph), pages_for(capacity)
    pool.pages.reserve(pages)
    pool.states.reserve(1)
    return Cache(pool, list(range(pages)))
