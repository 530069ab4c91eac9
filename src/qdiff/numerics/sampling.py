"""Choosing the next token, with the same result on every machine."""

import hashlib
import math
import struct
from dataclasses import dataclass

import numpy as np

from qdiff.arrays import Floats
from qdiff.errors import QdiffError, require_count
from qdiff.numerics import exact


@dataclass(frozen=True)
class Sampling:
    """Greedy at temperature 0. Otherwise: temperature, then top-k, top-p and min-p, then a draw."""

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        require_count("top-k", self.top_k)
        require_count("the seed", self.seed, 0, 2**64 - 1)
        for holds, rule in (
            (0 <= self.temperature < math.inf, "the temperature must be 0 or more"),
            (0 < self.top_p <= 1, "top-p must be above 0 and at most 1"),
            (0 <= self.min_p <= 1, "min-p must be from 0 to 1"),
        ):
            if not holds:
                raise QdiffError(f"{rule}.")

    def choose(self, logits: Floats, position: int) -> int:
        """The token for `position`, from the float32 logits of the position before it."""
        best = int(logits.argmax())  # Ties go to the lowest id; a NaN wins.
        if not math.isfinite(logits[best]):
            raise QdiffError(
                f"the logits before position {position} are not finite. "
                "Run the model under reference to see whether the file is at fault."
            )
        if self.temperature == 0:
            return best

        steepness = np.float32(min(float(exact.LOG2_E) / float(self.temperature), 2.0**64))
        with np.errstate(over="ignore"):
            odds = exact.exp2(exact.flush((logits - logits[best]) * steepness))
        weights = np.rint(odds * np.float32(2**32)).astype(np.int64)

        ids = np.flatnonzero(weights)
        if 0 < self.top_k < len(ids):
            ids = ids[logits[ids] >= np.partition(logits[ids], -self.top_k)[-self.top_k]]
        if self.top_k or self.top_p < 1:
            ids = ids[np.argsort(-logits[ids], kind="stable")][: self.top_k or None]
            running = np.cumsum(weights[ids])
            ids = np.sort(
                ids[: np.searchsorted(running, math.ceil(int(running[-1]) * float(self.top_p))) + 1]
            )
        ids = ids[weights[ids] >= math.ceil(self.min_p * 2**32)]

        running = np.cumsum(weights[ids])
        digest = hashlib.sha256(struct.pack("<QQ", self.seed, position)).digest()
        draw = int.from_bytes(digest[:8], "little") * int(running[-1]) >> 64
        return int(ids[np.searchsorted(running, draw, side="right")])
