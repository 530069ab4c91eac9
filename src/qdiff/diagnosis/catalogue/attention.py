"""Faults of attention."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from qdiff.arrays import Floats
from qdiff.diagnosis.catalogue.fixes import OTHER_KERNELS, Fix
from qdiff.diagnosis.catalogue.variants import Conditions, Parameter, Variant, fault
from qdiff.diagnosis.emulation.attention import attention
from qdiff.diagnosis.emulation.forward import Forward
from qdiff.diagnosis.emulation.scope import Scope
from qdiff.graph import Attention, Scale, Scan, SoftCap
from qdiff.numerics.rounding import BFLOAT, HALF, FloatRounding


def _attending(forward: Forward, **defect: Any) -> Forward:
    return forward.compute(Attention, partial(attention, **defect))


def _variant(key: Hashable, words: str, **defect: Any) -> Variant:
    return Variant(key, words, partial(_attending, **defect))


@fault(
    "attention-scale",
    Fix(
        "Scale the scores once, by the file's `attention.scale` or else 1 / sqrt(head size).",
        llama_cpp="leave out `--yarn-attn-factor`, and any `--override-kv` of `attention.scale`",
        ollama=OTHER_KERNELS["ollama"],
        candle="take `head_dim` from `attention.key_length`, and not from the width",
        mlx="check `scale=` in `scaled_dot_product_attention`",
    ),
    fluent=True,
)
def attention_scale(conditions: Conditions) -> Iterator[Variant]:
    if not (ops := conditions.model.graph.attentions):
        return
    true, width = ops[0].scale, conditions.model.architecture.width
    factor = Parameter(
        "scale",
        1.0,
        "attention's scores multiplied by {}",
        lambda by, forward: forward.alter(Attention, lambda op: replace(op, scale=op.scale * by)),
    )
    yield factor.at(1.1, subtle=True)
    # None; twice; by the model's width; by another size of head; the usual one.
    usual = 1 / true, true, width**-0.5 / true, 0.5**0.5, 2**0.5, ops[0].head_size ** -0.5 / true
    yield from map(factor.at, usual)


@fault(
    "attention-mask",
    Fix(
        "A query must see itself and all earlier keys within the file's window, in every call.",
        llama_cpp="try `--swa-full`, then `-fa off`, and leave out any `--override-kv` of "
        "`attention.sliding_window`",
        ollama=OTHER_KERNELS["ollama"],
        candle="give the mask the cached positions too, and apply the window to single tokens",
        mlx="pass the cache to `create_attention_mask`, and leave out `--max-kv-size`",
    ),
)
def attention_mask(conditions: Conditions) -> Iterator[Variant]:
    if conditions.model.graph.attentions:
        yield from _windows(conditions)
        yield from _masks(conditions)


def _windows(conditions: Conditions) -> Iterator[Variant]:
    def window(size: float | None, forward: Forward) -> Forward:
        new = None if size is None else int(size)
        return forward.alter(
            Attention, lambda op: replace(op, window=new) if op.window == true else op
        )

    def everywhere(forward: Forward) -> Forward:
        return forward.alter(Attention, lambda op: replace(op, window=true))

    true = next((op.window for op in conditions.model.graph.attentions if op.window), None)
    tokens = conditions.tokens
    if true and true < tokens:
        ignored = Variant("no window", "the sliding window ignored", partial(window, None), True)
        yield ignored
        yield from (ignored.within(Scope(edge)) for edge in conditions.edges[:1])
        yield Variant("all slide", "a sliding window in every layer", everywhere)
    words = f"a sliding window of {{}} for the file's {true or 'none'}"
    size = Parameter("window", min(true or tokens, tokens), words, window, False, True, least=1)
    # A window's first effect is at the position that equals its size.
    sizes = [conditions.onset, conditions.onset - 1] if conditions.onset else []
    sizes = sizes or [2**power for power in range(3, 20) if 2**power < tokens][-3:]
    for one in ([true - 1, true + 1] if true else []) + sizes:
        if one > 0 and one != true and min(one, true or one) < tokens:
            yield size.at(one, subtle=bool(true) and abs(one - size.true) == 1)


def _masks(conditions: Conditions) -> Iterator[Variant]:
    calls, starts, ends = conditions.calls, conditions.call_starts, conditions.call_ends
    # A run that does not list its calls may have had fewer than it seems.
    for key, limits in {calls: ends, (conditions.tokens,): ends * 0 + conditions.tokens}.items():
        for words, ahead in (("a mask that shows the next token", 1), ("no causal mask", ends[-1])):
            last = np.minimum(np.arange(len(ends)) + ahead, limits - 1)
            yield _variant(("ahead", ahead, key), words, mask=lambda q, k, x=last: k <= x[q])

    own = _variant("own", "a mask that hides each query's own token", mask=lambda q, k: k < q)
    yield own
    words = "earlier calls hidden"
    alone = _variant(("alone", calls), words, mask=lambda q, k: (k >= starts[q]) & (k <= q))
    if len(calls) > 1 and max(calls[1:]) > 1:
        words = "a causal mask that is not moved past the cached tokens"
        corner = _variant(("corner", calls), words, mask=lambda q, k: k <= q - starts[q])
        yield from (x.within(Scope(calls[0], conditions.decode)) for x in (corner, alone))
    for edge in conditions.edges:
        first = _variant("first", "the first token hidden", mask=lambda q, k: (k > 0) & (k <= q))
        slot = _variant("slot", "one unwritten slot of the KV cache read", empty_slots=np.ones_like)
        length = Parameter(
            f"slots past {edge}",
            edge,
            "the KV cache's unwritten slots read, up to {}",
            lambda n, forward: _attending(forward, empty_slots=lambda q: n - 1 - q),
            whole=True,
        )
        padded = -(-conditions.tokens // 256) * 256
        variants = own, first, alone, slot, length.at(padded), length.at(16 * padded)
        yield from (variant.within(Scope(edge)) for variant in variants)


@fault(
    "head-mapping",
    Fix(
        "Query head h reads key/value head h // (heads / kv_heads). In a GGUF of Qwen3.5 a value "
        "head of the delta rule reads key head h % key_heads.",
        candle="use `repeat_kv`, and not `repeat`",
        mlx="use `mx.repeat` on the heads, and not `mx.tile`",
        **OTHER_KERNELS,
    ),
)
def head_mapping(conditions: Conditions) -> Iterator[Variant]:
    ops = conditions.model.graph.attentions
    if any(1 < op.kv_heads < op.heads for op in ops):
        words = "query heads tiled over key/value heads, not grouped"
        yield _variant("tiled", words, kv_heads=lambda op: np.arange(op.heads) % op.kv_heads)
    for scan in conditions.ops(Scan)[:1]:
        orders = ("tiled", "grouped") if scan.tiled else ("grouped", "tiled")
        words = "the scan's value heads {1} over its key heads, not {0}".format(*orders)
        alter = partial(replace, tiled=not scan.tiled)
        yield Variant("value heads", words, partial(Forward.alter, kind=Scan, alter=alter))
    if any(op.kv_heads > 1 for op in ops):
        words = "every query head on the first key/value head"
        yield _variant("one head", words, kv_heads=lambda op: np.zeros(op.heads, int))


@fault(
    "attention-sinks",
    Fix("Add each head's `attn_sinks` to its softmax as one more score.", **OTHER_KERNELS),
)
def attention_sinks(conditions: Conditions) -> Iterator[Variant]:
    if any(op.sinks for op in conditions.ops(Attention)):
        change = partial(Forward.alter, kind=Attention, alter=partial(replace, sinks=None))
        yield Variant("no sinks", "attention's sinks left out", change, subtle=True)


@fault(
    "soft-cap",
    Fix(
        "Apply cap * tanh(x / cap) with the file's `attn_logit_softcapping` to the scores, and its "
        "`final_logit_softcapping` to the logits.",
        **OTHER_KERNELS,
    ),
)
def soft_cap(conditions: Conditions) -> Iterator[Variant]:
    scores = partial(Forward.alter, kind=Attention, alter=partial(replace, cap=None))
    logits = partial(Forward.alter, kind=SoftCap, alter=lambda _: Scale(1.0))
    found = []
    if any(op.cap for op in conditions.ops(Attention)):
        found.append(Variant("scores uncapped", "no soft cap on attention's scores", scores, True))
    if conditions.ops(SoftCap):
        found.append(Variant("logits uncapped", "no soft cap on the logits", logits, True))
    yield from found
    if len(found) > 1:
        yield Variant("uncapped", "no soft caps", lambda forward: scores(logits(forward)), True)


@fault("softmax-precision", Fix("Keep the softmax's sum in float32.", **OTHER_KERNELS))
def softmax_precision(conditions: Conditions) -> Iterator[Variant]:
    for rounding, name in ((BFLOAT, "BF16"), (HALF, "f16")):
        for whole, words in ((False, "softmax's sum kept in"), (True, "softmax in")):
            softmax = partial(_narrow_softmax, rounding=rounding, whole=whole)
            variant = _variant(("softmax", rounding, whole), f"the {words} {name}", softmax=softmax)
            yield replace(variant, subtle=not whole, rough=True)


def _narrow_softmax(scores: Floats, rounding: FloatRounding, whole: bool) -> Floats:
    """The running sum is rounded, and so drops small terms. With `whole`, so is every step."""
    step = rounding.floats if whole else np.asarray
    scores = step(scores)
    odds = step(np.exp(step(scores - scores.max(-1, keepdims=True))))
    total = np.zeros(odds.shape[:-1], odds.dtype)
    for term in np.ascontiguousarray(np.moveaxis(odds, -1, 0)):
        total = rounding.floats(total + term)
    return step(odds / total[..., None])
