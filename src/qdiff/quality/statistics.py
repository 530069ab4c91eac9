"""95% intervals and tests for figures that are measured along a text.

Neighbouring tokens share a topic and a context, so their errors are correlated, and the usual
standard error is too small. The text is cut into a few long batches instead, whose means are nearly
independent. SciPy has the distribution, but would triple the size of an install.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from qdiff.arrays import Array

MAX_BATCHES = 16
SIGNIFICANCE = 0.05
NORMAL_BOUND = 1.959964


@dataclass(frozen=True)
class Estimate:
    """A figure and its 95% interval, which is None if the text is a single chunk."""

    value: float
    interval: tuple[float, float] | None

    def exp(self) -> "Estimate":
        bounds = self.interval and (_exp(self.interval[0]), _exp(self.interval[1]))
        return Estimate(_exp(self.value), bounds)


def mean(values: Array, least: float = -math.inf) -> Estimate:
    """The mean of `values`, [chunks, tokens], which cannot be under `least`."""
    centre, error, freedom = _batch_means(values)
    if not freedom:
        return Estimate(centre, None)
    reach = _t_bound(freedom) * error
    return Estimate(centre, (max(centre - reach, least), centre + reach))


def share(flags: Array) -> Estimate:
    """The share of `flags`, [chunks, tokens], that are set."""
    batched = mean(flags, least=0.0)
    if batched.interval is None:
        return batched
    # Batches that all agree have no spread, yet prove no more than independent draws would.
    low, high = _wilson(batched.value, flags.size)
    bounds = min(batched.interval[0], low), min(max(batched.interval[1], high), 1.0)
    return Estimate(batched.value, bounds)


def independent_share(count: int, total: int) -> Estimate:
    return Estimate(count / total, _wilson(count / total, total))


def quantile(values: Array, level: float) -> Estimate:
    """Woodruff's interval: bound the share of values below the estimate, and map that back."""
    value = float(np.quantile(values, level))
    below = share(values <= value).interval
    if below is None:
        return Estimate(value, None)
    low, high = np.quantile(values, [min(below[0], level), max(below[1], level)])
    return Estimate(value, (float(low), float(high)))


def p_value(differences: Array) -> float | None:
    """The chance of a mean so far from zero, if paired `differences` have a true mean of zero."""
    centre, error, freedom = _batch_means(differences)
    if not freedom:
        return None
    return _t_tails(abs(centre) / error, freedom) if error else float(centre == 0)


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjust for testing many pairs at once, so that any false finding has a chance of 5%."""
    adjusted, floor = list(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[index] = floor = max(floor, min(1.0, (len(p_values) - rank) * p_values[index]))
    return adjusted


def _batch_means(values: Array) -> tuple[float, float, int]:
    """The mean, its standard error, and that error's degrees of freedom."""
    flat, count = values.astype(np.float64).reshape(-1), min(len(values), MAX_BATCHES)
    if count == 1:
        return float(flat.mean()), math.inf, 0
    means = [batch.mean() for batch in np.array_split(flat, count)]
    return float(flat.mean()), float(np.std(means, ddof=1)) / math.sqrt(count), count - 1


def _t_tails(t: float, freedom: int) -> float:
    """P(|T| > t) for Student's T. Whole degrees of freedom give a finite series."""
    angle, odd = math.atan(t / math.sqrt(freedom)), freedom % 2
    series, term = 0.0, math.cos(angle) if odd else 1.0
    for power in range(odd, freedom - 1, 2):
        series += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    within = math.sin(angle) * series
    return max(0.0, 1 - ((angle + within) * 2 / math.pi if odd else within))


@cache
def _t_bound(freedom: int) -> float:
    low, high = 0.0, 16.0
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if _t_tails(middle, freedom) > SIGNIFICANCE else (low, middle)
    return high


def _wilson(found: float, total: int) -> tuple[float, float]:
    pull = NORMAL_BOUND**2 / total
    reach = math.sqrt(pull * found * (1 - found) + pull**2 / 4)
    low, high = ((found + pull / 2 + side * reach) / (1 + pull) for side in (-1, 1))
    return min(max(low, 0.0), found), max(min(high, 1.0), found)


def _exp(value: float) -> float:
    return math.exp(min(value, 700))  # A broken model's loss can be past what a float holds.
