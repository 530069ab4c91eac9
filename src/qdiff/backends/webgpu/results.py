"""Brings rows of a step's buffers to the host."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from qdiff.arrays import Floats
from qdiff.backends.webgpu.device import Buffer, Device
from qdiff.errors import QdiffError
from qdiff.numerics import exact

FAULT_BYTES = 4


@dataclass(frozen=True)
class Span:
    buffer: Buffer
    row_bytes: int
    rows: range
    width: int  # The words of a row that count.

    @property
    def size(self) -> int:
        return len(self.rows) * self.row_bytes


class Results:
    """The flag of a fault and some spans, in one buffer that the host can map.

    `spares` keeps a buffer between steps, since new pages cost as much as the copy into them.
    """

    def __init__(
        self, device: Device, fault: Buffer, spans: Sequence[Span], spares: list[Buffer]
    ) -> None:
        self._device, self._spares = device, spares
        self._spans = Span(fault, FAULT_BYTES, range(1), 1), *spans
        self._size = size = sum(span.size for span in self._spans)
        if not spares or (buffer := spares.pop()).size < size:
            with device.allocating(size, "a step's results", "Use fewer tokens."):
                buffer = device.buffer(size, "MAP_READ|COPY_DST")
        self._buffer = buffer

    def record(self, encoder: Any) -> None:
        offset = 0
        for span in self._spans:
            if span.size:
                start = span.rows.start * span.row_bytes
                encoder.copy_buffer_to_buffer(span.buffer, start, self._buffer, offset, span.size)
            offset += span.size

    def wait(self) -> list[Floats]:
        """Each span's rows."""
        fault, *arrays = self._arrays
        if fault.view(np.uint32).any():
            raise QdiffError(exact.NOT_FINITE)
        return arrays

    @cached_property
    def _arrays(self) -> list[Floats]:
        memory, arrays = self._device.mapped(self._buffer, self._size), []
        for span in self._spans:
            rows = np.frombuffer(memory[: span.size], np.float32).reshape(-1, span.row_bytes // 4)
            arrays.append(rows[:, : span.width].copy())
            memory = memory[span.size :]
        del memory, rows  # The mapping cannot end while arrays view it.
        self._buffer.unmap()
        self._spares[:] = [self._buffer]
        return arrays
