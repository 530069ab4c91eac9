"""What the parsers of all formats share: the text that is not settled yet, and the events.

Every decision depends on the text alone, and waits until the text settles it. So a stream that is
cut at any place gives the same result as the whole.
"""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from qdiff.text.replies.cursor import Malformed
from qdiff.text.replies.syntax import Tools


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object


Event = Reasoning | Content | ToolCall


class Splitter:
    """Each state takes what it can of the text, and returns whether to go on at once."""

    def __init__(self, tools: Tools, state: Callable[[], bool]) -> None:
        self._tools, self._state = tools, state
        self._text = ""  # all that is not settled yet
        self._events: list[Event] = []
        self._ended = False
        self._spaces = {Reasoning: "", Content: ""}  # at the end of each so far, and held back
        self._started: set[type] = set()
        self._trims = False  # Spaces that start the content, or that end the reply, are dropped.

    def push(self, text: str) -> list[Event]:
        self._text += text
        while self._state():
            pass
        events, self._events = self._events, []
        return events

    def finish(self) -> list[Event]:
        self._ended = True
        events = self.push("")
        spaces, self._spaces[Content] = self._spaces[Content], ""
        return events + [Content(spaces)] * bool(spaces and not self._trims)

    def _go(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken

    def _may_start_with(self, marker: str) -> bool:
        """Whether the text is too short to tell."""
        text = self._text.lstrip()
        return not self._ended and len(text) < len(marker) and marker.startswith(text)

    def _pass_on(self, kind: type[Reasoning | Content], markers: Iterable[str]) -> str:
        """Says the text before the first marker, and returns that marker if there is one yet."""
        markers = tuple(markers)
        at, found = first_marker(self._text, markers)
        if not self._ended:  # Keep back what may be the start of a marker.
            longest = max(map(len, markers), default=0)
            for start in range(max(len(self._text) - longest, 0), at + 1):
                rest = self._text[start:]
                if any(marker.startswith(rest) and marker != rest for marker in markers):
                    at, found = start, ""
                    break
        self._say(kind, self._take(at))
        return found

    def _say(self, kind: type[Reasoning | Content], text: str) -> None:
        if kind not in self._started and (kind is Reasoning or self._trims):
            text = text.lstrip()
        text = self._spaces[kind] + text
        said = text.rstrip() if kind is Reasoning or self._tools else text
        self._spaces[kind] = text[len(said) :]
        if said:
            self._started.add(kind)
            self._trims = self._trims and kind is Reasoning
            self._events.append(kind(said))

    def _add_calls(self, calls: Iterable[ToolCall]) -> None:
        self._events += calls
        self._spaces[Content], self._trims = "", True


def first_marker(text: str, markers: Iterable[str]) -> tuple[int, str]:
    found = [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]
    return min(found, key=lambda one: (one[0], -len(one[1])), default=(len(text), ""))


def tool_call(name: str, arguments: Any) -> ToolCall:
    if not isinstance(arguments, dict):
        raise Malformed("the arguments are no object")
    call = ToolCall(name, json.dumps(arguments, ensure_ascii=False))
    if re.search("[\ud800-\udfff]", name + call.arguments):  # JSON can spell half a character.
        raise Malformed("not Unicode")
    return call
