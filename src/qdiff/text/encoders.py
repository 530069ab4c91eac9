"""Byte-level BPE and SentencePiece: the same greedy merging, ranked in two ways.

The `tokenizers` package is not used. It needs a list of merges, which a SentencePiece GGUF lacks
and which cannot express its ties, and building its tables would delay a short prompt's first token.
"""

import heapq
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

from qdiff.errors import QdiffError
from qdiff.text.pretokenizers import Pretokenizer

SPACE = "▁"  # as SentencePiece spells it
_MAX_KNOWN_WORDS, _MAX_KNOWN_LENGTH = 1 << 16, 32

# GPT-2 spells each byte as a visible character: itself if it is one, or else one from U+0100 on.
_HIDDEN = [*range(33), *range(127, 161), 173]
_SPELLING = {byte: 256 + index for index, byte in enumerate(_HIDDEN)}


class _Latin1(dict[int, str]):
    """From a character to its bytes, written as Latin-1. One that spells no byte is its UTF-8."""

    def __missing__(self, character: int) -> str:
        return chr(character).encode().decode("latin-1")


_BYTES = _Latin1({_SPELLING.get(byte, byte): chr(byte) for byte in range(256)})


def spelled_bytes(token: str) -> bytes:
    """The bytes that a byte-level token stands for."""
    return token.translate(_BYTES).encode("latin-1")


def _merge(word: str, rank: Callable[[str, str], float | None]) -> list[str]:
    """Join neighbours, lowest rank first and then leftmost, until no pair has a rank."""
    parts = list(word)  # Each is kept at the index of its first character; the rest are "".
    previous = list(range(-1, len(word)))
    queue: list[tuple[float, int, int]] = []

    def offer(left: int) -> None:
        right = left + len(parts[left])
        if right < len(word) and (order := rank(parts[left], parts[right])) is not None:
            heapq.heappush(queue, (order, left, right + len(parts[right])))

    for left in range(len(word) - 1):
        offer(left)
    while queue:
        _, left, end = heapq.heappop(queue)
        right = left + len(parts[left])
        if not left < right < end or right + len(parts[right]) != end:
            continue  # One of the two has merged since.
        parts[left], parts[right], previous[end] = word[left:end], "", left
        if left:
            offer(previous[left])
        offer(left)
    return [part for part in parts if part]


class _Words:
    """Encodes each word once, and remembers the short ones: a chat's next turn repeats them all."""

    def __init__(self, ids: dict[str, int]) -> None:
        self._ids = ids
        self._known: dict[str, list[int]] = {}

    def _word(self, word: str) -> list[int]:
        raise NotImplementedError

    def _each(self, words: Sequence[str]) -> Iterable[int]:
        if len(self._known) > _MAX_KNOWN_WORDS:
            self._known = {}
        known = self._known
        found = {word: known.get(word) or self._word(word) for word in dict.fromkeys(words)}
        known.update((word, ids) for word, ids in found.items() if len(word) <= _MAX_KNOWN_LENGTH)
        return chain.from_iterable(map(found.__getitem__, words))

    def _or_bytes(self, parts: Iterable[str]) -> list[int]:
        found = []
        for part in parts:
            names = [part] if part in self._ids else [f"<0x{byte:02X}>" for byte in part.encode()]
            if not all(name in self._ids for name in names):
                raise QdiffError(f"the vocabulary cannot spell {part!r}. Take it out of the text.")
            found += [self._ids[name] for name in names]
        return found


def _ranked(merges: Sequence[str]) -> Callable[[str, str], float | None]:
    # Backwards, so that the first of two equal merges counts.
    ranks = dict(zip(merges[::-1], range(len(merges), 0, -1), strict=True))
    return lambda left, right: ranks.get(f"{left} {right}")


def _before_spaces(tokens: Iterable[str]) -> str:
    """A pattern for the places where a text can be cut into words with no id changed.

    No merge can cross from a character to a space unless some token has the two in it.
    """
    joined = {
        token[index - 1]
        for token in tokens
        if token.rfind(SPACE) > 0
        for index in range(1, len(token))
        if token[index] == SPACE
    }
    return f"(?<![{re.escape(''.join(joined | {SPACE}))}])(?={SPACE})"


class ByteLevel(_Words):
    def __init__(self, ids: dict[str, int], merges: Sequence[str], rule: Pretokenizer) -> None:
        super().__init__(ids)
        self._rule, self._rank = rule, _ranked(merges)

    def under(self, rule: Pretokenizer) -> "ByteLevel":
        other = ByteLevel(self._ids, (), rule)
        other._rank = self._rank
        return other

    def encode(self, text: str) -> Iterable[int]:
        return self._each(self._rule.split(text))

    def _word(self, word: str) -> list[int]:
        ids = self._ids
        spelled = word.encode().decode("latin-1").translate(_SPELLING)
        if self._rule.whole_words and spelled in ids:
            return [ids[spelled]]
        found = []
        for part in _merge(spelled, self._rank):
            # SmolLM has no token for some control bytes. llama.cpp and transformers drop them too.
            found += [ids[part]] if part in ids else [ids[byte] for byte in part if byte in ids]
        return found


class SentencePiece(_Words):
    def __init__(self, ids: dict[str, int], scores: Sequence[float]) -> None:
        super().__init__(ids)
        self._scores = scores
        self._cut = re.compile(_before_spaces(ids)).split

    def encode(self, text: str) -> Iterable[int]:
        return self._each(self._cut(text.replace(" ", SPACE)))

    def _rank(self, left: str, right: str) -> float | None:
        token = self._ids.get(left + right)
        return None if token is None else -self._scores[token]

    def _word(self, word: str) -> list[int]:
        return self._or_bytes(_merge(word, self._rank))


class GemmaPieces(_Words):
    """Gemma 4's: SentencePiece's tokens, but ranked by a list of merges, and line by line."""

    def __init__(self, ids: dict[str, int], merges: Sequence[str]) -> None:
        super().__init__(ids)
        self._rank = _ranked(merges)
        self._cut = re.compile(rf"(\n+)|{_before_spaces(ids)}").split

    def encode(self, text: str) -> Iterable[int]:
        return self._each([word for word in self._cut(text.replace(" ", SPACE)) if word])

    def _word(self, word: str) -> list[int]:
        whole = word[0] == "\n" and word in self._ids
        return self._or_bytes([word] if whole else _merge(word, self._rank))
