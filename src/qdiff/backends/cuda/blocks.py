"""A pool's blocks on the GPU. Kernels reach them by address, so the pool grows without a copy."""

from collections.abc import Mapping
from itertools import accumulate

from qdiff.backends.cuda.device import Buffer, Device
from qdiff.backends.cuda.weights import aligned
from qdiff.backends.interface import OutOfMemory

LEAST_SLAB_BYTES = 32 << 20  # The driver takes about as long for this as for one page.
STEP_BYTES = 512 << 20  # Left free for the values of a step.


class CudaBlocks:
    def __init__(self, device: Device, parts: Mapping[int, int]) -> None:
        *offsets, self.block_bytes = accumulate(map(aligned, parts.values()), initial=0)
        self.offsets = tuple(zip(parts, offsets, strict=True))  # Of each part in a block.
        self.addresses: list[int] = []
        self._device = device
        self._slabs: list[Buffer] = []

    def most(self) -> int:
        self._device.activate()
        free = self._device.free_bytes()
        return len(self.addresses) + max(free - STEP_BYTES, free // 2) // max(self.block_bytes, 1)

    def reserve(self, count: int) -> None:
        held, size = len(self.addresses), self.block_bytes
        if count <= held:
            return
        if count > (most := self.most()):
            raise OutOfMemory(f"too little GPU memory for the cache on {self._device.name}.")
        more = (
            min(max(count - held, held // 8, LEAST_SLAB_BYTES // size), most - held)
            if size
            else count
        )
        self._slabs.append(
            slab := self._device.allocate(more * size, "the cache", "Use fewer tokens")
        )
        self.addresses += [slab.address + index * size for index in range(more)]

    def copy(self, source: int, target: int) -> None:
        self._device.activate()
        self._device.copy(self.addresses[target], self.addresses[source], self.block_bytes)
