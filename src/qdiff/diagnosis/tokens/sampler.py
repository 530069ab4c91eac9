"""Were the tokens chosen greedily from these logits, and if not, how."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qdiff.arrays import Array, Floats, Integers
from qdiff.diagnosis.statistics.effects import Baseline, EffectsCache
from qdiff.diagnosis.thresholds import SAMPLED_RANK

PENALTIES = (1.02, 1.05, 1.1, 1.15, 1.2, 1.3, 1.5, 2.0)
PENALTY_WINDOWS = (64, None)  # The tokens that llama.cpp and transformers look back on.
TEMPERATURES = tuple(np.round(np.arange(0.1, 1.55, 0.1), 1).tolist())


@dataclass(frozen=True, eq=False)
class Picks:
    """The tokens that came after some positions, and the logits that they were chosen from."""

    history: Sequence[int]  # Every token, the prompt's too.
    positions: Integers
    ids: Integers  # [rows, candidates]. The token that came is first.
    logits: Floats  # The same shape. A candidate that is not known has minus infinity.

    def deficits(self, logits: Floats | None = None) -> Floats:
        """How far each token is behind the best: 0 where it was the greedy choice."""
        logits = self.logits if logits is None else logits
        return logits.max(1) - logits[:, 0]

    def ranks(self) -> Integers:
        return (self.logits > self.logits[:, :1]).sum(1)

    def repeats(self, window: int | None) -> Array:
        starts = (0 if window is None else max(0, at + 1 - window) for at in self.positions)
        spans = zip(self.ids, starts, self.positions, strict=True)
        return np.array([np.isin(ids, self.history[start : at + 1]) for ids, start, at in spans])

    def penalty(self, slack: Floats | float) -> float | None:
        """The repeat penalty under which every token is within `slack` of the best."""
        fits = []
        for window in PENALTY_WINDOWS:
            repeats = self.repeats(window)
            for penalty in PENALTIES:
                lowered = np.minimum(self.logits / penalty, self.logits * penalty)
                deficits = self.deficits(np.where(repeats, lowered, self.logits))
                if (deficits <= slack).all():
                    fits.append((deficits.sum(), penalty))
        return min(fits)[1] if fits else None

    def temperature(self) -> float | None:
        """The likeliest temperature, if the tokens can be draws at any usual one."""
        if self.ranks().max() >= SAMPLED_RANK or not np.isfinite(self.logits[:, 0]).all():
            return None

        def likelihood(temperature: float) -> float:
            scaled = (self.logits - self.logits.max(1, keepdims=True)) / temperature
            return math.fsum(scaled[:, 0] - np.log(np.exp(scaled).sum(1)))

        best = max(TEMPERATURES, key=likelihood)
        return None if best == TEMPERATURES[-1] else best


def picks(history: Sequence[int], positions: Integers, logits: Floats) -> Picks:
    """From rows over the whole vocabulary. Each position must have a token after it."""
    count = min(SAMPLED_RANK, logits.shape[1] - 1)
    ids = []
    for row, at in zip(logits, positions, strict=True):
        best = np.argpartition(-row, count)[: count + 1]
        best = best[np.argsort(-row[best], kind="stable")]
        ids.append([history[at + 1], *best[best != history[at + 1]][:count]])
    chosen = np.array(ids, np.int64).reshape(len(logits), count + 1)
    return Picks(history, positions, chosen, np.take_along_axis(logits, chosen, 1))


def true_picks(
    cache: EffectsCache, prompt: Sequence[int], generated: Sequence[int]
) -> tuple[Baseline, Picks]:
    history = [*prompt, *generated]
    baseline = cache.baseline(history[:-1], np.arange(len(prompt) - 1, len(history) - 1))
    return baseline, picks(history, baseline.positions, baseline.logits)


def top_picks(
    history: Sequence[int], positions: Integers, ids: Integers, logprobs: Floats
) -> Picks:
    """From the best few of each row."""
    came = np.array(history)[positions + 1][:, None]
    logprobs = np.where(ids >= 0, logprobs, -np.inf)
    own = np.where(ids == came, logprobs, -np.inf).max(1, keepdims=True)
    # A token that is not among them is at best as likely as the last.
    last = np.where(np.isfinite(logprobs), logprobs, np.inf).min(1, keepdims=True)
    own = np.where(np.isfinite(own), own, np.nextafter(last, -np.inf))
    others = np.where(ids == came, -np.inf, logprobs)
    return Picks(history, positions, np.hstack([came, ids]), np.hstack([own, others]))
