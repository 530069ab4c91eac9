"""Faults of RoPE."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from qdiff.arrays import Array, Floats, Integers
from qdiff.backends.interface import Segment
from qdiff.diagnosis.catalogue.fixes import OTHER_KERNELS, Fix
from qdiff.diagnosis.catalogue.variants import Conditions, Parameter, Variant, fault, rarely
from qdiff.diagnosis.emulation.forward import Angles, Forward
from qdiff.diagnosis.emulation.scope import Scope
from qdiff.families.forward import angle_inputs
from qdiff.graph import Rope
from qdiff.numerics.rotation import Rotation, Yarn, yarn_gain
from qdiff.numerics.rounding import BFLOAT, HALF, FloatRounding

LONG = 128  # The tokens from which angles in f16 can be told from 8-bit noise.


def angles_by(product: Callable[[Integers, Floats], Floats]) -> Angles:
    """Angles from a column of positions and a row of frequencies."""

    def angles(rotation: Rotation, start: int, count: int) -> Floats:
        cosines, sines = np.split(rotation.angles(1, 1), 2, axis=1)
        turned = product(np.arange(start, start + count)[:, None], np.arctan2(sines, cosines))
        gains = np.hypot(*np.split(rotation.angles(start, count), 2, axis=1))
        return np.hstack([np.cos(turned) * gains, np.sin(turned) * gains])

    return angles


def narrow_angles(operands: FloatRounding | None, result: FloatRounding | None) -> Angles:
    """Float32 angles. With no `result`, only the frequencies are rounded to `operands`."""

    def product(positions: Integers, frequencies: Floats) -> Floats:
        column, row = positions.astype(np.float32), frequencies.astype(np.float32)
        if operands:
            column, row = operands.floats(column) if result else column, operands.floats(row)
        return result.floats(column * row) if result else column * row

    return angles_by(product)


def rotations_of(conditions: Conditions) -> list[Rotation]:
    """The rotations in use. The one for the whole context is first."""
    architecture = conditions.model.architecture
    full = {layer.rotation for layer in architecture.layers if layer.window is None}
    return sorted(angle_inputs(architecture), key=lambda rotation: rotation not in full)


def _in_queries_or_keys(variant: Variant) -> Iterator[Variant]:
    for part, whose in (("rope_q", "queries"), ("rope_k", "keys")):
        change = partial(Forward.only, part=part, change=variant.unscoped)
        yield Variant((variant.key, part), f"{variant.what}, in the {whose} alone", change)


@fault(
    "rope-base",
    Fix(
        "Read the base from the file's `rope.freq_base`.",
        llama_cpp="leave out `--rope-freq-base`",
        ollama="pull or create the model again, since its blob holds the base",
        candle="check the default where the model's `from_gguf` reads that key",
        mlx="set `rope_theta` in config.json",
    ),
    fluent=True,
)
def rope_base(conditions: Conditions) -> Iterator[Variant]:
    if not (rotations := rotations_of(conditions)):
        return
    main, *others = rotations
    base = Parameter(
        "base",
        main.base,
        f"a RoPE base of {{}} for the file's {main.base:,.0f}",
        lambda value, forward: forward.rotate(
            lambda r: replace(r, base=value) if r.base == main.base else r
        ),
        least=2,
    )
    yield base.at(main.base / 2, subtle=True)
    yield from map(base.at, (1e4, 1e6))  # The usual defaults.
    yield from (base.at(main.base * by) for by in (0.1, 10, 0.01, 0.001, 100))
    # The exponent doubled, halved, or over the model's width; a base that f16 cannot hold.
    exponents = 2, 0.5, main.head_size / conditions.model.architecture.width
    yield from rarely(map(base.at, (*(main.base**x for x in exponents), 10, 1e38)))
    yield from rarely(_in_queries_or_keys(base.at(1e4 if main.base != 1e4 else 1e6)))
    for one in {rotation.base for rotation in rotations} if others else ():
        words = f"one RoPE base of {one:,.0f} for sliding and full layers alike"
        change = partial(Forward.rotate, alter=partial(replace, base=one))
        yield Variant(("one base", one), words, change, subtle=True)


SCALE = Parameter(
    "stretch",
    1.0,
    "positions scaled by {}",
    lambda value, forward: forward.rotate(lambda r: replace(r, stretch=r.stretch / value)),
    least=1 / 64,
)


@fault(
    "rope-scaling",
    Fix(
        "Apply `rope_freqs.weight` and the `rope.scaling` keys, and no other scale.",
        llama_cpp="leave out `--rope-scaling`, `--rope-scale`, `--rope-freq-scale` and `--yarn-*`",
        candle="add them where the model computes its frequencies, as quantized_llama.rs and "
        "quantized_gemma3.rs of 0.11 do not",
        mlx="set `rope_scaling` in config.json",
    ),
    fluent=True,
)
def rope_scaling(conditions: Conditions) -> Iterator[Variant]:
    if not (rotations := rotations_of(conditions)):
        return

    def unscaled(rotation: Rotation) -> Rotation:
        return replace(rotation, stretch=1.0, divisors=None, yarn=None)

    if rotations[0] != unscaled(rotations[0]):
        change = partial(Forward.rotate, alter=unscaled)
        yield Variant("unscaled", "the file's RoPE scaling ignored", change, subtle=True)
    if rotations[0].yarn:
        change = partial(Forward.rotate, alter=partial(replace, yarn=None))
        yield Variant("no YaRN", "linear scaling for YaRN", change)
    yield SCALE.at(0.9, subtle=True)
    yield from map(SCALE.at, (0.5, 0.25, 0.125, 0.75, 1.5, 2, 4))
    yield from rarely(map(SCALE.at, (1 / 16, 1 / 32, 3, 8)))
    for by in (2, 4):
        yield from rarely(_in_queries_or_keys(SCALE.at(1 / by)))
        words = f"positions divided by {by} as integers"
        yield from rarely([_moved(words, words, lambda at, by=by: at // by)])  # type: ignore[misc]
    yield from _uneven_scalings(rotations[0], conditions.model.architecture.context)


def _uneven_scalings(main: Rotation, context: int) -> Iterator[Variant]:
    """Scalings that spare the fast frequencies, where the file asks for none or for another."""

    def as_llama_3(original: float, forward: Forward) -> Forward:
        def divided(r: Rotation) -> Rotation:
            turns = original / math.tau * r.base ** -(np.arange(0, r.head_size, 2) / r.head_size)
            kept = ((turns - 1) / 3).clip(0, 1)
            return replace(r, divisors=tuple((1 / (kept + (1 - kept) / 8)).tolist()))

        return forward.rotate(divided)

    for original in [main.yarn.original_context] if main.yarn else [context, context // 4]:
        yield from rarely(
            yarn_factor(main, original, x).at(4 * main.stretch) for x in (True, False)
        )
    words = "the slow frequencies stretched as in Llama 3, past {} positions"
    length = Parameter("Llama 3", math.tau * 4 * main.base, words, as_llama_3)
    yield from rarely((length.at(8192, subtle=not main.divisors), length.at(512)))


def yarn_factor(main: Rotation, original: int, with_gain: bool) -> Parameter:
    def change(stretch: float, forward: Forward) -> Forward:
        yarn = Yarn(original, gain=1.0 if with_gain else 1 / yarn_gain(stretch))
        return forward.rotate(partial(replace, stretch=stretch, yarn=yarn))

    words = f"YaRN with a factor of {{}} over {original:,} positions"
    words += " and no gain" * (not with_gain)
    return Parameter(words, main.stretch, words, change, least=2)


@fault(
    "rope-pairing",
    Fix(
        "A llama GGUF rotates neighbours; Qwen and Gemma rotate halves (NeoX).",
        llama_cpp="convert the file again, since the converter permutes Q and K",
        candle="call `rope_i` for neighbours and `rope` for halves",
        mlx="pass `traditional=True` for neighbours",
    ),
)
def rope_pairing(conditions: Conditions) -> Iterator[Variant]:
    if not (ops := conditions.ops(Rope)):
        return
    true = ops[0].pairing
    wrong = "halves" if true == "neighbours" else "neighbours"
    change = partial(Forward.alter, kind=Rope, alter=partial(replace, pairing=wrong))
    other = Variant("pairing", f"{wrong} rotated where {true} were meant", change)
    backwards = _moved("reversed", "the two values of each pair swapped", np.negative)
    yield other
    if true == "neighbours" and not ops[0].unrotated:
        words = "neighbours rotated after Q and K were permuted for halves"
        yield Variant("permuted", words, partial(Forward.compute, kind=Rope, function=_permuted))
    yield backwards
    yield from rarely(x for both in (other, backwards) for x in _in_queries_or_keys(both))
    for words, rotate in (
        ("pairs of one layout with the angles of the other", _mislaid),
        (
            "cosines and sines swapped",
            lambda op, _, x, t: op.ideal(x, np.roll(t, t.shape[1] // 2, 1)),
        ),
        ("a rotation without its minus sign", _unsigned),
        ("a rotation with two minus signs", lambda op, at, x, t: _unsigned(op, at, x, _back(t))),
        ("a rotation in place, which reads the value that it has just written", _in_place),
        (f"{wrong} rotated backwards", lambda op, _, x, t: _other_layout(op).ideal(x, _back(t))),
        (
            f"{wrong} rotated with the angles of {true}",
            lambda op, *xs: _mislaid(_other_layout(op), *xs),
        ),
        ("Q and K permuted once too often, and rotated as they should be", _repermuted),
    ):
        computed = partial(Forward.compute, kind=Rope, function=rotate)
        yield from rarely([Variant(words, words, computed)])


def _straight_and_crossed(op: Rope, x: Floats) -> tuple[Floats, Floats]:
    """What a rotation multiplies by cosines, and what by sines."""
    quarter = np.repeat(np.array([[0, 1]], x.dtype), op.rotated // 2, 1).repeat(len(x), 0)
    straight, crossed = x, op.ideal(x, quarter)
    return straight.reshape(len(x), -1, op.head_size), crossed.reshape(len(x), -1, op.head_size)


def _by_tables(op: Rope, x: Floats, angles: Floats, tiled: bool, signs: Array | int = 1) -> Floats:
    """As x * cos + rotated(x) * sin, where each angle is in the tables twice."""
    cos, sin = (
        (np.tile(t, 2) if tiled else t.repeat(2, 1))[:, None] for t in np.split(angles, 2, 1)
    )
    straight, crossed = (y[..., : op.rotated] for y in _straight_and_crossed(op, x))
    heads = x.reshape(len(x), -1, op.head_size).copy()
    heads[..., : op.rotated] = straight * cos + crossed * sin * signs
    return heads.reshape(x.shape)


def _mislaid(op: Rope, segment: Segment, x: Floats, angles: Floats) -> Floats:
    return _by_tables(op, x, angles, tiled=op.pairing == "neighbours")


def _unsigned(op: Rope, segment: Segment, x: Floats, angles: Floats) -> Floats:
    signs = _straight_and_crossed(op, np.ones_like(x))[1][..., : op.rotated]
    return _by_tables(op, x, angles, op.pairing == "halves", signs)


def _back(angles: Floats) -> Floats:
    return angles * np.repeat(np.array([1, -1], angles.dtype), angles.shape[1] // 2)


def _other_layout(op: Rope) -> Rope:
    return replace(op, pairing="halves" if op.pairing == "neighbours" else "neighbours")


def _in_place(op: Rope, segment: Segment, x: Floats, angles: Floats) -> Floats:
    is_first = _straight_and_crossed(op, np.ones_like(x))[1].reshape(x.shape) < 0
    turned = op.ideal(x, angles)
    return np.where(is_first, turned, op.ideal(np.where(is_first, turned, x), angles))


def _repermuted(op: Rope, segment: Segment, x: Floats, angles: Floats) -> Floats:
    return op.ideal(x.reshape(-1, op.head_size // 2, 2).swapaxes(1, 2).reshape(x.shape), angles)


def _permuted(op: Rope, segment: Segment, x: Floats, angles: Floats) -> Floats:
    half = op.head_size // 2
    permuted = x.reshape(-1, half, 2).swapaxes(1, 2).reshape(x.shape)
    return op.ideal(permuted, angles).reshape(-1, 2, half).swapaxes(1, 2).reshape(x.shape)


def _move(move: Callable[[Integers], Array], forward: Forward, ending: str = "") -> Forward:
    return forward.with_angles(angles_by(lambda at, speeds: move(at) * speeds), ending)


def _shift(ending: str, by: float, forward: Forward) -> Forward:
    return _move(partial(np.add, by), forward, ending)


def _moved(key: object, words: str, move: Callable[[Integers], Array], ending: str = "") -> Variant:
    return Variant(key, words, partial(_move, move, ending=ending))


UNROTATED = _moved("unrotated", "every token at position 0", np.zeros_like)
OFFSET, QUERY_OFFSET = (
    Parameter(
        f"offset{ending}",
        0,
        f"{whose} off by {{}}",
        partial(_shift, ending),
        logarithmic=False,
        whole=True,
        least=-math.inf,
    )
    for whose, ending in (("positions", ""), ("the queries' positions", "rope_q"))
)


@fault(
    "rope-position",
    Fix(
        "A token's position is the count of tokens in the KV cache before its call stores any, "
        "plus its place in the call.",
        llama_cpp="check the `pos` of each `llama_batch`, and pass `--no-context-shift`",
        ollama="raise `num_ctx`, so that the context is not shifted",
        candle="pass that count as `index_pos` to `forward`",
        mlx="read `cache.offset` before `update_and_fetch`",
    ),
    fluent=True,
)
def rope_position(conditions: Conditions) -> Iterator[Variant]:
    """Scores depend only on differences of positions, so all of these start somewhere."""
    if not rotations_of(conditions):
        return
    calls, starts, ends = conditions.calls, conditions.call_starts, conditions.call_ends
    before, count = np.append(0, starts), np.repeat(np.arange(len(calls)), calls)
    for edge in conditions.starts:
        variants = [OFFSET.at(by, subtle=edge == conditions.decode) for by in (1, -1)]
        variants += map(OFFSET.at, (edge, -edge))
        words = "positions that start at 0 in each call"
        variants.append(_moved(("restart", calls), words, lambda at: at - starts[at]))
        variants.append(_moved(("stuck", edge), "positions that stop", partial(np.minimum, edge)))
        # A few tokens too many; a call too many; a prompt that was padded.
        amounts = 2, -2, 4, -4, 10, -10, calls[0], -calls[0], 1 - edge, -edge % 32, -edge % 64
        variants += rarely(map(OFFSET.at, amounts))
        variants += rarely(
            _moved((words, edge), words, move)
            for words, move in (
                ("positions that stop one earlier", partial(np.minimum, edge - 1)),
                ("positions that stop two earlier", partial(np.minimum, edge - 2)),
                ("positions that advance by two", lambda at, edge=edge: 2 * at - edge),
                ("positions that wrap around", lambda at, edge=edge: at % edge),
            )
        )
        yield from (variant.within(Scope(edge)) for variant in variants)
    for size in [2**power for power in range(4, 20) if 2**power < conditions.tokens][-2:]:
        yield from rarely(  # A table that is too short, or the length of a cache that is full.
            _moved(words, f"positions that {words}", move)
            for words, move in (
                (f"stop at {size - 1}", partial(np.minimum, size - 1)),
                (f"stop at {size}", partial(np.minimum, size)),
                (f"wrap around at {size}", lambda at, size=size: at % size),
            )
        )
    for start in {0, conditions.decode or 0}:
        yield from (QUERY_OFFSET.at(by).within(Scope(start)) for by in (1, -1))
    words = "queries placed after their whole call"
    yield _moved(("late", calls), words, lambda at: at + ends[at] - starts[at], "rope_q")
    yield UNROTATED
    yield from rarely(
        _moved((words, calls), words, move, ending)
        for words, move, ending in (
            ("one position for all of a call's tokens", lambda at: starts[at], ""),
            ("each call placed after its own end", lambda at: at + ends[at] - starts[at], ""),
            ("each call's start counted twice", lambda at: at + starts[at], ""),
            ("each call placed after only the last", lambda at: at - before[starts[at]], ""),
            ("each call one position later than the last", lambda at: at + count[at], ""),
            ("each call one position earlier than the last", lambda at: at - count[at], ""),
            ("each call's positions in reverse", lambda at: starts[at] + ends[at] - 1 - at, ""),
            ("every query at position 0", np.zeros_like, "rope_q"),
            ("every key at position 0", np.zeros_like, "rope_k"),
            ("queries that start at 0 in each call", lambda at: at - starts[at], "rope_q"),
            ("keys that start at 0 in each call", lambda at: at - starts[at], "rope_k"),
            ("keys rotated twice", lambda at: 2 * at, "rope_k"),
        )
    )


@fault(
    "rope-precision",
    Fix(
        "Compute frequencies and angles in float32, and round only their cosines and sines.",
        candle="keep `inv_freq` and the positions in `DType::F32` in `RotaryEmbedding::new`",
        mlx="use `mx.fast.rope`, or float32 for your own angles",
        **OTHER_KERNELS,
    ),
    faint=True,
)
def rope_precision(conditions: Conditions) -> Iterator[Variant]:
    """Frequencies alone in f16 are among the roundings."""
    for words, operands, result, subtle in (
        ("angles computed in BF16", BFLOAT, BFLOAT, True),
        ("angles computed in f16", HALF, HALF, conditions.tokens > LONG),
        ("frequencies in BF16", BFLOAT, None, False),
        ("angles rounded to BF16", None, BFLOAT, True),
        ("angles rounded to f16", None, HALF, False),
    ):
        change = partial(Forward.with_angles, angles=narrow_angles(operands, result))
        yield Variant(("angles", operands, result), f"RoPE's {words}", change, subtle)
