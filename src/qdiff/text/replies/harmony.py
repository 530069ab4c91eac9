"""Splits a reply of gpt-oss, which is a series of messages with headers."""

import re

from qdiff.text.replies.cursor import Cursor, Malformed
from qdiff.text.replies.splitter import Content, Reasoning, Splitter, first_marker, tool_call
from qdiff.text.replies.syntax import NAME, Tools

HARMONY_TURN = "<|start|>assistant"
_HEADER_STARTS = ("<|start|>", "<|channel|>", "to=")
_MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_CUT_HEADER = re.compile(r"(?>\s|<\|\w+\|>|assistant|analysis|commentary|final|json|to=[^\s<]*)*")


class HarmonySplitter(Splitter):
    def __init__(self, prompt: str, tools: Tools) -> None:
        super().__init__(tools, self._header if prompt.endswith(HARMONY_TURN) else self._message)
        self._opening = ""  # the header of the message that is being read
        self._kind: type[Reasoning | Content] = Content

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
        if re.search(r"to=(?!assistant\b)", header):
            return self._go(self._addressed_message)
        channel = header.rpartition("<|channel|>")[2]  # The model may start a header over.
        self._kind = Reasoning if channel.lstrip().startswith("analysis") else Content
        if self._kind in self._started:
            self._spaces[self._kind] = "\n\n"
        return self._go(self._message)

    def _message(self) -> bool:
        end = self._pass_on(self._kind, _MESSAGE_ENDS)
        self._take(len(end))
        return bool(end) and self._go(self._header)

    def _addressed_message(self) -> bool:
        at, end = first_marker(self._text, _MESSAGE_ENDS)
        if not end and not self._ended:
            return False
        cursor = Cursor(self._take(at))
        self._take(len(end))
        name = re.search(rf"to=functions\.({NAME})", self._opening)
        try:
            arguments = cursor.json()
            if not name or not self._tools or cursor.text[cursor.at :].strip():
                raise Malformed("no call")
            self._add_calls([tool_call(name[1], arguments)])
        except (Malformed, RecursionError):
            self._say(Content, self._opening + cursor.text)
        return self._go(self._header)
