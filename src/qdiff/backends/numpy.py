"""The NumPy back end: the definition that the others must meet, and `reference`."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qdiff import graph as ops
from qdiff.arrays import Array, Floats
from qdiff.backends.interface import Pool, Segment, pages_for, require_kernels
from qdiff.graph import PAGE, Graph, Node
from qdiff.graph.weights import float_weights, integer_parts
from qdiff.host import physical_memory
from qdiff.numerics import exact
from qdiff.numerics.rounding import Blocks, to_half

KEPT_BYTES = 768 << 20  # Decoded weights kept between steps. The rest is decoded at each use.

KINDS = ops.Quantize, ops.Round, ops.MatMul, ops.ExpertMatMul, ops.Attention, ops.Last


class ArrayBlocks:
    """Each block is a dictionary, in which an operation keeps its arrays."""

    def __init__(self, block_bytes: int) -> None:
        self.blocks: list[dict[object, Any]] = []
        self._block_bytes = block_bytes

    def most(self) -> int:
        return physical_memory() // max(self._block_bytes, 1)

    def reserve(self, count: int) -> None:
        self.blocks += [{} for _ in range(count - len(self.blocks))]

    def copy(self, source: int, target: int) -> None:
        self.blocks[target] = copy.deepcopy(self.blocks[source])


class NumpyBackend:
    description = "NumPy"
    step_tokens = 512
    unpacks_inputs = False

    def __init__(self) -> None:
        self._kept: dict[tuple[object, ...], list[Floats]] = {}
        self._room = KEPT_BYTES

    def has_kernel(self, graph: Graph, node: Node) -> bool:
        defines_itself = isinstance(node.op, ops.Pointwise | ops.RowOp | ops.Recurrence)
        return defines_itself or type(node.op) in KINDS

    def compile(self, graph: Graph) -> "NumpyProgram":
        require_kernels(graph, "NumPy", self.has_kernel)
        return NumpyProgram(graph, self)

    def new_pool(self, graph: Graph) -> Pool:
        # It keeps floats of up to 8 bytes, where the graph counts on 2 or 4.
        sizes = graph.page_bytes, graph.state_bytes
        return Pool(*(ArrayBlocks(2 * sum(parts.values())) for parts in sizes))

    def float_slabs(self, op: ops.MatMul, keeps: bool) -> Iterator[Floats]:
        weights, key = op.weights, (op.weights, op.weight_rounding)
        slabs = (
            float_weights(rows, weights.format, op.weight_rounding) for _, rows in weights.slabs()
        )
        size = 4 * weights.rows * weights.columns
        if keeps and key not in self._kept and size <= self._room:
            self._kept[key], self._room = list(slabs), self._room - size
        return iter(self._kept.get(key, slabs))


@dataclass
class NumpyProgram:
    graph: Graph
    backend: NumpyBackend = field(repr=False)

    def __post_init__(self) -> None:
        self.is_exact = self.graph.arithmetic == "exact"
        self.dtype = np.float64 if self.graph.arithmetic == "float64" else np.float32

    def run(self, inputs: Mapping[str, Floats], segments: Sequence[Segment]) -> dict[str, Floats]:
        values: dict[str, Any] = dict(inputs)
        for index, node in enumerate(self.graph.nodes):
            if node.inputs:
                with np.errstate(all="ignore"):
                    y = self.evaluate(node, segments, *(values[name] for name in node.inputs))
                flushes = self.is_exact and not isinstance(y, Blocks)
                values[node.name] = exact.flush(y) if flushes else y
            for name in node.inputs:
                if self.graph.last_use[name] == index:
                    values.pop(name, None)
        return {name: values[name] for name in self.graph.outputs}

    def evaluate(self, node: Node, segments: Sequence[Segment], x: Any, *others: Floats) -> Any:
        """One node's value: floats, or `Blocks` from `Quantize`."""
        if len(x.codes if isinstance(x, Blocks) else x) == 0:
            return np.empty((0, node.width), self.dtype)
        match op := node.op:
            case ops.Pointwise():
                vectors = [vector.floats() for vector in op.vectors]
                if self.is_exact:
                    return op.formula(x, *others, *map(exact.flush, vectors))
                return op.ideal(x, *others, *vectors)
            case ops.RowOp():
                return op.exact(x, *others) if self.is_exact else op.ideal(x, *others)
            case ops.Quantize():
                return op.rounding.blocks(x)
            case ops.Round():
                return op.rounding.floats(x)
            case ops.MatMul():
                return self.matmul(op, x)
            case ops.ExpertMatMul():
                return self.expert_matmul(op, x, *others)
            case ops.Recurrence():
                parts = zip(segments, *(_split(y, segments) for y in (x, *others)), strict=True)
                return np.vstack([self.recurrence(op, *part) for part in parts])
            case ops.Attention():
                parts = zip(segments, *(_split(y, segments) for y in (x, *others)), strict=True)
                return np.vstack([self.attention(op, *part) for part in parts])
            case ops.Last():
                parts = zip(segments, _split(x, segments), strict=True)
                return np.vstack([rows[len(rows) - segment.wanted :] for segment, rows in parts])
        raise TypeError(f"{node.name} cannot be evaluated")

    def matmul(self, op: ops.MatMul, x: Floats | Blocks, keeps: bool = True) -> Floats:
        if isinstance(x, Blocks):
            slabs = (integer_parts(rows, op.weights.format) for _, rows in op.weights.slabs())
            y = np.hstack([self.integer_product(x, parts) for parts in slabs])
        else:
            floats = self.backend.float_slabs(op, keeps)
            y = np.hstack([float_product(op, x, slab) for slab in floats])
        if op.bias is None:
            return y
        return y + (exact.flush(op.bias.floats()) if self.is_exact else op.bias.floats())

    def expert_matmul(self, op: ops.ExpertMatMul, x: Floats, routes: Floats) -> Floats:
        ids = np.clip(routes[:, : routes.shape[1] // 2].astype(np.int64), 0, op.experts - 1)
        rows = np.broadcast_to(x.reshape(len(x), -1, op.columns), (*ids.shape, op.columns))
        y = np.empty((*ids.shape, op.rows), self.dtype)
        for expert in np.unique(ids).tolist():
            own: Floats | Blocks = rows[ids == expert]
            if isinstance(op.rounding, ops.Quantize):
                own = op.rounding.rounding.blocks(rows[ids == expert])
            elif op.rounding:
                own = op.rounding.rounding.floats(rows[ids == expert])
            y[ids == expert] = self.matmul(op.expert(expert), own, keeps=False)
        return y.reshape(len(x), -1)

    def recurrence(self, op: ops.Recurrence, segment: Segment, *inputs: Floats) -> Floats:
        states = segment.cache.pool.states.blocks[segment.cache.state]
        if segment.start == 0:
            states[op.index] = np.zeros(op.state.floats, self.dtype)
        return (op.exact if self.is_exact else op.ideal)(states[op.index], *inputs)

    def integer_product(self, x: Blocks, parts: tuple[Any, ...]) -> Floats:
        if self.is_exact:
            return exact.matmul(x.codes, x.scales, parts)
        (weights,) = parts
        floats = x.floats().astype(np.float64)
        y = floats @ weights.floats().T
        if x.totals is not None and weights.minimums is not None and weights.codes.shape[2] == 32:
            y -= (x.totals - floats.reshape(*x.totals.shape, 32).sum(-1)) @ weights.minimums.T
        return y.astype(self.dtype)

    def attention(
        self, op: ops.Attention, segment: Segment, q: Floats, k: Floats, v: Floats
    ) -> Floats:
        q, k, v = (x.reshape(len(x), -1, op.head_size) for x in (q, k, v))
        if op.cache == "f16" and not self.is_exact:
            k, v = to_half(k), to_half(v)
        k, v = _stored(segment, (op.layer, "keys"), k), _stored(segment, (op.layer, "values"), v)

        visible = attention_mask(op, segment.start, len(q))
        sinks = op.sinks.floats() if op.sinks else np.full(op.heads, -np.inf, np.float32)
        heads, cap = [], op.capping
        for head, sink in enumerate(sinks):
            shared = head // (op.heads // op.kv_heads)
            queries, keys, values = q[:, head], k[:, shared], v[:, shared]
            if self.is_exact:
                rounded = exact.round_heads(keys), exact.round_blocks(values)
                start = exact.sink_states(sinks)[head].tolist() if op.sinks else (-np.inf, 0.0)
                heads.append(exact.attention(queries, *rounded, visible, op.scale, start, cap))
            else:
                scores = queries @ keys.T * op.scale
                scores = op.cap * np.tanh(scores / op.cap) if op.cap else scores
                scores = np.where(visible, scores, -np.inf)
                peak = np.maximum(scores.max(-1, keepdims=True), sink)
                odds = np.exp(scores - peak)
                heads.append(odds / (odds.sum(-1, keepdims=True) + np.exp(sink - peak)) @ values)
        return np.hstack(heads)


def float_product(op: ops.MatMul, x: Floats, weights: Floats) -> Floats:
    if not op.half_total:
        return x @ weights.T
    total = np.zeros((len(x), len(weights)), x.dtype)
    for first in range(0, x.shape[1], op.span):
        span = slice(first, first + op.span)
        total = to_half(total + x[:, span] @ weights[:, span].T)
    return total


def _stored(segment: Segment, key: object, rows: Floats) -> Floats:
    """Write a segment's rows to its pages, and return those of all positions so far."""
    end, blocks = segment.start + len(rows), segment.cache.pool.pages.blocks
    pages = [blocks[page] for page in segment.cache.pages[: pages_for(end)]]
    for position, row in enumerate(rows, segment.start):
        if key not in (page := pages[position // PAGE]):
            page[key] = np.zeros((PAGE, *row.shape), row.dtype)
        page[key][position % PAGE] = row
    return np.concatenate([page[key] for page in pages])[:end]


def attention_mask(op: ops.Attention, start: int, tokens: int) -> Array:
    """Which positions each of the new tokens sees: bool [tokens, start + tokens]."""
    age = np.arange(start, start + tokens)[:, None] - np.arange(start + tokens)
    return (age >= 0) & (age < (op.window or start + tokens))


def _split(x: Floats, segments: Sequence[Segment]) -> list[Floats]:
    return np.split(x, np.cumsum([segment.tokens for segment in segments])[:-1])
