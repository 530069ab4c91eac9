"""Faults of norms and activation functions."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from qdiff.arrays import Floats
from qdiff.backends.interface import Segment
from qdiff.diagnosis.catalogue.fixes import OTHER_KERNELS, Fix
from qdiff.diagnosis.catalogue.variants import Conditions, Parameter, Variant, fault, rarely, traced
from qdiff.diagnosis.emulation.attention import attention, softmax
from qdiff.diagnosis.emulation.forward import Forward
from qdiff.files.tensor import Tensor
from qdiff.graph import Add, Attention, ClampedGate, Gate, Node, Norm, Scale

ACT = "ffn_act"  # Recurrent layers have gates too.
HALF_MAX, FLOAT8_MAX = 65504.0, 448.0
# Other models' epsilons, and engines' defaults.
USUAL_EPSILONS = 1e-6, 1e-5, 5e-6, 0


@fault(
    "norm-epsilon",
    Fix(
        "Read the epsilon from the file's `attention.layer_norm_rms_epsilon`.",
        llama_cpp="leave out any `--override-kv` of that key",
        candle="pass it to every `RmsNorm::from_qtensor`",
        mlx="set `rms_norm_eps` in config.json",
    ),
)
def norm_epsilon(conditions: Conditions) -> Iterator[Variant]:
    true = conditions.model.architecture.epsilon
    epsilon = Parameter(
        "epsilon",
        true,
        f"an epsilon of {{}} for the file's {true:.3g}",
        lambda value, forward: forward.alter(Norm, lambda op: replace(op, epsilon=value)),
        logarithmic=False,
        most=1,
    )
    yield from traced((epsilon.at(true * 10, subtle=True), epsilon.at(true / 10, subtle=True)))
    # Position 0 can be retraced only with the very number. Statistics cannot tell these apart.
    yield from traced(epsilon.at(value, subtle=True, fitted=True) for value in USUAL_EPSILONS)
    yield from traced([epsilon.at(true * 100)])
    yield from (epsilon.at(true * 10**power) for power in (3, 4))
    # Added twice; the machine epsilons of float32 and f16; the least normal f16.
    yield from rarely(traced(map(epsilon.at, (2 * true, 2**-23, 2**-10, 2**-14))))
    yield from rarely([epsilon.at(true**0.5), epsilon.at(1)])
    floor = _norm("floor", "the epsilon as a floor, not a term", _by_floored_rms)
    yield from rarely(traced([floor]))


@fault(
    "norm-kind",
    Fix(
        "The norm is x / sqrt(mean(x^2) + epsilon) * weight. A GGUF's weights already hold the 1 "
        "that Gemma and Qwen3.5 add.",
        llama_cpp="convert the file again, from the publisher's checkpoint",
        candle="use `RmsNorm`, and not `LayerNorm` or Gemma's own",
        mlx="call `mx.fast.rms_norm` with the GGUF's weight as it is",
    ),
)
def norm_kind(conditions: Conditions) -> Iterator[Variant]:
    def weighted(key: str, words: str, alter: Callable[[Floats], Floats]) -> Variant:
        def reweight(op: Norm) -> Norm:
            return replace(op, weight=Tensor.from_floats(key, alter(op.weight.floats())))

        return Variant(key, words, partial(Forward.alter, kind=Norm, alter=reweight))

    yield from traced(
        [_norm("outside", "the epsilon added after the root", lambda x, e: x / (_rms(x) + e))]
    )
    yield _norm("sum", "a norm's sum for its mean", _by_length)
    usual = [
        _norm("centred", "LayerNorm for RMSNorm", lambda x, e: _by_rms(x - _mean(x), e)),
        weighted("plus 1", "1 added to the norms' weights", lambda weight: weight + 1),
        weighted("less 1", "1 taken from the norms' weights", lambda weight: weight - 1),
        weighted("unweighted", "norms without their weights", np.ones_like),
    ]
    yield from usual
    usual.append(_norm("undivided", "norms that do not divide", lambda x, e: x))
    left_out = partial(Forward.alter, kind=Norm, alter=lambda _: Scale(1.0))
    others = [
        usual[-1],
        weighted("squared", "the norms' weights applied twice", np.square),
        _norm("no root", "a norm without its root", lambda x, e: x / (_mean(x * x) + e)),
        _norm("absolute", "a norm by the mean magnitude", lambda x, e: x / (_mean(np.abs(x)) + e)),
        *traced([_norm("variance", "a norm by the variance", _by_deviation)]),
        *traced([_norm("Bessel", "a norm's sum divided by one less than its count", _by_fewer)]),
        weighted("plus 2", "1 added twice to the norms' weights", lambda weight: weight + 2),
        _norm("largest", "a norm by the largest magnitude", _by_largest),
        _norm("two roots", "a norm with its root taken twice", _by_fourth_root),
        *_partial_norms(conditions),
        Variant("weights first", "the norms' weights applied first", _weights_first),
    ]
    twice = partial(Forward.compute, kind=Norm, function=lambda op, _, x: op.ideal(op.ideal(x)))
    usual += (
        Variant("no norm", "no norm", left_out),
        Variant("twice", "a norm applied twice", twice),
    )
    others += (usual[-1], *map(_before_the_head, usual))
    count = Parameter(
        "count",
        1.0,
        "a norm's sum divided by {} times its count",
        lambda by, forward: weighted("count", "", lambda weight: weight * by**0.5).unscoped(
            forward
        ),
        least=1 / 16,
        most=16,
    )
    yield from rarely((*others, *map(count.at, (1.1, 0.5, 2))))


def _before_the_head(variant: Variant) -> Variant:
    change = partial(Forward.only, part="output_norm", change=variant.unscoped)
    return Variant((variant.key, "last"), f"{variant.what}, before the head", change)


def _partial_norms(conditions: Conditions) -> Iterator[Variant]:
    """A reduction that stops at a group of threads, or at the last whole one."""

    def by_groups(size: int, x: Floats, epsilon: float) -> Floats:
        runs = x.reshape(len(x), -1, math.gcd(size, x.shape[-1]))
        return _by_rms(runs, epsilon).reshape(x.shape)

    def by_first(size: int, x: Floats, epsilon: float) -> Floats:
        return x / np.sqrt(np.square(x[..., :size]).sum(-1, keepdims=True) / x.shape[-1] + epsilon)

    width = conditions.model.architecture.width
    heads = (op.head_size for op in conditions.model.graph.attentions)
    for size in sorted({32, width // 2, *heads}):
        if size < width and not width % size:
            yield _norm(f"groups {size}", f"a norm by groups of {size}", partial(by_groups, size))
    for size in sorted({32, 256, width // 2, 2 ** int(math.log2(width - 1))}):
        if size < width:
            words = f"a norm's sum over only its first {size} values"
            yield _norm(words, words, partial(by_first, size))


def _weights_first(forward: Forward) -> Forward:
    def norm(op: Norm, segment: Segment, x: Floats) -> Floats:
        runs = x.reshape(len(x), -1, op.weight.columns)
        return _by_rms(runs * op.weight.floats(), op.epsilon).reshape(x.shape)

    return forward.compute(Norm, norm)


@fault(
    "overflow",
    Fix(
        "Keep operands, sums and the squares of norms in float32 or BF16.",
        candle="use `DType::F32` or `DType::BF16`",
        mlx="call `model.set_dtype(mx.bfloat16)`",
        **OTHER_KERNELS,
    ),
)
def overflow(conditions: Conditions) -> Iterator[Variant]:
    """Only f16's range. Its rounding is left out, as that is no bug."""
    for reduce, words in (
        (np.max, "squares"),
        (np.sum, "sum of squares"),
        (np.mean, "mean square"),
    ):

        def norm(x: Floats, epsilon: float, reduce: Callable[..., Floats] = reduce) -> Floats:
            return _by_rms(x, epsilon) * (reduce(np.square(x), -1, keepdims=True) <= HALF_MAX)

        variant = _norm(f"overflow {words}", f"f16 overflowing in the norms' {words}", norm)
        yield variant
        yield from rarely([_before_the_head(variant)])
    for words, capped in (
        ("squares", lambda x: _mean(np.minimum(x, HALF_MAX))),
        ("sum of squares", lambda x: np.minimum(_mean(x), HALF_MAX / x.shape[-1])),
        ("mean square", lambda x: np.minimum(_mean(x), HALF_MAX)),
    ):
        yield _norm(words, f"f16 saturating in the norms' {words}", partial(_saturated, capped))
    yield from rarely(_saturations())


