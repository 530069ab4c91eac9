"""Reported bugs that repeat none of `reported_bugs.py`. Some have shaped a rule.

A comment names the GitHub issue or pull request that a bug is modelled on. Where SmolLM2 lacks the
feature, the bug has the report's ratio, or turns the feature on. Long spans are cut to fit a text.
"""

import numpy as np
from support.engine.numpy_engine import bfloat, f32, half, rms, sigmoid, softmax
from support.engine.reported_bugs import (
    base,
    bug,
    decode,
    epsilon,
    gelu,
    later,
    later_chunk,
    prefill,
)


def keys(call):
    return np.arange(call.end)


def with_tables(first, second):
    """A rotation whose pairs take their two angles from these places in the tables."""

    def rotate(x, cos, sin):
        i = np.arange(cos.shape[-1])
        a, b, y = first(i), second(i), x.copy()
        y[..., ::2] = x[..., ::2] * cos[..., a] - x[..., 1::2] * sin[..., a]
        y[..., 1::2] = x[..., 1::2] * cos[..., b] + x[..., ::2] * sin[..., b]
        return y

    return rotate


def keys_unpermuted_by_16(q, k, v):
    halves = k.reshape(len(k), -1, 8, 2).swapaxes(2, 3).reshape(*k.shape[:2], 2, -1)
    return q, halves.swapaxes(2, 3).reshape(k.shape), v


def empty_slots(count):
    """Kernels that read `count(call)` slots of zeros after the last key."""

    def read(k, v, call):
        return (np.pad(x, ((0, count(call)), (0, 0), (0, 0))) for x in (k, v))

    def seen(call):
        ages = call.span[:, None] - np.arange(call.end + count(call))
        return ages >= -count(call)

    return {"read": read, "visible": seen}


def mask_added(scores):
    queries, count = scores.shape[1:]
    return softmax(scores + np.tri(queries, count, count - queries, f32))


def merged(scores, first, power):
    """Two softmaxes, over the keys in `first` and the rest, weighed by a power of their sums."""
    parts = [np.where(chosen, scores, -np.inf) for chosen in (first, ~first)]
    sums = np.stack([np.logaddexp.reduce(part, -1) for part in parts], -1)
    shares = softmax(sums * f32(power))
    return softmax(parts[0]) * shares[..., :1] + softmax(parts[1]) * shares[..., 1:]


def prefix_merged_in_base_2(scores):
    queries, count = scores.shape[1:]
    return merged(scores, np.arange(count) < count - queries, 1 / np.log(2))


def shards_merged_in_base_2(scores):
    return merged(scores, np.arange(scores.shape[-1]) % 2 == 0, np.log(2))


def clamped(gate, up):
    gate = np.minimum(gate, 10)
    return gate * sigmoid(gate) * up.clip(-10, 10)


def gpt_oss_gate(gate, up):
    gate = np.minimum(gate, 7)
    return gate * sigmoid(f32(1.702) * gate) * (up.clip(-7, 7) + 1)


def tanh_from_exp(gate, up):
    with np.errstate(all="ignore"):
        power = half(np.exp(gate))
        return gate * (1 + (power - 1) / (power + 1)) / 2 * up


def times_rms(x, weight, epsilon):
    with np.errstate(all="ignore"):
        return x * rms(x, epsilon) * weight


def last_partial_sum_lost(x, weight, epsilon):
    total = np.square(x[..., :-64]).sum(-1, keepdims=True)
    return x / np.sqrt(total / x.shape[-1] + f32(epsilon)) * weight


def spills_into_next_row(x, weight, epsilon):
    y = x / rms(x, epsilon) * weight
    y[1:, 0] = y[:-1, -1]
    return y


def integers(weights, steps):
    return np.rint(weights.reshape(-1, 32) / np.where(steps == 0, 1, steps))


def scales_as_bfloat(weights, steps):
    misread = (steps.astype(np.float16).view(np.uint16).astype(np.uint32) << 16).view(f32)
    return (integers(weights, steps) * misread).reshape(weights.shape)


def borrowing(weights, steps):
    lanes = integers(weights, steps).reshape(-1, 4)
    for lane in range(1, 4):
        lanes[:, lane] -= lanes[:, lane - 1] < 0
    return (lanes.reshape(-1, 32) * steps).reshape(weights.shape)


def first_nibbles_of_eight_blocks(weights, steps):
    return (integers(weights, steps)[::8].repeat(8, 0) * steps).reshape(weights.shape)


def offset_without_scale(x, weights, steps):
    """The zero point multiplies the sum of the activations' integers, and not of their values."""
    if steps is None:
        return x @ weights.T
    blocks = x.reshape(len(x), -1, 32)
    sums, step = blocks.sum(-1), np.maximum(np.abs(blocks).max(-1), f32(1e-30)) / 127
    return x @ weights.T + 8 * (sums - sums / step) @ steps.reshape(len(weights), -1).T


