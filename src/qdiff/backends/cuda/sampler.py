"""Chooses tokens and hashes logits where they are computed, so that they need not leave the GPU."""

from collections.abc import Callable, Sequence
from struct import pack

import numpy as np

from qdiff.arrays import Array, Bytes
from qdiff.backends.cuda.compiler import Source
from qdiff.backends.cuda.device import Device, Launch
from qdiff.backends.cuda.weights import covering
from qdiff.backends.drawing import DRAW, packed, split_hashes
from qdiff.errors import QdiffError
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
        pinned = device.allocate_pinned(rows * (2 * DRAW.size + STEP_HASH_BYTES + 4))
        ends = np.cumsum([DRAW.size, DRAW.size, STEP_HASH_BYTES]) * rows
        *self._staged, self._hashes, tokens = np.split(pinned, ends)
        self._tokens = tokens.view(np.int32)

    def stage(self, draws: Sequence[Draw]) -> None:
        """Before the step is queued, so that nothing but kernels comes after it."""
        self._staged.reverse()  # The step before may not have read its own yet.
        staged = self._staged[0][: len(draws) * DRAW.size]
        staged.data[:] = packed(draws)
        self._device.upload(self._draws.address, staged)

    def queue(
        self, logits: int, draws: Sequence[Draw], hashed: bool, check: Callable[[], None]
    ) -> "CudaFlight":
        """The last one's flight must have landed. `check` raises the error of the step itself."""
        self._queue_draws(logits, draws)
        drawn = done = self._device.mark()
        if hashed:  # Last, since it then runs while the host starts the next step.
            source = Source.of("hash.cu", VOCABULARY=self.vocabulary)
            grid = covering(self.vocabulary, SUBTREE), len(draws)
            arguments = self._hashes.ctypes.data, logits, self._trees.address
            self._device.launch([Launch(source, "hash_rows", grid, 128, arguments)])
            done = self._device.mark()
        hashes = self._hashes[: len(draws) * STEP_HASH_BYTES] if hashed else None
        return CudaFlight(drawn, done, check, self._tokens[: len(draws)], hashes)

    def _queue_draws(self, logits: int, draws: Sequence[Draw]) -> None:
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


class CudaFlight:
    """It copies its results from the sampler's memory, once they are there."""

    def __init__(
        self,
        drawn: Callable[[], None],
        done: Callable[[], None],
        check: Callable[[], None],
        tokens: Array,
        hashes: Bytes | None,
    ) -> None:
        self._drawn, self._done, self._check = drawn, done, check
        self._token_memory, self._hash_memory = tokens, hashes
        self._tokens: list[int] | QdiffError | None = None
        self._hashes: list[bytes] | None = None

    def tokens(self) -> list[int]:
        if isinstance(tokens := self.land_tokens(), QdiffError):
            raise tokens
        return tokens

    def hashes(self) -> list[bytes] | None:
        if self._hash_memory is not None:
            self._done()
            self._hashes = split_hashes(self._hash_memory.tobytes())
            self._hash_memory = None
        return self._hashes

    def land_tokens(self) -> list[int] | QdiffError:
        """After this, the step has no more use for the plan's pinned memory."""
        if self._tokens is None:
            self._drawn()
            try:
                self._check()
                self._tokens = self._token_memory.tolist()
            except QdiffError as error:
                self._tokens = error
        return self._tokens
