"""The sizes of the parts that only some families have: experts, latent attention, a state."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from qdiff.families.family import SIGMOID, SOFTMAX, Mixer
from qdiff.families.header import Header
from qdiff.graph.experts import MAX_EXPERTS
from qdiff.numerics.routing import Scoring

SOFTMAX_OF_CHOSEN = 3  # A third `expert_gating_func`: the same as a softmax, normalized.


@dataclass(frozen=True)
class Experts:
    count: int
    used: int
    hidden: int
    scoring: Scoring
    normalizes: bool
    scale: float
    groups: int
    groups_used: int
    shared_hidden: int  # Of the expert that every token takes, or 0.
    width: int  # Of a narrower space in which the routed experts work, or 0.


@dataclass(frozen=True)
class Latent:
    """Attention whose keys and values are made from one short vector for each token."""

    query_rank: int  # 0 if the queries come straight from the input.
    rank: int
    key_size: int  # Its rotated part, which all heads share, comes last.
    value_size: int


@dataclass(frozen=True)
class State:
    """Of the recurrent layers. A short convolution has only `taps`."""

    taps: int
    heads: int = 0
    key_heads: int = 0
    key_size: int = 0
    value_size: int = 0
    tiled: bool = False  # See `Scan.key_head`.


def read_experts(header: Header, dense: Sequence[int]) -> list[Experts | None]:
    """For each layer, given its `feed_forward_length`."""
    count, layers = header.size("expert_count", MAX_EXPERTS), len(dense)
    if count <= 1:
        header.pass_over("expert_", "leading_dense_block_count")
        return [None] * layers
    if not header.family.experts:
        raise header.unsupported("a mixture of experts")
    function = header.size("expert_gating_func") or header.family.keys.get("expert_gating_func")
    if function not in (None, SOFTMAX, SIGMOID, SOFTMAX_OF_CHOSEN):
        raise header.unsupported(f"the expert_gating_func {function}")
    normalizes = header.flag("expert_weights_norm", True) or function == SOFTMAX_OF_CHOSEN
    scale = header.real("expert_weights_scale", 0, 1e3, default=0.0) or 1.0
    groups = header.size("expert_group_count", count) or 1
    groups_used = header.size("expert_group_used_count", groups) or groups
    if groups_used == groups:
        groups = groups_used = 1
    shared = header.size("expert_shared_feed_forward_length")
    shared_count, width = header.size("expert_shared_count"), header.size("moe_latent_size")
    first = header.size("leading_dense_block_count", layers)

    used = header.counts("expert_used_count", layers, least=0)
    hidden = header.counts("expert_feed_forward_length", layers, tuple(dense), least=0)
    found: list[Experts | None] = [None] * layers
    for index in range(first, layers):
        if header.family.one_block_a_layer and not dense[index]:
            continue
        if not 1 <= used[index] <= count:
            raise header.invalid("expert_used_count", used[index], f"1 to {count}")
        if not hidden[index]:
            raise header.invalid("expert_feed_forward_length", 0, "1 or more")
        found[index] = Experts(
            count,
            used[index],
            hidden[index],
            "sigmoid" if function == SIGMOID else "softmax",
            normalizes,
            scale,
            groups,
            groups_used,
            shared or shared_count * hidden[index],
            width,
        )
    return found


def read_latent(header: Header) -> Latent | None:
    if header.family.attention != "latent":
        return None
    # Files with `_mla` keys keep the sizes of the cache in the plain ones.
    plain = [header.count(f"attention.{kind}_length") for kind in ("key", "value")]
    return Latent(
        header.size("attention.q_lora_rank"),
        header.count("attention.kv_lora_rank"),
        header.size("attention.key_length_mla") or plain[0],
        header.size("attention.value_length_mla") or plain[1],
    )


def read_state(header: Header, mixers: Collection[Mixer | None]) -> State | None:
    if not (kind := header.family.recurrence):
        return None
    if kind not in mixers:
        header.pass_over("ssm.", "shortconv.")
        return None
    if kind == "convolution":
        return State(header.count("shortconv.l_cache"))
    inner, heads = header.count("ssm.inner_size"), header.count("ssm.time_step_rank")
    groups = header.count("ssm.group_count")
    if inner % heads:
        raise header.invalid("ssm.time_step_rank", heads, f"a divisor of {inner}")
    if heads % groups:
        raise header.invalid("ssm.group_count", groups, f"a divisor of {heads}")
    taps, key_size = header.count("ssm.conv_kernel"), header.count("ssm.state_size")
    tiled = kind == "delta" and header.flag("ssm.v_head_reordered", False)
    return State(taps, heads, groups, key_size, inner // heads, tiled)