def prompt_in_other_heads(k, v, call):
    return (np.concatenate([np.roll(x[: call.prompt], 1, 1), x[call.prompt :]]) for x in (k, v))


def first_page_swapped(k, v, call):
    return np.concatenate([v[:16], k[16:]]), np.concatenate([k[:16], v[16:]])


def value_scales_swizzled(k, v, call):
    count, heads = len(v) // 4 * 4, v.shape[1]
    blocks = v[:count].reshape(-1, 4, heads, 4, v.shape[2] // 4)
    scales = np.abs(blocks).max(-1, keepdims=True)
    wrong = (blocks / scales * scales.swapaxes(1, 3)).reshape(count, heads, -1)
    return k, np.concatenate([wrong, v[count:]])


def queries_with_wrong_pitch(q, k, v):
    heads = np.arange(q.shape[1])
    within = heads % (q.shape[1] // k.shape[1])
    return q[(np.arange(len(q))[:, None] + within) % len(q), heads - within], k, v


# fmt: off
BUGS = (
    # huggingface/candle#3746
    bug("rope-base", "a 500th of the base", frequencies=base(lambda b: b / 500)),
    # Avarok-Cybersecurity/atlas#276
    bug("rope-base", "16 times the base in the first two layers and the last",
        lambda n, depth: n in (0, 1, depth - 1), frequencies=base(lambda b: b * 16)),
    # onnxruntime/mobius#293
    bug("rope-base", "NTK's alpha of 1,000 ignored",
        frequencies=base(lambda b: b / 1000 ** (64 / 62))),
    # antonellof/ferrox#39
    bug("rope-scaling", "a linear factor of 8 in five layers of six", lambda n, _: n % 6 != 5,
        positions=lambda call: call.span / 8),
    # lablup/mlxcel#1340
    bug("rope-scaling", "positions 8 times too large in every sixth layer",
        lambda n, _: n % 6 == 5, positions=lambda call: call.span * 8),
    # stanford-cs336/assignment1-basics#22
    bug("rope-scaling", "odd numbers in the frequencies' exponents",
        frequencies=lambda b, size: b ** -(np.arange(1, size, 2) / size)),
    # rasbt/LLMs-from-scratch#939
    bug("rope-scaling", "YaRN's factor divides the positions", positions=lambda c: c.span / 8),
    # huggingface/transformers#47328
    bug("rope-pairing", "tables in halves for interleaved pairs",
        rotate=with_tables(lambda i: 2 * i % len(i), lambda i: (2 * i + 1) % len(i))),
    # huggingface/transformers#31788
    bug("rope-pairing", "keys unpermuted by a wrong count of heads",
        projected=keys_unpermuted_by_16),
    # raiyanyahya/how-to-train-your-gpt#7
    bug("rope-pairing", "interleaved tables for pairs in halves",
        rotate=with_tables(lambda i: i // 2, lambda i: (len(i) + i) // 2)),
    # rajveer43/VeloxQuant-MLX#389
    bug("rope-position", "decode stays at the cache's budget of 32", calls=decode,
        positions=lambda call: np.minimum(call.span, 32)),
    # RobertCsordas/moeut#6
    bug("rope-position", "decode's queries at 0", calls=decode, query_delay=lambda c: -c.start),
    # scouzi1966/maclocal-api#92
    bug("rope-position", "decode counts 5 tokens of left padding", calls=decode,
        positions=lambda call: call.span + 5),
    # warpfront/hipfire#391
    bug("rope-position", "later chunks 8 early, and decode right", calls=later_chunk,
        positions=lambda call: call.span - 8),
    # NeuraLegion/shainet#110
    bug("rope-position", "cached keys rotated again", positions=lambda call: 2 * call.span,
        query_delay=lambda call: -call.span),
    # kvcache-ai/sglang#66
    bug("rope-position", "a chunk's own keys rotated only in the cache", calls=prefill,
        reads_cache=lambda call: False, own_keys=lambda rotated, plain: plain),
    # microsoft/onnxruntime-genai#2354
    bug("rope-position attention-mask", "decode one late, past a hole in the cache", calls=decode,
        positions=lambda call: call.span + 1, **empty_slots(lambda call: 1)),
    # huggingface/transformers#29496
    bug("rope-precision", "tables rebuilt in BF16 after the first call", calls=later,
        angles=lambda p, f: bfloat(p * bfloat(f)), table=bfloat),
    # antonellof/ferrox#65
    bug("attention-scale", "1.146 times, as on Gemma 3 27B",
        scale=lambda size, _: (168 / 128 / size) ** 0.5),
    # esceptico/perceiver-io#9
    bug("attention-scale", "divided by the scale", scale=lambda size, _: size**0.5),
    # vllm-project/vllm#48621
    bug("attention-scale", "YaRN's 1.277 on the tables", table=lambda x: x * f32(1.2772589)),
    # huggingface/transformers#44397
    bug("attention-scale", "times the layer's number", layer_scale=lambda layer: layer + 1),
    # intel/ipex-llm#12619
    bug("attention-scale", "by a head padded to 96", scale=lambda size, _: (1.5 * size) ** -0.5),
    # ROCm/aiter#5502
    bug("activation-function", "a clamp of 10", gate=clamped),
    # intelligent-machine-learning/dlrover#1351
    bug("activation-function", "GELU with no gating", gate=lambda gate, up: gelu(gate)),
    bug("activation-function", "gpt-oss's gate", gate=gpt_oss_gate),
    bug("norm-epsilon", "float32's machine epsilon", norm=epsilon(lambda _: 2**-23)),
    # allenai/OLMo#281
    bug("norm-kind", "the epsilon outside the root",
        norm=lambda x, w, e: x / (rms(x, 0) + f32(e)) * w),
    # mosaicml/llm-foundry#371
    bug("norm-kind overflow", "divided by the reciprocal root, to infinity", norm=times_rms),
    # awslabs/keys_values#139
    bug("norm-kind", "no last norm", last_norm=lambda x, w, e: x),
    # ggml-org/llama.cpp#26708
    bug("norm-kind", "the last partial sum lost", norm=last_partial_sum_lost),
    # intel/llm-scaler#484
    bug("overflow", "the gate's tanh from an f16 exponential", gate=tanh_from_exp),
    # 1bit-MONSTER/1bit-MONSTER#677
    bug("block-decoding", "f16 scales read as BF16", matrix=scales_as_bfloat),
    # gittensor-ai-lab/sparkinfer#761
    bug("block-decoding", "decode's subtraction borrows across bytes", calls=decode,
        matrix=borrowing),
    # 1bit-MONSTER/1bit-MONSTER#153
    bug("block-decoding", "eight blocks share their nibbles", matrix=first_nibbles_of_eight_blocks),
    # kekzl/imp#722
    bug("block-decoding", "decode's zero point lacks the activations' scale", calls=decode,
        multiply=offset_without_scale),
    # pytorch/pytorch#103082
    bug("attention-mask", "decode sees the first token alone", calls=decode,
        visible=lambda call: keys(call)[None] == 0),
    # pytorch/pytorch#21518
    bug("attention-mask", "a mask of ones and zeros is added",
        visible=lambda call: call.ages > -call.end, softmax=mask_added),
    # pegainfer-project/pegainfer#291
    bug("attention-mask", "decode reads an empty page after a full one", calls=decode,
        **empty_slots(lambda call: 16 * (call.end % 16 == 0))),
    # GeeeekExplorer/nano-vllm#213
    bug("attention-mask", "a chunk counts the keys of the whole prompt", calls=prefill,
        **empty_slots(lambda call: call.prompt - call.end)),
    # pytorch/executorch#20346
    bug("attention-mask", "a later chunk overwrites a ring of 32", calls=later_chunk,
        visible=lambda call: (call.ages >= 0) & (keys(call) >= call.end - 32)),
    # tile-ai/tilelang#2010
    bug("attention-mask", "decode's four splits drop the remainder", calls=decode,
        visible=lambda call: keys(call)[None] < call.end // 4 * 4),
    # FlashML-org/FreeToken#177
    bug("head-mapping", "decode's tiles of two heads cross groups", calls=decode,
        kv_head=lambda heads, kv_heads: np.arange(heads) // 2 * 2 * kv_heads // heads),
    # sgl-project/sglang#19086
    bug("head-mapping", "decode finds the prompt in other KV heads", calls=decode,
        read=prompt_in_other_heads),
    # jsbaan/transformer-from-scratch#6
    bug(None, "heads merged with no transpose", merge=lambda x: x),
    # GeeeekExplorer/nano-vllm#170
    bug(None, "the first norm overwrites the residual", lambda n, _: n == 0,
        carry=lambda x, normed: normed),
    # sgl-project/sglang#35045
    bug(None, "a chunk and its prefix merged in the wrong base", calls=later_chunk,
        softmax=prefix_merged_in_base_2),
    # sgl-project/sglang#33064
    bug(None, "decode's shards merged in the wrong base", calls=decode,
        softmax=shards_merged_in_base_2),
    # vllm-project/vllm#50085
    bug(None, "the values' block scales swizzled", read=value_scales_swizzled),
    # kekzl/imp#808
    bug(None, "attention's output 1.88 times too large",
        merge=lambda x: f32(1.88) * x.transpose(1, 0, 2)),
    # ROCm/aiter#5044
    bug(None, "a row's end spills into the next row", calls=prefill, norm=spills_into_next_row),
    # lvyufeng/PocketLLM#240
    bug(None, "the prompt's queries read with a wrong pitch", calls=prefill,
        projected=queries_with_wrong_pitch),
    # kekzl/imp#1282
    bug(None, "a tied head gives zeros", head=np.zeros_like),
    # LMCache/LMCache#2495
    bug(None, "a restored page has keys and values swapped", calls=later, read=first_page_swapped),
)
# fmt: on
