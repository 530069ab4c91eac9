"""The definition of `exact` for a mixture's router. exact.py says how to read it."""

from typing import Literal

import numpy as np

from qdiff.arrays import Floats, Integers
from qdiff.errors import QdiffError
from qdiff.numerics.activations import sigmoid
from qdiff.numerics.exact import LOG2_E, NOT_FINITE, exp2
from qdiff.numerics.formula import Formula

Scoring = Literal["softmax", "sigmoid"]

SIGMOID = Formula.trace(sigmoid, 1)


def odds(logits: Floats, scoring: Scoring) -> Floats:
    """Each expert's weight, before any division by a sum. It is at least 2^-64."""
    if not np.isfinite(logits).all():
        raise QdiffError(NOT_FINITE)
    if scoring == "sigmoid":
        return SIGMOID(logits)
    return exp2((logits - logits.max(-1, keepdims=True)) * LOG2_E)


def best(merits: Floats, count: int) -> Integers:
    """The indices of the largest of each row, in order of rank. Of equal ones, the lowest wins."""
    return np.argsort(-merits, axis=-1, kind="stable")[..., :count]


def in_best_groups(merits: Floats, groups: int, used: int, leaders: int) -> Floats:
    """`merits`, with minus infinity outside the groups whose `leaders` have the largest sums."""
    grouped = merits.reshape(len(merits), groups, -1)
    sums = sum_in_order(np.take_along_axis(grouped, best(grouped, leaders), -1))[..., 0]
    kept = np.zeros(sums.shape, bool)
    np.put_along_axis(kept, best(sums, used), True, -1)
    return np.where(kept[..., None], grouped, -np.inf).reshape(merits.shape)


def sum_in_order(x: Floats) -> Floats:
    """Along the last axis, which stays, from the first to the last."""
    return np.cumsum(x, axis=-1)[..., -1:]
