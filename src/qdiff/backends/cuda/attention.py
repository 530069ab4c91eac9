"""The launches of attention."""

import struct

from qdiff import graph as ops
from qdiff.backends.cuda.compiler import Source, formula_macro
from qdiff.backends.cuda.device import Launch
from qdiff.backends.cuda.frame import Frame
from qdiff.backends.cuda.tasks import Attend, Heads
from qdiff.backends.cuda.weights import covering
from qdiff.graph import Graph

NO_WINDOW = 2**31
DECODE_HEADS = 8  # Query heads in a thread block of attend_decode.cu.
DECODE_BLOCKS = 2  # For each processor.
SLICE = 256  # The most elements of a head that a thread block of attend_prefill.cu mixes.


def page_scratch_bytes(graph: Graph) -> int:
    """Room for what decode makes of one tile, in the layer that needs most."""
    sizes = (op.heads * (16 + 4 * op.head_size) for op in graph.attentions)
    return max(sizes, default=0) if graph.arithmetic == "exact" else 0


def scratch_bytes(task: Attend, tokens: int) -> int:
    """Room for the rounded queries."""
    op = _attention_of(task)
    return tokens * op.heads * (2 * op.head_size + 16)


def attention_launches(frame: Frame, task: Attend) -> list[Launch]:
    op, arguments = _attention_of(task), _arguments(frame, task)
    tokens, size = frame.rows[task.result.name], op.head_size
    rope = task.rope or ops.Rope(size, "neighbours")
    shape: dict[str, int | str] = {"HEAD_SIZE": size, "CAP": formula_macro(op.capping, ["x0"])}
    if not frame.is_exact:
        source = Source.of("float_attention.cu", EXACT=0, **shape)
        return [
            Launch(source, "store_floats", (op.kv_heads, tokens), size, (arguments,)),
            Launch(source, "attend_floats", (op.heads, tokens), 512, (arguments,)),
        ]

    shape |= {"PAIRING": rope.pairing, "ROTATED": rope.rotated}
    if not frame.run_count:
        source = Source.of("attend_decode.cu", **shape)
        across = op.kv_heads * covering(op.heads // op.kv_heads, DECODE_HEADS)
        at_once = covering(DECODE_BLOCKS * frame.device.processors, across * tokens)
        return [
            Launch(source, "attend_tiles", (across, at_once, tokens), 256, (arguments,)),
            Launch(source, "join_tiles", (op.heads, tokens), size, (arguments,)),
        ]

    slices = covering(size, SLICE)
    source = Source.of("attend_prefill.cu", **shape, SLICE=8 * covering(size, 8 * slices))
    grid = covering(op.heads + 2 * op.kv_heads, 4), tokens
    runs = arguments, frame.scratch, tokens, frame.runs
    return [
        Launch(source, "store_heads", grid, 128, (arguments, frame.scratch)),
        Launch(source, "attend", (covering(op.heads, 4), frame.run_count, slices), 128, runs),
    ]


def _attention_of(task: Attend) -> ops.Attention:
    assert isinstance(task.result.op, ops.Attention)
    return task.result.op


def _arguments(frame: Frame, task: Attend) -> bytes:
    """An `Attention` struct."""

    def heads(x: Heads) -> bytes:
        addresses = frame.address(x.name), frame.address(x.angles)
        return struct.pack("<2Q", *addresses) + frame.norm(x.norm)

    op, node = _attention_of(task), task.result
    values = frame.address(node.inputs[2]), frame.vector(op.sinks), frame.address(node.name)
    addresses = *values, frame.places, frame.failed
    shape = op.heads, op.kv_heads, min(op.window or NO_WINDOW, NO_WINDOW)
    rest = struct.pack("<6Q3If", *addresses, frame.layers[op.layer], *shape, op.scale)
    return heads(task.queries) + heads(task.keys) + rest
