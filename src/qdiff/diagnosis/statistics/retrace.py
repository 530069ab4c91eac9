"""Retraces an engine's roundings at position 0, which shows bugs far under their noise.

Position 0 reads no other. Of its many roundings only a few are so near a tie that float32's own
error decides them, so replicas that are shaken by that error take a few likely paths. One of them
is often the engine's, and then the two rows agree ten thousand times more closely than two draws
of the noise do. A bug that moves the row at all takes other paths. Where the prompt ran in floats,
the roundings are those of an f16 cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from qdiff.arrays import Floats
from qdiff.backends.interface import Segment
from qdiff.diagnosis.catalogue.roundings import KnownRounding
from qdiff.diagnosis.catalogue.variants import Variant
from qdiff.diagnosis.emulation.emulator import Call, Emulator, has_integers
from qdiff.diagnosis.emulation.forward import Forward
from qdiff.diagnosis.statistics.projection import Projection
from qdiff.diagnosis.thresholds import PERTURBATIONS
from qdiff.graph import Attention, Gate, Node, Norm, Round
from qdiff.numerics.rounding import HALF

REPLICAS, DRAWS = 64, 4  # In one pass, and the most passes for a rounding and a bug.
MOST_PASSES = 24  # With bugs, for a row that no replica without one reaches.
SHAKES = np.geomspace(*PERTURBATIONS, REPLICAS, dtype=np.float32)[:, None]


@dataclass(frozen=True)
class Trace:
    """A path that ends in the engine's row."""

    rounding: KnownRounding
    bug: Variant | None
    distance: float
    ruled_out: frozenset[Variant] = frozenset()


class Replicas:
    """The rows that one token may have at position 0. Runs that start with it share them."""

    def __init__(
        self, model: Emulator, projection: Projection, token: int, progress: Callable[[str], None]
    ) -> None:
        self._model, self._projection, self._token, self._progress = (
            model,
            projection,
            token,
            progress,
        )
        self._rows: dict[object, Floats] = {}

    def retrace(
        self,
        row: Floats,
        tolerance: float,
        call: Call,
        roundings: Sequence[KnownRounding],
        bugs: Sequence[Variant],
    ) -> Trace | None:
        """`row` came from `call`, and seems to have the first of `roundings`."""

        def distance(rounding: KnownRounding, bug: Variant | None, draw: int) -> float:
            return float((self._draw(rounding, call, bug, draw) - row).std(1).min())

        def is_8_bit(rounding: KnownRounding) -> bool:
            return has_integers(self._model.graphs(rounding.numerics, [call])[0][0])

        # In a large model no two replicas take one path, so none will take the engine's.
        seen = roundings[0]
        first = self._draw(seen, call, None, 0)
        if not any(((first[:i] - first[i]).std(1) < tolerance).any() for i in range(1, REPLICAS)):
            return None
        kin = [x for x in dict.fromkeys(roundings) if is_8_bit(x) == is_8_bit(seen)]
        tries = [(x, draw) for draw in range(DRAWS) for x in kin if x is seen or not draw]
        # Paths without a bug come first.
        for rounding, draw in tries:
            if (emulated := distance(rounding, None, draw)) < tolerance:
                others = (x for x in bugs if not distance(rounding, x, draw) < tolerance)
                return Trace(rounding, None, emulated, frozenset(others))
        for rounding, draw in tries[: MOST_PASSES // len(bugs) + 1]:
            for bug in bugs:
                if (emulated := distance(rounding, bug, draw)) < tolerance:
                    return Trace(rounding, bug, emulated)
        return None

    def _draw(self, rounding: KnownRounding, call: Call, bug: Variant | None, draw: int) -> Floats:
        ((graph, _),) = self._model.graphs(rounding.numerics, [call])
        if (key := (graph, bug, draw)) not in self._rows:
            self._progress("Retracing position 0")
            forward = self._projection.narrow(Forward(graph).for_all_tokens())
            forward = _shaken(bug.change(forward) if bug else forward, np.random.default_rng(draw))
            tokens, calls = [self._token] * REPLICAS, [(REPLICAS, REPLICAS)]
            values = self._model.run(rounding.numerics, calls, lambda _: forward, tokens)
            self._rows[key] = values["logits"]
        return self._rows[key]


def _shaken(forward: Forward, random: np.random.Generator) -> Forward:
    """Each token sees only itself, as if it were the first, and has its own float32 errors."""
    named = forward.graph.named

    def unrounded(name: str) -> str:
        return unrounded(named[name].inputs[0]) if isinstance(named[name].op, Round) else name

    values = {
        unrounded(node.inputs[2]) for node in named.values() if isinstance(node.op, Attention)
    }

    # Not attention's output: from an f16 cache it has exact ties, which engines all break alike.
    def is_shaken(node: Node) -> bool:
        return isinstance(node.op, Norm | Gate) or node.name in values

    names = [node.name for node in forward.graph.nodes if is_shaken(node)]
    forward = forward.alter(Attention, lambda op: replace(op, window=1))
    forward = forward.then(
        lambda node: [Round(HALF)] * is_shaken(node)
    )  # Places for the functions.
    shakes = dict.fromkeys(names, partial(_shake, random))
    return replace(forward, functions={**forward.functions, **shakes})


def _shake(random: np.random.Generator, segment: Segment, x: Floats) -> Floats:
    sizes = SHAKES[segment.start : segment.start + segment.tokens]
    return x + x * sizes * (2 * random.random(x.shape, np.float32) - 1)
