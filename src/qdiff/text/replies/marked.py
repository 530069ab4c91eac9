"""Splits a reply whose reasoning and calls stand between markers."""

from qdiff.text.replies.cursor import Cursor, Malformed, Unfinished
from qdiff.text.replies.formats import CallFormat, ReplyFormat
from qdiff.text.replies.splitter import Content, Reasoning, Splitter, ToolCall, tool_call
from qdiff.text.replies.syntax import Call, Tools


class MarkedSplitter(Splitter):
    def __init__(self, form: ReplyFormat, prompt: str, tools: Tools) -> None:
        super().__init__(tools, self._start)
        self._marks, self._calls = form.reasoning, form.calls if tools else None
        self._opening, self._tried = "", 0  # of the call that is being read
        if self._marks and prompt.rstrip().endswith(self._marks.opens):
            self._state = self._reasoning
        elif self._marks:
            self._trims = prompt.rstrip().endswith(self._marks.closes)

    def _start(self) -> bool:
        if self._marks:
            if self._may_start_with(self._marks.opens):
                return False
            if self._text.lstrip().startswith(self._marks.opens):
                self._text = self._text.lstrip().removeprefix(self._marks.opens)
                return self._go(self._reasoning)
        return self._go(self._answer)

    def _reasoning(self) -> bool:
        assert self._marks
        openings = [self._calls.opens] if self._calls and self._calls.opens else []
        found = self._pass_on(Reasoning, [self._marks.closes, *openings])
        if found in openings:
            return self._go(self._call_in_reasoning)
        if found:
            self._text, self._trims = self._text.removeprefix(found), True
        return bool(found) and self._go(self._answer)

    def _call_in_reasoning(self) -> bool:
        """Qwen3.5 often calls without closing its reasoning. If that goes on, it was a draft."""
        assert self._marks
        if (end := self._text.find(self._marks.closes)) >= 0:
            self._say(Reasoning, self._take(end))
            return self._go(self._reasoning)
        if self._ended:
            text = self._take(len(self._text))
            rest = MarkedSplitter(ReplyFormat(self._calls, None), "", self._tools)
            events = rest.push(text) + rest.finish()
            words = [event.text for event in events if isinstance(event, Content)]
            calls = [event for event in events[len(words) :] if isinstance(event, ToolCall)]
            are_last = len(words) + len(calls) == len(events)
            self._say(Reasoning, "".join(words) if are_last else text)
            self._add_calls(calls if are_last else ())
        return False

    def _answer(self) -> bool:
        """Where a call that has no marker would start."""
        if self._calls and "" in (self._calls.opens, *self._calls.also_opens):
            if not self._text.strip() and not self._ended:
                return False
            if self._text.lstrip().startswith(("{", "[")):
                return self._go(self._call)
        return self._go(self._content)

    def _content(self) -> bool:
        openings = [self._calls.opens, *self._calls.also_opens] if self._calls else []
        marks = self._marks
        strays = [marks.opens, *marks.strays] if marks and marks.strays else []
        found = self._pass_on(Content, filter(None, openings + strays))
        if marks and found in strays:
            self._take(len(found))
            return self._go(self._reasoning if found == marks.opens else self._content)
        self._opening, self._tried = found, 0
        return bool(found) and self._go(self._call)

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
            calls = [tool_call(*call) for call in self._read_block(form, cursor)]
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
