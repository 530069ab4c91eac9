"""A pool's blocks on a WebGPU device: a buffer for each part, such as a layer, of all blocks."""

from collections.abc import Mapping
from typing import Any

from qdiff.backends.interface import OutOfMemory
from qdiff.backends.webgpu.device import CACHE_BINDINGS, Buffer, Device, Kernel
from qdiff.host import physical_memory

CURE = "Use fewer tokens."


class WebGpuBlocks:
    def __init__(self, device: Device, parts: Mapping[int, int]) -> None:
        self._device, self._parts = device, parts
        self._buffers: dict[int, Buffer] = {}
        self._groups: dict[tuple[int, Kernel], Any] = {}
        self._count = 0

    def most(self) -> int:
        """WebGPU does not say how much memory a device has, so `reserve` may fail under this."""
        sizes = [1, *self._parts.values()]
        most = self._device.buffer_limit // max(sizes)
        return min(most, physical_memory() // sum(sizes)) if self._device.shares_memory else most

    def reserve(self, count: int) -> None:
        if count > self.most():
            raise OutOfMemory(f"{self._device.description} cannot hold so large a cache. {CURE}")
        if count > self._count:
            try:  # Growing takes a copy, so it should be rare.
                self._grow(min(max(count, self._count * 3 // 2), self.most()))
            except OutOfMemory:
                self._grow(count)

    def copy(self, source: int, target: int) -> None:
        encoder = self._device.gpu.create_command_encoder()
        with self._device.allocating(size := max(self._parts.values()), "the cache", CURE):
            between = self._device.buffer(size)  # No buffer can be copied to itself.
        for part, buffer in self._buffers.items():
            size = self._parts[part]
            encoder.copy_buffer_to_buffer(buffer, source * size, between, 0, size)
            encoder.copy_buffer_to_buffer(between, 0, buffer, target * size, size)
        self._device.queue.submit([encoder.finish()])

    def group(self, part: int, kernel: Kernel) -> Any:
        if (part, kernel) not in self._groups:
            buffers = dict.fromkeys(CACHE_BINDINGS, self._buffers[part])
            self._groups[part, kernel] = self._device.bind(kernel, 1, buffers)
        return self._groups[part, kernel]

    def _grow(self, count: int) -> None:
        """One part at a time, so that little is ever held twice."""
        device, self._groups = self._device, {}
        with device.allocating(count * sum(self._parts.values()), "the cache", CURE):
            for part, size in self._parts.items():
                buffer = device.buffer(count * size)
                if self._count:
                    encoder = device.gpu.create_command_encoder()
                    encoder.copy_buffer_to_buffer(
                        self._buffers[part], 0, buffer, 0, self._count * size
                    )
                    device.queue.submit([encoder.finish()])
                    device.finish()
                self._buffers[part] = buffer
        self._count = count
