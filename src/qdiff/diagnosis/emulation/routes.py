"""Routers that cannot flip.

Any rounding can change a router's choice at a near tie, and that moves the row far more than the
rounding does. So passes are compared with each token's experts held as they are in float32.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from qdiff.arrays import Array, Floats
from qdiff.backends.interface import Segment
from qdiff.diagnosis.emulation.forward import Forward
from qdiff.graph import Route


def pinned(routes: Mapping[str, Floats], forward: Forward) -> Forward:
    """`routes` are each router's results for every token. Only their weights are computed anew."""
    functions = {
        name: partial(_weigh, node.op, routes[forward.origin(name)])  # type: ignore[arg-type]
        for name, node in forward.reached(Route).items()
        if name not in forward.functions and not forward.prefix
    }
    return replace(forward, functions={**forward.functions, **functions})


def odds_of(op: Route, logits: Floats) -> Floats:
    if op.scoring == "sigmoid":
        return 1 / (1 + np.exp(-logits))
    odds = np.exp(logits - logits.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def with_weights(op: Route, ids: Array, odds: Floats) -> Floats:
    """A router's result, for a choice of experts and the odds of all."""
    weights = np.take_along_axis(odds, ids.astype(int), 1)
    weights = weights / weights.sum(1, keepdims=True) if op.normalizes else weights
    return np.hstack([ids, weights * op.scales.floats()[ids.astype(int)]])


def near_ties(op: Route, logits: Floats, precision: float) -> Array:
    """Whether errors of this share of the logits' spread can change each token's experts."""
    noise = np.random.default_rng(0).uniform(-1, 1, (16, *logits.shape))
    shaken = logits + precision * logits.std(1, keepdims=True) * noise
    chosen = np.sort([op.ideal(x)[:, : op.used] for x in (logits, *shaken)])
    return (chosen != chosen[0]).any((0, 2))


def _weigh(op: Route, routes: Floats, segment: Segment, logits: Floats) -> Floats:
    ids = routes[segment.start : segment.start + segment.tokens, : op.used]
    return with_weights(op, ids, odds_of(op, logits))
