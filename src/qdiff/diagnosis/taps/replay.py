"""Replays each tapped operation on the engine's own input, so that its own error stands alone."""

from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np

from qdiff.arrays import Array, Floats
from qdiff.diagnosis.emulation.emulator import F32_NUMERICS, Call, Emulator
from qdiff.diagnosis.emulation.forward import Change, Forward, given, unchanged
from qdiff.diagnosis.emulation.routes import near_ties
from qdiff.diagnosis.statistics.projection import Projection
from qdiff.diagnosis.thresholds import ROUTER_PRECISION
from qdiff.graph import Attention, Input, Node, Route
from qdiff.numerics.rules import Numerics
from qdiff.runs import Run

HEAD = "logits"


def stretch(forward: Forward, tap: str, taps: Collection[str]) -> tuple[list[Node], list[str]]:
    """The nodes from the nearest other taps to `tap`, last first, and those taps."""
    sources: list[str] = []
    nodes, waiting, seen = [], [tap], {tap}
    while waiting:
        nodes.append(node := forward.graph.named[waiting.pop()])
        for name in node.inputs:
            if name not in seen:
                seen.add(name)
                (sources if name in taps else waiting).append(name)
    return nodes, sources


class Replay:
    """Values are divided by their row's RMS, so that a few huge tokens do not hide the rest."""

    def __init__(
        self, model: Emulator, run: Run, calls: Sequence[Call], projection: Projection | None
    ) -> None:
        self.model, self.run, self._calls, self._projection = model, run, calls, projection
        self._tokens, self.batch_sizes = run.tokens.tolist(), [tokens for tokens, _ in calls]
        self.forward = Forward(model.graph).for_all_tokens()
        self.observed = {n: run.taps[n] for n in self.forward.graph.named if n in run.taps}
        count = len(self._tokens)
        # A tap that lacks the first rows cannot be an input of attention, which reads them all.
        last = model.graph.narrow | {f"blk.{len(model.architecture.layers) - 1}.attn"}
        self.given = {
            name: np.pad(rows, ((count - len(rows), 0), (0, 0))) if len(rows) < count else rows
            for name, rows in self.observed.items()
            if len(rows) == count or name in last
        }
        if projection and "output_norm" in self.given and run.logits is not None:
            known = len(run.taps["output_norm"])
            if projection.positions[0] >= count - known:
                self.observed[HEAD] = projection.error(run.logits[:, projection.ids[0]]).values
        self.stretches = {tap: stretch(self.forward, tap, self.given) for tap in self.observed}

    def nodes(self, tap: str) -> list[Node]:
        return [node for node in self.stretches[tap][0] if not isinstance(node.op, Input)]

    def attentions(self, tap: str) -> int:
        return sum(isinstance(node.op, Attention) for node in self.nodes(tap))

    @cached_property
    def floats(self) -> dict[str, Floats]:
        """Each operation in float32, on the engine's input."""
        return self._values(F32_NUMERICS, unchanged, self.observed, self.given)

    def own(self, tap: str) -> Floats:
        return self._relative(tap, self.observed[tap])

    def inherited(self) -> dict[str, Floats]:
        pure = self._values(F32_NUMERICS, unchanged, self.observed, {})
        return {tap: self._relative(tap, rows) for tap, rows in pure.items()}

    def effects(
        self, numerics: Numerics, change: Change, taps: Collection[str]
    ) -> dict[str, Floats]:
        """What a rounding or a bug does to each of these operations, on the engine's input."""
        values = self._values(numerics, change, taps, self.given)
        return {tap: self._relative(tap, rows) for tap, rows in values.items()}

    def sensitivities(self, taps: Collection[str], precision: float) -> dict[str, Floats]:
        """What it does to each operation if its inputs are off by this much, relatively."""
        random = np.random.default_rng(0)
        sources = dict.fromkeys(name for tap in taps for name in self.stretches[tap][1])
        shaken = {
            name: x + x * precision * random.standard_normal(x.shape, np.float32)
            for name, x in self.given.items()
            if name in sources
        }
        values = self._values(F32_NUMERICS, unchanged, taps, {**self.given, **shaken})
        return {tap: self._relative(tap, rows) for tap, rows in values.items()}

    def _values(
        self, numerics: Numerics, change: Change, taps: Collection[str], inputs: dict[str, Floats]
    ) -> dict[str, Floats]:
        def forced(forward: Forward) -> Forward:
            forward = self._projection.narrow(forward) if self._projection else forward
            return change(forward).forced(tuple(taps), inputs)

        if not taps:
            return {}
        named = {given(name): rows for name, rows in inputs.items()}
        values = self.model.run(numerics, self._calls, forced, self._tokens, named)
        if self._projection and HEAD in values:
            values[HEAD] = self._projection.error(self._projection.pick(values[HEAD])).values
        return values

    def _relative(self, tap: str, values: Floats) -> Floats:
        sources = [] if tap == HEAD else self.stretches[tap][1]
        rows = min(len(self.observed[name]) for name in (tap, *sources))
        floats = self.floats[tap][-rows:]
        with np.errstate(all="ignore"):
            scale = np.sqrt(np.square(floats, dtype=np.float64).mean(1, keepdims=True))
            scale = np.where(scale > 0, scale, 1).astype(np.float32)
            error = (values[-rows:] - floats).astype(np.float32, copy=False) / scale
        ties = [self._ties[node.name] for node in self.nodes(tap) if node.name in self._ties]
        return np.where(np.any(ties, 0)[-rows:, None], 0, error) if ties else error

    @cached_property
    def _ties(self) -> dict[str, Array]:
        """For each router whose logits are not tapped, the tokens where it may rightly flip."""
        nodes = self.forward.reached(Route).values()
        routers = {n.inputs[0]: n for n in nodes if n.inputs[0] not in self.given}
        return {
            routers[name].name: near_ties(routers[name].op, logits, ROUTER_PRECISION)  # type: ignore[arg-type]
            for name, logits in self._values(F32_NUMERICS, unchanged, routers, self.given).items()
        }
