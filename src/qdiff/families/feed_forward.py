"""The feed-forward blocks: dense, a mixture of experts, or both side by side."""

import math

import numpy as np

from qdiff.families.architecture import Layer
from qdiff.families.family import Activation
from qdiff.families.parts import Parts, constant, runs
from qdiff.families.sizes import Experts
from qdiff.graph import (
    Add,
    ClampedGate,
    Combine,
    Gate,
    Multiply,
    Node,
    Pointwise,
    Route,
    SquaredRelu,
)
from qdiff.numerics.exact import BLOCK

ACTIVATIONS: dict[Activation, Pointwise] = {
    "silu": Gate("silu"),
    "gelu": Gate("gelu"),
    "clamped": ClampedGate(),
    "relu2": SquaredRelu(),  # It has no gate.
}


def feed_forward(parts: Parts, at: str, layer: Layer, x: Node, norm: str) -> Node:
    """From the residual stream `x` to what the block adds, before any last norm."""
    y = parts.norm(at + norm, x)
    if not layer.experts:
        return _dense(parts, at, "", y, layer.hidden)
    if not layer.hidden:
        return _mixture(parts, at, layer.experts, y, y)

    dense = parts.norm(at + "post_ffw_norm_1", _dense(parts, at, "", y, layer.hidden))
    scales = parts.vector(at + "ffn_gate_inp.scale", x.width).floats()
    weight = constant(at + "ffn_gate_inp.scale", scales / np.float32(math.sqrt(x.width)))
    routed = parts.norm_by(at + "ffn_gate_inp_norm", x, weight)
    mixed = _mixture(parts, at, layer.experts, parts.norm(at + "pre_ffw_norm_2", x), routed)
    return parts.node(at + "ffn_sum", Add(), dense, parts.norm(at + "post_ffw_norm_2", mixed))


def _dense(parts: Parts, at: str, kind: str, x: Node, hidden: int) -> Node:
    activation = ACTIVATIONS[parts.model.family.activation]
    names = [f"{at}ffn_gate{kind}", f"{at}ffn_up{kind}"][-activation.inputs :]
    if parts.model.family.fuses_gate:
        inputs = parts.split(names[-1], x, list(zip(names, runs(hidden, hidden), strict=True)))
    else:
        inputs = [parts.linear(name, x, hidden) for name in names]
    y = parts.node(f"{at}ffn_act{kind}", activation, *inputs)
    return parts.linear(f"{at}ffn_down{kind}", y, x.width)


def _mixture(parts: Parts, at: str, experts: Experts, x: Node, routed: Node) -> Node:
    """`routed` is what the router reads."""
    routes = _routes(parts, at, experts, routed)
    shared = []
    if experts.shared_hidden:
        if parts.has(name := at + "ffn_gate_inp_shexp.weight"):
            gate = parts.tensor(name, x.width)
            shared = [parts.matmul(at + "ffn_gate_inp_shexp", x, gate, None, parts.tokens)]
        shared.insert(0, _dense(parts, at, "_shexp", x, experts.shared_hidden))
    if not experts.width:
        slots = _slots(parts, at, experts, x, routes)
        return parts.node(at + "ffn_moe", Combine(), slots, routes, *shared)

    narrow = parts.linear(at + "ffn_latent_down", x, experts.width)
    slots = _slots(parts, at, experts, narrow, routes)
    y = parts.node(at + "ffn_moe", Combine(), slots, routes)
    y = parts.linear(at + "ffn_latent_up", y, x.width)
    return parts.node(at + "ffn_sum", Add(), y, *shared) if shared else y


def _routes(parts: Parts, at: str, experts: Experts, x: Node) -> Node:
    logits = parts.linear(at + "ffn_gate_inp", x, experts.count)
    scales = np.full(experts.count, experts.scale, np.float32)
    is_linear = not parts.has(at + "ffn_down_exps.bias")
    if is_linear and (own := parts.scales(at + "ffn_down_exps", experts.count)) is not None:
        scales *= own
    route = Route(
        experts.used,
        experts.scoring,
        experts.normalizes,
        constant(at + "ffn_routes.scale", scales),
        parts.optional(at + "exp_probs_b.bias", experts.count),
        experts.groups,
        experts.groups_used,
    )
    return parts.node(at + "ffn_routes", route, logits)


def _slots(parts: Parts, at: str, experts: Experts, x: Node, routes: Node) -> Node:
    """What each of a token's experts gives."""
    activation, count, hidden = parts.model.family.activation, experts.count, experts.hidden

    def product(name: str, y: Node, rows: int, columns: int) -> Node:
        weights = parts.tensor(f"{name}.weight", count, rows, columns)
        bias = parts.optional(f"{name}.bias", count, rows)
        if bias or name.endswith("down_exps") or (scales := parts.scales(name, count)) is None:
            return parts.expert_matmul(name, y, routes, count, weights, bias, parts.tokens)
        y = parts.expert_matmul(f"{name}~unscaled", y, routes, count, weights, None, parts.tokens)
        # Each slot's scale is looked up as the bias of experts that have no weights.
        zeros = parts.gather(f"{name}~zeros", np.full(BLOCK, -1), routes)
        empty = constant(f"{name}.scale", np.zeros((count * rows, BLOCK)))
        bias = constant(f"{name}.scale", np.repeat(scales, rows))
        own = parts.expert_matmul(f"{name}~scales", zeros, routes, count, empty, bias, parts.tokens)
        return parts.node(name, Multiply(), y, own)

    names = [at + "ffn_gate_exps", at + "ffn_up_exps"][-ACTIVATIONS[activation].inputs :]
    if len(names) == 2 and parts.has(at + "ffn_gate_up_exps.weight"):
        # gpt-oss has its gate's rows in turn with the others.
        rows = runs(1, 1, groups=hidden) if activation == "clamped" else runs(hidden, hidden)
        shares = list(zip(names, rows, strict=True))
        inputs = [
            parts.expert_matmul(name, x, routes, count, weights, bias, parts.tokens)
            for name, weights, bias in parts.cut(at + "ffn_gate_up_exps", shares, x.width, count)
        ]
    else:
        inputs = [product(name, x, hidden, x.width) for name in names]
    y = parts.node(at + "ffn_act_exps", ACTIVATIONS[activation], *inputs)
    return product(at + "ffn_down_exps", y, x.width, hidden)