def _saturations() -> Iterator[Variant]:
    """A value that is held at its type's limit leaves the logits finite."""

    def clip(limit: float, op: Add | Gate, segment: Segment, *inputs: Floats) -> Floats:
        return op.ideal(*inputs).clip(-limit, limit)

    def exponentials(scores: Floats) -> Floats:
        return softmax(np.minimum(scores, np.float32(math.log(HALF_MAX))))

    for name, limit in (("f16", HALF_MAX), ("FP8", FLOAT8_MAX)):
        for kind, where in ((Add, "the residual stream"), (Gate, "the feed-forward's activations")):
            words = f"{name} saturating in {where}"
            change = partial(Forward.compute, kind=kind, function=partial(clip, limit))
            yield Variant(words, words, change)
    words = "f16 saturating in exponentials of scores that keep their maximum"
    function = partial(attention, softmax=exponentials)
    yield Variant(words, words, partial(Forward.compute, kind=Attention, function=function))


def _saturated(mean: Callable[[Floats], Floats], x: Floats, epsilon: float) -> Floats:
    return x / np.sqrt(mean(np.square(x)) + epsilon)


def _norm(key: str, words: str, normalize: Callable[[Floats, float], Floats]) -> Variant:
    def function(op: Norm, segment: Segment, x: Floats) -> Floats:
        runs = x.reshape(len(x), -1, op.weight.columns)
        return (normalize(runs, op.epsilon) * op.weight.floats()).reshape(x.shape)

    return Variant(key, words, partial(Forward.compute, kind=Norm, function=function))


