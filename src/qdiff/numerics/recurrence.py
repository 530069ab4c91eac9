"""The definition of `exact` for recurrences. exact.py says how to read it.

They go token by token, so that it cannot matter where a sequence was cut into steps.
"""

import numpy as np

from qdiff.arrays import Floats
from qdiff.errors import QdiffError
from qdiff.numerics.exact import NOT_FINITE, f32, flush

LANES = 8  # A GPU gives a column of the state to this many lanes; a CPU takes columns side by side.


def dot(a: Floats, b: Floats) -> Floats:
    """Along the last axis: running sum `i` takes products `i`, `i + 8`, ...; fold by halves."""
    products = a * b
    lanes = products[..., :LANES]
    for first in range(LANES, products.shape[-1], LANES):
        lanes = lanes + products[..., first : first + LANES]
    while (half := lanes.shape[-1] // 2) > 0:
        lanes = lanes[..., :half] + lanes[..., half:]
    return lanes[..., 0]


def unit_length(x: Floats, epsilon: float) -> Floats:
    squares = dot(x, x)
    if not np.isfinite(squares).all():
        raise QdiffError(NOT_FINITE)
    return flush(x * (f32(1) / np.sqrt(squares + f32(epsilon)))[..., None])


def scan_step(
    state: Floats, q: Floats, k: Floats, v: Floats, decay: Floats, beta: Floats, corrects: bool
) -> Floats:
    """One token: update `state` [heads, value size, key size] in place, and read it with `q`.

    Each value has a column of the state, which depends on no other column.
    """
    q, k = q[:, None], k[:, None]
    decayed = state * decay[:, None, None]
    update = flush(beta[:, None] * (v - dot(decayed, k) if corrects else v))
    # Or a state that only decays would pass through the subnormal numbers.
    state[:] = flush(decayed + k * update[..., None])
    return dot(state, q)
