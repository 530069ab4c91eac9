"""The catalogue of faults, and the two that lie outside the forward pass."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from qdiff.diagnosis.catalogue import attention, blocks, experts, rope, rows, state
from qdiff.diagnosis.catalogue.fixes import Fix
from qdiff.diagnosis.catalogue.variants import Conditions, Parameter, Variant, fault
from qdiff.diagnosis.emulation.forward import Forward
from qdiff.files.tensor import Tensor
from qdiff.graph import Norm
from qdiff.text import readings


@fault(
    readings.CAUSE,
    Fix(
        readings.CURE,
        llama_cpp="compare with `llama-tokenize -m MODEL -p PROMPT`",
        ollama="compare `ollama show --template` with the file's, or send the prompt with `raw`",
        candle="check that tokenizer.json is this model's, and `add_special_tokens` in `encode`",
        mlx="encode a templated prompt with `add_special_tokens=False`",
    ),
    in_kernels=False,
)
def tokenization(conditions: Conditions) -> Iterator[Variant]:
    """Tokens that the run shows are checked apart. This is for one that it does not show."""
    bos = conditions.model.file.integer("tokenizer.ggml.bos_token_id", -1)
    if 0 <= bos < conditions.model.architecture.vocabulary:
        yield Variant("bos", "a BOS fed before the run's tokens", partial(replace, prefix=(bos,)))


@fault(
    "sampling",
    Fix(
        "Set the temperature to 0 and the repeat penalty to 1: many engines' defaults are not.",
        llama_cpp="pass `--temp 0 --repeat-penalty 1`",
        ollama='send `"options": {"temperature": 0, "repeat_penalty": 1}`',
        candle="pass `--temperature 0 --repeat-penalty 1`",
        mlx="pass `--temp 0`",
    ),
    in_kernels=False,
)
def sampling(conditions: Conditions) -> Iterator[Variant]:
    """The choice of tokens is checked apart. This is for logits that were saved after a sampler."""

    def cool(temperature: float, forward: Forward) -> Forward:
        norm = forward.graph.named.get("output_norm")
        if norm is None or not isinstance(norm.op, Norm):
            return forward
        weight = Tensor.from_floats("cooled", norm.op.weight.floats() / temperature)
        return forward.alter(Norm, lambda op: replace(op, weight=weight) if op == norm.op else op)

    yield Parameter("temperature", 1.0, "logits divided by a temperature of {}", cool).at(0.8)


# The slowest to try are last.
FAULTS = {
    one.cause: one
    for one in (
        rows.norm_epsilon,
        rope.rope_base,
        rope.rope_scaling,
        rope.rope_position,
        rope.rope_precision,
        rope.rope_pairing,
        attention.attention_scale,
        attention.attention_mask,
        attention.head_mapping,
        attention.attention_sinks,
        attention.soft_cap,
        experts.router_function,
        experts.router_normalization,
        experts.router_bias,
        experts.shared_expert,
        state.recurrent_state,
        rows.activation_function,
        rows.norm_kind,
        rows.overflow,
        tokenization,
        sampling,
        attention.softmax_precision,
        blocks.block_decoding,
    )
}
