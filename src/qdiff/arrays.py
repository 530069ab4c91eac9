"""Names for the array types that signatures use, and where two sequences part."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Bytes = NDArray[np.uint8]
Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.integer[Any]]


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    """How many items at the start of `a` and `b` are equal."""
    pairs = enumerate(zip(a, b, strict=False))
    return next((at for at, (x, y) in pairs if x != y), min(len(a), len(b)))


def first_difference(a: Sequence[object], b: Sequence[object]) -> int | None:
    """The first index at which they hold different items. None if one is the start of the other."""
    shared = shared_length(a, b)
    return shared if shared < min(len(a), len(b)) else None
