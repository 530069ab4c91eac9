"""Faults in reading quantized weights."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from qdiff.arrays import Array, Floats
from qdiff.backends.interface import Segment
from qdiff.diagnosis.catalogue.fixes import OTHER_KERNELS, Fix
from qdiff.diagnosis.catalogue.variants import Conditions, Variant, fault
from qdiff.diagnosis.emulation.forward import Forward
from qdiff.files.formats import FORMATS, Groups
from qdiff.files.tensor import Tensor
from qdiff.graph import MatMul

Misreading = Callable[[Groups], Groups]

# Bytes hold this many weights in their low nibbles, then as many in their high ones.
NIBBLE_RUNS = {"Q4_0": 16, "Q4_1": 16, "Q5_0": 16, "Q5_1": 16, "IQ4_NL": 16, "IQ4_XS": 16}
NIBBLE_RUNS |= {"Q4_K": 32, "Q5_K": 32, "Q6_K": 64}
ZERO_POINTS = {"Q4_0": 8, "Q5_0": 16, "Q3_K": 4, "Q6_K": 32}
MILD = ("bytes off by one",)  # The rest leave nothing of a model, and are slow to try.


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
    for name, _ in Counter(op.weights.tensor.format.name for op in matrices).most_common():
        for is_rare, misreadings in enumerate((_misreadings(name), _rare_misreadings(name))):
            for words, misreading in misreadings:
                change = partial(_misread, conditions.model.groups, name, misreading)
                if conditions.ruined or words in MILD:
                    yield Variant((name, words), f"{name}'s {words}", change, rare=bool(is_rare))


def _misreadings(name: str) -> Iterator[tuple[str, Misreading]]:
    if run := NIBBLE_RUNS.get(name):
        yield "nibbles read as neighbours", _codes(lambda x: x.reshape(-1, 2, run).swapaxes(1, 2))
        yield "nibbles swapped", _codes(lambda x: x.reshape(-1, 2, run)[:, ::-1])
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
        yield "neighbours read as nibbles", _codes(lambda x: x.reshape(-1, run, 2).swapaxes(1, 2))
        yield "low nibbles read twice", _codes(lambda x: x.reshape(-1, 2, run)[:, [0, 0]])
    if zero := ZERO_POINTS.get(name):
        yield "codes read as signed", _codes(lambda x: x ^ np.int8(-zero))
        yield "zero point one too large", _codes(lambda x: x - 1)
    yield "scales without their signs", _scales(np.abs)
    yield "scales taken from the previous block", _scales(lambda x: np.roll(x, 1, 1))
    yield "scales taken from the next block", _scales(lambda x: np.roll(x, -1, 1))


def _scales(alter: Callable[[Array], Array]) -> Misreading:
    return lambda g: Groups(g.codes, alter(g.scales), g.minimums)


def _codes(alter: Callable[[Array], Array]) -> Misreading:
    return lambda g: Groups(alter(g.codes).reshape(g.codes.shape), g.scales, g.minimums)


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

    return forward.compute(MatMul, product, lambda op: op.weights.tensor.format.name == name)