def _mean(x: Floats) -> Floats:
    return x.mean(-1, keepdims=True)


def _rms(x: Floats) -> Floats:
    return np.sqrt(_mean(np.square(x)))


def _by_rms(x: Floats, epsilon: float) -> Floats:
    return x / np.sqrt(_mean(np.square(x)) + epsilon)


def _by_deviation(x: Floats, epsilon: float) -> Floats:
    return x / np.sqrt(x.var(-1, keepdims=True) + epsilon)


def _by_floored_rms(x: Floats, epsilon: float) -> Floats:
    return x / np.sqrt(np.maximum(_mean(np.square(x)), epsilon))


def _by_fewer(x: Floats, epsilon: float) -> Floats:
    return x / np.sqrt(np.square(x).sum(-1, keepdims=True) / (x.shape[-1] - 1) + epsilon)


def _by_largest(x: Floats, epsilon: float) -> Floats:
    return x / (np.abs(x).max(-1, keepdims=True) + epsilon)


def _by_fourth_root(x: Floats, epsilon: float) -> Floats:
    return x / (_mean(np.square(x)) + epsilon) ** 0.25


def _by_length(x: Floats, epsilon: float) -> Floats:
    return x / np.sqrt(np.square(x).sum(-1, keepdims=True) + epsilon)


