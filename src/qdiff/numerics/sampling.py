"""Choosing the next token, with the same result on every machine."""

import hashlib
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from qdiff.arrays import Floats
from qdiff.errors import NotFinite, QdiffError, require_count
from qdiff.numerics import exact

DRAW = ("temperature", "top_k", "top_p", "min_p", "seed")  # The other fields shape the logits.
# Within these, shaping makes no infinity and no subnormal number, and a banned token no NaN.
MOST_PENALTY, MOST_BIAS, MOST_SHAPED_TEMPERATURE = 100, 10**9, 10**9


class Draw(NamedTuple):
    """All that choosing one token depends on, beside the logits. Kernels take it as it is."""

    steepness: float = -1  # A float32: the octaves of odds in one logit. Negative is greedy.
    top_k: int = 0
    top_p: float = 1
    least: float = 0  # Of the weights that min-p keeps. A float32, as each weight is.
    random: int = 0  # 64 bits.


@dataclass(frozen=True)
class Sampling:
    """Greedy at temperature 0. Otherwise: temperature, then top-k, top-p and min-p, then a draw.

    Before that, the bias, the penalties and the grammar shape the logits: see `shaping.py`.
    """

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0

    repeat_penalty: float = 1.0  # As llama.cpp's: on the last tokens, the prompt's included.
    repeat_last_n: int = 64  # -1 is all of them.
    presence_penalty: float = 0.0  # These two as OpenAI's: on the generated tokens.
    frequency_penalty: float = 0.0
    # Pairs of a token and what its logit gains, or a mapping. A gain of False bans the token.
    logit_bias: tuple[tuple[int, float | bool], ...] = ()
    grammar: str = ""  # In llguidance's dialect of Lark.

    def __post_init__(self) -> None:
        given: Any = self.logit_bias
        pairs = tuple(map(tuple, given.items() if isinstance(given, Mapping) else given))
        object.__setattr__(self, "logit_bias", pairs)
        require_count("top-k", self.top_k)
        require_count("the seed", self.seed, 0, 2**64 - 1)
        require_count("repeat-last-n", self.repeat_last_n, -1)
        for token, _ in pairs:
            require_count("a token of the logit bias", token)
        for holds, rule in (
            (0 <= self.temperature < math.inf, "the temperature must be 0 or more"),
            (0 < self.top_p <= 1, "top-p must be above 0 and at most 1"),
            (0 <= self.min_p <= 1, "min-p must be from 0 to 1"),
            (
                1 / MOST_PENALTY <= self.repeat_penalty <= MOST_PENALTY,
                f"the repeat penalty must be from {1 / MOST_PENALTY} to {MOST_PENALTY}",
            ),
            (
                all(
                    abs(p) <= MOST_PENALTY for p in (self.presence_penalty, self.frequency_penalty)
                ),
                f"the presence and frequency penalties must be within ±{MOST_PENALTY}",
            ),
            (
                all(gain is not True and abs(gain) <= MOST_BIAS for _, gain in pairs),
                f"a logit bias must be within ±{MOST_BIAS:,}, or false to ban its token",
            ),
            (len(dict(pairs)) == len(pairs), "each token must be in the logit bias only once"),
            (isinstance(self.grammar, str), "the grammar must be text"),
            (
                self.temperature <= MOST_SHAPED_TEMPERATURE or not (pairs or self.grammar),
                f"beside a bias or a grammar, the temperature must be {MOST_SHAPED_TEMPERATURE:,} "
                "or less",
            ),
        ):
            if not holds:
                raise QdiffError(f"{rule}.")

    def as_json(self) -> dict[str, Any]:
        """Its arguments, without those that shape nothing, which the first release lacks."""
        return {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if field.name in DRAW or getattr(self, field.name) != field.default
        }

    def draw(self, position: int) -> Draw:
        if self.temperature == 0:
            return Draw()
        digest = hashlib.sha256(struct.pack("<QQ", self.seed, position)).digest()
        return Draw(*self._filters, int.from_bytes(digest[:8], "little"))

    @cached_property
    def _filters(self) -> tuple[float, int, float, float]:
        steepness = np.float32(min(float(exact.LOG2_E) / float(self.temperature), 2.0**64))
        least = math.ceil(self.min_p * 2**32)
        least += -least % 2 ** max(0, least.bit_length() - 24)
        return float(steepness), min(self.top_k, 2**32 - 1), float(self.top_p), least

    def choose(self, logits: Floats, position: int) -> int:
        """The token for `position`, from the shaped float32 logits of the position before it."""
        best = int(logits.argmax())  # Ties go to the lowest id; a NaN wins.
        if not math.isfinite(logits[best]):
            raise NotFinite(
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
