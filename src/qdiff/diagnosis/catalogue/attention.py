"""Faults of attention."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from qdiff.arrays import Floats, Integers
from qdiff.diagnosis.catalogue.fixes import OTHER_KERNELS, Fix
from qdiff.diagnosis.catalogue.variants import Conditions, Parameter, Variant, fault, rarely
from qdiff.diagnosis.emulation.attention import attention, grouped, softmax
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
    # The root on both sides, or on neither; the root of it; a factor where a divisor was meant.
    yield from rarely(map(factor.at, (0.5, 2, 4, true**-0.5, true**2, true**-2)))

    def by_depth(power: int, forward: Forward) -> Forward:
        return forward.alter(
            Attention, lambda op: replace(op, scale=op.scale * (op.layer + 1) ** power)
        )

    for words, change in (
        ("negated", partial(factor.change, -1)),
        ("divided by their layer's number", partial(by_depth, -1)),
        ("multiplied by their layer's number", partial(by_depth, 1)),
    ):
        yield from rarely([Variant(words, f"attention's scores {words}", change)])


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
        yield from _masks_ahead(conditions)
        yield from _hidden_tokens(conditions)
        yield from _unwritten_slots(conditions)
        yield from _windows_beside_sinks(conditions)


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
    sizes = [conditions.onset + by for by in (0, -1, 1)] if conditions.onset else []
    sizes += [2**power for power in range(3, 20) if 2**power < tokens][-3:]
    for one in ([true - 1, true + 1] if true else []) + sizes:
        if one > 0 and one != true and min(one, true or one) < tokens:
            yield size.at(one, subtle=bool(true) and abs(one - size.true) == 1)
    yield from rarely(size.at(one) for one in (1, 2, 4) if one < min(true or tokens, tokens))


def _masks_ahead(conditions: Conditions) -> Iterator[Variant]:
    def ahead(key: Hashable, words: str, limits: Integers, by: int, **defect: Any) -> Variant:
        last = np.minimum(np.arange(len(limits)) + by, limits - 1)
        variant = _variant(key, words, **{"mask": lambda q, k: k <= last[q], **defect})
        return replace(variant, reach=limits)

    calls, ends, tokens = conditions.calls, conditions.call_ends, conditions.tokens
    # A run that does not list its calls may have had fewer than it seems.
    for key, limits in {calls: ends, (tokens,): ends * 0 + tokens}.items():
        for words, by in (("a mask that shows the next token", 1), ("no causal mask", tokens)):
            yield ahead(("ahead", by, key), words, limits, by)
    others: dict[str, dict[str, Any]] = {
        "a mask that shows the next two tokens": {"by": 2},
        "masked scores set to 0": {"future": np.zeros_like},
        "a mask of ones and zeros added to the scores": {"future": lambda x: x - 1},
        "a mask that lowers scores by only 10": {"future": lambda x: x - 10},
        "a mask that is ignored but for its first row": {
            "mask": lambda q, k: k <= conditions.call_starts[q]
        },
        **{
            f"no mask within tiles of {size}": {
                "mask": lambda q, k, size=size: (k // size <= q // size) & (k < ends[q])
            }
            for size in (4, 8, 16, 32)
        },
        "a transposed causal mask": {
            "mask": lambda q, k: (k < conditions.call_starts[q]) | ((k >= q) & (k < ends[q]))
        },
    }
    yield from rarely(
        ahead((words, calls), words, ends, **{"by": tokens, **defect})
        for words, defect in others.items()
    )


def _hidden_tokens(conditions: Conditions) -> Iterator[Variant]:
    def hiding(words: str, hidden: Callable[[Integers, Integers], Any]) -> Variant:
        return _variant((words, calls), words, mask=lambda q, k: (k <= q) & ~hidden(q, k))

    calls, starts, ends = conditions.calls, conditions.call_starts, conditions.call_ends
    before = np.append(0, starts)
    own = hiding("a mask that hides each query's own token", lambda q, k: k == q)
    first = hiding("the first token hidden", lambda q, k: k == 0)
    alone = hiding("earlier calls hidden", lambda q, k: k < starts[q])
    words = "a causal mask that is not moved past the cached tokens"
    corner = hiding(words, lambda q, k: k > q - starts[q])
    yield own
    if len(calls) > 1 and max(calls[1:]) > 1:
        yield from (x.within(Scope(calls[0], conditions.decode)) for x in (corner, alone))
    for edge in conditions.edges:
        yield from (variant.within(Scope(edge)) for variant in (own, first, alone, corner))

    yield from rarely((first, hiding("the previous token hidden", lambda q, k: k == q - 1)))

    for size in (4, 8, 16, 32):
        words = f"the keys past the last whole tile of {size} hidden"
        tiles = hiding(words, lambda q, k, size=size: k >= ends[q] // size * size)  # type: ignore[misc]
        words = f"attention within blocks of {size}"
        blocks = hiding(words, lambda q, k, size=size: k < q - q % size)  # type: ignore[misc]
        words = f"a ring of {size} keys that a call fills before it reads them"
        ring = hiding(words, lambda q, k, size=size: k < ends[q] - size)  # type: ignore[misc]
        yield from rarely((tiles, blocks, ring) if size > 8 else (tiles, blocks))
    yield from rarely([hiding("all but the last call hidden", lambda q, k: k < before[starts[q]])])

    def from_position(at: int) -> Iterator[Variant]:
        yield hiding(f"the tokens before position {at} hidden", lambda q, k: k < at)
        yield hiding(f"the tokens from position {at} on hidden", lambda q, k: k >= at)
        yield hiding(f"a KV cache that ends at {at}", lambda q, k: (k >= at) & (k < starts[q]))
        yield hiding(f"attention within blocks of {at}", lambda q, k: k < q - q % at)
        yield hiding("the call's own tokens hidden", lambda q, k: k >= starts[q])
        yield hiding(f"position {at - 1} overwritten in the KV cache", lambda q, k: k == at - 1)

    for at in conditions.starts:
        yield from rarely(variant.within(Scope(at)) for variant in from_position(at))


def _windows_beside_sinks(conditions: Conditions) -> Iterator[Variant]:
    """A cache that drops old tokens may spare the first, which take most of the attention."""

    def window(kept: int, size: float, forward: Forward) -> Forward:
        return _attending(forward, mask=lambda q, k: (k <= q) & ((k < kept) | (q - k < size)))

    tokens, onset = conditions.tokens, conditions.onset
    for kept in (1, 4):
        words = f"a sliding window of {{}} beside the first {kept} of the tokens"
        size = Parameter(words, tokens, words, partial(window, kept), False, True, least=1)
        sizes = 16, 32, (onset or 0) - kept
        yield from rarely(size.at(one) for one in sizes if 0 < one < tokens)


def _unwritten_slots(conditions: Conditions) -> Iterator[Variant]:
    def slots(words: str, count: Callable[[float, Integers], Any]) -> Parameter:
        def change(n: float, forward: Forward) -> Forward:
            return _attending(forward, empty_slots=partial(count, n))

        return Parameter(f"{words} {conditions.calls}", 0.5, words, change, whole=True, least=1)

    ends = conditions.call_ends
    some = slots("{} of the KV cache's unwritten slots read", lambda n, q: q * 0 + n)
    length = slots("the KV cache's unwritten slots read, up to {}", lambda n, q: n - ends[q])
    tile = slots("the KV cache read up to a multiple of {}", lambda n, q: -ends[q] % n)
    padded = -(-conditions.tokens // 256) * 256
    usual = some.at(1), length.at(padded), length.at(16 * padded)
    yield from (variant.within(Scope(edge)) for edge in conditions.edges for variant in usual)
    yield from rarely((*usual, *map(tile.at, (8, 16, 32, 64, 128))))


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
    yield from _wrong_heads(ops)
    for scan in conditions.ops(Scan)[:1]:
        orders = ("tiled", "grouped") if scan.tiled else ("grouped", "tiled")
        words = "the scan's value heads {1} over its key heads, not {0}".format(*orders)
        alter = partial(replace, tiled=not scan.tiled)
        yield Variant("value heads", words, partial(Forward.alter, kind=Scan, alter=alter))


def _wrong_heads(ops: Sequence[Attention]) -> Iterator[Variant]:
    def heads(read: Callable[[Integers, int, int], Integers], op: Attention) -> Integers:
        return read(np.arange(op.heads), op.heads // op.kv_heads, op.kv_heads) % op.kv_heads

    # Of the query heads, the size of a group, and the count of key/value heads.
    reads: dict[str, Callable[[Integers, int, int], Integers]] = {
        "query heads tiled over key/value heads, not grouped": lambda h, size, count: h,
        "every query head on the first key/value head": lambda h, size, count: h * 0,
        "every query head on the last key/value head": lambda h, size, count: h * 0 - 1,
        "key/value heads in reverse": lambda h, size, count: -1 - h // size,
        "each group on the next key/value head": lambda h, size, count: h // size + 1,
        "each group on the previous key/value head": lambda h, size, count: h // size - 1,
        "groups that start one head early": lambda h, size, count: (h + 1) // size,
        "groups that start one head late": lambda h, size, count: (h + size - 1) // size,
        "groups of half the size": lambda h, size, count: h // max(size // 2, size % 2 * 2, 1),
        "pairs of query heads that reach across groups": lambda h, size, count: (h & ~1) // size,
        "groups of twice the size": lambda h, size, count: h // (2 * size),
        "groups that are one head too large": lambda h, size, count: h // (size + 1),
        "groups of half the size, and the last key/value head for the rest": (
            lambda h, size, count: (h // max(size // 2, size % 2 * 2, 1)).clip(0, count - 1)
        ),
        "the key/value head taken by a mask of bits": lambda h, size, count: h & (count - 1),
        "query heads tiled over the size of a group": lambda h, size, count: h % size,
        "groups as large as their count": lambda h, size, count: h // count,
        "no groups, and the last key/value head for the rest": (
            lambda h, size, count: h.clip(0, count - 1)
        ),
    }
    tried = [[grouped(op).tolist() for op in ops]]
    for index, (words, read) in enumerate(reads.items()):
        if (mapping := [heads(read, op).tolist() for op in ops]) in tried:
            continue
        tried.append(mapping)
        wrong = partial(heads, read)
        yield replace(_variant(words, words, kv_heads=wrong), rare=index > 1)
        if not index:
            keys = _variant("keys", f"{words}, for keys", kv_heads=wrong, value_heads=grouped)
            yield keys
            yield from rarely([_variant("values", f"{words}, for values", value_heads=wrong)])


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


@fault(
    "softmax-precision",
    Fix("Keep the softmax and its sum in float32.", **OTHER_KERNELS),
    faint=True,
)
def softmax_precision(conditions: Conditions) -> Iterator[Variant]:
    for rounding, name in ((BFLOAT, "BF16"), (HALF, "f16")):
        for whole, words in ((False, "softmax's sum kept in"), (True, "softmax in")):
            narrow = partial(_narrow_softmax, rounding=rounding, whole=whole)
            variant = _variant(("softmax", rounding, whole), f"the {words} {name}", softmax=narrow)
            yield replace(variant, subtle=not whole or rounding is BFLOAT, rough=True)
    # Not probabilities in f16, which correct engines multiply with their f16 values.
    for words, narrowed in (
        ("scores in BF16", lambda x: softmax(BFLOAT.floats(x))),
        ("scores in f16", lambda x: softmax(HALF.floats(x))),
        ("probabilities in BF16", lambda x: BFLOAT.floats(softmax(x))),
    ):
        variant = _variant(words, f"attention's {words}", softmax=narrowed)
        yield replace(variant, rare=True, rough=True)


def _narrow_softmax(scores: Floats, rounding: FloatRounding, whole: bool) -> Floats:
    """The running sum is rounded, and so drops small terms. With `whole`, so is every step."""
    step = rounding.floats if whole else np.asarray
    scores = step(scores)
    odds = step(np.exp(step(scores - scores.max(-1, keepdims=True))))
    total = np.zeros(odds.shape[:-1], odds.dtype)
    for term in np.ascontiguousarray(np.moveaxis(odds, -1, 0)):
        total = rounding.floats(total + term)
    return step(odds / total[..., None])
