"""Chooses the tokens of one sequence: shapes each row of logits, then draws from it."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from qdiff.arrays import Array, Floats
from qdiff.backends.drawing import NO_TOKEN, draw_shaped
from qdiff.errors import QdiffError
from qdiff.numerics.sampling import Sampling
from qdiff.numerics.shaping import Shaper
from qdiff.text.tokenizer import Tokenizer
from qdiff.wording import one_line

# Left to itself, llguidance allows only the usual tokens for text that the grammar forces. Without
# that, a mask follows from the grammar's language alone.
NO_FORCING = '%llguidance {"no_forcing": true}\n'

_vocabularies: WeakKeyDictionary[Tokenizer, Any] = WeakKeyDictionary()


class NoChoice(QdiffError):
    """The sampling is at fault, and not the model."""


class Chooser:
    """A `Job`'s `choose`. Call it for each generated token, in order."""

    def __init__(
        self, sampling: Sampling, tokenizer: Tokenizer, vocabulary: int, prompt_length: int
    ) -> None:
        self._sampling = sampling
        self._shaper = Shaper(sampling, vocabulary, prompt_length, tokenizer.suppressed_ids)
        self._grammar = None
        if sampling.grammar:
            self._grammar = _Grammar(sampling.grammar, tokenizer, vocabulary, prompt_length)

    @property
    def only_draws(self) -> bool:
        """Whether it is the same as `Sampling.choose`."""
        return self._grammar is None and self._shaper.is_idle

    def __call__(self, logits: Floats, tokens: Sequence[int]) -> int:
        allowed = self._grammar.allowed(tokens) if self._grammar else None
        shaped = self._shaper.shape(logits, tokens, allowed)
        if shaped is not logits and shaped.max() == -np.inf:
            raise NoChoice(
                f"the logit bias and the grammar leave no token for position {len(tokens)}. "
                "Ban fewer tokens."
            )
        token = draw_shaped(shaped, self._sampling.draw(len(tokens)))
        return self._sampling.choose(shaped, len(tokens)) if token == NO_TOKEN else token


class _Grammar:
    def __init__(self, lark: str, tokenizer: Tokenizer, vocabulary: int, start: int) -> None:
        try:
            from llguidance import LLMatcher, LLParserLimits
        except ImportError:
            raise QdiffError(
                'a grammar needs llguidance. Run: pip install "gguf-qdiff[server]"'
            ) from None
        from qdiff.text.replies import grammar_tokenizer

        if tokenizer not in _vocabularies:
            _vocabularies[tokenizer] = grammar_tokenizer(tokenizer, vocabulary)
        # Each sequence has a matcher of its own. Copies share their work, and so whether one
        # reached a limit would depend on the others.
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(
            _vocabularies[tokenizer], NO_FORCING + lark, log_level=0, limits=limits
        )
        self._size, self._read, self._stop_ids = vocabulary, start, tokenizer.stop_ids
        self._check()

    def allowed(self, tokens: Sequence[int]) -> Array:
        """Whether each token may come next. Those that end the text may once it is complete."""
        self._matcher.consume_tokens([t for t in tokens[self._read :] if t not in self._stop_ids])
        self._read = len(tokens)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=self._size, bitorder="little").view(bool)
        allowed[[t for t in self._stop_ids if t < self._size]] = self._matcher.is_accepting()
        return allowed

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = one_line(self._matcher.get_error().partition("\n")[0])
            raise NoChoice(f"the schema or grammar cannot be followed: {reason:.300}. Simplify it.")
