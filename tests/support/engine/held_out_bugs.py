"""The bugs and texts behind the published figures. Bug number i is run on SCRIPTS[i % 4].

They were written without sight of the rules or of the other lists. No test uses them, and no rule
may be tuned on them. The causes are model-labelled: a language model read each report and chose.

The comment above a bug names the GitHub thread that it imitates. Where SmolLM2-135M lacks the
feature, the report's ratio is kept or the feature is turned on; long spans are cut to 64 tokens.
"""

import numpy as np
from support.engine.numpy_engine import bfloat, f32, half, rms, sigmoid, turn
from support.engine.reported_bugs import bug

CHAT = """<|im_start|>system
You answer questions about gardening in plain words.<|im_end|>
<|im_start|>user
The lower leaves of my tomato plants have turned yellow since last week. Why?<|im_end|>
<|im_start|>assistant
Most often the soil is too wet or short of nitrogen. Push a finger into the pot, and water only
when the top inch feels dry. If the new leaves are pale too, feed the plants every ten days."""
CODE = '''def merge_spans(spans):
    """Join the spans that overlap, and return them from first to last."""
    merged = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return [tuple(span) for span in merged]'''
STORY = """The ferry left an hour late, and by then the fog had swallowed the far shore. Marta \
stood at the rail with her father's suitcase between her feet, counting the buoys as they slid \
past. She had not seen the island in nineteen years. Somebody would have painted the house, she \
supposed, and somebody would have cut down the pear tree, but the key in her pocket still felt \
as though it ought to fit."""
ESSAY = """A canal lock lifts a boat without any pump. Once the lower gates are shut, the keeper \
opens small sluices at the upper end, and water runs into the chamber until it stands level with \
the reach above. Only then can the upper gates be moved, because even a few inches of difference \
press them closed with great force. Every passage sends a chamber of water downhill, so the summit \
needs a reservoir."""
SCRIPTS = (
    (CHAT, [27, 17] + [1] * 20),
    (CODE, [19, 12, 9] + [1] * 24),
    (STORY, [32, 10] + [1] * 22),
    (ESSAY, [21, 16, 8] + [1] * 19),
)


def decoding(call):
    return call.decodes


def ladder(base, size):
    return base ** -(np.arange(0, size, 2) / size)


