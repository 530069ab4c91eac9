"""Weights on the GPU. Matrices keep their bytes, in the tiles that kernels/blocks.cuh reads."""

from collections.abc import Iterable
from itertools import accumulate

import numpy as np

from qdiff.arrays import Array
from qdiff.backends.cuda.compiler import Source
from qdiff.backends.cuda.device import Buffer, Device, Launch
from qdiff.files.formats import Format
from qdiff.files.tensor import Tensor
from qdiff.graph import Graph
from qdiff.graph.weights import Weights
from qdiff.numerics import exact

BAND = 32  # Rows in a tile.
ALIGNMENT = 256
REPACK = Source.of("repack.cu")
LESS_MEMORY = "Take a smaller quantization, drop +deq, or stop other programs that use the GPU"

# Where a block's fields end, for formats whose codes would not start on a multiple of 16 bytes.
# A chunk holds the last field of all its blocks, then the one before it, and so on.
FIELD_ENDS = {
    "Q8_0": (2,),
    "WIDE": (2,),
    "Q4_0": (2,),
    "IQ4_NL": (2,),
    "Q4_1": (4,),
    "Q5_0": (2, 6),
    "Q5_1": (4, 8),
    "IQ4_XS": (8,),
    "MXFP4": (1,),
    "NVFP4": (4,),
    **dict.fromkeys(("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"), (2,)),
}


def covering(count: int, size: int) -> int:
    """How many parts of `size` cover `count`."""
    return -(-count // size)


def aligned(size: int) -> int:
    return covering(size, ALIGNMENT) * ALIGNMENT


def tiled_bytes(held: Format, rows: int, columns: int) -> int:
    words = covering(held.row_bytes(exact.CHUNK), 4)
    return covering(rows, BAND) * covering(columns, exact.CHUNK) * BAND * 4 * words


def chunk_order(held: Format) -> Array:
    """For each byte of a row's chunk on the GPU, its place in the file's chunk."""
    blocks = np.arange(held.row_bytes(exact.CHUNK), dtype=np.uint16).reshape(-1, held.block_bytes)
    fields = np.split(blocks, FIELD_ENDS.get(held.name, ()), axis=1)
    return np.concatenate([field.ravel() for field in reversed(fields)])


class WeightStore:
    """Each matrix and vector that a back end's graphs use, loaded once."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers: list[Buffer] = []
        self._matrices: dict[Weights, int] = {}
        self._vectors: dict[tuple[Tensor, bool], int] = {}
        self._orders: dict[Format, Buffer] = {}

    @property
    def bytes(self) -> int:
        return sum(buffer.size for buffer in self._buffers)

    def matrix(self, weights: Weights) -> int:
        return self._matrices[weights]

    def vector(self, tensor: Tensor | None, is_exact: bool) -> int:
        """The address of one of an operation's `vectors`, in floats, or null for none."""
        return 0 if tensor is None else self._vectors[tensor, is_exact]

    def load(self, graph: Graph) -> None:
        """One allocation holds all that is new, so too little memory shows before any copy."""
        is_exact = graph.arithmetic == "exact"
        matrices = [weights for weights in graph.matrices if weights not in self._matrices]
        vectors = [tensor for tensor in graph.vectors if (tensor, is_exact) not in self._vectors]
        sizes = [tiled_bytes(w.format, w.rows, w.columns) for w in matrices]
        sizes += [4 * tensor.rows * tensor.columns for tensor in vectors]
        if not sizes:
            return
        *offsets, total = accumulate(map(aligned, sizes), initial=0)
        buffer = self._device.allocate(total, "the weights", LESS_MEMORY)
        addresses = (buffer.address + offset for offset in offsets)
        new_matrices = dict(zip(matrices, addresses, strict=False))
        new_vectors = dict(zip(((t, is_exact) for t in vectors), addresses, strict=True))

        self._upload_matrices(new_matrices.items())
        for (tensor, _), address in new_vectors.items():
            floats = tensor.floats()
            self._device.upload(address, exact.flush(floats) if is_exact else floats)
        self._buffers.append(buffer)
        self._matrices |= new_matrices
        self._vectors |= new_vectors

    def repack(self, tiles: int, source: int, held: Format, rows: int, columns: int) -> Launch:
        """The kernel that takes rows, as the file holds them, to tiles."""
        if held not in self._orders:
            order = chunk_order(held)
            self._orders[held] = self._device.allocate(order.nbytes, "the weights", LESS_MEMORY)
            self._device.upload(self._orders[held].address, order)
        layout = held.row_bytes(columns), self._orders[held].address, held.row_bytes(exact.CHUNK)
        grid = covering(columns, exact.CHUNK), covering(rows, BAND)
        return Launch(REPACK, "repack", grid, 256, (tiles, source, rows, *layout))

    def _upload_matrices(self, addresses: Iterable[tuple[Weights, int]]) -> None:
        device, staging = self._device, Buffer(0, 0)
        for weights, address in addresses:
            held, columns = weights.format, weights.columns
            for first, rows in weights.slabs():
                if staging.size < rows.nbytes:
                    device.synchronize()
                    staging = device.allocate(rows.nbytes, "loading weights", LESS_MEMORY)
                device.upload(staging.address, rows)
                tiles = address + tiled_bytes(held, first, columns)
                device.launch([self.repack(tiles, staging.address, held, len(rows), columns)])
        device.synchronize()
