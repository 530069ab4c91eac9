"""Groups a graph's nodes into the tasks that kernels do at once. No fusion changes a bit.

A value is fused away only when nothing else reads it and it is no output, so taps undo fusions.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

from qdiff import graph as ops
from qdiff.backends.cuda.elementwise import ROW_LAUNCHES
from qdiff.backends.cuda.tasks import (
    Attend,
    Ending,
    Factor,
    Heads,
    Products,
    Recur,
    Single,
    Task,
    matmul_of,
)
from qdiff.backends.interface import entry_for
from qdiff.graph import Graph, Node

MOST_MATRICES = 4  # In one launch.
FACTOR_VECTORS = 2  # Of a function that scan.cu applies.


def fuse(graph: Graph) -> list[Task]:
    """The graph's work, in an order in which it can run."""
    place = {node.name: index for index, node in enumerate(graph.nodes)}
    return sorted(_Fusion(graph).tasks(), key=lambda task: min(place[x.name] for x in task.writes))


class _Fusion:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.is_exact = graph, graph.arithmetic == "exact"
        self.readers: dict[str, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for name in node.inputs:
                self.readers[name].append(node)
        self.taken = {node.name for node in graph.nodes if isinstance(node.op, ops.Input)}

    def tasks(self) -> Iterator[Task]:
        for node in self.rest():
            match op := node.op:
                case ops.Quantize():
                    yield from self.products(node, self.readers[node.name])
                case ops.ExpertMatMul() if self.is_exact:
                    readers = self.readers[node.inputs[0]]
                    yield from self.products(node, [x for x in readers if _are_twins(x, node)])
                case ops.Attention():
                    yield self.attention(node, op)
                case ops.Scan():
                    self.taken.add(node.name)
                    yield Recur(node, self.factor(node.inputs[1]), self.factor(node.inputs[2]))
        for node in self.rest():
            yield Single(node, self.ending(node) if entry_for(ROW_LAUNCHES, node.op) else None)

    def rest(self) -> Iterator[Node]:
        return (node for node in self.graph.nodes if node.name not in self.taken)

    def only_reader(self, node: Node) -> Node | None:
        readers = self.readers[node.name]
        return readers[0] if len(readers) == 1 and node.name not in self.graph.outputs else None

    def function_after(self, node: Node) -> Node | None:
        """The node's only reader, if that could be its ending."""
        end = self.only_reader(node)
        if end and end.name not in self.taken and isinstance(end.op, ops.Pointwise):
            return end if end.op.inputs == 2 and not end.op.vectors else None
        return None

    def ending(self, node: Node) -> Ending | None:
        if (end := self.function_after(node)) is None:
            return None
        self.taken.add(end.name)
        return Ending(end, end.inputs.index(node.name))

    def products(self, first: Node, matmuls: list[Node]) -> Iterator[Products]:
        self.taken.update(node.name for node in (first, *matmuls))
        x, norm = self.graph.named[first.inputs[0]], None
        # Each product repeats the norm, which is quicker than waiting for it.
        if isinstance(x.op, ops.Norm) and x.name not in self.graph.outputs:
            whole = x.op.weight.columns == x.width
            if whole and all(self.rounds(reader, x) for reader in self.readers[x.name]):
                self.taken.add(x.name)
                norm, x = x.op, self.graph.named[x.inputs[0]]

        waiting = {node.name: node for node in matmuls}
        for node in matmuls:
            end = self.function_after(node)
            pair = tuple(waiting[name] for name in end.inputs if name in waiting) if end else ()
            alike = len({matmul_of(side).weights.format for side in pair}) == 1
            if len(pair) == 2 and alike and all(map(self.only_reader, pair)):
                del waiting[pair[0].name], waiting[pair[1].name]
                yield Products(x, norm, pair, self.ending(pair[0]))
        rest = list(waiting.values())
        while rest:
            group = _sharing_a_launch(rest[:MOST_MATRICES])
            rest = rest[len(group) :]
            yield Products(x, norm, group, self.ending(group[0]) if len(group) == 1 else None)

    def rounds(self, reader: Node, x: Node) -> bool:
        """Whether it reads each row of `x` only to round it whole."""
        if isinstance(reader.op, ops.ExpertMatMul):
            return reader.op.columns == x.width and reader.inputs[1] != x.name
        return isinstance(reader.op, ops.Quantize)

    def attention(self, node: Node, op: ops.Attention) -> Attend:
        self.taken.add(node.name)
        if not self.is_exact:
            return Attend(node, Heads(node.inputs[0]), Heads(node.inputs[1]))
        heads, rope = [], None
        for x in (self.graph.named[name] for name in node.inputs[:2]):
            angles, norm = None, None
            fits = isinstance(x.op, ops.Rope) and x.op.head_size == op.head_size
            if fits and isinstance(x.op, ops.Rope) and rope in (None, x.op) and self.take(x):
                rope, angles, x = x.op, x.inputs[1], self.graph.named[x.inputs[0]]
            if isinstance(x.op, ops.Norm) and x.op.weight.columns == op.head_size and self.take(x):
                norm, x = x.op, self.graph.named[x.inputs[0]]
            heads.append(Heads(x.name, norm, angles))
        return Attend(node, heads[0], heads[1], rope)

    def factor(self, name: str) -> Factor:
        node = self.graph.named[name]
        op = node.op
        if isinstance(op, ops.Pointwise) and op.inputs == 1:  # noqa: SIM102
            if len(op.vectors) <= FACTOR_VECTORS and self.take(node):
                return Factor(node.inputs[0], op)
        return Factor(name)

    def take(self, node: Node) -> bool:
        """Fuse a node into its reader, if it has only one."""
        if self.only_reader(node) is None:
            return False
        self.taken.add(node.name)
        return True


def _are_twins(a: Node, b: Node) -> bool:
    """Whether both multiply the same slots by experts."""
    if not (isinstance(a.op, ops.ExpertMatMul) and isinstance(b.op, ops.ExpertMatMul)):
        return False
    return (a.inputs, a.op.experts, a.op.columns) == (b.inputs, b.op.experts, b.op.columns)


def _sharing_a_launch(matmuls: list[Node]) -> tuple[Node, ...]:
    """The longest start of the list with at most one odd format, which is then put first."""
    counts = Counter(matmul_of(node).weights.format for node in matmuls)
    if len(matmuls) - max(counts.values()) > 1:
        return _sharing_a_launch(matmuls[:-1])
    return tuple(sorted(matmuls, key=lambda node: counts[matmul_of(node).weights.format]))
