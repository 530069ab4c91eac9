"""Guesses that a text goes on as it did the last time that it ended in the same tokens."""

from bisect import bisect_right

# A match is graded by the longest of these that it reaches. Beside each is the chance that the
# next token repeats too, until the text itself has shown better.
LENGTHS = (2, 4, 8, 16)
FIRST_CHANCES = (0.3, 0.55, 0.75, 0.9)
LEARNING_RATES = (0.1, 0.15, 0.15, 0.05)  # A long copy outlives one edit.
WINDOW = 1 << 15  # The tokens that are searched, so that a step's cost does not grow for ever.
CHARACTER = 0xFFFFF  # A token is searched for as one character.


class Repeats:
    """Of one sequence. It learns from every token, whether its guess was tried or not."""

    def __init__(self) -> None:
        self._text = ""
        self._source = 0  # The place of the token that is guessed next, or 0 for none.
        self._matched = 0  # How many tokens before that place are also the text's last.
        self._chances = list(FIRST_CHANCES)

    def follow(self, tokens: list[int]) -> float:
        """Read the tokens that are new, and return the chance that the first guess is right."""
        new = tokens[len(self._text) :]
        for token in new if self._source else ():
            grade, repeats = _grade(self._matched), tokens[self._source] == token
            self._chances[grade] += (repeats - self._chances[grade]) * LEARNING_RATES[grade]
            if not repeats:
                self._source = self._matched = 0
                break
            self._source, self._matched = self._source + 1, self._matched + 1
        text = self._text = self._text + "".join([chr(token & CHARACTER) for token in new])
        for length in LENGTHS:
            if length > self._matched:
                if (found := text.rfind(text[-length:], -WINDOW, -1)) < 0:
                    break
                self._source, self._matched = found + length, length
        return self._chances[_grade(self._matched)] if self._source else 0

    def chances(self, count: int) -> list[float]:
        """For each guess, that it and all before it are right."""
        chances, chance = [], 1.0
        for matched in range(self._matched, self._matched + count):
            chances.append(chance := chance * self._chances[_grade(matched)])
        return chances

    def guesses(self, tokens: list[int], count: int) -> list[int]:
        """A copy that reaches the text's end goes on by copying itself."""
        period = tokens[self._source : self._source + count]
        return (period * count)[:count]


def _grade(matched: int) -> int:
    return bisect_right(LENGTHS, matched) - 1
