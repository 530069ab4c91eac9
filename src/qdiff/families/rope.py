"""Reads a file's RoPE: its base, and any of the ways to stretch it over a longer context."""

import math
from dataclasses import replace

from qdiff.errors import QdiffError
from qdiff.families.header import MAX_CONTEXT, Header
from qdiff.numerics.rotation import Rotation, Temperature, Yarn, yarn_gain

FACTORS = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
ORIGINAL = "rope.scaling.original_context_length"


def read_rotation(header: Header, size: int, context: int, as_llama_cpp: bool) -> Rotation:
    """For `size` rotated values, in the layers that see the whole context."""
    kind = header.file.text(header.key("rope.scaling.type"), "linear")
    if kind not in ("", "default", "none", "linear", "yarn", "longrope"):
        raise header.unsupported(f"the RoPE scaling {kind!r:.40}")
    older = header.real("rope.scale_linear", 0, 1e6, default=0.0)
    factor = header.real("rope.scaling.factor", 0, 1e6, default=older)
    stretch = factor if factor and kind in ("linear", "yarn") else 1.0
    gain = header.real("rope.scaling.attn_factor", 0.01, 100, default=1.0)
    base = header.real("rope.freq_base", 2, 1e15, default=10_000.0)
    original = header.size(ORIGINAL, MAX_CONTEXT) or context

    divisors, long, short = (_divisors(header, name, size) for name in FACTORS)
    if long or short or kind == "longrope":
        if divisors or not (long and short):
            raise header.unsupported("LongRoPE without exactly its two tensors of factors")
        divisors = long if context > original else short
    if long and divisors != short:
        header.notes.append(
            f"LongRoPE has its long factors at every position here. Up to {original} tokens, "
            "transformers takes the short ones, as llama.cpp does in a context of that size."
        )
    rotation = Rotation(size, base, stretch, divisors, short_divisors=short)
    if kind != "yarn":
        header.pass_over("rope.scaling.yarn_", "rope.scaling.mscale")
        return replace(rotation, gain=gain)
    return replace(rotation, yarn=_read_yarn(header, stretch, original, gain, as_llama_cpp))


def _read_yarn(
    header: Header, stretch: float, original: int, gain: float, as_llama_cpp: bool
) -> Yarn:
    if header.real("rope.scaling.yarn_ext_factor", 0, 100, default=1.0) != 1:
        raise header.unsupported("a rope.scaling.yarn_ext_factor other than 1")
    if header.own("rope.scaling.yarn_log_multiplier", 1e-6, 100):
        # The gain is then a ratio of two such terms. Files keep the lower one, and published
        # models have the same above it, unless Ollama's converter kept that too.
        below = log_multiplier(header)
        above = header.real("rope.scaling.mscale", 0, 100, below if _is_latent(header) else 1.0)
        gain *= yarn_gain(stretch, above) / yarn_gain(stretch, below) / yarn_gain(stretch)
    given = header.real("rope.scaling.yarn_attn_factor", 0, 100, default=0.0)
    if given and not as_llama_cpp:
        # The converter writes transformers' `attention_factor`, which is the whole gain, and
        # vLLM's `attn_factor`, which lessens it, to this one key.
        gain *= given if given < 1 else given / yarn_gain(stretch)
        header.notes.append("rope.scaling.yarn_attn_factor is applied. llama.cpp ignores it.")
    return Yarn(
        original,
        header.real("rope.scaling.yarn_beta_fast", 0, 1e6, default=0.0) or Yarn.fast_turns,
        header.real("rope.scaling.yarn_beta_slow", 0, 1e6, default=0.0) or Yarn.slow_turns,
        gain,
        header.flag("rope.scaling.yarn_truncate", True) or as_llama_cpp,
    )


def long_from(header: Header, context: int) -> int:
    if FACTORS[1] not in header.file.tensors:
        return 0
    original = header.size(ORIGINAL, MAX_CONTEXT) or context
    return original + 1 if context > original else 0


def log_multiplier(header: Header) -> float:
    """transformers' `mscale_all_dim`. DeepSeek's files hold a tenth of it."""
    return header.own("rope.scaling.yarn_log_multiplier", 1e-6, 100) * (10 ** _is_latent(header))


def _is_latent(header: Header) -> bool:
    return header.family.attention == "latent"


def read_local_rotation(header: Header, full: Rotation, size: int) -> Rotation:
    """For the layers that slide. Where the family gives them a base, they are not stretched."""
    base = header.real("rope.freq_base_swa", 2, 1e15, default=full.base)
    if "rope.freq_base_swa" in header.family.keys:
        return Rotation(size, base)
    if size != full.head_size:
        raise header.unsupported("a rope.dimension_count_swa of its own")
    return replace(full, base=base)


def read_temperature(header: Header, context: int) -> Temperature | None:
    if not (rise := header.own("attention.temperature_scale", 1e-6, 10)):
        return None
    period = header.size("attention.temperature_length", MAX_CONTEXT)
    return Temperature(rise, period or header.size(ORIGINAL, MAX_CONTEXT) or context)


def _divisors(header: Header, name: str, size: int) -> tuple[float, ...] | None:
    if not (tensor := header.file.tensors.get(name)):
        return None
    divisors = tuple(tensor.floats().tolist()) if tensor.shape == (size // 2,) else ()
    if not divisors or not all(0 < divisor < math.inf for divisor in divisors):
        raise QdiffError(
            f"{name} in {header.file.path} is not {size // 2} positive numbers. "
            "Download or convert it again."
        )
    return divisors
