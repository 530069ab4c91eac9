"""What a graph's launches share: their values, their tuning and their fusions.

No fusion changes a bit: an operation on rows also quantizes its result, a product adds the
residual, products of one input share a launch, and attention rotates its own queries and keys.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from qdiff import graph as ops
from qdiff.backends.interface import entry_for
from qdiff.backends.webgpu.device import Buffer
from qdiff.backends.webgpu.layout import Matrix, ceil_div, pitch
from qdiff.backends.webgpu.rows import ROW_KERNELS, RowKernel
from qdiff.backends.webgpu.step import Rows, Step
from qdiff.backends.webgpu.tuning import Tuning
from qdiff.files.tensor import Tensor
from qdiff.graph import Graph, Node, Op
from qdiff.graph.operation import KeysAndValues, Recurrent
from qdiff.graph.weights import Weights
from qdiff.numerics.exact import BLOCK

BLOCK_BYTES = 80  # A quantized block of activations; see rows.wgsl.


@dataclass(frozen=True)
class Value:
    """Something that a step computes. Values whose lives do not overlap may share a buffer."""

    name: str
    rows: Rows
    row_bytes: int


Options = dict[str, Any]
Grid = tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: str
    # The template's options and the workgroups, for a step. With none, it is left out.
    configure: Callable[[Step], tuple[Options, Grid]]
    shape: Mapping[str, float]
    buffers: Mapping[str, Value | Buffer]
    rows: Rows
    state: KeysAndValues | Recurrent | None = None  # The part of a pool that it uses.


class Planner:
    def __init__(
        self,
        graph: Graph,
        tuning: Tuning,
        matrices: Mapping[Weights, Matrix],
        vectors: Mapping[Tensor, Buffer],
    ) -> None:
        graph = _with_rounding_nodes(graph)
        self.graph, self.tuning, self.matrices, self.vectors = graph, tuning, matrices, vectors
        self.exact = graph.arithmetic == "exact"
        self.tiles = tuning.exact if self.exact else tuning.floats
        self.readers = Counter([*graph.outputs, *(x for node in graph.nodes for x in node.inputs)])
        self.order = {node.name: index for index, node in enumerate(graph.nodes)}
        self.absorbed: set[str] = set()  # Nodes that another node's launch computes.
        self.partners: dict[str, Node] = {}  # The node that a launch computes besides its own.
        self.made: set[Value] = set()  # What several nodes need, and the first one makes.
        for node in graph.nodes:
            self._fuse(node)

    def value(self, name: str) -> Value:
        node = self.graph.named[name]
        quantized = isinstance(node.op, ops.Quantize)
        size = node.width // BLOCK * BLOCK_BYTES if quantized else 4 * pitch(node.width)
        return Value(name, "wanted" if name in self.graph.narrow else "tokens", size)

    def weights(self, **tensors: Tensor | None) -> dict[str, Buffer]:
        """The buffers of those vectors that there are."""
        return {name: self.vectors[tensor] for name, tensor in tensors.items() if tensor}

    def _fuse(self, node: Node) -> None:
        sources = [self.graph.named[name] for name in node.inputs]
        match node.op:
            case ops.Quantize():
                (x,) = sources
                by_rows = isinstance(x.op, ops.Attention) or bool(entry_for(ROW_KERNELS, x.op))
                if by_rows and x.name not in self.partners and x.name not in self.absorbed:
                    self.partners[x.name] = node
                    self.absorbed.add(node.name)
            case ops.Add():
                later = max(sources, key=lambda x: self.order[x.name])
                if isinstance(later.op, ops.MatMul) and self.readers[later.name] == 1:
                    self.partners[later.name] = node
                    self.absorbed.add(node.name)
            case ops.Attention(head_size=size):
                q, k, _ = sources
                rotates = isinstance(q.op, ops.Rope) and q.op.head_size == size
                alike = q.op == k.op and q.inputs[1:] == k.inputs[1:]
                if rotates and alike and self.readers[q.name] == self.readers[k.name] == 1:
                    self.absorbed.update((q.name, k.name))

    def rows(self, node: Node, kernel: RowKernel, sources: list[Value | Buffer]) -> Launch:
        y, width = self.value(node.name), pitch(node.width)
        results = {"y": y}
        if isinstance(node.op, ops.Quantize):
            results = {"y": Value(f"{node.name}~floats", y.rows, 4 * width), "blocks": y}
        elif node.name in self.partners:
            results["blocks"] = self.value(self.partners[node.name].name)
        fixed = {"exact": self.exact, "op": kernel.op, "quantized": "blocks" in results}
        fixed |= {"rotated": (), **kernel.options}
        run = kernel.run or width
        grid = ceil_div(run, 256), width // run
        return Launch(
            "rows",
            lambda step: (fixed, (*grid, step.count(y.rows))),
            {"pitch": width, "run": run, **kernel.shape},
            dict(zip(kernel.bindings, sources, strict=True)) | results,
            y.rows,
        )


def _with_rounding_nodes(graph: Graph) -> Graph:
    """Products by expert read their inputs where they lie, so a rounding can be a shared node."""
    nodes: list[Node] = []
    made: dict[tuple[str, Op], str] = {}
    for node in graph.nodes:
        op, inputs = node.op, node.inputs
        if isinstance(op, ops.Quantize | ops.Round):
            made[inputs[0], op] = node.name
        elif isinstance(op, ops.ExpertMatMul) and op.rounding:
            x = graph.named[inputs[0]]
            if (x.name, op.rounding) not in made:
                nodes.append(Node(f"{node.name}~rounded", op.rounding, (x.name,), x.width))
                made[x.name, op.rounding] = nodes[-1].name
            inputs = made[x.name, op.rounding], inputs[1]
        nodes.append(replace(node, inputs=inputs))
    return replace(graph, nodes=tuple(nodes))
