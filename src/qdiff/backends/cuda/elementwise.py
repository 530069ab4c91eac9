"""The launches of the small operations."""

from typing import get_args

from qdiff import graph as ops
from qdiff.backends.cuda.compiler import Source
from qdiff.backends.cuda.device import Launch
from qdiff.backends.cuda.frame import Frame
from qdiff.backends.cuda.weights import BAND, covering
from qdiff.files.formats import Format
from qdiff.graph import Node
from qdiff.numerics.exact import CHUNK


def node_launches(frame: Frame, node: Node) -> list[Launch]:
    out, count = frame.address(node.name), frame.rows[node.name] * node.width
    inputs = [frame.address(name) for name in node.inputs]
    match op := node.op:
        case ops.Norm():
            size = op.weight.columns
            arguments = out, inputs[0], size, frame.norm(op), frame.failed
            return [Launch(_source(frame), "rms_norm", (count // size,), 256, arguments)]
        case ops.Rope():
            shape = node.width, op.head_size, get_args(ops.Pairing).index(op.pairing)
            return [_fill(frame, "rope", out, count, *inputs, *shape)]
        case ops.Gate():
            activation = get_args(ops.Activation).index(op.activation)
            return [_fill(frame, "gate", out, count, *inputs, activation)]
        case ops.Add():
            return [_fill(frame, "add", out, count, *inputs)]
        case ops.Round():
            return [_fill(frame, "to_half", out, count, *inputs)]
        case ops.Last():
            return _keep_wanted(frame, out, inputs[0], node.width)
    raise TypeError(f"{node.name} cannot be launched")


def embed_launches(
    frame: Frame, node: Node, packed: int, held: Format, scale: float
) -> list[Launch]:
    """Decode an input that came as packed rows."""
    rows, tiles = frame.rows[node.name], frame.scratch
    source = Source.of("embed.cu", EXACT=frame.is_exact, FORMAT=held.name)
    grid = covering(node.width, CHUNK), covering(rows, BAND)
    arguments = frame.address(node.name), tiles, rows, node.width, float(scale)
    return [
        frame.weights.repack(tiles, packed, held, rows, node.width),
        Launch(source, "embed", grid, 256, arguments),
    ]


def _keep_wanted(frame: Frame, out: int, x: int, width: int) -> list[Launch]:
    segments = frame.segments
    if all(tokens == wanted for tokens, wanted in segments):
        total = sum(tokens for tokens, _ in segments)
        segments = ((total, total),)
    launches = []
    for tokens, wanted in segments:
        x += 4 * width * tokens
        if wanted:
            launches.append(_fill(frame, "copy", out, wanted * width, x - 4 * width * wanted))
        out += 4 * width * wanted
    return launches


def _fill(frame: Frame, kernel: str, out: int, count: int, *arguments: int) -> Launch:
    return Launch(_source(frame), kernel, (covering(count, 1024),), 256, (out, count, *arguments))


def _source(frame: Frame) -> Source:
    return Source.of("elementwise.cu", EXACT=frame.is_exact)
