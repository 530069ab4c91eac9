"""Chooses tokens from the logits that a step reads back, on the host's threads."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from qdiff.arrays import Floats
from qdiff.backends.cpu import CpuBackend
from qdiff.backends.drawing import Drawn, draw_on_host
from qdiff.numerics.sampling import Draw


class HostSampler:
    def __init__(self, threads: int) -> None:
        self._threads, self._memory = threads, np.empty(0, np.float32)

    @cached_property
    def _machine(self) -> Any:
        return CpuBackend(self._threads).machine

    def room(self, rows: int, vocabulary: int) -> Floats:
        """For a step's logits. It is kept, since new pages cost as much as the copy into them."""
        if len(self._memory) < rows * vocabulary:
            self._memory = np.empty(rows * vocabulary, np.float32)
        return self._memory[: rows * vocabulary].reshape(rows, vocabulary)

    def draw(self, logits: Floats, draws: Sequence[Draw], hashed: bool) -> Drawn:
        drawn = draw_on_host(logits, draws, hashed, self._machine, self._threads)
        return replace(drawn, logits=lambda row: logits[row].copy())
