"""A mixture's router, and how its products find their slots. See kernels/experts.cuh."""

import struct
from dataclasses import dataclass

from qdiff import graph as ops
from qdiff.backends.cuda.compiler import Source
from qdiff.backends.cuda.device import Launch
from qdiff.backends.cuda.frame import Frame
from qdiff.backends.cuda.weights import aligned, covering
from qdiff.graph import Node


def route_launch(frame: Frame, node: Node, op: ops.Route) -> Launch:
    source = Source.of(
        "route.cu",
        EXACT=frame.is_exact,
        EXPERTS=op.experts,
        USED=op.used,
        SIGMOID=op.scoring == "sigmoid",
        NORMALIZES=op.normalizes,
        GROUPS=op.groups,
        GROUPS_USED=op.groups_used,
        LEADERS=op.leaders,
    )
    values = frame.address(node.name), frame.address(node.inputs[0])
    arguments = *values, frame.vector(op.scales), frame.vector(op.bias), frame.failed
    return Launch(
        source, "route", (frame.rows[node.name],), 32 * covering(op.experts, 32), arguments
    )


@dataclass(frozen=True)
class Slots:
    """The rows of a product's result. A plain product has one for each token, and no experts."""

    count: int
    experts: int = 0
    used: int = 1

    @classmethod
    def of(cls, node: Node, tokens: int) -> "Slots":
        if not isinstance(node.op, ops.ExpertMatMul):
            return cls(tokens)
        return cls(tokens * (used := node.width // node.op.rows), node.op.experts, used)

    def routes(self, frame: Frame, node: Node) -> bytes:
        """A `Routes` struct."""
        if not isinstance(node.op, ops.ExpertMatMul):
            return bytes(24)
        x, routes = node.inputs
        sharing = self.used if frame.widths[x] == node.op.columns else 1
        return struct.pack("<Q3I4x", frame.address(routes), self.experts, self.used, sharing)

    def tiles(self, size: int) -> int:
        """The most that there can be. Each expert in use may leave one partly empty."""
        if not self.experts:
            return covering(self.count, size)
        return self.count // size + min(self.experts, self.count)

    def table_bytes(self, size: int) -> tuple[int, int, int]:
        """Of each array of a `Sorted` struct."""
        tiles = self.tiles(size)
        return aligned(4 * tiles), aligned(4 * tiles * size), aligned(4 * self.count)

    def sorted(self, address: int, size: int) -> bytes:
        """A `Sorted` struct, with its arrays from `address` on."""
        experts, slots, _ = self.table_bytes(size)
        return struct.pack("<3Q", address, address + experts, address + experts + slots)

    def sort_launch(self, tables: bytes, routes: bytes, size: int) -> Launch:
        source = Source.of("sort_slots.cu", EXPERTS=self.experts)
        arguments = tables, routes, self.count, self.tiles(size), size
        return Launch(source, "sort_slots", (1,), 1024, arguments)
