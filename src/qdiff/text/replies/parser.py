"""Splits a reply as it streams.

Every decision depends on the text alone, and waits until the text settles it. So a stream that is
cut at any place gives the same result as the whole.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qdiff.text.messages import checked_tools
from qdiff.text.replies.cursor import Cursor, Malformed, Unfinished
from qdiff.text.replies.formats import CallFormat, ReplyFormat
from qdiff.text.replies.syntax import NAME, Call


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

HARMONY_TURN = "<|start|>assistant"
_HEADER_STARTS = ("<|start|>", "<|channel|>", "to=")
_MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_CUT_HEADER = re.compile(r"(?>\s|<\|\w+\|>|assistant|analysis|commentary|final|json|to=[^\s<]*)*")


@dataclass(frozen=True)
class Reply:
    reasoning: str
    content: str
    tool_calls: tuple[ToolCall, ...]

    @classmethod
    def of(cls, events: Sequence[Event]) -> "Reply":
        return cls(
            "".join(event.text for event in events if isinstance(event, Reasoning)),
            "".join(event.text for event in events if isinstance(event, Content)),
            tuple(event for event in events if isinstance(event, ToolCall)),
        )


def parse_reply(
    form: ReplyFormat, prompt: str, tools: Sequence[Mapping[str, Any]] | None, text: str
) -> Reply:
    parser = ReplyParser(form, prompt, tools)
    return Reply.of(parser.push(text) + parser.finish())


class ReplyParser:
    """`prompt` tells whether the reply starts inside its reasoning. No tools means no calls.

    Spaces around reasoning and around calls are dropped. No other text is: a call that is broken
    or cut off is content.
    """

    def __init__(
        self, form: ReplyFormat, prompt: str, tools: Sequence[Mapping[str, Any]] | None = ()
    ) -> None:
        self._form = form
        self._tools = {tool.name: tool for tool in checked_tools(tools)}
        self._calls = form.calls if self._tools and form.calls and not form.calls.channels else None
        self._text = ""  # all that is not settled yet
        self._events: list[Event] = []
        self._ended = False
        self._spaces = {Reasoning: "", Content: ""}  # at the end of each so far, and held back
        self._started: set[type] = set()
        self._trims = False  # Spaces that start the content, or that end the reply, are dropped.
        self._opening, self._tried = "", 0  # of the call that is being read
        self._kind: type[Reasoning | Content] = Content  # of the Harmony message that is being read

        # Each state takes what it can of the text, and returns whether to go on at once.
        self._state: Callable[[], bool] = self._start
        if form.calls and form.calls.channels:
            self._state = self._header if prompt.endswith(HARMONY_TURN) else self._message
        elif form.reasoning and prompt.rstrip().endswith(form.reasoning.opens):
            self._state = self._reasoning
        elif form.reasoning:
            self._trims = prompt.rstrip().endswith(form.reasoning.closes)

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

    def _start(self) -> bool:
        if reasoning := self._form.reasoning:
            if self._may_start_with(reasoning.opens):
                return False
            if self._text.lstrip().startswith(reasoning.opens):
                self._text = self._text.lstrip().removeprefix(reasoning.opens)
                return self._go(self._reasoning)
        return self._go(self._answer)

    def _reasoning(self) -> bool:
        assert self._form.reasoning
        if closes := self._pass_on(Reasoning, [self._form.reasoning.closes]):
            self._text, self._trims = self._text.removeprefix(closes), True
        return bool(closes) and self._go(self._answer)

    def _answer(self) -> bool:
        """Where a call that has no marker would start."""
        if self._calls and "" in (self._calls.opens, *self._calls.also_opens):
            if not self._text.strip() and not self._ended:
                return False
            if self._text.lstrip().startswith(("{", "[")):
                return self._go(self._call)
        return self._go(self._content)

    def _content(self) -> bool:
        openings = (self._calls.opens, *self._calls.also_opens) if self._calls else ()
        self._opening, self._tried = self._pass_on(Content, filter(None, openings)), 0
        return bool(self._opening) and self._go(self._call)

    def _call(self) -> bool:
        """Tries the text at each closing marker, since a string may hold some, and at its end."""
        form = self._calls
        assert form
        found = self._text.find(form.closes, self._tried) if form.closes else -1
        if found < 0 and not self._ended:
            self._tried = max(self._tried, len(self._text) - len(form.closes))
            return False
        self._tried = len(self._text) if found < 0 else found + len(form.closes)
        marker = "" if self._opening == form.syntax.before else self._opening
        cursor = Cursor(self._text[: self._tried], len(marker))
        try:
            calls = [_tool_call(*call) for call in self._read_block(form, cursor)]
            if not calls or not (self._opening or all(call.name in self._tools for call in calls)):
                raise Malformed("no call")
        except Unfinished:
            if found >= 0:
                return True
            self._say(Content, self._take(len(self._text)))
        except (Malformed, RecursionError):
            self._say(Content, self._take(len(self._opening)))
        else:
            self._take(cursor.at)
            self._add_calls(calls)
        return self._go(self._content)

    def _read_block(self, form: CallFormat, cursor: Cursor) -> list[Call]:
        syntax = form.syntax

        def read() -> Call:
            return syntax.read(cursor, self._tools)

        if cursor.takes("["):
            calls = cursor.items(read, "]")
        else:
            calls = [read()]
            while syntax.before and any(map(cursor.sees, (syntax.before, ";"))):
                cursor.takes(";")  # Llama's habit
                calls.append(read())
        # A model may stop before the marker. That is no cut-off call if the call itself has an end.
        if not syntax.is_closed or (form.closes and cursor.sees(form.closes)):
            cursor.expect(form.closes)
        return calls

    def _header(self) -> bool:
        """A Harmony header names a channel, and a recipient if the message is a call."""
        if any(map(self._may_start_with, _HEADER_STARTS)):
            return False
        self._kind = Content
        if not self._text.lstrip().startswith(_HEADER_STARTS):
            return self._go(self._message)
        header, marker, _ = self._text.partition("<|message|>")
        if not marker:  # One that is cut off says nothing, unless the model has lost the format.
            if self._ended and not _CUT_HEADER.fullmatch(header):
                self._say(Content, self._take(len(header)))
            return False
        self._opening = self._take(len(header + marker))
        if "to=" in header:
            return self._go(self._addressed_message)
        self._kind = Reasoning if re.search(r"<\|channel\|>\s*analysis", header) else Content
        if self._kind in self._started:
            self._spaces[self._kind] = "\n\n"
        return self._go(self._message)

    def _message(self) -> bool:
        end = self._pass_on(self._kind, _MESSAGE_ENDS)
        self._take(len(end))
        return bool(end) and self._go(self._header)

    def _addressed_message(self) -> bool:
        at, end = _first(self._text, _MESSAGE_ENDS)
        if not end and not self._ended:
            return False
        cursor = Cursor(self._take(at))
        self._take(len(end))
        name = re.search(rf"to=functions\.({NAME})", self._opening)
        try:
            arguments = cursor.json()
            if not name or not self._tools or cursor.text[cursor.at :].strip():
                raise Malformed("no call")
            self._add_calls([_tool_call(name[1], arguments)])
        except (Malformed, RecursionError):
            self._say(Content, self._opening + cursor.text)
        return self._go(self._header)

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
        at, found = _first(self._text, markers)
        if not self._ended:  # Keep back what may be the start of a marker.
            starts = range(max(len(self._text) - max(map(len, markers), default=0), 0), at)
            for start in starts:
                if any(marker.startswith(self._text[start:]) for marker in markers):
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


def _first(text: str, markers: Iterable[str]) -> tuple[int, str]:
    found = [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]
    return min(found, default=(len(text), ""))


def _tool_call(name: str, arguments: Any) -> ToolCall:
    if not isinstance(arguments, dict):
        raise Malformed("the arguments are no object")
    call = ToolCall(name, json.dumps(arguments, ensure_ascii=False))
    if re.search("[\ud800-\udfff]", name + call.arguments):  # JSON can spell half a character.
        raise Malformed("not Unicode")
    return call
