"""The cosines and sines of rotary position embeddings, with the same bits on every machine.

`libm` differs between platforms, so frequencies come from `decimal`, which is correctly rounded,
and angles are whole numbers of 2^-64 turns, which wrap around exactly.
"""

from dataclasses import dataclass
from decimal import Context, Decimal, localcontext
from functools import cached_property, lru_cache
from math import factorial

import numpy as np

from qdiff.arrays import Array, Floats

TURN = Decimal("6.283185307179586476925286766559005768394")
PAGE = 128  # Positions computed at once.


@dataclass(frozen=True)
class Yarn:
    """YaRN: slow frequencies are stretched, fast ones are kept, and the rest blend."""

    original_context: int
    fast_turns: float = 32.0
    slow_turns: float = 1.0
    gain: float = 1.0  # On top of YaRN's own 1 + 0.1 ln(stretch).
    whole_pairs: bool = True  # Whether the blend starts and ends at a whole pair.


@dataclass(frozen=True)
class Temperature:
    """Queries grow by `1 + rise * ln(1 + position // period)`."""

    rise: float
    period: int


def yarn_gain(stretch: float, multiplier: float = 1.0) -> float:
    return 1 + 0.1 * multiplier * _ln(stretch) if stretch > 1 else 1.0


@lru_cache(maxsize=256)
def _ln(x: float) -> float:
    return float(Decimal(x).ln(Context(prec=40)))


@dataclass(frozen=True)
class Rotation:
    head_size: int  # Or the part of a head that is rotated.
    base: float
    stretch: float = 1.0  # Positions are divided by this.
    divisors: tuple[float, ...] | None = None  # Of each frequency: `rope_freqs.weight`.
    yarn: Yarn | None = None
    gain: float = 1.0  # Without YaRN, which has its own.
    temperature: Temperature | None = None
    # LongRoPE's other divisors, which engines take for short texts. Nothing here does.
    short_divisors: tuple[float, ...] | None = None

    def angles(self, start: int, count: int) -> Floats:
        """Float64 [count, head_size]: each pair's cosine, then each pair's sine."""
        first, skip = divmod(start, PAGE)
        pages = [_page(self, page) for page in range(first, (start + count - 1) // PAGE + 1)]
        return (pages[0] if len(pages) == 1 else np.vstack(pages))[skip : skip + count]

    @cached_property
    def _steps_and_gain(self) -> tuple[Array, float]:
        """Each pair's angle at position 1, and the length of the rotated unit vector."""
        with localcontext(Context(prec=40)):
            log_base, stretch = Decimal(self.base).ln(), Decimal(self.stretch)
            steps = []
            for pair, kept in enumerate(self._unstretched(log_base)):
                frequency = (-2 * pair * log_base / self.head_size).exp()
                frequency *= kept + (1 - kept) / stretch
                frequency /= Decimal(self.divisors[pair] if self.divisors else 1)
                steps.append(int(frequency / TURN * 2**64) % 2**64)
            gain = (1 + stretch.ln() / 10) * Decimal(self.yarn.gain) if self.yarn else self.gain
        return np.array(steps, np.uint64), float(gain)

    def _unstretched(self, log_base: Decimal) -> list[Decimal]:
        """The share of each pair's frequency that the stretch leaves alone."""
        pairs = range(self.head_size // 2)
        if not (yarn := self.yarn):
            return [Decimal(0) for _ in pairs]
        fast, slow = (
            self.head_size * (yarn.original_context / (Decimal(turns) * TURN)).ln() / (2 * log_base)
            for turns in (yarn.fast_turns, yarn.slow_turns)
        )
        if yarn.whole_pairs:
            fast, slow = Decimal(fast.__floor__()), Decimal(slow.__ceil__())
        low, high = max(fast, Decimal(0)), min(slow, Decimal(self.head_size - 1))
        ramp = ((pair - low) / max(high - low, Decimal("0.001")) for pair in pairs)
        return [1 - min(max(share, Decimal(0)), Decimal(1)) for share in ramp]


@lru_cache(maxsize=64)
def _page(rotation: Rotation, page: int) -> Floats:
    steps, gain = rotation._steps_and_gain
    phases = np.arange(page * PAGE, (page + 1) * PAGE, dtype=np.uint64)[:, None] * steps
    angles = phases.view(np.int64).astype(np.float64) * (float(TURN) / 2**64)  # In [-pi, pi].
    square = angles * angles
    cosines = sines = np.zeros_like(angles)
    for term in range(14, -1, -1):
        cosines = cosines * square + (-1) ** term / factorial(2 * term)
        sines = sines * square + (-1) ** term / factorial(2 * term + 1)
    table = np.hstack([cosines, sines * angles]) * gain
    if heat := rotation.temperature:
        positions = range(page * PAGE, (page + 1) * PAGE)
        table *= np.array([[1 + heat.rise * _ln(1 + at // heat.period)] for at in positions])
    return table
