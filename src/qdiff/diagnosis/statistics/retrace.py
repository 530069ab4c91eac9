"""Retraces an engine's roundings at position 0, which shows bugs far under their noise.

Position 0 reads no other. Of its many roundings only a few are so near a tie that float32's own
error decides them, so replicas that are shaken by that error take a few likely paths. One of them
is often the engine's, and then the two rows agree a thousand times more closely than two draws
of the noise do. A bug that moves the row at all takes other paths. Where the prompt ran in floats,
the roundings are those of an f16 cache.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import starmap

import numpy as np

from qdiff.arrays import Floats
from qdiff.diagnosis.catalogue.roundings import KnownRounding
from qdiff.diagnosis.catalogue.variants import Variant
from qdiff.diagnosis.emulation.emulator import Call, has_integers
from qdiff.diagnosis.emulation.forward import Forward, given
from qdiff.diagnosis.statistics.effects import Effects
from qdiff.diagnosis.thresholds import PERTURBATIONS, SAME_PATH, TRACEABLE
from qdiff.graph import Attention, Gate, Graph, Input, Multiply, Node, Norm, Round

REPLICAS = 32  # In one pass.
FIRST_PASSES, MORE_PASSES = 4, 32  # Beyond one of each: for roundings alone, and then with bugs.
# Passes are shared out by likelihood: more for the rounding that shows, and for the usual bugs.
SHOWN, USUAL = 1.5, 3.0
SIZES = np.geomspace(*PERTURBATIONS, REPLICAS, dtype=np.float32)[:, None]
# An activation function that goes through tanh is less exact where it is nearly 0.
GATE_SIZES = np.tile(np.array([1, 1, 1, 8], np.float32), REPLICAS // 4)[:, None]


@dataclass(frozen=True)
class Trace:
    """A path that ends in the engine's row."""

    rounding: KnownRounding
    bugs: tuple[Variant, ...]  # Each of these gives that path. None, if the rounding alone does.
    distance: float
    ruled_out: frozenset[Variant] = frozenset()


class Replicas:
    """The rows that one rounding and bug may give."""

    def __init__(
        self, effects: Effects, call: Call, rounding: KnownRounding, bug: Variant | None
    ) -> None:
        self._effects, self.rounding, self.bug = effects, rounding, bug
        forward = Forward(_graph(effects, rounding, call)).for_all_tokens()
        forward = effects.projection.narrow(forward)
        self._forward, self._shaken = _shakeable(bug.change(forward) if bug else forward)
        self.passes = 0
        self.distance = math.inf  # Of the closest one so far from the engine's row.
        self.shakes: list[Floats] = []  # That one's factors.

    def draw(self, row: Floats) -> Floats:
        """One more pass, and each replica's distance from `row`."""
        random, shakes = np.random.default_rng(self.passes), []
        for node in self._shaken:
            sizes = SIZES * (GATE_SIZES if isinstance(node.op, Gate) else 1)
            shakes.append(1 + sizes * (2 * random.random((REPLICAS, node.width), np.float32) - 1))
        distances = (self.rows(shakes) - row).std(1)
        self.passes, best = self.passes + 1, int(distances.argmin())
        if distances[best] < self.distance:
            self.distance, self.shakes = float(distances[best]), [x[[best]] for x in shakes]
        return distances

    def rows(self, shakes: Sequence[Floats]) -> Floats:
        effects, count = self._effects, len(shakes[0])
        effects.progress("Retracing position 0")
        inputs = {given(node.name): x for node, x in zip(self._shaken, shakes, strict=True)}
        numerics, tokens = self.rounding.numerics, [effects.tokens[0]] * count
        values = effects.model.run(
            numerics, [(count, count)], lambda _: self._forward, tokens, inputs
        )
        return values["logits"]


