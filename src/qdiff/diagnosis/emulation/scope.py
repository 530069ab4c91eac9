"""Where a change applies: an engine often has one kernel for a batch and one for a token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from qdiff.diagnosis.emulation.attention import attention
from qdiff.diagnosis.emulation.forward import Change, Forward
from qdiff.graph import Attention

Layers = tuple[int, ...]
PERIODS = 2, 3, 4, 6


@dataclass(frozen=True)
class Scope:
    """The tokens from `start` up to `end`, in `layers`. None is no limit."""

    start: int = 0
    end: int | None = None
    layers: Layers | None = None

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


def usual_sets(slides: Sequence[bool]) -> list[Layers]:
    """Of layers that have a window or not: by kind, every nth, and those on one of two devices."""
    count = len(slides)
    every = range(count)
    sets = [set(), {i for i in every if slides[i]}, {0}, {count - 1}]
    sets += [set(every[first::period]) for period in PERIODS for first in (period - 1, 0)]
    sets += [set(every[: count * quarters // 4]) for quarters in (1, 2, 3)]
    both = (tuple(sorted(x)) for some in sets for x in (some, set(every) - some))
    return list(dict.fromkeys(filter(None, both)))


def nearby_runs(layers: Layers, step: int, count: int) -> Iterator[Layers]:
    """If `layers` are a run, the runs with one end moved."""
    start, end = layers[0], layers[-1] + 1
    if end - start == len(layers):
        for by in (step, -step):
            runs = range(max(start + by, 0), end), range(start, min(end + by, count))
            yield from map(tuple, filter(None, runs))


def _layers(layers: Layers) -> str:
    if len(layers) == 1:
        return f"layer {layers[0]}"
    if len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1:
        return f"layers {layers[0]} to {layers[-1]}"
    return f"layers {', '.join(map(str, layers))}"


EVERYWHERE = Scope()
