"""Bugs that have no name among the causes. They are tried so that no cause takes their blame."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from qdiff.arrays import Floats, Integers
from qdiff.diagnosis.catalogue.fixes import RECORD_TAPS
from qdiff.diagnosis.catalogue.rope import angles_by
from qdiff.diagnosis.catalogue.variants import Conditions, Parameter, Variant, fault
from qdiff.diagnosis.emulation.forward import Forward, split_tap
from qdiff.diagnosis.emulation.scope import Scope
from qdiff.graph import Add, AddScaled, Attention, Node, Scale


@fault("other", RECORD_TAPS)
def lookalike(conditions: Conditions) -> Iterator[Variant]:
    """They are like a scaling of RoPE, a smaller scale on the scores, and a scale on the norms."""

    def fast_half(positions: Integers, frequencies: Floats) -> Floats:
        pairs = frequencies.shape[-1]
        return positions * frequencies * (np.arange(pairs) < pairs // 2)

    def capped(cap: float, forward: Forward) -> Forward:
        return forward.alter(Attention, partial(replace, cap=cap))

    change = partial(Forward.with_angles, angles=angles_by(fast_half))
    yield Variant("fast half", "RoPE on only half of its pairs", change)
    if not any(op.cap for op in conditions.ops(Attention)):
        yield Parameter("cap", 300, "attention's scores capped at {}", capped).at(30)
    yield from map(Parameter("branch", 1, "what layers add scaled by {}", _scaled).at, (0.9, 1.1))


def _scaled(by: float, forward: Forward) -> Forward:
    forward = forward.alter(AddScaled, lambda op: replace(op, inner=op.inner * by))
    return forward.alter(Add, lambda _: AddScaled(by))


def missing_layers(conditions: Conditions) -> Iterator[Variant]:
    for layer in range(len(conditions.model.architecture.layers)):
        yield Variant(
            "missing", "a layer that adds nothing", _skipped, scope=Scope(layers=(layer,))
        )


def _skipped(forward: Forward) -> Forward:
    def skip(node: Node) -> list[Node]:
        layer, name = split_tap(node.name)
        if name != "out" or layer is None or layer not in (forward.layers or ()):
            return [node]
        before = f"blk.{layer - 1}.out" if layer else "embed"
        return [replace(node, op=Scale(1.0), inputs=(before,))]

    return forward.rewrite(skip)
