"""Llama 3's rotation scaling, which a GGUF stores as the tensor `rope_freqs.weight`."""

import math
from dataclasses import dataclass
from decimal import Context, Decimal

import numpy as np

from qdiff.arrays import Floats


@dataclass(frozen=True)
class Llama3Scaling:
    """Slows a pair by `factor` if it made few turns over the context that training saw."""

    factor: float
    original_context: int
    few_turns: float = 1.0
    many_turns: float = 4.0

    def divisors(self, base: float, head_size: int) -> Floats:
        """What each pair's frequency is divided by."""
        # Decimal's power is the same everywhere. libm's is not.
        power = Context(prec=30).power
        exponents = (Decimal(-pair / head_size) for pair in range(0, head_size, 2))
        frequencies = np.array([float(power(Decimal(base), exponent)) for exponent in exponents])
        turns = frequencies * self.original_context / math.tau
        kept = np.clip((turns - self.few_turns) / (self.many_turns - self.few_turns), 0, 1)
        return (1 / (kept + (1 - kept) / self.factor)).astype(np.float32)
