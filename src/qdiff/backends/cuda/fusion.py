"""Groups a graph's nodes into the tasks that kernels do at once. No fusion changes a bit.

A value is fused away only when nothing else reads it and it is no output, so taps undo fusions.
"""

from collections import defaultdict
from dataclasses import dataclass

from qdiff import graph as ops
from qdiff.graph import Graph, Node

MOST_MATRICES = 3  # In one launch.


@dataclass(frozen=True)
class Single:
    """A node by itself."""

    result: Node

    @property
    def reads(self) -> tuple[str, ...]:
        return self.result.inputs

    @property
    def writes(self) -> tuple[Node, ...]:
        return (self.result,)


@dataclass(frozen=True)
class Products:
    """A norm, the rounding, matrices that share this input, and then a gate or a residual."""

    x: Node
    norm: ops.Norm | None
    matmuls: tuple[Node, ...]  # All but the first have one format.
    gate: Node | None = None
    sum: Node | None = None

    @property
    def residual(self) -> str | None:
        others = (
            [name for name in self.sum.inputs if name != self.matmuls[0].name] if self.sum else []
        )
        return others[0] if others else None

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.x.name, self.residual) if self.residual else (self.x.name,)

    @property
    def writes(self) -> tuple[Node, ...]:
        end = self.gate or self.sum
        return (end,) if end else self.matmuls


@dataclass(frozen=True)
class Heads:
    """Queries or keys, and the norm and the rotation that they still need."""

    name: str
    norm: ops.Norm | None = None
    angles: str | None = None


@dataclass(frozen=True)
class Attend:
    result: Node
    queries: Heads
    keys: Heads
    pairing: ops.Pairing = "neighbours"

    @property
    def reads(self) -> tuple[str, ...]:
        names = self.queries.name, self.queries.angles, self.keys.name, self.keys.angles
        return (*(name for name in names if name), self.result.inputs[2])

    @property
    def writes(self) -> tuple[Node, ...]:
        return (self.result,)


Task = Single | Products | Attend


def fuse(graph: Graph) -> list[Task]:
    """The graph's work, in an order in which it can run."""
    return _Fusion(graph).tasks()


class _Fusion:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.readers: dict[str, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for name in node.inputs:
                self.readers[name].append(node)
        self.taken: set[str] = set()

    def tasks(self) -> list[Task]:
        tasks: list[Task] = []
        for node in self.graph.nodes:
            if isinstance(node.op, ops.Quantize):
                tasks += self.products(node)
            elif isinstance(node.op, ops.Attention):
                tasks.append(self.attention(node, node.op))
        rest = (node for node in self.graph.nodes if node.name not in self.taken)
        tasks += [Single(node) for node in rest if not isinstance(node.op, ops.Input)]
        place = {node.name: index for index, node in enumerate(self.graph.nodes)}
        return sorted(tasks, key=lambda task: min(place[node.name] for node in task.writes))

    def only_reader(self, node: Node) -> Node | None:
        readers = self.readers[node.name]
        return readers[0] if len(readers) == 1 and node.name not in self.graph.outputs else None

    def take_norm(self, node: Node, size: int) -> tuple[Node, ops.Norm | None]:
        """If `node` is a norm over `size` that can be fused: its input, and the norm."""
        op = node.op
        if isinstance(op, ops.Norm) and op.weight.columns == size and self.only_reader(node):
            self.taken.add(node.name)
            return self.graph.named[node.inputs[0]], op
        return node, None

    def products(self, rounding: Node) -> list[Products]:
        x, norm = self.take_norm(self.graph.named[rounding.inputs[0]], rounding.width)
        waiting, tasks = self.readers[rounding.name], []
        self.taken.update(node.name for node in (rounding, *waiting))
        while waiting:
            group = _sharing_a_launch(waiting[:MOST_MATRICES])
            waiting = waiting[len(group) :]
            tasks.append(self.with_ending(x, norm, group))
        return tasks

    def with_ending(self, x: Node, norm: ops.Norm | None, group: tuple[Node, ...]) -> Products:
        end, *others = (self.only_reader(node) for node in group)
        if end and end.name not in self.taken:
            if isinstance(end.op, ops.Add) and not others:
                self.taken.add(end.name)
                return Products(x, norm, group, sum=end)
            formats = {matmul_of(node).weights.format for node in group}
            gates = (
                isinstance(end.op, ops.Pointwise) and not end.op.vectors and len(end.inputs) == 2
            )
            if gates and others == [end] and len(formats) == 1:
                self.taken.add(end.name)
                return Products(x, norm, tuple(self.graph.named[n] for n in end.inputs), gate=end)
        return Products(x, norm, group)

    def attention(self, node: Node, op: ops.Attention) -> Attend:
        self.taken.add(node.name)
        if self.graph.arithmetic != "exact":
            return Attend(node, Heads(node.inputs[0]), Heads(node.inputs[1]))
        heads, pairing = [], None
        for x in (self.graph.named[name] for name in node.inputs[:2]):
            angles, rope = None, x.op
            if isinstance(rope, ops.Rope) and self.only_reader(x):  # noqa: SIM102
                if rope == ops.Rope(op.head_size, pairing or rope.pairing):
                    self.taken.add(x.name)
                    x, angles, pairing = self.graph.named[x.inputs[0]], x.inputs[1], rope.pairing
            x, norm = self.take_norm(x, op.head_size)
            heads.append(Heads(x.name, norm, angles))
        return Attend(node, heads[0], heads[1], pairing or "neighbours")


def matmul_of(node: Node) -> ops.MatMul:
    assert isinstance(node.op, ops.MatMul)
    return node.op


def _sharing_a_launch(matmuls: list[Node]) -> tuple[Node, ...]:
    """The longest start of the list with at most one odd format, which is then put first."""
    formats = [matmul_of(node).weights.format for node in matmuls]
    if len(set(formats)) == MOST_MATRICES:
        return _sharing_a_launch(matmuls[:-1])
    return tuple(sorted(matmuls, key=lambda node: formats.count(matmul_of(node).weights.format)))
