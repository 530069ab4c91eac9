"""The catalogue of bugs. Each is one declaration: a cause, its variants for a model, its fix."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from qdiff.diagnosis.catalogue import defects
from qdiff.diagnosis.emulation.emulator import Emulator
from qdiff.diagnosis.emulation.forward import Change, Forward
from qdiff.files.formats import Groups
from qdiff.files.tensor import Tensor
from qdiff.graph import Attention, MatMul, Norm, Rope
from qdiff.numerics.rotation import Rotation
from qdiff.numerics.rounding import BFLOAT, HALF
from qdiff.text import readings


@dataclass(frozen=True)
class Conditions:
    """What a bug's variants may depend on."""

    model: Emulator
    tokens: int
    onset: int | None = None  # The position from which the run's error is much larger.


@dataclass(frozen=True)
class Parameter:
    """A number that an engine can have wrong by any amount. The search finds the amount."""

    name: str
    true: float
    words: str  # With a place for the number.
    change: Callable[[float, Forward], Forward]
    logarithmic: bool = True

    def at(self, value: float, subtle: bool = False, fitted: bool = False) -> "Variant":
        value = float(f"{value:.3g}")
        number = f"{value:,.0f}" if value >= 100 else f"{value:g}"
        words = self.words.format("about " * fitted + number)
        return Variant((self.name, value), words, partial(self.change, value), subtle, self, value)


@dataclass(frozen=True)
class Variant:
    """One way to have a bug."""

    key: Hashable  # What it changes and by how much. Variants are the same if this is.
    words: str = field(compare=False)
    change: Change = field(compare=False)
    # It may hide under rounding noise, and so is tried even where the error's size is a rounding's.
    subtle: bool = field(default=False, compare=False)
    parameter: Parameter | None = field(default=None, compare=False)
    value: float = field(default=math.nan, compare=False)
    # It rounds, so an emulation shares only the systematic part of the engine's error.
    rough: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Fault:
    cause: str
    fix: str
    variants: Callable[[Conditions], Iterable[Variant]]


FAULTS: dict[str, Fault] = {}


def fault(cause: str, fix: str) -> Callable[[Callable[[Conditions], Iterable[Variant]]], Fault]:
    return lambda variants: FAULTS.setdefault(cause, Fault(cause, fix, variants))


def _attention(key: Hashable, words: str, **defect: object) -> Variant:
    function = partial(defects.attention, **defect)  # type: ignore[arg-type]
    return Variant(key, words, lambda forward: forward.compute(Attention, function))


def _rotations(conditions: Conditions) -> list[Rotation]:
    """The rotations in use. The one for the whole context is first."""
    layers = sorted(
        conditions.model.architecture.layers, key=lambda layer: layer.window is not None
    )
    return list(dict.fromkeys(layer.rotation for layer in layers if layer.rotation))


@fault("norm-epsilon", "Read the epsilon from the file's `attention.layer_norm_rms_epsilon`.")
def norm_epsilon(conditions: Conditions) -> Iterator[Variant]:
    true = conditions.model.architecture.epsilon
    parameter = Parameter(
        "epsilon",
        true,
        f"an epsilon of {{}} for the file's {true:.3g}",
        lambda value, forward: forward.alter(Norm, lambda op: replace(op, epsilon=value)),
        logarithmic=False,
    )
    yield from (parameter.at(true * 10, subtle=True), parameter.at(true / 10, subtle=True))
    yield from (parameter.at(true * 10**power) for power in (2, 3, 4))


