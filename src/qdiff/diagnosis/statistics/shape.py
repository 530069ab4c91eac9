"""How an error changes along the tokens, whatever its size."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from qdiff.arrays import Floats, Integers
from qdiff.diagnosis.thresholds import (
    AMPLE_ROWS,
    ENOUGH_ROWS,
    GROWTH_RATIO,
    LEAST_ROWS,
    ONSET_RATIO,
    STEP_RATIO,
    SURPLUS_SLACK,
)

BESIDE = 8  # The rows on each side of an edge that are compared.


@dataclass(frozen=True)
class Shape:
    step: int | None = None  # The position from which the error is much larger.
    ratio: float = 1.0  # Of the error after the step to that before, or of its end to its start.
    grows: bool = False
    steps: tuple[int, ...] = ()  # `step`, and then any smaller ones.


def shape_of(sizes: Floats, positions: Integers, edges: Iterable[int]) -> Shape:
    """`sizes` are the rows' errors, over those of noise. A step at one of `edges` needs less."""
    sizes, steps = np.maximum(sizes, 1e-30), []
    for edge in edges:
        before, after = sizes[positions < edge][-BESIDE:], sizes[positions >= edge][:BESIDE]
        if rows := min(len(before), len(after)):
            ratio = float(np.median(after) / np.median(before))
            steps += [(ratio, edge)] * (
                ratio > STEP_RATIO + 1 / rows + SURPLUS_SLACK / math.sqrt(rows)
            )
    found = (row for find in (onset, _rise) if (row := find(sizes)))
    if row := next(
        (x for x in found if positions[x] >= LEAST_ROWS), 0
    ):  # RoPE's faults start at 0.
        ratio = float(np.median(sizes[row : row + BESIDE]) / np.median(sizes[:row][-BESIDE:]))
        is_new = all(ratio > ONSET_RATIO * known for known, _ in steps)
        steps += [(ratio, int(positions[row]))] * (is_new and ratio > ONSET_RATIO)
    if steps:
        ratio, step = max(steps)
        return Shape(step, ratio, steps=tuple(at for _, at in sorted(steps, reverse=True)))
    if len(sizes) >= ENOUGH_ROWS:
        first, middle, last = map(np.median, np.array_split(sizes, 3))
        if first < middle < last and last > GROWTH_RATIO * first:
            return Shape(ratio=float(last / first), grows=True)
    return Shape()


def _rise(errors: Floats) -> int | None:
    """The row from which an error leaves a level of noise for good, if only by degrees."""
    for row in range(BESIDE, len(errors) - LEAST_ROWS):
        level, most = np.quantile(errors[max(1, row - AMPLE_ROWS) : row], (0.5, 0.9))
        after = errors[row : row + BESIDE]
        is_level = most < GROWTH_RATIO * level
        if (
            is_level
            and after.min() > max(most, STEP_RATIO * level)
            and np.median(after) > ONSET_RATIO * level
        ):
            return row
    return None


def onset(errors: Floats) -> int | None:
    """The row from which the error is suddenly much larger than before."""
    if len(errors) < 3:
        return None
    with np.errstate(all="ignore"):
        jumps = np.nan_to_num(errors[2:] / np.maximum.accumulate(errors)[1:-1])
    return int(jumps.argmax()) + 2 if jumps.max() > ONSET_RATIO else None
