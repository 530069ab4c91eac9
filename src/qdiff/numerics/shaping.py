"""What changes the logits before the draw, in float32 and in this order: bias, penalties, mask."""

from collections.abc import Iterable, Sequence

import numpy as np

from qdiff.arrays import Array, Floats
from qdiff.errors import QdiffError
from qdiff.numerics.exact import f32, flush
from qdiff.numerics.sampling import Sampling


class Shaper:
    """Shapes the rows of one sequence. `banned` are the tokens that the file itself forbids."""

    def __init__(
        self, sampling: Sampling, vocabulary: int, prompt_length: int, banned: Iterable[int] = ()
    ) -> None:
        self._sampling, self._prompt_length = sampling, prompt_length
        bias = dict(sampling.logit_bias)
        if bias and max(bias) >= vocabulary:
            raise QdiffError(
                f"the logit bias has the token {max(bias)}. Use ids from 0 to {vocabulary - 1}."
            )
        bias |= {token: False for token in banned if token < vocabulary}
        self._biased = np.array(list(bias), np.int64)
        self._gains = flush(np.array([-np.inf if x is False else x for x in bias.values()], f32))
        self._repeats = sampling.repeat_penalty != 1 and sampling.repeat_last_n != 0
        self._counts = bool(sampling.presence_penalty or sampling.frequency_penalty)
        self.is_idle = not (bias or self._repeats or self._counts)

    def shape(self, logits: Floats, tokens: Sequence[int], allowed: Array | None = None) -> Floats:
        """The logits that follow `tokens`. `allowed` is a grammar's mask."""
        if self.is_idle and allowed is None:
            return logits
        sampling, x = self._sampling, logits.copy()
        x[self._biased] = flush(x[self._biased] + self._gains)
        if self._repeats:
            recent = tokens if sampling.repeat_last_n < 0 else tokens[-sampling.repeat_last_n :]
            ids, penalty = np.unique(recent), f32(sampling.repeat_penalty)
            x[ids] = flush(np.where(x[ids] > 0, x[ids] / penalty, x[ids] * penalty))
        if self._counts and (generated := tokens[self._prompt_length :]):
            ids, counts = np.unique(generated, return_counts=True)
            each, once = flush(
                np.array([sampling.frequency_penalty, sampling.presence_penalty], f32)
            )
            x[ids] = flush(x[ids] - (counts.astype(f32) * each + once))
        if allowed is not None:
            x[~allowed] = -np.inf
        return x
