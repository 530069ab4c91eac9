"""How weights and caches lie in a device's buffers, each split to fit its limits."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qdiff.arrays import Bytes
from qdiff.backends.webgpu.device import ROW_TILE, Buffer, Device, Kernel
from qdiff.errors import QdiffError
from qdiff.files.formats import Format
from qdiff.graph import Attention, Graph
from qdiff.graph.weights import Weights
from qdiff.numerics.exact import TILE

VECTOR = 16  # Bytes in the widest load.
TRAILING_HEADS = ("Q2_K", "Q3_K", "Q6_K")  # Formats whose odd bytes end the block.
SMALLER_CONTEXT = "Lower the context (-c)."


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def head_bytes(format: Format) -> int:
    """The bytes of a block that are left over when the rest is cut into vectors."""
    return 0 if format.is_float else format.block_bytes % VECTOR


@dataclass(frozen=True)
class Matrix:
    """Weights on the device, still packed. See formats.wgsl."""

    body_vectors: int  # The bodies of a tile of rows, which its heads follow.
    tile_vectors: int
    pieces: tuple[tuple[range, Buffer], ...]


def upload(device: Device, weights: Weights) -> Matrix:
    heads = weights.columns // weights.format.block * head_bytes(weights.format)
    body = (weights.format.row_bytes(weights.columns) - heads) * ROW_TILE
    tile = body + ceil_div(heads, 4) * 4 * ROW_TILE
    step = min(device.buffer_limit // tile, device.grid_limit) * ROW_TILE
    if not step:
        raise QdiffError(
            f"the rows of {weights.tensor.name} are too long for {device.description}. "
            "Run on the CPU."
        )
    spans = [range(weights.rows)[first : first + step] for first in range(0, weights.rows, step)]
    pieces = tuple((rows, device.buffer(ceil_div(len(rows), ROW_TILE) * tile)) for rows in spans)
    for first, slab in weights.slabs():
        for rows, buffer in pieces:
            start, stop = max(first, rows.start), min(first + len(slab), rows.stop)
            if start < stop:
                tiles = _interleave(slab[start - first : stop - first], weights.format)
                device.queue.write_buffer(buffer, (start - rows.start) // ROW_TILE * tile, tiles)
        device.finish()
    return Matrix(body // VECTOR, tile // VECTOR, pieces)


def _interleave(rows: Bytes, format: Format) -> Bytes:
    if len(rows) % ROW_TILE:
        rows = np.pad(rows, ((0, -len(rows) % ROW_TILE), (0, 0)))
    count, odd = len(rows) // ROW_TILE, head_bytes(format)
    blocks = rows.reshape(count, ROW_TILE, -1, format.block_bytes if odd else VECTOR)
    if format.name in TRAILING_HEADS:
        bodies, heads = blocks[..., :-odd], blocks[..., -odd:]
    else:
        bodies, heads = blocks[..., odd:], blocks[..., :odd]
    vectors = bodies.view(f"V{VECTOR}").transpose(0, 2, 3, 1)
    body, head = vectors[0].nbytes, ceil_div(blocks.shape[2] * odd, 4) * 4
    tiles = np.empty((count, body + ROW_TILE * head), np.uint8)
    tiles[:, :body].view(vectors.dtype).reshape(vectors.shape)[:] = vectors
    if odd:
        words = np.zeros((count, ROW_TILE, head), np.uint8)
        words[..., : blocks.shape[2] * odd].view(f"V{odd}")[:] = heads.view(f"V{odd}")[..., 0]
        plane = tiles[:, body:].view(np.uint32).reshape(count, -1, ROW_TILE)
        plane[:] = words.view(np.uint32).transpose(0, 2, 1)
    return tiles


@dataclass(frozen=True)
class Bank:
    """Some of a layer's heads of keys and values, in one buffer. See tiles.wgsl."""

    kv_heads: int
    buffers: dict[str, Buffer]
    groups: dict[Kernel, Any] = field(default_factory=dict)


class Cache:
    def __init__(self, device: Device, graph: Graph, capacity: int) -> None:
        self._device, self._tiles = device, ceil_div(capacity, TILE)
        self._is_exact = graph.arithmetic == "exact"
        size = sum(op.kv_heads * self._head_size(op) for op in graph.attentions)
        with device.allocating(size, f"a cache of {capacity} tokens", SMALLER_CONTEXT):
            self.layers = {op.layer: tuple(self._banks(op)) for op in graph.attentions}

    def group(self, bank: Bank, kernel: Kernel) -> Any:
        if kernel not in bank.groups:
            bank.groups[kernel] = self._device.bind(kernel, 1, bank.buffers)
        return bank.groups[kernel]

    def _head_size(self, op: Attention) -> int:
        position = 2 * (2 * op.head_size + 4 if self._is_exact else 4 * op.head_size)
        return self._tiles * TILE * position

    def _banks(self, op: Attention) -> Iterable[Bank]:
        device, size = self._device, self._head_size(op)
        if size > device.buffer_limit:
            most = device.buffer_limit // (size // self._tiles) * TILE
            raise QdiffError(
                f"a buffer of {device.description} holds at most {most} tokens of one head's "
                f"cache. {SMALLER_CONTEXT}"
            )
        for first in range(0, op.kv_heads, step := device.buffer_limit // size):
            heads = min(step, op.kv_heads - first)
            buffer = device.buffer(heads * size)
            bank = device.buffer(VECTOR, "UNIFORM|COPY_DST")
            device.queue.write_buffer(bank, 0, struct.pack("3I", first, heads, self._tiles))
            yield Bank(heads, {"bank": bank, "cache": buffer, "cache_vectors": buffer})