@fault("rope-base", "Read the base from the file's `rope.freq_base`, and pass no flag for it.")
def rope_base(conditions: Conditions) -> Iterator[Variant]:
    main, *others = _rotations(conditions)
    parameter = Parameter(
        "base",
        main.base,
        f"a rotation base of {{}} for the file's {main.base:,.0f}",
        lambda value, forward: forward.rotate(
            lambda r: replace(r, base=value) if r.base == main.base else r
        ),
    )
    yield from (parameter.at(main.base / 2, subtle=True), parameter.at(main.base * 2, subtle=True))
    yield from map(parameter.at, (1e4, 5e5, 1e6))
    yield from (parameter.at(main.base * by) for by in (0.1, 10, 0.01, 100, 0.001))
    for base in {rotation.base for rotation in (main, *others)} if others else ():
        words = f"one rotation base of {base:,.0f} for sliding and full layers alike"
        yield Variant(
            ("one base", base),
            words,
            partial(Forward.rotate, alter=partial(replace, base=base)),
            subtle=True,
        )


@fault("rope-scaling", "Apply `rope_freqs.weight` and the `rope.scaling` keys, and no other scale.")
def rope_scaling(conditions: Conditions) -> Iterator[Variant]:
    main = _rotations(conditions)[0]
    if main != Rotation(main.head_size, main.base):
        yield Variant(
            "unscaled",
            "the file's scaling of rotations ignored",
            lambda forward: forward.rotate(lambda r: Rotation(r.head_size, r.base)),
            subtle=True,
        )
    if main.yarn:
        yield Variant(
            "no yarn",
            "linear scaling for YaRN",
            lambda forward: forward.rotate(partial(replace, yarn=None)),
        )
    parameter = Parameter(
        "stretch",
        1.0,
        "positions scaled by {}",
        lambda value, forward: forward.rotate(lambda r: replace(r, stretch=r.stretch / value)),
    )
    yield from (parameter.at(0.9, subtle=True), parameter.at(1.1, subtle=True))
    yield from map(parameter.at, (0.5, 0.25, 0.125, 0.75, 1.5, 2, 4))


@fault("softmax-precision", "Keep the softmax's sum in float32.")
def softmax_precision(conditions: Conditions) -> Iterator[Variant]:
    for rounding, name in ((BFLOAT, "BF16"), (HALF, "f16")):
        for whole, words in ((False, "softmax's sum kept in"), (True, "softmax in")):
            softmax = partial(defects.narrow_softmax, rounding=rounding, whole=whole)
            variant = _attention(
                ("softmax", rounding, whole), f"the {words} {name}", softmax=softmax
            )
            yield replace(variant, subtle=not whole, rough=True)


@fault("attention-mask", "A query must see itself and all earlier keys within the file's window.")
def attention_mask(conditions: Conditions) -> Iterator[Variant]:
    def window(size: int | None, forward: Forward) -> Forward:
        return forward.alter(
            Attention, lambda op: replace(op, window=size) if op.window == true else op
        )

    yield _attention(("youngest", -1), "a mask that shows each query the next token", youngest=-1)
    yield _attention(("youngest", 1), "a mask that hides each query's own token", youngest=1)
    yield _attention(("youngest", None), "no causal mask", youngest=-conditions.tokens)
    true = conditions.model.architecture.layers[0].window
    if true and true < conditions.tokens:
        yield Variant(
            ("window", None), "the sliding window ignored", partial(window, None), subtle=True
        )
        yield Variant(
            "windows",
            "a sliding window in every layer",
            lambda forward: forward.alter(Attention, lambda op: replace(op, window=true)),
        )
    # A window's first effect is at the position that equals its size.
    onsets = [conditions.onset, conditions.onset - 1] if conditions.onset else []
    for size in ([true - 1, true + 1] if true else []) + onsets:
        if size > 0 and size != true and min(size, true or size) < conditions.tokens:
            words = f"a sliding window of {size} for the file's {true or 'none'}"
            yield Variant(("window", size), words, partial(window, size), subtle=bool(true))


