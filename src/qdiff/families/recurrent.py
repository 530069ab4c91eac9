"""The mixers with a state of fixed size. Each returns the input of its output projection."""

import math

import numpy as np

from qdiff.families.parts import Parts, constant, runs
from qdiff.families.sizes import State
from qdiff.graph import Convolve, Decay, Gate, Multiply, Node, Scan, Sigmoid, Softplus, Weigh

UNIT_EPSILON = 1e-6  # Of the delta rule's queries and keys. No config has it.


def short_convolution(parts: Parts, at: str, index: int, x: Node, state: State) -> Node:
    """LFM2's: a convolution between two gates."""
    at += "shortconv."
    shares = list(zip((at + "b", at + "c", at + "x"), runs(*[x.width] * 3), strict=True))
    before, after, y = parts.split(at + "in_proj", x, shares)
    y = parts.node(at + "bx", Multiply(), before, y)
    y = _convolve(parts, at + "conv", index, y, state.taps, silu=False)
    return parts.node(at + "gated", Multiply(), after, y)


def delta_rule(parts: Parts, at: str, index: int, x: Node, state: State) -> Node:
    heads, groups, size = state.heads, state.key_heads, state.key_size
    values = heads * state.value_size
    if parts.has(at + "ssm_in.weight"):  # The first files of Qwen3-Next are fused by group.
        q, k, v, z = runs(size, size, values // groups, values // groups, groups=groups)
        shares = [(at + "attn_qkv", np.concatenate([q, k, v])), (at + "attn_gate", z)]
        qkv, gate = parts.split(at + "ssm_in", x, shares)
    else:
        qkv = parts.linear(at + "attn_qkv", x, 2 * groups * size + values)
        gate = parts.linear(at + "attn_gate", x, values)
    names = at + "ssm_beta", at + "ssm_alpha"
    if parts.has(at + "ssm_ba.weight"):
        rows = runs(heads // groups, heads // groups, groups=groups)
        beta, alpha = parts.split(at + "ssm_ba", x, list(zip(names, rows, strict=True)))
    else:
        beta, alpha = (parts.linear(name, x, heads) for name in names)

    decay = Decay(parts.vector(at + "ssm_dt.bias", heads), parts.vector(at + "ssm_a", heads))
    decays = parts.node(at + "ssm_decay", decay, alpha)
    steps = parts.node(at + "ssm_step", Sigmoid(), beta)
    qkv = _convolve(parts, at + "ssm_conv1d", index, qkv, state.taps)
    sizes = heads, groups, size, state.value_size
    scan = Scan(2 * index + 1, *sizes, UNIT_EPSILON, 1 / math.sqrt(size), state.tiled)
    y = parts.node(at + "ssm_scan", scan, qkv, decays, steps)
    y = parts.norm(at + "ssm_norm", y, state.value_size)
    return parts.node(at + "ssm_gated", Gate("silu"), gate, y)


def mamba2(parts: Parts, at: str, index: int, x: Node, state: State) -> Node:
    heads, groups = state.heads, state.key_heads
    keys, values = groups * state.key_size, heads * state.value_size
    names = at + "ssm_z", at + "ssm_xbc", at + "ssm_dt"
    shares = list(zip(names, runs(values, values + 2 * keys, heads), strict=True))
    gate, xbc, dt = parts.split(at + "ssm_in", x, shares)

    bias = parts.vector(at + "ssm_dt.bias", heads)
    decays = parts.node(at + "ssm_decay", Decay(bias, parts.vector(at + "ssm_a", heads, 1)), dt)
    steps = parts.node(at + "ssm_step", Softplus(bias), dt)
    xbc = _convolve(parts, at + "ssm_conv1d", index, xbc, state.taps)
    # Mamba's C, B and x are a scan's queries, keys and values.
    qkv = parts.gather(at + "ssm_scan~input", np.concatenate(runs(values, keys, keys)[::-1]), xbc)
    sizes = heads, groups, state.key_size, state.value_size
    scan = Scan(2 * index + 1, *sizes, None, skip=parts.vector(at + "ssm_d", heads, 1))
    y = parts.node(at + "ssm_scan", scan, qkv, decays, steps)
    y = parts.node(at + "ssm_gated", Gate("silu"), gate, y)

    weight = parts.vector(at + "ssm_norm.weight", groups, values // groups)
    if groups == 1:
        return parts.norm_by(at + "ssm_norm", y, weight)
    y = parts.norm_by(at + "ssm_norm~groups", y, constant("ones", np.ones(values // groups)))
    return parts.node(at + "ssm_norm", Weigh(weight), y)


def _convolve(parts: Parts, name: str, index: int, x: Node, taps: int, silu: bool = True) -> Node:
    weights = parts.tensor(f"{name}.weight", x.width, taps).floats().reshape(x.width, taps)
    bias = parts.optional(f"{name}.bias", x.width)
    op = Convolve(2 * index, constant(f"{name}.weight", weights.T.ravel()), taps, bias, silu)
    return parts.node(name, op, x)
