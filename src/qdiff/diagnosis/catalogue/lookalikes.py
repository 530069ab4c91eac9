"""Bugs that are much like others. They are tried so that no cause takes their blame."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from qdiff.arrays import Floats, Integers
from qdiff.diagnosis.catalogue import rope
from qdiff.diagnosis.catalogue.attention import attention_scale
from qdiff.diagnosis.catalogue.fixes import RECORD_TAPS
from qdiff.diagnosis.catalogue.rows import overflow
from qdiff.diagnosis.catalogue.variants import Conditions, Fault, Parameter, Variant, fault, rarely
from qdiff.diagnosis.emulation.forward import Forward, split_tap
from qdiff.diagnosis.emulation.scope import Scope
from qdiff.graph import Add, AddScaled, Attention, Node, Norm, Scale
from qdiff.numerics.rotation import yarn_gain

YARN_FACTORS, YARN_CONTEXTS = (2, 4, 8, 16, 32, 40), (1024, 2048, 4096, 8192, 32768)
GAIN_SLACK = 0.06  # By how much YaRN's frequencies can move the scale that is fitted in its place.


@fault("other", RECORD_TAPS)
def lookalike(conditions: Conditions) -> Iterator[Variant]:
    """They have no name, and are like a scaling of RoPE, or a scale on scores or on norms."""

    def capped(cap: float, forward: Forward) -> Forward:
        return forward.alter(Attention, partial(replace, cap=cap))

    yield Variant("fast half", "RoPE on only half of its pairs", _fast_half)
    if not any(op.cap for op in conditions.ops(Attention)):
        yield Parameter("cap", 300, "attention's scores capped at {}", capped).at(30)
    yield from map(Parameter("branch", 1, "what layers add scaled by {}", _scaled).at, (0.9, 1.1))


def _scaled(by: float, forward: Forward) -> Forward:
    forward = forward.alter(AddScaled, lambda op: replace(op, inner=op.inner * by))
    return forward.alter(Add, lambda _: AddScaled(by))


def mimics(fault: Fault, found: Variant, conditions: Conditions) -> Iterator[tuple[Fault, Variant]]:
    """What `found` would explain about as well as itself. A rare one must fit clearly better."""
    if fault is overflow:
        yield lookalike, Variant("blank", "logits that were left at 0 in any other way", _blank)
    if not (found.parameter and (rotations := rope.rotations_of(conditions))):
        return
    if found.scope.start:
        yield from _other_drifts(found, found.scope.start, found.scope.end or conditions.tokens)

    def yarns(factor: float, with_gain: bool) -> Iterator[tuple[Fault, Variant]]:
        for context in YARN_CONTEXTS:
            yarn = rope.yarn_factor(rotations[0], context, with_gain).at(factor)
            yield rope.rope_scaling, replace(yarn, rare=True)

    true = found.parameter.true
    if fault is attention_scale:  # YaRN's gain is most of its effect.
        for factor in YARN_FACTORS:
            if abs(yarn_gain(factor) ** 2 / found.value - 1) < GAIN_SLACK:
                yield from yarns(factor, with_gain=True)
    elif fault is rope.rope_base and found.value > true**1.5:
        yield lookalike, Variant("half a head", "RoPE for heads of half the size", _smaller_heads)
    elif fault is rope.rope_base and found.value > true:
        yield from yarns(4, with_gain=False)
    elif found.parameter is rope.SCALE and found.value < 0.1:
        yield rope.rope_position, replace(rope.UNROTATED, rare=True)


def _other_drifts(found: Variant, start: int, end: int) -> Iterator[tuple[Fault, Variant]]:
    """Over a few late positions, a scale moves each about as far as an offset does."""
    places = start, (start + end) // 2, end - 1
    if found.parameter is rope.SCALE:
        offsets = (rope.OFFSET.at((found.value - 1) * at) for at in places)
        yield from ((rope.rope_position, offset) for offset in offsets)
    elif found.parameter is rope.OFFSET:
        scales = (rope.SCALE.at(1 + found.value / at, fitted=True) for at in places)
        yield from ((rope.rope_scaling, scale) for scale in rarely(scales))


def _blank(forward: Forward) -> Forward:
    return forward.only("output_norm", lambda x: x.alter(Norm, lambda _: Scale(0.0)))


def _fast_half(forward: Forward) -> Forward:
    def product(positions: Integers, frequencies: Floats) -> Floats:
        pairs = frequencies.shape[-1]
        return positions * frequencies * (np.arange(pairs) < pairs // 2)

    return forward.with_angles(rope.angles_by(product))


def _smaller_heads(forward: Forward) -> Forward:
    return _fast_half(forward.rotate(lambda rotation: replace(rotation, base=rotation.base**2)))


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
