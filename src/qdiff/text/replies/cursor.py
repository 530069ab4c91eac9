"""Reads a model's text from left to right, and tells text that is wrong from text that is short."""

import json
import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_SPACES = re.compile(r"\s*")


class Malformed(ValueError):
    pass


class Unfinished(Malformed):
    """More text could mend it."""


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise Malformed(text)
    return number


# Not strict, since models put real line ends into strings.
JSON = json.JSONDecoder(parse_float=_finite, parse_constant=_finite, strict=False)


class Cursor:
    """Spaces before a literal, and those at the literal's own ends, are optional."""

    def __init__(self, text: str, at: int = 0) -> None:
        self.text, self.at = text, at

    def sees(self, literal: str) -> bool:
        return self.text.startswith(literal.strip(), self._past_spaces())

    def takes(self, literal: str) -> bool:
        if seen := self.sees(literal):
            self.at = self._past_spaces() + len(literal.strip())
        return seen

    def expect(self, literal: str) -> None:
        if literal and not self.takes(literal):
            raise Malformed(literal)

    def match(self, pattern: str) -> str:
        if not (found := re.compile(pattern, re.DOTALL).match(self.text, self._past_spaces())):
            raise Malformed(pattern)
        self.at = found.end()
        return found[0]

    def until(self, pattern: str) -> str:
        """All the text up to the pattern, which is passed over."""
        if not (found := re.compile(pattern).search(self.text, self.at)):
            raise Unfinished(pattern)
        text, self.at = self.text[self.at : found.start()], found.end()
        return text

    def json(self) -> Any:
        try:
            value, self.at = JSON.raw_decode(self.text, self._past_spaces())
        except ValueError as error:
            raise (Unfinished if "Unterminated" in str(error) else Malformed)(error) from None
        return value

    def skip_json(self) -> None:
        """Passes over an array or an object, if a valid one comes next."""
        try:
            if self.sees("[") or self.sees("{"):
                self.json()
        except Unfinished:
            raise
        except Malformed:
            pass

    def items(self, item: Callable[[], T], closes: str) -> list[T]:
        """A list with commas, up to and with its closing bracket."""
        found = []
        while not self.takes(closes):
            found.append(item())
            if not self.sees(closes):
                self.expect(",")
        return found

    def _past_spaces(self) -> int:
        spaces = _SPACES.match(self.text, self.at)
        return spaces.end() if spaces else self.at
