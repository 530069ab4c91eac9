"""The sizes of seeded models: a tiny one of each architecture, and some published ones."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qdiff.making.rotation import Llama3Scaling


@dataclass(frozen=True)
class Shape:
    family: str = "llama"
    layers: int = 2
    width: int = 256
    ffn_width: int = 768
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    vocabulary: int = 517
    context: int = 8192
    tied: bool = False  # Whether the embeddings are also the output head.
    epsilon: float = 1e-5
    rope_base: float = 10_000.0
    rope_scaling: Llama3Scaling | None = None
    window: int | None = None
    # Keys to add or change in the file. They have no say in which tensors it gets.
    metadata: Mapping[str, Any] = field(default_factory=dict, hash=False)
    keys: Mapping[str, Any] = field(default_factory=dict, hash=False)  # After the family's name.


_LLAMA_3 = Shape(heads=32, kv_heads=8, vocabulary=128_256, rope_base=500_000.0)
_LATER = Shape(epsilon=1e-6, rope_base=1_000_000.0, ffn_width=512)

SHAPES = {
    "1b": replace(
        _LLAMA_3,
        layers=16,
        width=2048,
        ffn_width=8192,
        context=131_072,
        tied=True,
        rope_scaling=Llama3Scaling(32, 8192),
    ),
    "8b": replace(_LLAMA_3, layers=32, width=4096, ffn_width=14_336, head_size=128),
    "llama": Shape(),
    "llama3": Shape(tied=True, rope_base=500_000.0, rope_scaling=Llama3Scaling(8, 128)),
    "qwen2": replace(_LATER, family="qwen2", width=512, heads=8),
    "qwen3": replace(_LATER, family="qwen3", head_size=128, tied=True),
    # Only every sixth layer sees past the window.
    "gemma3": replace(
        _LATER, family="gemma3", layers=6, heads=2, kv_heads=1, head_size=256, tied=True, window=40
    ),
}

_HEAD_NORMS = "attn_q_norm.weight attn_k_norm.weight"
_BIASES = "attn_q.bias attn_k.bias attn_v.bias"
_LAST_NORMS = "post_attention_norm.weight post_ffw_norm.weight"
_QWEN_MIXTURE = f"{_HEAD_NORMS} ffn_gate_inp_shexp.weight"

# The tensors that the forward pass can do without, and each layer of these families has.
OPTIONAL_TENSORS = {
    "qwen2": _BIASES,
    **dict.fromkeys(["qwen3", "qwen3moe", "qwen35", "lfm2"], _HEAD_NORMS),
    "qwen35moe": _QWEN_MIXTURE,
    "qwen3next": f"{_QWEN_MIXTURE} ssm_ba.weight",
    "gemma2": _LAST_NORMS,
    "gemma3": f"{_HEAD_NORMS} {_LAST_NORMS}",
    "gemma4": f"{_HEAD_NORMS} {_LAST_NORMS} attn_v.weight layer_output_scale.weight "
    "ffn_gate_up_exps.weight ffn_down_exps.scale",
    "gpt-oss": f"{_BIASES} attn_output.bias attn_sinks.weight ffn_gate_inp.bias "
    "ffn_gate_exps.bias ffn_up_exps.bias ffn_down_exps.bias",
    "lfm2moe": f"{_HEAD_NORMS} exp_probs_b.bias",
    "phi3": "attn_qkv.weight",
    "glm4moe": f"{_BIASES} exp_probs_b.bias",
    "deepseek2": "exp_probs_b.bias",
    **dict.fromkeys(["granitehybrid", "nemotron_h"], "ssm_conv1d.bias"),
    "nemotron_h_moe": "ssm_conv1d.bias exp_probs_b.bias",
}


def _experts(count: int, used: int, hidden: int, shared: int = 0) -> dict[str, Any]:
    keys = {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": hidden}
    return keys | ({"expert_shared_feed_forward_length": shared} if shared else {})


def _state(heads: int, key_heads: int, key_size: int, value_size: int) -> dict[str, Any]:
    sizes = {"time_step_rank": heads, "group_count": key_heads, "state_size": key_size}
    sizes |= {"inner_size": heads * value_size, "conv_kernel": 4}
    return {f"ssm.{key}": value for key, value in sizes.items()}


def _delta(heads: int, key_heads: int, size: int = 128) -> dict[str, Any]:
    sections = np.array([11, 11, 10, 0], np.int32)
    rope = {"rope.dimension_count": 64, "rope.dimension_sections": sections}
    return _state(heads, key_heads, size, size) | rope


def _yarn(factor: float, original: int) -> dict[str, Any]:
    keys = {"type": "yarn", "factor": factor, "original_context_length": original}
    return {f"rope.scaling.{key}": value for key, value in keys.items()}


def _by_layer(key: str, *values: int) -> dict[str, Any]:
    return {key: np.array(values, np.int32)}


def _tiny(family: str, keys: Mapping[str, Any], **sizes: Any) -> Shape:
    return replace(Shape(family, ffn_width=256, keys=keys), **sizes)


_KV_HEADS = "attention.head_count_kv"
_GRANITE = {"embedding_scale": 12.0, "residual_scale": 0.22, "logit_scale": 6.0}
_GRANITE["attention.scale"] = 0.015625
_SECOND_ATTENDS = {"full_attention_interval": 2}
_LFM2 = _by_layer(_KV_HEADS, 0, 2, 0) | {"shortconv.l_cache": 3}
_SIGMOID = {"expert_gating_func": 2, "expert_weights_norm": True, "expert_weights_scale": 1.8}
_GLM = _experts(8, 3, 64) | _SIGMOID | {"leading_dense_block_count": 1, "expert_shared_count": 1}
_NEMOTRON = _state(8, 2, 128, 80) | _by_layer(_KV_HEADS, 0, 2, 0)
_NEMOTRON |= _by_layer("feed_forward_length", 0, 0, 256) | {"attention.layer_norm_epsilon": 1e-5}
_GEMMA_4 = _experts(6, 2, 64) | {
    **{"attention.key_length_swa": 256, "attention.value_length_swa": 256},
    **{"rope.dimension_count_swa": 256, "final_logit_softcapping": 30.0},
    **{"attention.shared_kv_layers": 2, "embedding_length_per_layer_input": 32},
    "attention.sliding_window_pattern": np.array([True, False] * 2),
}
_LATENT = _GLM | {
    **{"attention.q_lora_rank": 96, "attention.kv_lora_rank": 512, "rope.dimension_count": 64},
    **{"attention.key_length_mla": 128, "attention.value_length_mla": 64},
    **{"attention.value_length": 512, "expert_group_count": 4, "expert_group_used_count": 2},
}
_TEMPERATURE = {"attention.temperature_scale": 0.1, "rope.scaling.yarn_log_multiplier": 1.0}
_QWEN_35 = Shape("qwen35", head_size=256, vocabulary=248_320, epsilon=1e-6, rope_base=1e7)
_TINY = (
    _tiny("qwen3moe", _experts(16, 4, 64)),
    _tiny("qwen3next", _delta(4, 2, 64) | _SECOND_ATTENDS | _experts(8, 3, 64, 96)),
    _tiny("qwen35", _delta(4, 2) | _SECOND_ATTENDS, heads=2, kv_heads=1, head_size=256),
    _tiny("qwen35moe", _delta(4, 2, 64) | _SECOND_ATTENDS | _experts(8, 3, 256, 64), head_size=128),
    _tiny("gemma2", {"attn_logit_softcapping": 5.0}, window=40, tied=True),
    _tiny("gemma4", _GEMMA_4, layers=4, heads=2, kv_heads=1, head_size=512, window=40, tied=True),
    _tiny("granite", _GRANITE, tied=True),
    _tiny("granitemoe", _GRANITE | _experts(8, 3, 256), tied=True),
    _tiny(
        "granitehybrid",
        (_GRANITE | _experts(8, 3, 256, 96) | _state(8, 1, 128, 64) | _by_layer(_KV_HEADS, 0, 2))
        | {"rope.scaling.finetuned": False},
    ),
    _tiny("gpt-oss", _experts(8, 4, 96) | _yarn(32.0, 4096), window=40, rope_base=150_000.0),
    _tiny("lfm2", _LFM2, layers=3, tied=True),
    _tiny(
        "lfm2moe",
        _LFM2 | _experts(8, 3, 64) | {"expert_gating_func": 2, "leading_dense_block_count": 1},
        layers=3,
    ),
    _tiny("mistral3", _yarn(16.0, 32) | _TEMPERATURE),
    # llama.cpp looks for special tokens in a model whose name has "phi3" in it.
    _tiny(
        "phi3",
        {"rope.dimension_count": 60},
        width=320,
        head_size=80,
        metadata={"general.name": "Seeded Phi"},
    ),
    _tiny("glm4moe", _GLM | {"rope.dimension_count": 32}),
    _tiny("deepseek2", _LATENT, heads=3, kv_heads=1, head_size=576),
    _tiny("nemotron_h", _NEMOTRON, layers=3),
    _tiny("nemotron_h_moe", _NEMOTRON | _experts(8, 3, 64, 96) | _SIGMOID, layers=3),
)
SHAPES |= {shape.family: shape for shape in _TINY} | {
    "mixtral": _tiny("llama", _experts(4, 2, 256)),
    # Granite 3.1 1B-A400M, Qwen3.5 0.8B, 9B and 35B-A3B, and gpt-oss 20B.
    "granite_1b": Shape(
        *("granitemoe", 24, 1024, 512, 16, 8, 64, 49_155),
        tied=True,
        keys=_GRANITE | _experts(32, 8, 512),
    ),
    "qwen35_0.8b": replace(
        _QWEN_35, layers=24, width=1024, ffn_width=3584, heads=8, tied=True, keys=_delta(16, 16)
    ),
    "qwen35_9b": replace(
        _QWEN_35, layers=32, width=4096, ffn_width=12_288, heads=16, kv_heads=4, keys=_delta(32, 16)
    ),
    "qwen35_35b": replace(
        _QWEN_35,
        family="qwen35moe",
        layers=40,
        width=2048,
        heads=16,
        keys=_delta(32, 16) | _experts(256, 8, 512, 512),
    ),
    "gptoss_20b": Shape(
        *("gpt-oss", 24, 2880, 2880, 64, 8, 64, 201_088),
        rope_base=150_000.0,
        window=128,
        keys=_experts(32, 4, 2880) | _yarn(32.0, 4096),
    ),
}
