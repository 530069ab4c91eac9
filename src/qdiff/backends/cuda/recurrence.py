"""The launches of convolutions and scans."""

import struct

from qdiff import graph as ops
from qdiff.backends.cuda.compiler import Source, formula_macro
from qdiff.backends.cuda.device import Launch
from qdiff.backends.cuda.frame import Frame
from qdiff.backends.cuda.fusion import FACTOR_VECTORS
from qdiff.backends.cuda.tasks import Factor, Recur
from qdiff.backends.cuda.weights import covering
from qdiff.graph import Node

SCAN_COLUMNS, SCAN_THREADS = 16, 128  # Of a thread block.


def convolve_launch(frame: Frame, node: Node, op: ops.Convolve) -> Launch:
    source = Source.of("convolve.cu", EXACT=frame.is_exact, TAPS=op.taps, SILU=op.silu)
    values = frame.address(node.name), frame.address(node.inputs[0])
    vectors = frame.vector(op.weights), frame.vector(op.bias)
    arguments = *values, *vectors, node.width, frame.places, frame.states[op.index]
    grid = covering(node.width, 256), frame.rows[node.name]
    return Launch(source, "convolve", grid, 256, arguments)


def scan_launch(frame: Frame, task: Recur) -> Launch:
    node, op = task.result, task.result.op
    assert isinstance(op, ops.Scan)
    source = Source.of(
        "scan.cu",
        EXACT=frame.is_exact,
        HEADS=op.heads,
        KEY_HEADS=op.key_heads,
        KEY_SIZE=op.key_size,
        VALUE_SIZE=op.value_size,
        TILED=op.tiled,
        CORRECTS=op.epsilon is not None,
        DECAY=_macro(task.decays),
        BETA=_macro(task.betas),
    )
    tokens, runs = frame.rows[node.name], frame.runs if frame.run_count else 0
    values = frame.address(node.name), frame.address(node.inputs[0])
    factors = _factor(frame, task.decays), _factor(frame, task.betas), frame.vector(op.skip)
    step = frame.places, tokens, runs, frame.states[op.index], frame.failed
    arguments = *values, *factors, float(op.epsilon or 0), float(op.scale), *step
    grid = node.width // SCAN_COLUMNS, frame.run_count or tokens
    return Launch(source, "scan", grid, SCAN_THREADS, arguments)


def _macro(factor: Factor) -> str:
    if factor.function is None:
        return "return x0;"
    return formula_macro(factor.function.formula, ("x0", "x1[i]", "x2[i]"))


def _factor(frame: Frame, factor: Factor) -> bytes:
    vectors = [frame.vector(x) for x in factor.function.vectors] if factor.function else []
    vectors += [0] * (FACTOR_VECTORS - len(vectors))
    return struct.pack("<3Q", frame.address(factor.name), *vectors)
