"""Splits a reply into reasoning, content and tool calls, whole or as it streams."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qdiff.text.messages import checked_tools
from qdiff.text.replies.formats import ReplyFormat
from qdiff.text.replies.harmony import HarmonySplitter
from qdiff.text.replies.marked import MarkedSplitter
from qdiff.text.replies.splitter import Content, Event, Reasoning, ToolCall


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
        named = {tool.name: tool for tool in checked_tools(tools)}
        self._splitter = (
            HarmonySplitter(prompt, named)
            if form.calls and form.calls.channels
            else MarkedSplitter(form, prompt, named)
        )

    def push(self, text: str) -> list[Event]:
        """What this text settles. A call comes whole."""
        return self._splitter.push(text)

    def finish(self) -> list[Event]:
        return self._splitter.finish()
