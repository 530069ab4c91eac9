"""Log-probabilities and embeddings under `exact`, with the same bits everywhere: no libm."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from qdiff.arrays import Floats
from qdiff.errors import QdiffError
from qdiff.numerics import exact
from qdiff.numerics.exact import f32

Pooling = Literal["mean", "cls", "last"]

MASS_BITS = 40  # Of each token's odds. Eight million of them still sum within 64 bits.
LN_2 = 0.6931471805599453


@dataclass(frozen=True)
class Score:
    """A token's log-probability, before any penalty, bias, mask or temperature."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()  # The likeliest tokens in its place, best first.


def _log(x: float) -> float:
    """The natural logarithm of x >= 1, in float64, by the series of atanh."""
    fraction, exponent = math.frexp(x)
    z = (2 * fraction - 1) / (2 * fraction + 1)  # Under 1/3, so the 17th term is below an ulp.
    series = 0.0
    for odd in range(31, 0, -2):
        series = series * (z * z) + 1 / odd
    return (exponent - 1) * LN_2 + 2 * z * series


def log_softmax(logits: Floats) -> Floats:
    """Of one row. The odds are summed as integers, so in any order."""
    with np.errstate(over="ignore", invalid="ignore"):
        below = logits - logits.max()
        if not math.isfinite(below.min()):
            raise QdiffError(exact.NOT_FINITE)
        odds = exact.exp2(exact.flush(below * exact.LOG2_E))
    mass = int(np.rint(odds * f32(2**MASS_BITS)).astype(np.int64).sum())
    return exact.flush(below - f32(_log(float(mass) / 2**MASS_BITS)))


def score(logits: Floats, token: int, top: int = 0) -> Score:
    """The `top` tokens are ranked as in sampling: by logit, then by lowest id."""
    logprobs, best = log_softmax(logits), []
    if top := min(top, len(logits)):
        ids = np.flatnonzero(logits >= np.partition(logits, -top)[-top])
        best = ids[np.argsort(-logits[ids], kind="stable")][:top].tolist()
    return Score(token, float(logprobs[token]), tuple((i, float(logprobs[i])) for i in best))


def pool(pooled: Floats | None, rows: Floats, pooling: Pooling) -> Floats:
    """Join the final norm's next rows to what is `pooled` of those before them."""
    if pooling == "last":
        return rows[-1]
    if pooled is None:
        pooled, rows = rows[0], rows[1:]
    if pooling == "mean":  # The sum has the mean's direction, and only that is kept.
        for row in rows:
            pooled = pooled + row
    return pooled


def unit(vector: Floats) -> Floats:
    """Scaled to length 1. Zeros stay zeros."""
    vector = exact.flush(vector)
    with np.errstate(over="ignore"):
        length = np.sqrt(exact.sum_of_squares(vector))
    if not np.isfinite(length):
        raise QdiffError(exact.NOT_FINITE)
    return exact.flush(vector / length) if length else vector