class Retracer:
    """For a first `row` that came from `call`, and is `noise` from the right one.

    `float32` is how far another order of summation puts it.
    """

    def __init__(
        self, effects: Effects, call: Call, row: Floats, noise: float, float32: float
    ) -> None:
        self._effects, self._call, self._row, self._float32 = effects, call, row, float32
        self._tolerance = max(SAME_PATH[0] * noise, SAME_PATH[1] * float32)
        self.is_possible = noise > 2 * TRACEABLE * float32

    def moves(self, bug: Variant) -> bool:
        """Whether a bug moves the row by more than a shake could."""
        effect = self._effects.start_of(bug, 1)
        return bool(
            effect and self._effects.projection.sizes(effect)[0] > TRACEABLE * self._float32
        )

    def retrace(
        self,
        roundings: Sequence[KnownRounding],
        bugs: Sequence[Variant],
        doubted: Sequence[Variant],
    ) -> Trace | None:
        """The row seems to have the first of `roundings`. Bugs in `doubted` may be ruled out."""

        def replicas(rounding: KnownRounding, bug: Variant | None) -> Replicas:
            return Replicas(self._effects, self._call, rounding, bug)

        def weight(x: Replicas) -> float:
            is_usual = (not x.bug or x.bug.subtle) and (
                x.rounding.common or x.rounding is roundings[0]
            )
            return (SHOWN if x.rounding is roundings[0] else 1) * (USUAL if is_usual else 1)

        # Paths without a bug come first.
        field = [replicas(rounding, None) for rounding in self._kin(roundings)]
        # In a large model no two replicas take one path, so none will take the engine's.
        paths = np.unique(np.log(field[0].draw(self._row) + 1e-30).round(4))
        if len(paths) == REPLICAS and not self._effects.model.is_small:
            return None
        if not (found := self._race(field, weight, FIRST_PASSES)):
            bugs, kin = list(filter(self.moves, bugs)), [x.rounding for x in field]
            pairs = ((x, bug) for bug in bugs for x in kin if bug.subtle or x.common or x is kin[0])
            field += starmap(replicas, pairs)
            found = self._race(field, weight, MORE_PASSES)
        if not found:
            return None

        def fits(bug: Variant | None) -> bool:
            if bug == found.bug:
                return True
            row = replicas(found.rounding, bug).rows(found.shakes)
            return bool((row - self._row).std() < self._tolerance)

        if fits(None):
            ruled_out = (bug for bug in doubted if self.moves(bug) and not fits(bug))
            return Trace(found.rounding, (), found.distance, frozenset(ruled_out))
        return Trace(found.rounding, tuple(filter(fits, bugs)), found.distance)

    def _race(
        self, field: list[Replicas], weight: Callable[[Replicas], float], passes: int
    ) -> Replicas | None:
        """A pass of each, and then so many more."""
        while not (found := next((x for x in field if x.distance < self._tolerance), None)):
            if not (chosen := next((x for x in field if not x.passes), None)):
                if (passes := passes - 1) < 0:
                    break
                chosen = min(field, key=lambda x: x.passes / weight(x))
            chosen.draw(self._row)
        return found

    def _kin(self, roundings: Sequence[KnownRounding]) -> list[KnownRounding]:
        """Those that are as coarse as the first, but one for each way to compute this call."""
        graphs = {x: _graph(self._effects, x, self._call) for x in roundings}
        kin: dict[object, KnownRounding] = {}
        for rounding, graph in graphs.items():
            if has_integers(graph) == has_integers(graphs[roundings[0]]):
                kin.setdefault(graph.nodes, rounding)
        return list(kin.values())


def _graph(effects: Effects, rounding: KnownRounding, call: Call) -> Graph:
    return effects.model.graphs(rounding.numerics, [call])[0][0]


def _shakeable(forward: Forward) -> tuple[Forward, list[Node]]:
    """Each token sees only itself, as if it were the first, and has its own float32 errors.

    Those are inputs of factors. It also gives the values that they shake.
    """
    named = forward.graph.named

    def unrounded(name: str) -> str:
        return unrounded(named[name].inputs[0]) if isinstance(named[name].op, Round) else name

    values = {unrounded(x.inputs[2]) for x in named.values() if isinstance(x.op, Attention)}
    # Not attention's output: from an f16 cache it has exact ties, which engines all break alike.
    shaken = {
        x.name: x for x in named.values() if isinstance(x.op, Norm | Gate) or x.name in values
    }

    def with_factors(node: Node) -> list[Node]:
        if node.name not in shaken:
            return [node]
        factors = Node(given(node.name), Input(), (), node.width)
        return [factors, replace(node, inputs=(*node.inputs, factors.name))]

    forward = forward.alter(Attention, lambda op: replace(op, window=1))
    forward = forward.then(lambda node: [Multiply()] * (node.name in shaken))
    return forward.rewrite(with_factors), list(shaken.values())
