"""A tiny model of each newer architecture: built by transformers, converted by llama.cpp."""

from dataclasses import dataclass, field

import numpy as np
from support import checkpoints

IDS = np.random.default_rng(0).integers(checkpoints.VOCABULARY, size=160).tolist()


@dataclass(frozen=True)
class Recipe:
    architecture: str
    model_type: str
    settings: dict
    config: dict = field(default_factory=dict)  # What published configs have, and saved ones lack.
    flags: tuple = ()


def rope(kind="default", base=10_000.0, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": base, **settings}}


NO_MTP = ("--no-mtp",)
YARN = {"factor": 16.0, "original_max_position_embeddings": 64}
GRANITE = {
    **{"embedding_multiplier": 3.0, "residual_multiplier": 0.4},
    **{"attention_multiplier": 0.1, "logits_scaling": 1.5},
}
LOCAL = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 64}
MIXTURE = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
SHARED = MIXTURE | {"shared_expert_intermediate_size": 96}
ROUTED = {
    **{"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64},
    "routed_scaling_factor": 1.8,
}
DELTA = {
    **{"num_hidden_layers": 4, "head_dim": 64, "linear_key_head_dim": 32},
    **{"linear_value_head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 6},
}
SECTIONS = rope(partial_rotary_factor=0.25, mrope_section=[3, 3, 2], mrope_interleaved=True)
GEMMA_4 = {
    **{"num_hidden_layers": 4, "head_dim": 32, "global_head_dim": 64, "sliding_window": 24},
    **{"layer_types": ["sliding_attention", "full_attention"] * 2, "final_logit_softcapping": 5.0},
    **{"vocab_size_per_layer_input": checkpoints.VOCABULARY, "hidden_size_per_layer_input": 0},
}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
LATENT = ROUTED | {
    **{"kv_lora_rank": 64, "q_lora_rank": 96, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32},
    **{"v_head_dim": 64, "num_key_value_heads": 4},
}
MAMBA = {
    **{"num_hidden_layers": ..., "head_dim": 32, "ssm_state_size": 32, "mamba_num_heads": 8},
    **{"mamba_head_dim": 32, "n_groups": 2, "chunk_size": 32},
}
HYBRID = GRANITE | {
    **{"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]},
    **{"mamba_n_heads": 4, "mamba_d_state": 32, "mamba_chunk_size": 32},
}
PHI = {"pad_token_id": 0, "eos_token_id": 2}
FACTORS = {"short_factor": [1.0] * 12, "long_factor": np.linspace(1, 20, 12).tolist()}
NEMOTRON_MOE = MAMBA | ROUTED | {"moe_shared_expert_intermediate_size": 96}
NEMOTRON_MOE |= {"layers_block_type": ["mamba", "moe", "attention", "mamba", "moe"]}

RECIPES = {
    "mixtral": Recipe("llama", "mixtral", LOCAL),
    "heads-of-80": Recipe("qwen3", "qwen3", {"head_dim": 80}),
    "granite": Recipe("granite", "granite", GRANITE),
    "granitemoe": Recipe("granitemoe", "granitemoe", GRANITE | LOCAL),
    "granitehybrid": Recipe(
        "granitehybrid",
        "granitemoehybrid",
        HYBRID | LOCAL | {"shared_intermediate_size": 96},
        {"layer_types": HYBRID["layer_types"]},
    ),
    "qwen3moe": Recipe("qwen3moe", "qwen3_moe", MIXTURE | {"norm_topk_prob": True}),
    "qwen35": Recipe("qwen35", "qwen3_5_text", DELTA | SECTIONS, flags=NO_MTP),
    "qwen35moe": Recipe(
        "qwen35moe",
        "qwen3_5_moe_text",
        DELTA | SECTIONS | SHARED | {"intermediate_size": ...},
        flags=NO_MTP,
    ),
    "qwen3next": Recipe("qwen3next", "qwen3_next", DELTA | SHARED, flags=NO_MTP),
    "gemma2": Recipe(
        "gemma2",
        "gemma2",
        {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 24}
        | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0},
    ),
    "gemma4": Recipe(
        "gemma4",
        "gemma4_text",
        GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gemma4-embeddings": Recipe(
        "gemma4",
        "gemma4_text",
        GEMMA_4
        | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2}
        | {"use_double_wide_mlp": True},
    ),
    "gemma4-experts": Recipe(
        "gemma4",
        "gemma4_text",
        GEMMA_4
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
        | {"moe_intermediate_size": 64},
    ),
    "gpt-oss": Recipe(
        "gpt-oss",
        "gpt_oss",
        LOCAL
        | {"head_dim": 64, "sliding_window": 24, "intermediate_size": 128}
        | rope(
            "yarn", 150_000.0, factor=32.0, original_max_position_embeddings=4096, truncate=False
        )
        | {"max_position_embeddings": 131_072},
    ),
    "lfm2": Recipe(
        "lfm2", "lfm2", LFM2 | {"block_auto_adjust_ff_dim": False}, {"block_ff_dim": 192}
    ),
    "lfm2moe": Recipe("lfm2moe", "lfm2_moe", LFM2 | MIXTURE | {"num_dense_layers": 1}),
    "mistral3": Recipe(
        "mistral3",
        "ministral3",
        {"head_dim": 32}
        | rope("yarn", 1e6, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1, **YARN),
    ),
    # llama.cpp looks for special tokens in a model whose name has "phi3" in it.
    "phi": Recipe("phi3", "phi3", PHI, {"original_max_position_embeddings": 1024}),
    "phi-longrope": Recipe(
        "phi3",
        "phi3",
        PHI
        | {"original_max_position_embeddings": 64}
        | rope("longrope", partial_rotary_factor=0.75, **FACTORS),
    ),
    "glm4moe": Recipe(
        "glm4moe",
        "glm4_moe",
        ROUTED | {"head_dim": 64, "use_qk_norm": True, "attention_bias": True},
        flags=NO_MTP,
    ),
    "glm4-moe-lite": Recipe(
        "deepseek2",
        "glm4_moe_lite",
        LATENT,
        {"scoring_func": "sigmoid", "first_k_dense_replace": 1},
        NO_MTP,
    ),
    "deepseek-v3": Recipe(
        "deepseek2",
        "deepseek_v3",
        LATENT
        | {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
        | rope("yarn", mscale=1.0, mscale_all_dim=1.0, **YARN),
        {"scoring_func": "sigmoid"},
    ),
    "nemotron_h": Recipe(
        "nemotron_h",
        "nemotron_h",
        MAMBA | {"layers_block_type": ["mamba", "mlp", "attention", "mlp"]},
        # With a model_type, the converter lets transformers fill in experts.
        {"rms_norm_eps": 1e-5, "hybrid_override_pattern": "M-*-", "model_type": ...}
        | dict.fromkeys(["num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"], ...),
    ),
    "nemotron_h_moe": Recipe("nemotron_h_moe", "nemotron_h", NEMOTRON_MOE, {"rms_norm_eps": 1e-5}),
    "nemotron-latent": Recipe(
        "nemotron_h_moe",
        "nemotron_h",
        NEMOTRON_MOE | {"moe_latent_size": 64},
        {"rms_norm_eps": 1e-5},
    ),
}


def make(folder, names=RECIPES, types=("f32", "q8_0")):
    """In a folder for each name: the checkpoint, its `logits.npy` for `IDS`, and `TYPE.gguf`."""
    jobs = []
    for name in names:
        recipe, own = RECIPES[name], folder / name
        model = checkpoints.build(recipe.model_type, **recipe.settings)
        model.save_pretrained(own)
        checkpoints.add_tokenizer(own)
        checkpoints.edit_config(own, **recipe.config)
        np.save(own / "logits.npy", checkpoints.logits(model, IDS))
        jobs += [(own, kind, f"{kind}.gguf", "any", *recipe.flags) for kind in types]
    checkpoints.convert(jobs)
    return folder
