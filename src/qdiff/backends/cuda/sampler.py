"""Chooses tokens and hashes logits where they are computed, so that they need not leave the GPU."""

from collections.abc import Sequence
from struct import pack

import numpy as np

from qdiff.backends.cuda.compiler import Source
from qdiff.backends.cuda.device import Device, Launch
from qdiff.backends.cuda.weights import covering
from qdiff.backends.drawing import DRAW, packed
from qdiff.numerics.digest import STEP_HASH_BYTES
from qdiff.numerics.sampling import Draw

SLICE, BINS = 4096, 1024  # Of sample.cu.
SUBTREE, TREE_BYTES = 128 * 256, 4 + 128 * 32  # Of hash.cu.
OVERLAP = 28  # See `Device.launch`.
MOST_VOCABULARY = SLICE * BINS


class Sampler:
    """For steps of up to `rows` rows."""

    def __init__(self, device: Device, vocabulary: int, rows: int) -> None:
        self._device, self.vocabulary, self.rows = device, vocabulary, rows
        works = rows * (32 + 8 * (3 * BINS + vocabulary))
        self._works = device.allocate(works, "sampling", "Run fewer sequences at once")
        self._trees = device.allocate(rows * TREE_BYTES, "sampling", "Run fewer sequences at once")
        self._draws = device.allocate(rows * DRAW.size, "sampling", "Run fewer sequences at once")
        device.clear(self._works)
        device.clear(self._trees)
        pinned = device.allocate_pinned(rows * (DRAW.size + STEP_HASH_BYTES + 4))
        self._staged, self._hashes, tokens = np.split(
            pinned, [rows * DRAW.size, rows * (DRAW.size + STEP_HASH_BYTES)]
        )
        self._tokens = tokens.view(np.int32)

    def stage(self, draws: Sequence[Draw]) -> None:
        """Before the step is queued, so that nothing but kernels comes after it."""
        staged = self._staged[: len(draws) * DRAW.size]
        staged.data[:] = packed(draws)
        self._device.upload(self._draws.address, staged)

    def queue(self, logits: int, draws: Sequence[Draw], hashed: bool) -> None:
        if hashed:  # It takes about as long as a draw, and neither fills the GPU.
            source = Source.of("hash.cu", VOCABULARY=self.vocabulary)
            grid = covering(self.vocabulary, SUBTREE), len(draws)
            arguments = self._hashes.ctypes.data, logits, self._trees.address
            self._device.launch_aside(Launch(source, "hash_rows", grid, 128, arguments))
        sampled = [draw for draw in draws if draw.steepness >= 0]
        cuts = [1] * any(d.top_k for d in sampled) + [0] * any(d.top_p < 1 for d in sampled)
        kernels: list[tuple[str, *tuple[int, ...]]] = [("survey",)]
        kernels += [("tally",)] * bool(cuts) + [("cut", is_top_k) for is_top_k in cuts]
        kernels += [("pick",)] * bool(sampled)
        rows = pack(
            "<4Q", logits, self._draws.address, self._works.address, self._tokens.ctypes.data
        )
        source = Source.of("sample.cu", VOCABULARY=self.vocabulary)
        grid = covering(self.vocabulary, SLICE), len(draws)
        launches = [Launch(source, name, grid, 256, (rows, *more)) for name, *more in kernels]
        self._device.launch(launches, OVERLAP if len(draws) <= 4 else 0)

    def tokens(self, count: int) -> list[int]:
        return self._tokens[:count].tolist()

    def hashes(self, count: int) -> list[bytes]:
        joined, size = self._hashes[: count * STEP_HASH_BYTES].tobytes(), STEP_HASH_BYTES
        return [joined[at : at + size] for at in range(0, len(joined), size)]
