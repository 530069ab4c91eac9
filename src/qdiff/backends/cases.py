"""Turns the test cases that operations declare into graphs, for the probe and the tests."""

from collections.abc import Iterator

from qdiff import graph as ops
from qdiff.graph import Case, Graph, Node, Op
from qdiff.graph.builder import Builder
from qdiff.making.random_weights import seeded_tensor
from qdiff.numerics.setup import Setup


def operations(base: type[Op] = Op) -> Iterator[type[Op]]:
    """Every kind of operation in `qdiff.graph`. The classes that only group others are left out."""
    for kind in base.__subclasses__():
        if kind.__module__.startswith(ops.__name__):
            if kind not in (ops.Pointwise, ops.RowOp, ops.Recurrence):
                yield kind
            yield from operations(kind)


def cases_of(kind: type[Op]) -> Iterator[Case]:
    return kind.cases(lambda format, shape: seeded_tensor("w", format, shape))


def graph_of(case: Case, setup: str = "exact") -> Graph:
    """Its output is "y"."""
    build = Builder(Setup.parse(setup))

    def add(name: str, part: Case | int) -> Node:
        if isinstance(part, int):
            return build.input(name, part)
        inputs = [add(f"{name}.{index}", x) for index, x in enumerate(part.inputs)]
        return build.node(name, part.op, *inputs)

    return build.graph(add("y", case))
