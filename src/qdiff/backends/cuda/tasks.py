"""What kernels do at once: a node, or several that fusion.py has joined."""

from dataclasses import dataclass

from qdiff import graph as ops
from qdiff.backends.cuda.compiler import formula_macro
from qdiff.graph import Node


@dataclass(frozen=True)
class Ending:
    """A pointwise function of a task's result and of one other value, such as a residual sum."""

    node: Node
    place: int  # Of the task's result, among the node's two inputs.

    @property
    def other(self) -> str:
        return self.node.inputs[1 - self.place]

    @property
    def macro(self) -> str:
        """In terms of the result, `x0`, and the other value, `x1`."""
        assert isinstance(self.node.op, ops.Pointwise)
        return formula_macro(self.node.op.formula, ("x1", "x0") if self.place else ("x0", "x1"))


@dataclass(frozen=True)
class Single:
    """A node with a kernel of its own."""

    result: Node
    ending: Ending | None = None

    @property
    def reads(self) -> tuple[str, ...]:
        return (*self.result.inputs, *([self.ending.other] if self.ending else []))

    @property
    def writes(self) -> tuple[Node, ...]:
        return (self.ending.node if self.ending else self.result,)


@dataclass(frozen=True)
class Products:
    """A norm, the rounding, matrices that share this input, and then an ending."""

    x: Node
    norm: ops.Norm | None
    matmuls: tuple[Node, ...]  # All but the first have one format.
    ending: Ending | None = None

    @property
    def is_gated(self) -> bool:
        """Whether the ending joins two of its own products."""
        return self.ending is not None and len(self.matmuls) == 2

    @property
    def residual(self) -> str | None:
        return self.ending.other if self.ending and not self.is_gated else None

    @property
    def routes(self) -> str | None:
        first = self.matmuls[0]
        return first.inputs[1] if isinstance(first.op, ops.ExpertMatMul) else None

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(name for name in (self.x.name, self.residual, self.routes) if name)

    @property
    def writes(self) -> tuple[Node, ...]:
        return (self.ending.node,) if self.ending else self.matmuls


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
    rope: ops.Rope | None = None

    @property
    def reads(self) -> tuple[str, ...]:
        names = self.queries.name, self.queries.angles, self.keys.name, self.keys.angles
        return (*(name for name in names if name), self.result.inputs[2])

    @property
    def writes(self) -> tuple[Node, ...]:
        return (self.result,)


@dataclass(frozen=True)
class Factor:
    """A scan's decays or betas, and the function that they still need."""

    name: str
    function: ops.Pointwise | None = None


@dataclass(frozen=True)
class Recur:
    result: Node
    decays: Factor
    betas: Factor

    @property
    def reads(self) -> tuple[str, ...]:
        return self.result.inputs[0], self.decays.name, self.betas.name

    @property
    def writes(self) -> tuple[Node, ...]:
        return (self.result,)


Task = Single | Products | Attend | Recur


def matmul_of(node: Node) -> ops.MatMul:
    op = node.op.product if isinstance(node.op, ops.ExpertMatMul) else node.op
    assert isinstance(op, ops.MatMul)
    return op


def rows_of(node: Node) -> int:
    """Of a product's matrix, or of one expert's."""
    return node.op.rows if isinstance(node.op, ops.ExpertMatMul) else node.width
