"""A rounded KV cache, as a change of the forward pass."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from qdiff.arrays import Floats
from qdiff.backends.interface import Segment
from qdiff.diagnosis.catalogue.quantizers import WHOLE_ROW, Quantizer
from qdiff.diagnosis.emulation.attention import attention
from qdiff.diagnosis.emulation.forward import Forward, remembered
from qdiff.files.tensor import Tensor
from qdiff.graph import Attention, MatMul, Node, Op, Round
from qdiff.graph.weights import Weights
from qdiff.numerics.rounding import BlockRounding, Rounding


@dataclass(frozen=True)
class RoundedCache:
    keys: Rounding
    values: Rounding
    queries: Rounding | None = None
    rotated: bool = False  # Recent llama.cpp rotates each head first, which evens out its values.
    # The first call attends to its own keys and values as they are, as in OpenVINO and vLLM.
    unread_at_first: bool = False

    def __call__(self, forward: Forward) -> Forward:
        cached: set[str] = set()

        def rewrite(node: Node) -> list[Node]:
            if not isinstance(node.op, Attention):
                return [node]
            q, k, v = (forward.graph.named[name] for name in node.inputs)
            size, run = node.op.head_size, node.op.head_size & -node.op.head_size
            qs = self._stored(f"{node.name}~queries", q, self.queries, size, run)
            ks = self._stored(f"{node.name}~keys", k, self.keys, size, run)
            vs = self._stored(f"{node.name}~values", v, self.values, size, min(run, 64))
            cached.update(x.name for x in (*ks[1:], *vs[1:]))
            inputs = (qs[-1].name, ks[-1].name, vs[-1].name) + (k.name, v.name) * is_first
            return [*qs[1:], *ks[1:], *vs[1:], replace(node, inputs=inputs)]

        is_first = self.unread_at_first and forward.start < forward.first_call
        changed = in_numpy(forward.rewrite(rewrite))
        changed = replace(changed, cached=frozenset(cached))
        if is_first:
            return replace(changed.compute(Attention, _past_the_cache), until=forward.first_call)
        return changed.compute(Attention, attention) if self.unread_at_first else changed

    def _stored(
        self, name: str, x: Node, rounding: Rounding | None, head_size: int, run: int
    ) -> list[Node]:
        if isinstance(rounding, Quantizer) and rounding.block == WHOLE_ROW:
            rounding = replace(rounding, block=head_size)
        if isinstance(rounding, BlockRounding) and x.width % rounding.block:
            rounding = None  # No engine offers it for such heads.
        ops: list[Op] = [Round(rounding)] if rounding else []
        if ops and self.rotated and run >= 64:
            ops = [_hadamard(x.width, run), *ops, _hadamard(x.width, run)]
        nodes = [x]
        for op in ops:
            nodes.append(Node(f"{name}.{len(nodes)}", op, (nodes[-1].name,), x.width))
        return nodes


def in_numpy(forward: Forward) -> Forward:
    """Run the roundings that no back end has."""
    return forward.compute(
        Round, lambda op, _, x: op.rounding.floats(x), lambda op: isinstance(op.rounding, Quantizer)
    )


def mirrored(forward: Forward) -> Forward:
    """Every block rounding errs by as much in the other direction: noise that no engine shares."""
    return forward.compute(
        Round,
        lambda op, _, x: 2 * x - op.rounding.floats(x),
        lambda op: isinstance(op.rounding, BlockRounding),
    )


def _past_the_cache(op: Attention, segment: Segment, q: Floats, *keys_and_values: Floats) -> Floats:
    stored_k, stored_v, k, v = keys_and_values
    remembered(segment, (op.layer, "k"), stored_k)
    remembered(segment, (op.layer, "v"), stored_v)
    unrounded = replace(segment, cache=segment.cache.setdefault("unrounded", {}))
    return attention(op, unrounded, q, k, v)


@cache
def _hadamard(width: int, size: int) -> MatMul:
    """Mixes each run of `size` values. It is its own inverse."""
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]]) / np.sqrt(2)
    return MatMul(Weights(Tensor.from_floats("hadamard", np.kron(np.eye(width // size), matrix))))
