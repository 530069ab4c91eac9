"""Faults in reading quantized weights."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from qdiff.arrays import Array, Floats
from qdiff.backends.interface import Segment
from qdiff.diagnosis.catalogue.fixes import OTHER_KERNELS, Fix
from qdiff.diagnosis.catalogue.variants import Conditions, Variant, fault
from qdiff.diagnosis.emulation.forward import Forward
from qdiff.files.formats import FORMATS, IQ4_LEVELS, Groups
from qdiff.files.tensor import Tensor
from qdiff.graph import MatMul, Node, Quantize

Misreading = Callable[[Groups], Groups]

# Bytes hold this many weights in their low nibbles, then as many in their high ones.
NIBBLE_RUNS = {"Q4_0": 16, "Q4_1": 16, "Q5_0": 16, "Q5_1": 16, "IQ4_NL": 16, "IQ4_XS": 16}
NIBBLE_RUNS |= {"Q4_K": 32, "Q5_K": 32, "Q6_K": 64}
ZERO_POINTS = {"Q4_0": 8, "Q5_0": 16, "Q3_K": 4, "Q6_K": 32}
# The rest leave nothing of a model, and are slow to try.
MILD = "bytes off by one", "scales cut to BF16", "subnormal scales read as 0"
LEAST_NORMAL = 2.0**-14  # Of f16.


@fault(
    "block-decoding",
    Fix(
        "Compare one decoded block with `gguf.quants.dequantize`.",
        llama_cpp="run `test-backend-ops -o MUL_MAT`, and try `--no-repack`, then `-dev none`",
        ollama=OTHER_KERNELS["ollama"],
        candle="see whether `CANDLE_DEQUANTIZE_ALL=1` helps, which skips the quantized kernels",
    ),
)
def block_decoding(conditions: Conditions) -> Iterator[Variant]:
    matrices = [node.op for node in conditions.model.graph.nodes if isinstance(node.op, MatMul)]
    for name, count in Counter(op.weights.tensor.format.name for op in matrices).most_common():
        # A format that only the head has is seldom the one with a new kernel.
        rare = _rare_misreadings(name) if count > 1 else ()
        for is_rare, misreadings in enumerate((_misreadings(name), rare)):
            for words, misreading in misreadings:
                change = partial(_misread, conditions.model.groups, name, misreading)
                if conditions.ruined or words in MILD:
                    yield Variant((name, words), f"{name}'s {words}", change, rare=bool(is_rare))


def _misreadings(name: str) -> Iterator[tuple[str, Misreading]]:
    if run := NIBBLE_RUNS.get(name):
        yield "nibbles read as neighbours", _order(lambda x: x.reshape(-1, 2, run).swapaxes(1, 2))
        yield "nibbles swapped", _order(lambda x: x.reshape(-1, 2, run)[:, ::-1])
    if zero := ZERO_POINTS.get(name):
        yield "zero point left out", _codes(lambda x: x + np.int8(zero))
        yield "zero point off by one", _codes(lambda x: x + 1)
    if name in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K"):
        yield "minimums left out", partial(_scale_minimums, by=0)
        yield "minimums with the wrong sign", partial(_scale_minimums, by=-1)
    if name == "Q8_0":
        yield "bytes read as unsigned", _codes(lambda x: x.view(np.uint8))
        yield "bytes off by one", _codes(lambda x: x.astype(np.int16) + 1)


def _rare_misreadings(name: str) -> Iterator[tuple[str, Misreading]]:
    if FORMATS[name].is_float:
        return
    if run := NIBBLE_RUNS.get(name):
        yield "neighbours read as nibbles", _order(lambda x: x.reshape(-1, run, 2).swapaxes(1, 2))
        yield "low nibbles read twice", _order(lambda x: x.reshape(-1, 2, run)[:, [0, 0]])
        yield "high nibbles read twice", _order(lambda x: x.reshape(-1, 2, run)[:, [1, 1]])
        yield (
            "nibbles read as swapped neighbours",
            _order(lambda x: x.reshape(-1, 2, run)[:, ::-1].swapaxes(1, 2)),
        )
    if run or name == "Q8_0":
        for size in (2, 4):
            reverse = _order(lambda x, size=size: x.reshape(-1, size)[:, ::-1])  # type: ignore[misc]
            yield f"words of {size} bytes read in reverse", reverse
    if zero := ZERO_POINTS.get(name):
        yield "codes read as signed", _codes(lambda x: x ^ np.int8(-zero))
        yield "zero point one too large", _codes(lambda x: x - 1)
        yield "zero point taken twice", _codes(lambda x: x - np.int8(zero))
        yield "zero point half way between two codes", _codes(lambda x: x + np.float32(0.5))
        yield "codes that wrap below the zero point", _codes(lambda x: x.view(np.uint8))
        yield (
            "codes read with a sign bit",
            _codes(lambda x: (x & np.int8(zero - 1)) * (-1 - 2 * (x >> 7))),
        )
    if name == "Q4_0":
        yield from _nibbles_of_q4_0()
    yield from _misread_scales(name)


def _nibbles_of_q4_0() -> Iterator[tuple[str, Misreading]]:
    def nibbles(alter: Callable[[Array, Array], tuple[Array, Array]]) -> Misreading:
        """`alter` takes and gives the low ones and the high ones, less the zero point."""

        def codes(x: Array) -> Array:
            low, high = (half.astype(np.int16) for half in np.split(x, 2, -1))
            return np.concatenate(alter(low, high), -1)

        return _codes(codes)

    yield "high nibbles shifted with their sign", nibbles(lambda a, b: (a, b - (~b >> 15 & 16)))
    yield "high nibbles not shifted", nibbles(lambda a, b: (a, 16 * b + 120))
    yield "low nibbles not masked", nibbles(lambda a, b: (a + 16 * (b + 8), b))
    yield "nibbles sign-extended before the zero point", _codes(lambda x: (x ^ np.int8(-8)) - 8)
    yield "codes looked up as IQ4_NL's", _codes(lambda x: np.take(IQ4_LEVELS, x.T + 8).T)


def _misread_scales(name: str) -> Iterator[tuple[str, Misreading]]:
    yield "scales without their signs", _scales(np.abs)
    yield "scales negated", _scales(np.negative)
    yield "scales taken from the previous block", _scales(lambda x: np.roll(x, 1, 1))
    yield "scales taken from the next block", _scales(lambda x: np.roll(x, -1, 1))
    yield "scales taken from a row's first block", _scales(lambda x: x[:, :1] + 0 * x)
    yield "scales shared by pairs of blocks", _scales(lambda x: x[:, np.arange(x.shape[1]) & ~1])
    yield "scales taken from the previous row", _scales(lambda x: np.roll(x, 1, 0))
    yield "scales taken from the next row", _scales(lambda x: np.roll(x, -1, 0))
    if FORMATS[name].block == 32 and name != "MXFP4":  # Each block has one scale in f16.
        yield "scales read as BF16", _scales(_as_bfloat)
        yield "scales cut to BF16", _scales(lambda x: (x.view(np.int32) >> 16 << 16).view(x.dtype))
        yield "subnormal scales read as 0", _scales(lambda x: x * (np.abs(x) >= LEAST_NORMAL))


def _as_bfloat(halves: Floats) -> Floats:
    return (halves.astype(np.float16).view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def _scales(alter: Callable[[Array], Array]) -> Misreading:
    return lambda g: Groups(g.codes, alter(g.scales), g.minimums)


def _codes(alter: Callable[[Array], Array]) -> Misreading:
    return lambda g: Groups(alter(g.codes), g.scales, g.minimums)


def _order(reorder: Callable[[Array], Array]) -> Misreading:
    """`reorder` moves the codes of one row."""

    def codes(x: Array) -> Array:
        columns = x.reshape(len(x), -1).T
        return columns[reorder(np.arange(len(columns))).ravel()].T.reshape(x.shape)

    return _codes(codes)


def _scale_minimums(groups: Groups, by: float) -> Groups:
    assert groups.minimums is not None
    return Groups(groups.codes, groups.scales, groups.minimums * by)


def _misread(
    groups: Callable[[Tensor], Iterable[Groups]],
    name: str,
    misreading: Misreading,
    forward: Forward,
) -> Forward:
    def product(op: MatMul, segment: Segment, x: Floats) -> Floats:
        """One slab at a time, so that no changed copy of the weights is ever held."""
        slabs = (misreading(slab).floats() for slab in groups(op.weights.tensor))
        y = np.hstack([x @ slab.T for slab in slabs])
        return y if op.bias is None else y + op.bias.floats()

    def unrounded(node: Node) -> list[Node]:
        """Blocks of integers cannot leave a program."""
        source = named[node.inputs[0]] if node.name in changed.functions else node
        return [replace(node, inputs=source.inputs) if isinstance(source.op, Quantize) else node]

    named = forward.graph.named
    changed = forward.compute(MatMul, product, lambda op: op.weights.tensor.format.name == name)
    return changed.rewrite(unrounded)