@fault(
    "activation-function",
    Fix(
        "The feed-forward is act(gate) * up: with the tanh form of GELU in Gemma, and SiLU in "
        "most others.",
        candle="change the call in the model's `Mlp::forward`: quantized_gemma3.rs of 0.11 has "
        "`silu` where it needs `gelu`",
        mlx="use `nn.gelu_approx` or `nn.silu`",
        **OTHER_KERNELS,
    ),
    fluent=True,
)
def activation_function(conditions: Conditions) -> Iterator[Variant]:
    def combining(function: Callable[[Gate, Floats, Floats], Floats], forward: Forward) -> Forward:
        return forward.only(ACT, lambda x: x.compute(Gate, lambda op, _, *xs: function(op, *xs)))

    def gating(activation: Callable[[Floats], Floats], forward: Forward) -> Forward:
        return combining(lambda op, gate, up: activation(gate) * up, forward)

    def becoming(op: Gate, forward: Forward) -> Forward:
        return forward.only(ACT, lambda x: x.alter(Gate, lambda _: op))

    def swapped(forward: Forward) -> Forward:
        def swap(node: Node) -> list[Node]:
            return [replace(node, inputs=node.inputs[::-1]) if node.name in gates else node]

        gates = replace(forward, part=ACT).reached(Gate)
        return forward.rewrite(swap)

    nodes = conditions.model.graph.nodes
    if not (used := {n.op.activation for n in nodes if isinstance(n.op, Gate) and ACT in n.name}):
        return
    for op, name in ((Gate("silu"), "SiLU"), (Gate("gelu"), "GELU")):
        if used - {op.activation}:
            yield Variant(op, f"{name} as the activation", partial(becoming, op))
    yield Variant("swapped", "the activation on `up`, and not on `gate`", swapped)
    for name, activation in (
        ("GELU by erf", _erf_gelu),
        ("ReLU", lambda x: np.maximum(x, 0)),
        ("squared ReLU", lambda x: np.square(np.maximum(x, 0))),
        ("a sigmoid", _sigmoid),
    ):
        yield Variant(
            ("activation", name), f"{name} as the activation", partial(gating, activation)
        )
    steepness = Parameter(
        "steepness",
        1.0 if "silu" in used else 1.702,
        "x * sigmoid({} x) as the activation",
        lambda by, forward: gating(lambda x: x * _sigmoid(by * x), forward),
    )
    yield steepness.at(1.702)  # Quick GELU.
    yield from rarely([steepness.at(math.log(2))])  # A power of 2 for one of e.
    yield from rarely(
        Variant(("activation", name), f"{name} as the activation", partial(gating, activation))
        for name, activation in _RARE_ACTIVATIONS.items()
    )
    yield from rarely(
        Variant(words, words, partial(combining, function)) for words, function in _MISUSES.items()
    )

    def clamping(both: bool, limit: float, forward: Forward) -> Forward:
        """With `both`, as in gpt-oss."""
        if both:
            return combining(
                lambda op, g, up: op.ideal(g.clip(None, limit), up.clip(-limit, limit)), forward
            )
        return combining(lambda op, g, up: op.ideal(g.clip(-limit, limit), up), forward)

    for both, what in ((True, "the activation's inputs"), (False, "the gate")):
        limit = Parameter(what, 1e3, what + " clamped at {}", partial(clamping, both))
        yield from rarely([limit.at(7)])


def _activate(op: Gate, x: Floats) -> Floats:
    return op.ideal(x, np.ones_like(x))


def _softplus(x: Floats) -> Floats:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


_RARE_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "the identity": lambda x: x,
    "hard swish": lambda x: x * (x / 6 + 0.5).clip(0, 1),
    "x * (0.2 x + 0.5), clamped": lambda x: x * (x / 5 + 0.5).clip(0, 1),
    "x * tanh(x)": lambda x: x * np.tanh(x),
    "a square": np.square,
    "Mish": lambda x: x * np.tanh(_softplus(x)),
    "softplus": _softplus,
    "ELU": lambda x: np.maximum(x, np.expm1(np.minimum(x, 0))),
    "leaky ReLU": lambda x: np.maximum(x, x / 100),
    "tanh": np.tanh,
    "x * sigmoid(-x)": lambda x: x * _sigmoid(-x),
}
_MISUSES: dict[str, Callable[[Gate, Floats, Floats], Floats]] = {
    "the activation applied twice": lambda op, gate, up: op.ideal(_activate(op, gate), up),
    "the activation on both branches": lambda op, gate, up: op.ideal(gate, _activate(op, up)),
    "the activation on the product": lambda op, gate, up: _activate(op, gate * up),
    "the activation without `up`": lambda op, gate, up: _activate(op, gate),
    "the activation added to `up`": lambda op, gate, up: _activate(op, gate) + up,
    "the gate in the place of `up`": lambda op, gate, up: op.ideal(gate, gate),
    "`up` in the place of the gate": lambda op, gate, up: op.ideal(up, up),
    "the gate's sigmoid taken from `up`": lambda op, gate, up: gate * _sigmoid(up) * up,
    "gpt-oss's activation": lambda op, gate, up: ClampedGate(7.0, 1.702).ideal(gate, up),
    "1 added to `up`": lambda op, gate, up: op.ideal(gate, up + 1),
}


def _sigmoid(x: Floats) -> Floats:
    return (1 + np.tanh(x / 2)) / 2


def _erf_gelu(x: Floats) -> Floats:
    return x * np.interp(x, _GRID, _NORMAL_CDF).astype(x.dtype)


# NumPy has no erf. Between these points, a line is within 3e-8 of the normal distribution.
_GRID = np.linspace(-6, 6, 12_289)
_NORMAL_CDF = np.array([math.erfc(-x / math.sqrt(2)) / 2 for x in _GRID.tolist()])
