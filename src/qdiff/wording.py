"""Text and numbers as a terminal should show them. This module imports nothing heavy."""

import math
import re

# Control characters, and the marks that reorder or break what a terminal shows.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """`text` with all that could command a terminal spelled out. Newlines and tabs stay."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def quoted(text: str) -> str:
    """A token or a short text, with its spaces in view."""
    return f'"{one_line(text)}"'


def figure(value: float | None) -> str:
    """A difference, to five decimals while that shows a digit. Only a true zero is "0"."""
    if value is None:
        return "-"
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    return f"{value:.5f}" if 1e-5 <= abs(value) < 1e4 else f"{value:.1e}"


def size(count: int) -> str:
    for unit, scale, decimals in ("GB", 1e9, 2), ("MB", 1e6, 1), ("kB", 1e3, 1):
        if count >= scale:
            return f"{count / scale:.{decimals if count < 100 * scale else 0}f} {unit}"
    return f"{count} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: list[str] | tuple[str, ...]) -> str:
    """ "a", "a and b", or "a, b and c"."""
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))
