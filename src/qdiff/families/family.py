"""Every model family, as what its files do not say about themselves."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from qdiff.graph import Pairing

Activation = Literal["silu", "gelu", "clamped", "relu2"]
Mixer = Literal["attention", "latent", "delta", "mamba", "convolution"]

SOFTMAX, SIGMOID = 1, 2  # Values of `expert_gating_func`.


@dataclass(frozen=True)
class Family:
    """Biases, extra norms, sinks and fused matrices are used where a file has them."""

    pairing: Pairing = "halves"
    activation: Activation = "silu"
    scales_embeddings: bool = False
    # Every nth layer sees the whole context, and the others slide. With 0 all do, with None none.
    global_every: int | None = None

    attention: Mixer = "attention"
    recurrence: Mixer | None = None  # The mixer of the layers that have no KV heads.
    rotates: bool = True
    gates_attention: bool = False  # In the matrix, each head's query is followed by its gate.
    norms_values: bool = False
    fuses_gate: bool = False  # `ffn_up` holds the gate's rows, and then its own.
    one_block_a_layer: bool = False  # A layer has a mixer or a feed-forward block, never both.
    experts: Literal["instead", "beside"] | None = None  # Of the dense feed-forward block.
    ffn_norm: str = "ffn_norm"  # The file's name for the norm before that block.
    # Values for keys that a file leaves out. Some keys apply only to the families that name them.
    keys: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def with_keys(self, keys: Mapping[str, Any]) -> "Family":
        return replace(self, keys={**self.keys, **keys})


_LLAMA = Family(pairing="neighbours", experts="instead")
_GEMMA = Family(activation="gelu", scales_embeddings=True, global_every=6).with_keys(
    {"rope.freq_base_swa": 10_000.0, "final_logit_softcapping": 0.0}
)
_GRANITE = _LLAMA.with_keys(
    {"embedding_scale": 0.0, "residual_scale": 0.0, "logit_scale": 0.0}
    | {"rope.scaling.finetuned": True}  # Granite's files say by this whether they have RoPE.
)
_QWEN_HYBRID = Family(
    recurrence="delta", gates_attention=True, experts="instead", ffn_norm="post_attention_norm"
).with_keys({"full_attention_interval": 4, "ssm.v_head_reordered": True})
_LFM2 = Family(global_every=0, recurrence="convolution", experts="instead")
_NEMOTRON = Family(
    pairing="neighbours",  # Nothing is rotated, but the converter orders Q and K for it.
    activation="relu2",
    recurrence="mamba",
    rotates=False,
    one_block_a_layer=True,
    experts="instead",
).with_keys({"expert_gating_func": SIGMOID, "expert_weights_norm": False})

FAMILIES = {
    "llama": _LLAMA,
    "qwen2": Family(),
    "qwen3": Family(),
    "qwen3moe": Family(experts="instead"),
    "qwen3next": _QWEN_HYBRID.with_keys({"ssm.v_head_reordered": False}),
    "qwen35": _QWEN_HYBRID,
    "qwen35moe": _QWEN_HYBRID,
    "gemma2": Family(activation="gelu", scales_embeddings=True, global_every=2).with_keys(
        {"attention.sliding_window": 4096}
        | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    ),
    "gemma3": _GEMMA,
    "gemma4": replace(_GEMMA, norms_values=True, experts="beside").with_keys(
        {"attention.scale": 1.0}
        | {"attention.shared_kv_layers": 0, "embedding_length_per_layer_input": 0}
    ),
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "granitehybrid": replace(_GRANITE, recurrence="mamba"),
    "gpt-oss": Family(
        activation="clamped", global_every=2, experts="instead", ffn_norm="post_attention_norm"
    ).with_keys({"rope.scaling.type": "yarn", "rope.scaling.yarn_truncate": False}),
    "lfm2": _LFM2,
    "lfm2moe": _LFM2.with_keys({"expert_gating_func": SIGMOID}),
    "mistral3": _LLAMA.with_keys(
        {"attention.temperature_scale": 0.0, "rope.scaling.yarn_log_multiplier": 0.0}
    ),
    "phi3": Family(global_every=0, fuses_gate=True),
    "glm4moe": Family(experts="instead", ffn_norm="post_attention_norm").with_keys(
        {"expert_gating_func": SIGMOID, "expert_weights_norm": False}
    ),
    "deepseek2": replace(_LLAMA, attention="latent").with_keys(
        {"expert_weights_norm": False, "rope.scaling.yarn_log_multiplier": 0.0}
    ),
    "nemotron_h": _NEMOTRON,
    "nemotron_h_moe": _NEMOTRON,
}

# The largest Gemmas divide scores by the root of the width per head, not of the head size. Their
# files do not say so: engines know them by their number of layers.
SCALED_BY_WIDTH = {("gemma2", 46), ("gemma3", 62)}
