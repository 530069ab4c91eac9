"""A checkpoint's config.json, as GGUF metadata."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from qdiff.arrays import Floats
from qdiff.errors import QdiffError
from qdiff.making.rotation import Llama3Scaling

# Each `model_type`'s GGUF family, and what transformers assumes where a config is silent.
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32_768}
_GEMMA_3 = {
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "rope_local_base_freq": 10_000.0,
    "rope_theta": 1_000_000.0,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "tie_word_embeddings": True,
}
MODEL_TYPES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {"max_position_embeddings": 2048}),
    "mistral": ("llama", {"num_key_value_heads": 8, "sliding_window": 4096}),
    "qwen2": ("qwen2", _QWEN),
    "qwen3": ("qwen3", _QWEN | {"head_dim": 128}),
    "gemma3": ("gemma3", _GEMMA_3),
    "gemma3_text": ("gemma3", _GEMMA_3),
}


@dataclass(frozen=True)
class Config:
    family: str
    head_size: int
    tied: bool
    metadata: dict[str, Any]
    rope_divisors: Floats | None


def read_config(written: dict[str, Any], source: str) -> Config:
    kind = written.get("model_type")
    if not isinstance(kind, str) or kind not in MODEL_TYPES:
        raise QdiffError(
            f"{source} is a {kind!r} model, which qdiff cannot run. "
            f"It runs {', '.join(MODEL_TYPES)}."
        )
    family, defaults = MODEL_TYPES[kind]
    try:
        return _translate(family, defaults | written.get("text_config", written), source)
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        fault = f"lacks {error}" if isinstance(error, KeyError) else f"has a bad value ({error})"
        raise QdiffError(f"the config.json of {source} {fault}. Download it again.") from error


def _translate(family: str, config: dict[str, Any], source: str) -> Config:
    def refuse(what: str) -> QdiffError:
        return QdiffError(f"{source} uses {what}, which qdiff cannot run. Choose another model.")

    heads = int(config["num_attention_heads"])
    head_size = int(config.get("head_dim") or config["hidden_size"] // heads)
    rope = _rotation(config, "full_attention")
    base = _real(rope["rope_theta"])
    settings: dict[str, Any] = {
        "block_count": int(config["num_hidden_layers"]),
        "context_length": int(config["max_position_embeddings"]),
        "embedding_length": int(config["hidden_size"]),
        "feed_forward_length": int(config["intermediate_size"]),
        "attention.head_count": heads,
        "attention.head_count_kv": int(config.get("num_key_value_heads") or heads),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": _real(config.get("rms_norm_eps", 1e-6)),
        "rope.freq_base": base,
        "rope.dimension_count": head_size,
    }

    if family == "gemma3":
        activation, expected = config["hidden_activation"], "gelu_pytorch_tanh"
        settings |= _gemma_settings(config)
    else:
        activation, expected = config.get("hidden_act", "silu"), "silu"
        # No GGUF engine applies these families' windows. Within one, there is nothing to apply.
        if config.get("sliding_window") and config.get("use_sliding_window", True):
            settings["context_length"] = min(settings["context_length"], config["sliding_window"])
    if activation != expected:
        raise refuse(f"the activation {activation!r}")
    if (rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1) != 1:
        raise refuse("a partial rotation")

    divisors = None
    match scaling := rope.get("rope_type") or rope.get("type") or "default":
        case "default":
            pass
        case "llama3":
            turns = rope["low_freq_factor"], rope["high_freq_factor"]
            llama3 = Llama3Scaling(rope["factor"], rope["original_max_position_embeddings"], *turns)
            divisors = llama3.divisors(base, head_size)
        case "linear":
            settings |= {"rope.scaling.type": scaling, "rope.scaling.factor": _real(rope["factor"])}
        case "yarn" if not rope.get("mscale") and rope.get("truncate", True):
            settings |= _yarn_settings(rope, settings["context_length"])
        case _:
            raise refuse(f"the rotation scaling {rope!r}")

    metadata = {f"{family}.{key}": value for key, value in settings.items()}
    tied = bool(config.get("tie_word_embeddings"))
    return Config(family, head_size, tied, {"general.architecture": family} | metadata, divisors)


def _rotation(config: dict[str, Any], layer_type: str) -> dict[str, Any]:
    """transformers 5 writes `rope_parameters`, perhaps by layer type. Before, keys were loose."""
    parameters = config.get("rope_parameters") or {}
    if layer_type == "sliding_attention":
        return {"rope_theta": config["rope_local_base_freq"]} | parameters.get(layer_type, {})
    loose = {"rope_theta": config.get("rope_theta", 10_000.0)} | (config.get("rope_scaling") or {})
    return loose | parameters.get(layer_type, parameters)


def _yarn_settings(rope: dict[str, Any], context: int) -> dict[str, Any]:
    original = int(rope.get("original_max_position_embeddings") or context)
    reals = {
        "factor": rope["factor"],
        "yarn_beta_fast": rope.get("beta_fast"),
        "yarn_beta_slow": rope.get("beta_slow"),
    }
    if whole := rope.get("attention_factor"):  # A GGUF's factor multiplies YaRN's own.
        reals["attn_factor"] = whole / (1 + math.log(rope["factor"]) / 10)
    return {"rope.scaling.type": "yarn", "rope.scaling.original_context_length": original} | {
        f"rope.scaling.{key}": _real(value) for key, value in reals.items() if value is not None
    }


def _gemma_settings(config: dict[str, Any]) -> dict[str, Any]:
    kinds = config.get("layer_types")
    return {
        "attention.scale": config["query_pre_attn_scalar"] ** -0.5,
        "attention.sliding_window": int(config["sliding_window"]),
        "attention.sliding_window_pattern": (
            np.array([kind == "sliding_attention" for kind in kinds])
            if kinds
            else int(config["sliding_window_pattern"])
        ),
        "rope.freq_base_swa": _real(_rotation(config, "sliding_attention")["rope_theta"]),
        "final_logit_softcapping": _real(config.get("final_logit_softcapping") or 0),
        "attention.causal": not config.get("use_bidirectional_attention"),
    }


def _real(number: float) -> float:
    """As a GGUF would hold it."""
    return float(np.float32(float(number)))
