"""The key/value cache, and the launches of attention."""

import struct
from itertools import accumulate

import numpy as np

from qdiff import graph as ops
from qdiff.backends.cuda.compiler import Source
from qdiff.backends.cuda.device import Buffer, Device, Launch
from qdiff.backends.cuda.frame import Frame
from qdiff.backends.cuda.fusion import Attend, Heads
from qdiff.backends.cuda.weights import aligned, covering
from qdiff.graph import Graph
from qdiff.numerics.exact import TILE

NO_WINDOW = 2**31
DECODE_HEADS = 8  # Query heads in a thread block of attend_decode.cu.
DECODE_BLOCKS = 2  # For each processor.


def new_cache(device: Device, graph: Graph, capacity: int) -> Buffer:
    """A table of addresses, then what it points to: decode's partial results, and each layer."""
    tiles, is_exact = covering(capacity, TILE), graph.arithmetic == "exact"
    sizes = [0] * (2 + max((op.layer for op in graph.attentions), default=0))
    for op in graph.attentions:
        if is_exact:
            sizes[0] = max(sizes[0], tiles * op.heads * (16 + 4 * op.head_size))
            sizes[1 + op.layer] = tiles * op.kv_heads * TILE * (4 * op.head_size + 8)
        else:
            sizes[1 + op.layer] = capacity * op.kv_heads * 8 * op.head_size
    *offsets, total = accumulate(map(aligned, sizes), initial=aligned(8 * len(sizes)))
    cache = device.allocate(total, f"a cache of {capacity} tokens", "Lower the context (-c)")
    device.upload(cache.address, np.array([cache.address + at for at in offsets], np.uint64))
    return cache


def scratch_bytes(task: Attend, tokens: int) -> int:
    """Room for the rounded queries."""
    op = _attention_of(task)
    return tokens * op.heads * (2 * op.head_size + 16)


def attention_launches(frame: Frame, task: Attend) -> list[Launch]:
    op, arguments = _attention_of(task), _arguments(frame, task)
    tokens, size = frame.rows[task.result.name], op.head_size
    if not frame.is_exact:
        source = Source.of("float_attention.cu", EXACT=0, HEAD_SIZE=size)
        return [
            Launch(source, "store_floats", (op.kv_heads, tokens), size, (arguments,)),
            Launch(source, "attend_floats", (op.heads, tokens), 512, (arguments,)),
        ]

    if tokens == len(frame.segments):
        source = Source.of("attend_decode.cu", HEAD_SIZE=size, PAIRING=task.pairing)
        across = op.kv_heads * covering(op.heads // op.kv_heads, DECODE_HEADS)
        at_once = covering(DECODE_BLOCKS * frame.device.processors, across * tokens)
        return [
            Launch(source, "attend_tiles", (across, at_once, tokens), 256, (arguments,)),
            Launch(source, "join_tiles", (op.heads, tokens), size, (arguments,)),
        ]

    source = Source.of("attend_prefill.cu", HEAD_SIZE=size, PAIRING=task.pairing)
    grid = covering(op.heads + 2 * op.kv_heads, 4), tokens
    launches, first = [Launch(source, "store_heads", grid, 128, (arguments, frame.scratch))], 0
    for count, _ in frame.segments:
        grid = covering(op.heads, 4), covering(count, 16)
        segment = arguments, frame.scratch, tokens, first, count
        launches.append(Launch(source, "attend", grid, 128, segment))
        first += count
    return launches


def _attention_of(task: Attend) -> ops.Attention:
    assert isinstance(task.result.op, ops.Attention)
    return task.result.op


def _arguments(frame: Frame, task: Attend) -> bytes:
    """An `Attention` struct."""

    def heads(x: Heads) -> bytes:
        addresses = frame.address(x.name), frame.address(x.angles)
        return struct.pack("<2Q", *addresses) + frame.norm(x.norm)

    op, node = _attention_of(task), task.result
    addresses = frame.address(node.inputs[2]), frame.address(node.name), frame.places, frame.failed
    shape = op.layer, op.heads, op.kv_heads, min(op.window or NO_WINDOW, NO_WINDOW)
    rest = struct.pack("<4Q4If4x", *addresses, *shape, op.scale)
    return heads(task.queries) + heads(task.keys) + rest
