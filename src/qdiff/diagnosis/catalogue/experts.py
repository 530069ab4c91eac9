"""Faults of mixtures of experts."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from qdiff.arrays import Floats
from qdiff.backends.interface import Segment
from qdiff.diagnosis.catalogue.fixes import OTHER_KERNELS, Fix
from qdiff.diagnosis.catalogue.variants import Conditions, Variant, fault
from qdiff.diagnosis.emulation.forward import Forward
from qdiff.diagnosis.emulation.routes import odds_of, with_weights
from qdiff.files.tensor import Tensor
from qdiff.graph import Combine, Node, Route


def _routing(words: str, alter: Callable[[Route], Route], subtle: bool = False) -> Variant:
    return Variant(words, words, partial(Forward.alter, kind=Route, alter=alter), subtle)


@fault(
    "router-function",
    Fix(
        "Score the experts as the file's `expert_gating_func` says, and choose `expert_used_count` "
        "of them, from the best groups if there are groups.",
        llama_cpp="leave out any `--override-kv` of those keys, or convert the file again",
        mlx="set `scoring_func` and `num_experts_per_tok` in config.json",
    ),
)
def router_function(conditions: Conditions) -> Iterator[Variant]:
    def softmax(op: Route, segment: Segment, logits: Floats) -> Floats:
        odds = odds_of(replace(op, scoring="softmax"), logits)
        merits = op.merits(logits, odds, op.bias.floats() if op.bias else None)
        return with_weights(op, np.argsort(-merits, kind="stable")[:, : op.used], odds)

    for op in conditions.ops(Route)[:1]:
        if op.scoring == "softmax":
            yield _routing("a sigmoid for the router's softmax", _as_sigmoid, subtle=True)
        else:
            change = partial(Forward.compute, kind=Route, function=softmax)
            yield Variant("softmax", "a softmax for the router's sigmoid", change)
        if op.groups > 1:
            yield _routing("the router's groups ignored", partial(replace, groups=1, groups_used=1))


def _as_sigmoid(op: Route) -> Route:
    return replace(op, scoring="sigmoid")


@fault(
    "router-normalization",
    Fix(
        "Divide the chosen experts' weights by their sum only where the model does "
        "(`expert_weights_norm`), and then multiply by `expert_weights_scale`.",
        llama_cpp="leave out any `--override-kv` of those keys, or convert the file again",
        mlx="set `norm_topk_prob` and `routed_scaling_factor` in config.json",
    ),
)
def router_normalization(conditions: Conditions) -> Iterator[Variant]:
    for op in conditions.ops(Route)[:1]:
        words = f"the chosen experts' weights {'not ' * op.normalizes}divided by their sum"
        yield _routing(words, partial(replace, normalizes=not op.normalizes), subtle=True)
        ones = Tensor.from_floats("ones", np.ones(op.experts))
        yield _routing("the experts' scale left out", partial(replace, scales=ones), subtle=True)


@fault(
    "router-bias",
    Fix("Add `exp_probs_b.bias` to choose the experts, but weigh them without it."),
)
def router_bias(conditions: Conditions) -> Iterator[Variant]:
    def weighing(op: Route, segment: Segment, logits: Floats) -> Floats:
        odds = odds_of(op, logits) + (op.bias.floats() if op.bias else 0)
        return with_weights(op, op.ideal(logits)[:, : op.used], odds)

    if any(op.bias for op in conditions.ops(Route)):
        yield _routing("the router's bias ignored", partial(replace, bias=None))
        change = partial(Forward.compute, kind=Route, function=weighing)
        yield Variant("weighing", "the router's bias in the experts' weights too", change)


@fault(
    "shared-expert",
    Fix(
        "Add the shared expert to every token, times the sigmoid of `ffn_gate_inp_shexp` if the "
        "file has that.",
        **OTHER_KERNELS,
    ),
)
def shared_expert(conditions: Conditions) -> Iterator[Variant]:
    def keeping(count: int, forward: Forward) -> Forward:
        def cut(node: Node) -> list[Node]:
            return [replace(node, inputs=node.inputs[:count]) if node.name in sums else node]

        sums = forward.reached(Combine)
        return forward.rewrite(cut)

    nodes = conditions.model.graph.nodes
    inputs = max((len(node.inputs) for node in nodes if isinstance(node.op, Combine)), default=0)
    for count, words in ((2, "the shared expert left out"), (3, "the shared expert not gated")):
        if count < inputs:
            yield Variant(words, words, partial(keeping, count), subtle=True)
