"""How weights lie in a device's buffers, split to fit its limits."""

from dataclasses import dataclass

import numpy as np

from qdiff.arrays import Bytes
from qdiff.backends.webgpu.device import ROW_TILE, Buffer, Device
from qdiff.errors import QdiffError
from qdiff.files.formats import Format
from qdiff.files.grids import GRID_FORMATS, grid_words
from qdiff.graph.weights import Weights
from qdiff.numerics.exact import BLOCK

VECTOR = 16  # Bytes in the widest load.
TRAILING_HEADS = ("Q2_K", "Q3_K", "Q6_K", "IQ1_M", "TQ1_0", "TQ2_0")  # Odd bytes end the block.
# Where the fields of a block end, if they go to its head and to its body in turn.
SCATTERED_HEADS = {"IQ2_XS": (2, 66), "IQ3_S": (2, 66, 74, 106)}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def head_bytes(format: Format) -> int:
    """The bytes of a block that are left over when the rest is cut into vectors."""
    return 0 if format.is_float else format.block_bytes % VECTOR


def leading_grid(format: Format) -> Bytes:
    """What comes before the tiles, in each buffer of a matrix."""
    name = format.name
    return grid_words(name).view(np.uint8) if name in GRID_FORMATS else np.empty(0, np.uint8)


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
    grid = leading_grid(weights.format)
    step = min(max(device.buffer_limit - len(grid), 0) // tile, device.grid_limit) * ROW_TILE
    if not step:
        raise QdiffError(
            f"the rows of {weights.tensor.name} are too long for {device.description}. "
            "Run on the CPU."
        )
    spans = [range(weights.rows)[first : first + step] for first in range(0, weights.rows, step)]
    pieces = tuple((s, device.buffer(len(grid) + ceil_div(len(s), ROW_TILE) * tile)) for s in spans)
    for _, buffer in pieces if len(grid) else ():
        device.queue.write_buffer(buffer, 0, grid)
    for first, slab in weights.slabs():
        for rows, buffer in pieces:
            start, stop = max(first, rows.start), min(first + len(slab), rows.stop)
            if start < stop:
                tiles = _interleave(slab[start - first : stop - first], weights.format)
                offset = len(grid) + (start - rows.start) // ROW_TILE * tile
                device.queue.write_buffer(buffer, offset, tiles)
        device.finish()
    return Matrix(body // VECTOR, tile // VECTOR, pieces)


def _interleave(rows: Bytes, format: Format) -> Bytes:
    if len(rows) % ROW_TILE:
        rows = np.pad(rows, ((0, -len(rows) % ROW_TILE), (0, 0)))
    count, odd = len(rows) // ROW_TILE, head_bytes(format)
    blocks = rows.reshape(count, ROW_TILE, -1, format.block_bytes if odd else VECTOR)
    if format.name in SCATTERED_HEADS:
        fields = np.split(blocks, SCATTERED_HEADS[format.name], axis=-1)
        bodies, heads = np.concatenate(fields[1::2], -1), np.concatenate(fields[::2], -1)
    elif format.name in TRAILING_HEADS:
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


def pitch(width: int) -> int:
    """The floats that a row of a value takes."""
    return ceil_div(width, BLOCK) * BLOCK
