"""Where a change applies: an engine often has one kernel for a batch and one for a token."""

from dataclasses import dataclass, replace
from functools import partial

from qdiff.diagnosis.emulation.attention import attention
from qdiff.diagnosis.emulation.forward import Change, Forward
from qdiff.graph import Attention


@dataclass(frozen=True)
class Scope:
    """The tokens from `start` up to `end`, in `layers`. None is no limit."""

    start: int = 0
    end: int | None = None
    layers: tuple[int, ...] | None = None

    def apply(self, change: Change, forward: Forward) -> Forward:
        layers = None if self.layers is None else frozenset(self.layers)
        changed = replace(change(replace(forward, layers=layers)), layers=None)
        if forward.start >= self.start and (self.end is None or forward.start < self.end):
            return replace(changed, until=self.end or changed.until)
        # Attention in NumPy has a KV cache of its own, which the other tokens must share.
        plain = {
            node.name: partial(attention, node.op)
            for node in forward.graph.nodes
            if isinstance(node.op, Attention) and node.name in changed.functions
        }
        until = self.start if forward.start < self.start else None
        return replace(forward, functions={**forward.functions, **plain}, until=until)

    @property
    def words(self) -> str:
        """To follow a bug's own."""
        words = f", in {_layers(self.layers)}" if self.layers else ""
        words += f", from position {self.start} on" if self.start else ""
        return words + (f", before position {self.end}" if self.end else "")


def _layers(layers: tuple[int, ...]) -> str:
    if len(layers) == 1:
        return f"layer {layers[0]}"
    if len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1:
        return f"layers {layers[0]} to {layers[-1]}"
    return f"layers {', '.join(map(str, layers))}"


EVERYWHERE = Scope()