@fault("rope-pairing", "A llama GGUF rotates neighbours; Qwen and Gemma rotate halves.")
def rope_pairing(conditions: Conditions) -> Iterator[Variant]:
    true = conditions.model.architecture.family.pairing
    wrong = "halves" if true == "neighbours" else "neighbours"
    yield Variant(
        "pairing",
        f"{wrong} rotated where {true} were meant",
        lambda forward: forward.alter(Rope, lambda op: Rope(op.head_size, wrong)),  # type: ignore[arg-type]
    )
    if true == "neighbours":
        yield Variant(
            "permuted",
            "neighbours rotated after Q and K were permuted for halves",
            lambda forward: forward.compute(Rope, defects.twice_permuted_rope),
        )


@fault("head-mapping", "Query head h reads key/value head h // (heads / kv_heads).")
def head_mapping(conditions: Conditions) -> Iterator[Variant]:
    if any(1 < layer.kv_heads < layer.heads for layer in conditions.model.architecture.layers):
        yield _attention("tiled", "query heads tiled over key/value heads, not grouped", tiled=True)


@fault("overflow", "Keep operands, sums and the squares of norms in float32 or BF16.")
def overflow(conditions: Conditions) -> Iterator[Variant]:
    for summed, words in ((False, "squares"), (True, "sum of squares")):
        function = partial(defects.overflowing_norm, summed=summed)
        yield Variant(
            ("overflow", summed),
            f"f16 overflowing in the norms' {words}",
            partial(Forward.compute, kind=Norm, function=function),
        )


@fault(readings.CAUSE, readings.CURE)
def tokenization(conditions: Conditions) -> Iterator[Variant]:
    """Tokens that the run shows are checked apart. This is for one that it does not show."""
    bos = conditions.model.file.integer("tokenizer.ggml.bos_token_id", -1)
    if 0 <= bos < conditions.model.architecture.vocabulary:
        yield Variant("bos", "a BOS fed before the run's tokens", partial(replace, prefix=(bos,)))


@fault(
    "sampling",
    "Set the temperature to 0 and the repeat penalty to 1: many engines' defaults are not.",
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


NIBBLE_RUNS = {"Q4_0": 16, "Q4_1": 16, "Q5_0": 16, "Q5_1": 16, "IQ4_NL": 16, "IQ4_XS": 16}
NIBBLE_RUNS |= {"Q4_K": 32, "Q5_K": 32, "Q6_K": 64}
ZERO_POINTS = {"Q4_0": 8, "Q5_0": 16, "Q3_K": 4, "Q6_K": 32}


def _misreadings(name: str) -> Iterator[tuple[str, Callable[[Groups], Groups]]]:
    if run := NIBBLE_RUNS.get(name):
        yield "nibbles read as neighbours", partial(defects.interleave_nibbles, run=run)
        yield "nibbles swapped", partial(defects.swap_nibbles, run=run)
    if zero := ZERO_POINTS.get(name):
        yield "zero point left out", partial(defects.shift_codes, by=zero)
        yield "zero point off by one", partial(defects.shift_codes, by=1)
    if name in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K"):
        yield "minimums left out", partial(defects.scale_minimums, by=0)
        yield "minimums with the wrong sign", partial(defects.scale_minimums, by=-1)
    if name == "Q8_0":
        yield "bytes read as unsigned", defects.unsigned_codes
        yield "bytes off by one", partial(defects.shift_codes, by=1)


@fault("block-decoding", "Compare one decoded block with `gguf.quants.dequantize`.")
def block_decoding(conditions: Conditions) -> Iterator[Variant]:
    def misread(name: str, function: Callable[..., object], forward: Forward) -> Forward:
        return forward.compute(MatMul, function, lambda op: op.weights.tensor.format.name == name)  # type: ignore[arg-type]

    matrices = [node.op for node in conditions.model.graph.nodes if isinstance(node.op, MatMul)]
    for name, _ in Counter(op.weights.tensor.format.name for op in matrices).most_common():
        for index, (words, misreading) in enumerate(_misreadings(name)):
            function = partial(defects.misread_matmul, misread=misreading)
            yield Variant(
                ("misread", name, index), f"{name}'s {words}", partial(misread, name, function)
            )
