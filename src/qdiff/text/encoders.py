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

# GPT-2 spells each byte as a visible character: itself if it is one, or else one from U+0100 on.
_HIDDEN = [*range(33), *range(127, 161), 173]
_SPELLING = {byte: 256 + index for index, byte in enumerate(_HIDDEN)}
_BYTES = {chr(_SPELLING.get(byte, byte)): bytes([byte]) for byte in range(256)}


def spelled_bytes(token: str) -> bytes:
    """The bytes that a byte-level token stands for."""
    return b"".join(_BYTES.get(character) or character.encode() for character in token)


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


def _each_word(words: Sequence[str], encode: Callable[[str], list[int]]) -> Iterable[int]:
    known = {word: encode(word) for word in dict.fromkeys(words)}
    return chain.from_iterable(map(known.__getitem__, words))


class ByteLevel:
    def __init__(self, ids: dict[str, int], merges: Sequence[str], rule: Pretokenizer) -> None:
        self._ids, self._rule = ids, rule
        # Backwards, so that the first of two equal merges counts.
        self._ranks = dict(zip(merges[::-1], range(len(merges), 0, -1), strict=True))

    def encode(self, text: str) -> Iterable[int]:
        return _each_word(self._rule.split(text), self._word)

    def _word(self, word: str) -> list[int]:
        ids, ranks = self._ids, self._ranks
        spelled = word.encode().decode("latin-1").translate(_SPELLING)
        if self._rule.whole_words and spelled in ids:
            return [ids[spelled]]
        found = []
        for part in _merge(spelled, lambda left, right: ranks.get(f"{left} {right}")):
            # SmolLM has no token for some control bytes. llama.cpp and transformers drop them too.
            found += [ids[part]] if part in ids else [ids[byte] for byte in part if byte in ids]
        return found


class SentencePiece:
    def __init__(self, ids: dict[str, int], scores: Sequence[float], prefix: bool) -> None:
        self._ids, self._scores, self._prefix = ids, scores, prefix
        # No merge can cross from a character to a space unless some token has the two in it.
        # Cutting everywhere else changes no id, and lets a word that comes again be looked up.
        joined = {
            token[index - 1]
            for token in ids
            if token.rfind(SPACE) > 0
            for index in range(1, len(token))
            if token[index] == SPACE
        }
        self._cut = re.compile(f"(?<![{re.escape(''.join(joined | {SPACE}))}])(?={SPACE})").split

    def encode(self, text: str) -> Iterable[int]:
        return _each_word(self._cut((" " * self._prefix + text).replace(" ", SPACE)), self._word)

    def _rank(self, left: str, right: str) -> float | None:
        token = self._ids.get(left + right)
        return None if token is None else -self._scores[token]

    def _word(self, word: str) -> list[int]:
        found = []
        for part in _merge(word, self._rank):
            names = [part] if part in self._ids else [f"<0x{byte:02X}>" for byte in part.encode()]
            if not all(name in self._ids for name in names):
                raise QdiffError(f"the vocabulary cannot spell {part!r}. Take it out of the text.")
            found += [self._ids[name] for name in names]
        return found
