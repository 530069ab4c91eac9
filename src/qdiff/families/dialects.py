"""Brings a file to the names of llama.cpp's converter. Ollama's own converter has others."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from qdiff.files.model_file import ModelFile
from qdiff.files.tensor import Tensor

FAMILY_NAMES = {
    "gptoss": "gpt-oss",
    "glm4moelite": "deepseek2",
    "nemotron_h_omni": "nemotron_h_moe",
}

KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
    "attention.layer_norm_epsilon": "attention.layer_norm_rms_epsilon",
    "norm_top_k_prob": "expert_weights_norm",
}

# By the end of the name.
TENSORS = {
    ".attn_out.weight": ".attn_output.weight",
    ".attn_out.bias": ".attn_output.bias",
    ".attn_sinks": ".attn_sinks.weight",
    ".ssm_dt": ".ssm_dt.bias",
    ".ffn_gate_inp.per_expert_scale": ".ffn_down_exps.scale",
    ".ffn_latent_in.weight": ".ffn_latent_down.weight",
    ".ffn_latent_out.weight": ".ffn_latent_up.weight",
}
OWN_TENSORS = {
    "gpt-oss": {".ffn_norm.weight": ".post_attention_norm.weight"},
    # Here it is llama.cpp's name that misleads.
    "lfm2": {"token_embd_norm.weight": "output_norm.weight"},
    "lfm2moe": {"token_embd_norm.weight": "output_norm.weight"},
}

OLLAMA_GEMMA_KEYS = (
    *("gemma3.mm.tokens_per_image", "gemma3.rope.global.freq_base", "gemma3.rope.local.freq_base"),
    *("tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"),
)


def standard(file: ModelFile) -> ModelFile:
    """The same tensors and values. If a key is there under both names, the standard one counts."""
    written = file.text("general.architecture")
    name = FAMILY_NAMES.get(written, written)
    endings = TENSORS | OWN_TENSORS.get(name, {})
    tensors = {_renamed(key, endings, file): tensor for key, tensor in file.tensors.items()}

    metadata: dict[str, Any] = {}
    for key, value in file.metadata.items():
        prefix, _, rest = key.partition(".")
        if prefix != written:
            metadata[key] = value
        elif rest not in KEYS or f"{written}.{KEYS[rest]}" not in file.metadata:
            metadata[f"{name}.{KEYS.get(rest, rest)}"] = value
    for key, value in _implied(file, written, tensors).items():
        metadata.setdefault(f"{name}.{key}", value)
    metadata |= {f"{name}.{key}": value for key, value in _mended(file, written, tensors).items()}
    return replace(file, metadata=metadata | {"general.architecture": name}, tensors=tensors)


def _renamed(name: str, endings: Mapping[str, str], file: ModelFile) -> str:
    for ending, other in endings.items():
        if name.endswith(ending) and name.removesuffix(ending) + other not in file.tensors:
            return name.removesuffix(ending) + other
    return name


def _first(tensors: Mapping[str, Tensor], name: str) -> Tensor | None:
    """The first layer's tensor of this name."""
    pattern = re.compile(rf"blk\.\d+\.{name}")
    return next((tensor for key, tensor in tensors.items() if pattern.fullmatch(key)), None)


def _implied(file: ModelFile, written: str, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Values for keys that some converters leave out."""
    keys: dict[str, Any] = {}
    for key, name in (
        ("expert_feed_forward_length", "ffn_down_exps.weight"),
        ("expert_shared_feed_forward_length", "ffn_down_shexp.weight"),
        ("moe_latent_size", "ffn_latent_up.weight"),
    ):
        if tensor := _first(tensors, name):
            keys[key] = tensor.columns
    if _first(tensors, "exp_probs_b.bias"):  # Only routers with a sigmoid have a bias.
        keys["expert_gating_func"] = 2
    if _first(tensors, "ssm_ba.weight"):  # A Qwen3-Next, which Ollama may call a qwen35moe.
        keys["ssm.v_head_reordered"] = False
    if written == "gemma3" and (
        "gemma3.attention.layer_norm_rms_epsilon" not in file.metadata
        or any(key in file.metadata for key in OLLAMA_GEMMA_KEYS)
        or any(name.startswith(("v.", "mm.")) for name in tensors)
    ):
        keys |= {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
        if file.integer("gemma3.context_length", 0) >= 131_072:  # All but the 1B.
            keys["rope.scaling.factor"] = 8.0
    return keys


def _mended(file: ModelFile, written: str, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Values for keys that Ollama's files have, with another meaning or wrong."""
    if written == "glm4moelite":
        sizes = (f"attention.{kind}_length" for kind in ("key", "value"))
        return {f"{key}_mla": file.integer(f"{written}.{key}") for key in sizes}
    if written == "lfm2" and (tensor := _first(tensors, "ffn_down.weight")):
        return {"feed_forward_length": tensor.columns}
    return {}
