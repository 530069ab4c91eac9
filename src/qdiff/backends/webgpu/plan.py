"""Turns a graph into kernel launches.

There are three fusions, and none changes a bit: an operation on rows also quantizes its result,
a product adds the residual, and attention rotates its own queries and keys.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass

import numpy as np

from qdiff import graph as ops
from qdiff.backends.interface import entry_for
from qdiff.backends.webgpu.device import QUERIES, Buffer
from qdiff.backends.webgpu.layout import Matrix, ceil_div, head_bytes, leading_grid, pitch
from qdiff.backends.webgpu.rows import ROW_KERNELS, RowKernel
from qdiff.backends.webgpu.step import NO_WINDOW, Rows, Step
from qdiff.files.tensor import Tensor
from qdiff.graph import Graph, Node
from qdiff.graph.weights import Weights, integer_parts
from qdiff.numerics.exact import BLOCK

BLOCK_BYTES = 80  # A quantized block of activations; see rows.wgsl.


@dataclass(frozen=True)
class Tile:
    """A workgroup of a product: `lanes` x `slices` threads, each with `rows` x `tokens` sums."""

    lanes: int
    slices: int
    rows: int
    tokens: int


@dataclass(frozen=True)
class Tuning:
    """How the kernels share out their work. No choice here changes a bit under `exact`."""

    few_tokens: int
    few: Tile  # For products of up to `few_tokens`.
    many: Tile
    unrolled: bool


HARDWARE = Tuning(8, Tile(16, 16, 1, 1), Tile(64, 1, 2, 8), unrolled=True)
# A software adapter pays for every load and every idle thread, and compiles slowly.
SOFTWARE = Tuning(1, Tile(16, 2, 2, 1), Tile(16, 1, 4, 2), unrolled=False)


@dataclass(frozen=True)
class Value:
    """Something that a step computes. Values whose lives do not overlap may share a buffer."""

    name: str
    rows: Rows
    row_bytes: int


Options = dict[str, object]
Grid = tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: str
    # The template's options and the workgroups, for a step.
    configure: Callable[[Step], tuple[Options, Grid]]
    shape: Mapping[str, float]
    buffers: Mapping[str, Value | Buffer]
    rows: Rows
    layer: int | None = None  # Whose cache it uses.


class Planner:
    def __init__(
        self,
        graph: Graph,
        tuning: Tuning,
        matrices: Mapping[Weights, Matrix],
        vectors: Mapping[Tensor, Buffer],
    ) -> None:
        self.graph, self.tuning, self.matrices, self.vectors = graph, tuning, matrices, vectors
        self.exact = graph.arithmetic == "exact"
        self.readers = Counter([*graph.outputs, *(x for node in graph.nodes for x in node.inputs)])
        self.order = {node.name: index for index, node in enumerate(graph.nodes)}
        self.absorbed: set[str] = set()  # Nodes that another node's launch computes.
        self.partners: dict[str, Node] = {}  # The node that a launch computes besides its own.
        for node in graph.nodes:
            self._fuse(node)

    def launches(self) -> Iterator[Launch]:
        for node in self.graph.nodes:
            if node.inputs and node.name not in self.absorbed:
                yield from self._lower(node)

    def value(self, name: str) -> Value:
        node = self.graph.named[name]
        quantized = isinstance(node.op, ops.Quantize)
        size = node.width // BLOCK * BLOCK_BYTES if quantized else 4 * pitch(node.width)
        return Value(name, "wanted" if name in self.graph.narrow else "tokens", size)

    def _fuse(self, node: Node) -> None:
        sources = [self.graph.named[name] for name in node.inputs]
        match node.op:
            case ops.Quantize():
                (x,) = sources
                by_rows = isinstance(x.op, ops.Pointwise | ops.RowOp | ops.Attention | ops.Last)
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

    def _lower(self, node: Node) -> Iterator[Launch]:
        inputs = [self.value(name) for name in node.inputs]
        match op := node.op:
            case ops.MatMul():
                yield from self._matmul(node, op, inputs[0])
            case ops.Attention():
                yield from self._attention(node, op)
            case _:
                describe = entry_for(ROW_KERNELS, op)
                assert describe is not None
                kernel = describe(op, [self.graph.named[name].width for name in node.inputs])
                yield self._rows(node, kernel, [*inputs, *(self.vectors[x] for x in op.vectors)])

    def _rows(self, node: Node, kernel: RowKernel, sources: list[Value | Buffer]) -> Launch:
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

    def _matmul(self, node: Node, op: ops.MatMul, x: Value) -> Iterator[Launch]:
        matrix, tuning, total = self.matrices[op.weights], self.tuning, self.partners.get(node.name)
        y = self.value((total or node).name)
        residual = [self.value(name) for name in total.inputs if name != node.name] if total else []
        fixed = {"exact": self.exact, **_format_options(op.weights)}
        options = {
            tile: fixed | asdict(tile) | {"unrolled": tuning.unrolled and tile is tuning.few}
            for tile in (tuning.few, tuning.many)
        }

        for rows, buffer in matrix.pieces:

            def configure(step: Step, rows: int = len(rows)) -> tuple[Options, Grid]:
                tokens = step.count(y.rows)
                tile = tuning.few if tokens <= tuning.few_tokens else tuning.many
                grid = ceil_div(tokens, tile.tokens), ceil_div(rows, tile.lanes * tile.rows), 1
                return options[tile], grid

            shape = {
                "tile_vectors": matrix.tile_vectors,
                "body_vectors": matrix.body_vectors,
                "blocks": op.weights.columns // BLOCK,
                "rows": len(rows),
                "first_row": rows.start,
                "pitch": pitch(node.width),
                "has_bias": op.bias is not None,
                "has_residual": bool(residual),
            }
            # A binding that goes unread still needs some buffer.
            buffers = {"bodies": buffer, "heads": buffer, "x": x, "y": y}
            buffers["bias"] = self.vectors[op.bias] if op.bias else buffer
            buffers["residual"] = residual[0] if residual else buffer
            yield Launch("matmul", configure, shape, buffers, y.rows)

    def _attention(self, node: Node, op: ops.Attention) -> Iterator[Launch]:
        q, k, v = (self.graph.named[name] for name in node.inputs)
        fixed: Options = {"exact": self.exact, "head_size": op.head_size}
        storing = fixed | {"rotated": ()}
        sources = {"q": q.name, "k": k.name, "v": v.name}
        if isinstance(q.op, ops.Rope) and q.name in self.absorbed:
            sources |= {"q": q.inputs[0], "k": k.inputs[0], "angles": q.inputs[1]}
            storing |= {"rotated": ("q", "k"), "pairing": q.op.pairing}
        sharers, records = op.heads // op.kv_heads, 4 * op.heads * (op.head_size + 4)
        queries = Value(f"{node.name}~queries", "tokens", records)
        parts = Value(f"{node.name}~parts", "parts", records)
        window = min(op.window or NO_WINDOW, NO_WINDOW)
        shape = {"heads": op.heads, "kv_heads": op.kv_heads, "scale": op.scale, "window": window}

        def store(step: Step) -> tuple[Options, Grid]:
            return storing, (sharers + 2, op.kv_heads, step.tokens)

        def attend(step: Step) -> tuple[Options, Grid]:
            tiles = step.tiles(op.window) if step.split else 1
            options = fixed | {"unrolled": self.tuning.unrolled}
            return options, (
                step.runs * ceil_div(step.longest * sharers, QUERIES),
                op.kv_heads,
                tiles,
            )

        values = {binding: self.value(name) for binding, name in sources.items()}
        yield Launch("store", store, shape, values | {"queries": queries}, "tokens", op.layer)
        buffers = {"queries": queries, "parts": parts}
        yield Launch("attend", attend, shape, buffers, "tokens", op.layer)
        yield self._rows(node, RowKernel("join", shape=shape, options=fixed), [parts])


def _format_options(weights: Weights) -> Options:
    """What the kernel must know of a format, read off a block of zeros."""
    format = weights.format
    options: Options = {"format": format.name, "head_bytes": head_bytes(format)}
    options["body_bytes"] = format.block_bytes - head_bytes(format)
    options["grid_bytes"] = len(leading_grid(format))
    if not format.is_float:
        parts = integer_parts(np.zeros((1, format.block_bytes), np.uint8), format)
        options["parts"], options["group"] = len(parts), parts[0].codes.shape[-1]
        options["minimums"] = parts[0].minimums is not None
    return options