def overrun(positions, frequencies):
    """Each eight pairs read the table at their first value's index, on into the next row."""
    pair = np.arange(len(frequencies))
    row, column = np.divmod(pair // 8 * 16 + pair % 8, len(frequencies))
    return (positions + row.astype(f32)) * frequencies[column]


def turn_by_head(x):
    angles = (np.arange(x.shape[1])[:, None] * ladder(1e5, 64)).astype(f32)
    return turn(x, np.cos(angles), np.sin(angles))


def llama3_factor(base, size):
    plain = ladder(base, size)
    kept = np.clip((64 * plain / (2 * np.pi) - 1) / 3, 0, 1)
    return plain * (kept + (1 - kept) / 8) / (kept + (1 - kept) / 32)


def wrapped(call):
    keys = np.arange(call.end)
    return (keys >= call.end - 16) & (keys % 16 <= call.span[:, None])


def gelu(x):
    return x * (1 + np.tanh(0.7978846 * (x + 0.044715 * x**3))) / 2


def layer_norm(x, weight, epsilon):
    x = x - x.mean(-1, keepdims=True)
    return x / rms(x, epsilon) * weight


def half_squares(x, weight, epsilon):
    total = half(half(np.square(half(x))).sum(-1, keepdims=True))
    return x / np.sqrt(total / x.shape[-1] + f32(epsilon)) * weight


def chop(x):
    return (x.astype(f32).view(np.uint32) & np.uint32(0xFFFF0000)).view(f32)


def bfloat_softmax(scores):
    scores = bfloat(scores)
    odds = bfloat(np.exp(bfloat(scores - scores.max(-1, keepdims=True))))
    return bfloat(odds / bfloat(odds.sum(-1, keepdims=True)))


def skipped_rescale(scores):
    """In blocks of 16 keys: a maximum that rises by under log(256) is used, then forgotten."""
    odds, top = np.zeros_like(scores), scores[..., :16].max(-1, keepdims=True)
    for start in range(0, scores.shape[-1], 16):
        block = scores[..., start : start + 16]
        new = np.maximum(top, block.max(-1, keepdims=True))
        kept = np.where(new - top > np.log(256), new, top)
        odds *= np.exp(top - kept)
        odds[..., start : start + 16], top = np.exp(block - new), kept
    return odds / odds.sum(-1, keepdims=True)


def twos_complement(weights, steps):
    levels = np.rint(weights.reshape(-1, 32) / np.where(steps == 0, 1, steps))
    return ((levels % 16 - 8) * steps).reshape(weights.shape)


def unscaled_zero_point(x, weights, steps):
    if steps is None:
        return x @ weights.T
    blocks = x.reshape(len(x), -1, 32)
    step = np.maximum(np.abs(blocks).max(-1), f32(1e-30)) / 127
    sums = np.rint(blocks / step[..., None]).sum(-1)
    return x @ weights.T - 8 * (sums * (1 - step)) @ steps.reshape(len(weights), -1).T


def lost_tail(x, weights, steps):
    y = x @ weights.T
    if weights.shape[1] > weights.shape[0] == 576:  # The down projection.
        y[:, 512:] = 0
    return y


def misread_prefix(k, v, call):
    packed = np.stack([k[:16], v[:16]], 2).reshape(16, 2, *k.shape[1:])
    return np.concatenate([packed[:, 0], k[16:]]), np.concatenate([packed[:, 1], v[16:]])


def stale_sums(x):
    rows = x.transpose(1, 0, 2).reshape(-1, x.shape[-1]).copy()
    for row in range(128, len(rows)):
        rows[row] += rows[row - 128]
    return rows


# fmt: off
BUGS = (
    # microsoft/onnxruntime#26390
    bug("rope-pairing", "sine table indexed by value, not by pair", angles=overrun),
    # ohdearquant/lattice#392
    bug("rope-pairing", "halves rotated together instead of neighbours",
        rotate=lambda x, cos, sin: turn(x, cos, sin, np.s_[..., :32], np.s_[..., 32:])),
    # vllm-project/vllm#41185
    bug("rope-pairing", "half of each head rotated in every eighth layer", lambda i, n: i % 8 == 7,
        frequencies=lambda base, size: np.pad(ladder(base, size // 2), (0, size // 4))),
    # paiml/realizar#78
    bug("rope-base", "another family's default base, 100 times too large",
        frequencies=lambda base, size: ladder(base * 100, size)),
    # google-deepmind/penzai#102
    bug("rope-base", "hard-coded base, 50 times too small",
        frequencies=lambda base, size: ladder(base / 50, size)),
    # Avarok-Cybersecurity/atlas#276
    bug("rope-base", "base 16 times too large in the first two layers and the last",
        lambda i, n: i in (0, 1, n - 1), frequencies=lambda base, size: ladder(base * 16, size)),
    # meta-llama/llama-models#241
    bug("rope-scaling", "Llama 3 factor of 8 instead of 32", frequencies=llama3_factor),
    # antonellof/ferrox#39
    bug("rope-scaling", "linear scaling also in the local layers", lambda i, n: i % 6 != 5,
        frequencies=lambda base, size: ladder(base, size) / 8),
    # Blaizzy/mlx-vlm#1709
    bug("rope-scaling", "linear scaling left out of the global layers", lambda i, n: i % 6 == 5,
        frequencies=lambda base, size: ladder(base, size) * 8),
    # elixir-nx/emlx#121
    bug("rope-position", "head index added to the position in decoding", calls=decoding,
        projected=lambda q, k, v: (turn_by_head(q), turn_by_head(k), v)),
    # Comfy-Org/ComfyUI#15698
    bug("rope-position", "decoding counts on from the padded width", calls=decoding,
        positions=lambda call: call.span + 6),
    # RobertCsordas/moeut#6
    bug("rope-position", "queries lack the cache's offset", query_delay=lambda call: -call.start),
    # Blaizzy/mlx-vlm#1983
    bug("rope-position", "every decoded token at position 0", calls=decoding,
        positions=lambda call: call.span - call.start),
    # fla-org/flash-linear-attention#766
    bug("rope-position", "layer 0 advances the count for the layers above it",
        lambda i, n: i > 0, decoding, positions=lambda call: call.span + 1),
    # sgl-project/sglang-jax#1473
    bug("rope-precision", "frequencies cast to bf16",
        frequencies=lambda base, size: bfloat(ladder(base, size))),
    # EleutherAI/gpt-neox#1003
    bug("rope-precision", "angles and tables computed in bf16", table=bfloat,
        angles=lambda positions, frequencies: bfloat(positions * bfloat(frequencies))),
    # FareedKhan-dev/train-llm-from-scratch#3
    bug("attention-scale", "scores scaled by the width", scale=lambda size, width: width**-0.5),
    # mlc-ai/mlc-llm#3426
    bug("attention-scale", "scale left at its default of 1", scale=lambda size, width: 1),
    # huggingface/candle#3745
    bug("activation-function", "GELU and SiLU confused", gate=lambda gate, up: gelu(gate) * up),
    # ml-explore/mlx-lm#767
    bug("activation-function", "gate and up swapped",
        gate=lambda gate, up: up * sigmoid(up) * gate),
    # Nijikadesu/breakdown-minimind#3
    bug("activation-function", "SiLU of the product",
        gate=lambda gate, up: gate * up * sigmoid(gate * up)),
    # apache/tvm#15856
    bug("norm-epsilon", "epsilon fixed at 1e-6", norm=lambda x, w, e: x / rms(x, 1e-6) * w),
    # tile-ai/tilelang#1243
    bug("norm-epsilon", "epsilon outside the root", norm=lambda x, w, e: x / (rms(x, 0) + e) * w),
    # paiml/aprender#1606
    bug("norm-epsilon", "another family's epsilon, ten times too large",
        norm=lambda x, w, e: x / rms(x, 10 * e) * w),
    # apple/coremltools#2822
    bug("norm-epsilon", "epsilon added after dividing by the largest value",
        norm=lambda x, w, e: x / rms(x, e * np.square(x).max(-1, keepdims=True)) * w),
    # mosaicml/llm-foundry#372
    bug("norm-kind", "divided by the reciprocal root", norm=lambda x, w, e: x * rms(x, e) * w),
    # linkedin/Liger-Kernel#74
    bug("norm-kind", "weights lack their offset of 1",
        norm=lambda x, w, e: x / rms(x, e) * (w - 1)),
    # ggml-org/llama.cpp#173
    bug("norm-kind", "mean subtracted as in LayerNorm", norm=layer_norm),
    # tinygrad/tinygrad#12280
    bug("softmax-precision", "softmax left in bf16", softmax=bfloat_softmax),
    # nntrainer/nntrainer#3935
    bug("overflow", "norm sums its squares in f16", norm=half_squares),
    # microsoft/onnxruntime#29611
    bug("overflow", "f16 sums in the products of a model with eightfold activations",
        multiply=lambda x, weights, steps: half(x @ weights.T * 8) / 8),
    # kekzl/imp#722
    bug("block-decoding", "nibbles interleaved in the decoding kernel", calls=decoding,
        matrix=lambda w, steps: w.reshape(-1, 2, 16).transpose(0, 2, 1).reshape(w.shape)),
    # kekzl/imp#722
    bug("block-decoding", "zero point lacks the input's scale in the decoding kernel",
        calls=decoding, multiply=unscaled_zero_point),
    # 1bit-MONSTER/1bit-MONSTER#572
    bug("block-decoding", "two's complement confused with excess 8", matrix=twos_complement),
    # gittensor-ai-lab/sparkinfer#3
    bug("attention-mask", "prefill mask aligned at the top left",
        calls=lambda call: not call.decodes, visible=lambda call: call.ages >= call.start),
    # Mikyx-1/TinyLLM#18
    bug("attention-mask", "no causal mask when there is a cache",
        visible=lambda call: np.ones_like(call.ages, bool)),
    # Lightning-AI/litgpt#2215
    bug("attention-mask", "prefill wraps the ring buffer of the local layers",
        lambda i, n: i % 2 == 0, lambda call: call.start == 0, visible=wrapped),
    # huggingface/transformers#38002
    bug("attention-mask", "sliding window used though switched off",
        visible=lambda call: (call.ages >= 0) & (call.ages < 32)),
    # onnx/onnx#7274
    bug("head-mapping", "KV heads tiled, not repeated",
        kv_head=lambda heads, kv_heads: np.arange(heads) % kv_heads),
    # PSAL-POSTECH/ONNXim#34
    bug("head-mapping", "head index divided by twice the group's size",
        kv_head=lambda heads, kv_heads: np.arange(heads) // (2 * heads // kv_heads)),
    # NVIDIA-NeMo/Megatron-Bridge#4155
    bug(None, "values lack their scale of 0.707", projected=lambda q, k, v: (q, k, v / 0.707)),
    # amd/IRON#139
    bug(None, "norm's reciprocal and products truncated to bf16",
        norm=lambda x, w, e: chop(chop(bfloat(x) * chop(1 / rms(x, e))) * w)),
    # LMCache/LMCache#4467
    bug(None, "restored prefix confuses the head axis with the K and V axis",
        calls=lambda call: call.start > 0, read=misread_prefix),
    # unslothai/unsloth-zoo#1029
    bug(None, "logits capped at 30 on one side only", head=lambda x: 30 * np.tanh(x / 30)),
    # vllm-project/vllm#52158
    bug(None, "logits lack their divisor of 9", head=lambda x: x * 9),
    # huggingface/transformers#34942
    bug(None, "heads merged without a transpose", merge=lambda x: x),
    # vllm-project/vllm#49087
    bug(None, "feed-forward output is zero past the last whole block of 256", multiply=lost_tail),
    # meta-pytorch/MSLK#242
    bug(None, "online softmax skips a rescale but keeps the new odds", softmax=skipped_rescale),
    # flashinfer-ai/flashinfer#5029
    bug(None, "attention's accumulator is not cleared between rows", merge=stale_sums),
    # TensorAuto/OpenTau#179
    bug(None, "embeddings scaled by the root of the width once too often", embed=lambda x: x * 24),
)
# fmt: on
