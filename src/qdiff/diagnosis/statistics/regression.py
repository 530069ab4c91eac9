"""Tests bugs as hypotheses: does an error lie along the direction that a bug would cause?

Errors and directions are [rows, numbers], scaled so that rounding noise is about even across them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qdiff.arrays import Floats
from qdiff.diagnosis.catalogue.variants import Fault, Variant
from qdiff.diagnosis.thresholds import (
    ALIGNED,
    EXCLUDED,
    FEW_ROWS,
    INFLATION,
    LEAD,
    SIGNIFICANT,
    SLOPES,
    SUSPECT,
    SUSPECT_SHARE,
)


def dot(a: Floats, b: Floats) -> float:
    return float(row_dots(a, b).sum())


def row_dots(a: Floats, b: Floats) -> Floats:
    return np.einsum("ij,ij->i", a, b, dtype=np.float64)


def correlation(a: Floats, b: Floats) -> float:
    return dot(a, b) / (math.sqrt(dot(a, a) * dot(b, b)) or 1.0)


@dataclass(frozen=True)
class Regression:
    fault: Fault
    variant: Variant
    slope: float
    uncertainty: float
    explained: float  # The share of the squared error that goes at a slope of 1.
    typical: float  # The same in the median row. A broken model is chaotic in some rows.
    alignment: float  # The correlation of the error with the direction.

    @property
    def significant(self) -> bool:
        return self.slope > SIGNIFICANT * self.uncertainty

    @property
    def matches(self) -> bool:
        return self.significant and SLOPES[0] < self.slope < SLOPES[1]

    @property
    def promise(self) -> float:
        """The share of the squared error that the best multiple of the direction explains."""
        is_lead = self.slope > LEAD * self.uncertainty or self.alignment > ALIGNED
        return self.alignment**2 if is_lead else 0.0

    @property
    def suspect(self) -> bool:
        """Whether it shows too much for a run to be called expected."""
        leans = self.slope > max(0.5, SUSPECT * self.uncertainty)
        return leans and (not self.excluded or self.explained > SUSPECT_SHARE)

    @property
    def excluded(self) -> bool:
        return abs(self.slope - 1) > max(EXCLUDED[0] * self.uncertainty, EXCLUDED[1])


def slope_of(
    error: Floats, direction: Floats, freedom: float, draws: Sequence[Floats]
) -> tuple[float, float]:
    """The slope and its standard error.

    `freedom` counts the independent numbers in a row, and `draws` are samples of rounding noise.
    """
    length = dot(direction, direction)
    slope = dot(error, direction) / length
    rest = error - np.float32(slope) * direction
    # The larger of two variances: from the size of what is left, and from its scatter by row.
    even = row_dots(rest, rest) @ row_dots(direction, direction) / freedom
    scatter = np.square(row_dots(rest, direction)).sum()
    uncertainty = INFLATION * math.sqrt(max(even, scatter)) / length
    # A rounding at one position moves all later ones alike, and more rows do not dilute it.
    if leanings := [correlation(draw, direction) ** 2 for draw in draws]:
        uncertainty = max(uncertainty, math.sqrt(np.mean(leanings) * dot(rest, rest) / length))
    return slope, uncertainty * math.hypot(1, FEW_ROWS / len(error))


def regress(
    fault: Fault,
    variant: Variant,
    error: Floats,
    direction: Floats,
    freedom: float,
    draws: Sequence[Floats],
) -> Regression:
    slope, uncertainty = slope_of(error, direction, freedom, draws)
    explained = (2 * slope - 1) * dot(direction, direction) / (dot(error, error) or 1.0)
    left = error - direction
    typical = 1 - np.median(row_dots(left, left) / np.maximum(row_dots(error, error), 1e-300))
    alignment = correlation(error, direction)
    return Regression(fault, variant, slope, uncertainty, explained, float(typical), alignment)
