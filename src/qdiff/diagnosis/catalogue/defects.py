"""Operations done wrong, in NumPy. Each takes its node's operation, the step and its inputs."""

from collections.abc import Callable

import numpy as np

from qdiff.arrays import Array, Floats
from qdiff.backends.interface import Segment
from qdiff.diagnosis.emulation.forward import remembered
from qdiff.files.formats import Groups
from qdiff.graph import Attention, MatMul, Norm, Rope
from qdiff.numerics.rounding import FloatRounding

HALF_MAX = 65504.0


def softmax(scores: Floats) -> Floats:
    odds = np.exp(scores - scores.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def narrow_softmax(scores: Floats, rounding: FloatRounding, whole: bool) -> Floats:
    """The running sum is rounded, and so drops small terms. With `whole`, so is every step."""
    step = rounding.floats if whole else np.asarray
    scores = step(scores)
    odds = step(np.exp(step(scores - scores.max(-1, keepdims=True))))
    total = np.zeros(odds.shape[:-1], odds.dtype)
    for term in np.ascontiguousarray(np.moveaxis(odds, -1, 0)):
        total = rounding.floats(total + term)
    return step(odds / total[..., None])


def attention(
    op: Attention,
    segment: Segment,
    q: Floats,
    k: Floats,
    v: Floats,
    *,
    softmax: Callable[[Floats], Floats] = softmax,
    youngest: int = 0,
    tiled: bool = False,
) -> Floats:
    """`youngest` is the age of the latest key that a query sees: 0 for its own."""
    k, v = remembered(segment, (op.layer, "k"), k), remembered(segment, (op.layer, "v"), v)
    q, k, v = (x.reshape(len(x), -1, op.head_size).swapaxes(0, 1) for x in (q, k, v))
    heads = np.arange(op.heads)
    shared = heads % op.kv_heads if tiled else heads // (op.heads // op.kv_heads)

    end = segment.start + segment.tokens
    age = np.arange(segment.start, end)[:, None] - np.arange(end)
    visible = (age >= youngest) & (age < (op.window or end))
    visible[~visible.any(-1), 0] = True
    scores = np.where(visible, q @ k[shared].swapaxes(1, 2) * np.float32(op.scale), -np.inf)
    return np.hstack(list(softmax(scores) @ v[shared]))


def twice_permuted_rope(op: Rope, segment: Segment, x: Floats, angles: Floats) -> Floats:
    """Neighbours are rotated, but in heads that were already put in the order for halves."""
    half = op.head_size // 2
    permuted = x.reshape(-1, half, 2).swapaxes(1, 2).reshape(x.shape)
    return op.ideal(permuted, angles).reshape(-1, 2, half).swapaxes(1, 2).reshape(x.shape)


def overflowing_norm(op: Norm, segment: Segment, x: Floats, *, summed: bool) -> Floats:
    """Squares, or their sum, in the range of f16. Its rounding is left out, as that is no bug."""
    runs = x.reshape(len(x), -1, op.weight.columns)
    squares = np.square(runs)
    largest = squares.sum(-1, keepdims=True) if summed else squares.max(-1, keepdims=True)
    mean = np.where(largest > HALF_MAX, np.inf, squares.mean(-1, keepdims=True))
    return (runs / np.sqrt(mean + op.epsilon) * op.weight.floats()).reshape(x.shape)


def misread_matmul(
    op: MatMul, segment: Segment, x: Floats, *, misread: Callable[[Groups], Groups]
) -> Floats:
    """One slab at a time, so that no changed copy of the weights is ever held."""
    tensor = op.weights.tensor
    slabs = (misread(tensor.format.unpack(rows)).floats() for _, rows in tensor.slabs())
    y = np.hstack([x @ slab.T for slab in slabs])
    return y if op.bias is None else y + op.bias.floats()


def with_codes(groups: Groups, codes: Array) -> Groups:
    return Groups(codes.reshape(groups.codes.shape), groups.scales, groups.minimums)


def swap_nibbles(groups: Groups, run: int) -> Groups:
    """Bytes hold `run` weights in their low nibbles, then the next `run` in their high ones."""
    return with_codes(groups, groups.codes.reshape(-1, 2, run)[:, ::-1])


def interleave_nibbles(groups: Groups, run: int) -> Groups:
    return with_codes(groups, groups.codes.reshape(-1, 2, run).swapaxes(1, 2))


def shift_codes(groups: Groups, by: int) -> Groups:
    return with_codes(groups, groups.codes.astype(np.int16) + by)


def unsigned_codes(groups: Groups) -> Groups:
    return with_codes(groups, groups.codes.view(np.uint8))


def scale_minimums(groups: Groups, by: float) -> Groups:
    assert groups.minimums is not None
    return Groups(groups.codes, groups.scales, groups.minimums * by)
