"""Attention in NumPy, with a place for each thing that an engine can do otherwise."""

from collections.abc import Callable

import numpy as np

from qdiff.arrays import Array, Floats, Integers
from qdiff.backends.interface import Segment
from qdiff.diagnosis.emulation.forward import remembered
from qdiff.graph import Attention

Mask = Callable[[Integers, Integers], Array]  # Of a column of queries and a row of keys: positions.


def softmax(scores: Floats) -> Floats:
    odds = np.exp(scores - scores.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def causal(queries: Integers, keys: Integers) -> Array:
    return keys <= queries


def grouped(op: Attention) -> Integers:
    return np.arange(op.heads) // (op.heads // op.kv_heads)


def attention(
    op: Attention,
    segment: Segment,
    q: Floats,
    k: Floats,
    v: Floats,
    *,
    softmax: Callable[[Floats], Floats] = softmax,
    mask: Mask = causal,
    kv_heads: Callable[[Attention], Integers] = grouped,
    value_heads: Callable[[Attention], Integers] | None = None,
    empty_slots: Callable[[Integers], Array] | None = None,
    future: Callable[[Floats], Floats] | None = None,
) -> Floats:
    """`empty_slots` counts the unwritten slots that each query reads, whose keys are all 0.

    `future` changes the scores of later keys, where `mask` shows any.
    """
    k, v = remembered(segment, (op.layer, "k"), k), remembered(segment, (op.layer, "v"), v)
    q = q.reshape(len(q), op.heads, -1).swapaxes(0, 1)
    k, v = (x.reshape(len(x), op.kv_heads, -1).swapaxes(0, 1) for x in (k, v))
    k, v = k[kv_heads(op)], v[(value_heads or kv_heads)(op)]

    end = segment.start + segment.tokens
    queries, keys = np.arange(segment.start, end)[:, None], np.arange(end)
    visible = mask(queries, keys) & (queries - keys < (op.window or end))
    visible[~visible.any(-1), 0] = True
    scores = q @ k.swapaxes(1, 2) * np.float32(op.scale)
    scores = np.where(keys > queries, future(scores), scores) if future else scores
    scores = np.where(visible, op.cap * np.tanh(scores / op.cap) if op.cap else scores, -np.inf)
    # Scores with no value. Empty slots together weigh as one that is their count's logarithm.
    extras = [op.sinks.floats()[:, None, None]] if op.sinks else []
    if empty_slots:
        extras.append(np.log(np.maximum(empty_slots(queries), 0), dtype=scores.dtype))
    scores = np.dstack([scores, *(np.broadcast_to(x, (*scores.shape[:2], 1)) for x in extras)])
    return np.hstack(list(softmax(scores)[..., :end] @ v))
