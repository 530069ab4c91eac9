"""Turns a graph into kernel launches.

There are three fusions, and none changes a bit: an operation on rows also quantizes its result,
a product adds the residual, and attention rotates its own queries and keys.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Literal

import numpy as np

from qdiff import graph as ops
from qdiff.backends.webgpu.device import QUERIES, Buffer
from qdiff.backends.webgpu.layout import Matrix, ceil_div, head_bytes
from qdiff.errors import QdiffError
from qdiff.files.tensor import Tensor
from qdiff.graph import Graph, Node
from qdiff.graph.weights import Weights, integer_parts
from qdiff.numerics.exact import BLOCK, TILE
from qdiff.numerics.rounding import HALF, INT16

Rows = Literal["tokens", "wanted", "parts"]
BLOCK_BYTES = 80  # A quantized block of activations; see rows.wgsl.
NO_WINDOW = 2**32 - 1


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
class Step:
    """The tokens of one segment that run together."""

    start: int
    tokens: int
    wanted: int
    split: bool  # Whether each of attention's tiles gets workgroups of its own.

    def tiles(self, window: int | None = None) -> int:
        first = max(0, self.start + 1 - (window or NO_WINDOW))
        return ceil_div(self.start + self.tokens, TILE) - first // TILE

    def count(self, rows: Rows) -> int:
        if rows == "parts":
            return self.tokens * (self.tiles() if self.split else 1)
        return self.tokens if rows == "tokens" else self.wanted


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
    # The template's options and the workgroups, for a step. Attention's y is set by its cache.
    configure: Callable[[Step], tuple[Options, Grid]]
    shape: Mapping[str, float]
    buffers: Mapping[str, Value | Buffer]
    rows: Rows
    layer: int | None = None  # Whose cache it uses.


def pitch(width: int) -> int:
    """The floats that a row of a value takes."""
    return ceil_div(width, BLOCK) * BLOCK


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
                by_rows = isinstance(x.op, ops.Norm | ops.Gate | ops.Attention | ops.Last)
                if by_rows and x.name not in self.partners:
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
        x, *others = map(self.value, node.inputs)
        match op := node.op:
            case ops.MatMul() if op.weight_rounding == "none" and not op.half_total:
                yield from self._matmul(node, op, x)
            case ops.Attention():
                yield from self._attention(node, op)
            case ops.Norm() if op.weight.columns % BLOCK == 0:
                buffers = {"x": x, "weight": self.vectors[op.weight]}
                yield self._rows(node, "norm", buffers, op.weight.columns, {"epsilon": op.epsilon})
            case ops.Rope():
                options: Options = {"pairing": op.pairing, "rotated": ("x",)}
                buffers = {"x": x, "angles": others[0]}
                yield self._rows(node, "rope", buffers, op.head_size, options=options)
            case ops.Gate():
                yield self._rows(node, op.activation, {"x": x, "other": others[0]})
            case ops.Add():
                yield self._rows(node, "add", {"x": x, "other": others[0]})
            case ops.Last():
                yield self._rows(node, "last", {"x": x})
            case ops.Quantize() if self.exact and op.rounding == INT16:
                yield self._rows(node, "copy", {"x": x})
            case ops.Round() if op.rounding == HALF:
                yield self._rows(node, "half", {"x": x})
            case _:
                raise QdiffError(f"WebGPU has no kernel for {node.name}. Run it on the CPU.")

    def _rows(
        self,
        node: Node,
        op: str,
        buffers: Mapping[str, Value | Buffer],
        run: int | None = None,
        shape: Mapping[str, float] | None = None,
        options: Options | None = None,
    ) -> Launch:
        y, width = self.value(node.name), pitch(node.width)
        results = {"y": y}
        if isinstance(node.op, ops.Quantize):
            results = {"y": Value(f"{node.name}~floats", y.rows, 4 * width), "blocks": y}
        elif node.name in self.partners:
            results["blocks"] = self.value(self.partners[node.name].name)
        fixed = {"exact": self.exact, "op": op, "quantized": "blocks" in results, "rotated": ()}
        fixed |= options or {}
        run = run or width
        grid = ceil_div(run, 256), width // run
        return Launch(
            "rows",
            lambda step: (fixed, (*grid, step.count(y.rows))),
            {"pitch": width, "run": run, **(shape or {})},
            {**buffers, **results},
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
        storing = fixed | {"rotated": (), "half_cache": op.cache == "f16" and not self.exact}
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
            return storing, (sharers + 2, 0, step.tokens)

        def attend(step: Step) -> tuple[Options, Grid]:
            tiles = step.tiles(op.window) if step.split else 1
            options = fixed | {"unrolled": self.tuning.unrolled}
            return options, (ceil_div(step.tokens * sharers, QUERIES), 0, tiles)

        values = {binding: self.value(name) for binding, name in sources.items()}
        yield Launch("store", store, shape, values | {"queries": queries}, "tokens", op.layer)
        buffers = {"queries": queries, "parts": parts}
        yield Launch("attend", attend, shape, buffers, "tokens", op.layer)
        yield self._rows(node, "join", {"x": parts}, shape=shape, options=fixed)


def _format_options(weights: Weights) -> Options:
    """What the kernel must know of a format, read off a block of zeros."""
    format = weights.format
    options: Options = {"format": format.name, "head_bytes": head_bytes(format)}
    if not format.is_float:
        parts = integer_parts(np.zeros((1, format.block_bytes), np.uint8), format)
        options["parts"], options["group"] = len(parts), parts[0].codes.shape[-1]
        options["minimums"] = parts[0].minimums is not None
    return options
