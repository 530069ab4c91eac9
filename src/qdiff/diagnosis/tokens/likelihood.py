"""How likely a text is: as a sample, or as the greedy choices of an engine with some noise."""

import math
from dataclasses import dataclass

import numpy as np

from qdiff.arrays import Floats, Integers
from qdiff.diagnosis.thresholds import IMPLAUSIBLE, LEAST_TEMPERATURE

TEMPERATURES = (0.2, 0.4, LEAST_TEMPERATURE, 0.8, 1.0, 1.2)
LOGISTIC = 1.7  # A normal margin of deviation 1 is positive about as often as at this coldness.


def log_odds(logits: Floats, temperature: Floats | float) -> Floats:
    scaled = (logits - logits.max(-1, keepdims=True)) / temperature
    return scaled - np.log(np.exp(scaled).sum(-1, keepdims=True))


def as_greedy(logits: Floats, noise: Floats) -> float:
    """The log-likelihood that each row's first candidate comes out best, under this noise."""
    return float(log_odds(logits, noise[:, None] / LOGISTIC + 1e-12)[:, 0].sum())


@dataclass(frozen=True)
class AsSample:
    temperature: float  # The likeliest.
    likelihood: float  # Its logarithm, at the likeliest of the usual temperatures.
    plausible: bool

    @classmethod
    def of(cls, logits: Floats, tokens: Integers) -> "AsSample":
        """From rows over the whole vocabulary, since many samplers cut off no tail."""

        def each(temperature: float) -> Floats:
            rows = zip(logits, tokens, strict=True)
            return np.array([log_odds(row, temperature)[token] for row, token in rows], np.float64)

        found = {temperature: each(temperature) for temperature in TEMPERATURES}
        best = max(found, key=lambda temperature: found[temperature].sum())
        # Broken text has a stretch that is far likelier if half of its tokens are nearly noise.
        gains = np.logaddexp(found[1.0], each(2.5)) - math.log(2) - found[1.0]
        totals = np.cumsum([0, *gains])
        oddest = (totals - np.minimum.accumulate(totals)).max()
        likelihood = found[max(best, LEAST_TEMPERATURE)].sum()
        return cls(best, float(likelihood), bool(oddest < math.log(len(tokens) / IMPLAUSIBLE)))


def leaning(logits: Floats, change: Floats, temperature: float) -> float:
    """By how many standard deviations `change` favours the first candidates, if they were drawn."""
    odds = np.exp(log_odds(logits, temperature))
    centred = change - (odds * change).sum(1, keepdims=True)
    return float(centred[:, 0].sum() / (np.sqrt((odds * centred**2).sum()) or 1.0))
