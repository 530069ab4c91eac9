"""Anthropic's /v1/messages, and its count of tokens."""

import itertools
import json
from collections.abc import Iterator

from qdiff.runs.served.reading import Part
from qdiff.server.answer import Answer, News
from qdiff.server.asking import read_max_tokens, read_schema
from qdiff.server.conversation import Conversation, tool_call
from qdiff.server.errors import Json
from qdiff.server.fields import Fields
from qdiff.server.reply import Reply
from qdiff.server.service import Service
from qdiff.text.messages import effort_variables
from qdiff.text.replies import Content, Reasoning, ToolCall

BLOCKS = {
    "user": ("text", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
    "system": ("text",),
}
CHOICES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}
KEYS: dict[type[Part], str] = {Reasoning: "thinking", Content: "text"}


def count_tokens(service: Service, fields: Fields) -> Json:
    return {"input_tokens": len(read_conversation(fields).prompt(service, fields).ids)}


def read_conversation(fields: Fields) -> Conversation:
    fields.require("messages", list)
    messages = [turn for message in fields.each("messages") for turn in _turns(message)]
    if messages and (system := fields.text("system")):
        messages.insert(0, {"role": "system", "content": system})
    tools = []
    for tool in fields.each("tools"):
        if tool.get("type", str, default="custom") == "custom":
            function = tool.values | {"parameters": tool.require("input_schema", dict)}
            tools.append({"type": "function", "function": function})
        else:  # One that only Anthropic can run.
            tool.ignore()
    choice, output = fields.inner("tool_choice"), fields.inner("output_config")
    kind = choice.one_of("type", [*CHOICES], "auto")
    variables = effort_variables(output.get("effort", str))
    if thinking := fields.inner("thinking").get("type", str):
        variables["enable_thinking"] = thinking != "disabled"
    form = output.inner("format") if "format" in output else fields.inner("output_format")
    return Conversation(
        messages,
        tools,
        CHOICES[kind],
        choice.require("name", str) if kind == "tool" else None,
        not choice.get("disable_parallel_tool_use", bool),
        read_schema(fields, form),
        variables,
    )


def _turns(message: Fields) -> Iterator[Json]:
    """Each result of a tool is a turn of its own, before the user's words."""
    role = message.one_of("role", [*BLOCKS])
    content = message.require("content", str, list)
    turn: Json = {"role": role, "content": content if isinstance(content, str) else ""}
    has_results = False
    for block in [] if isinstance(content, str) else message.each("content"):
        match block.one_of("type", BLOCKS[role]):
            case "text":
                turn["content"] += block.require("text", str)
            case "thinking":
                thought = block.require("thinking", str)
                turn["reasoning_content"] = turn.get("reasoning_content", "") + thought
            case "tool_use":
                identity, name = block.require("id", str), block.require("name", str)
                call = tool_call(identity, name, block.require("input", dict))
                turn.setdefault("tool_calls", []).append(call)
            case "tool_result":
                identity, has_results = block.require("tool_use_id", str), True
                if block.get("is_error", bool):  # No template has a place for it.
                    block.ignore("is_error")
                yield {"role": "tool", "tool_call_id": identity, "content": block.text("content")}
    if turn["content"] or not has_results:
        yield turn


class Message(Reply):
    def __init__(self, service: Service, fields: Fields) -> None:
        fields.require("max_tokens", int)
        self._max_tokens = read_max_tokens(fields, None, "max_tokens")
        fields.first_of("system")
        ask = read_conversation(fields).ask(service, fields, self._max_tokens)
        super().__init__(service, fields, ask)
        self._index, self._calls = -1, itertools.count()
        self._open: type[Part] | None = None

    def whole(self) -> Json:
        (answer,), blocks = self.answers, list[Json]()
        for part in answer.parts:
            if isinstance(part, ToolCall):
                blocks.append(self._block(answer, part) | {"input": json.loads(part.arguments)})
                continue
            if not blocks or blocks[-1]["type"] != KEYS[type(part)]:
                blocks.append(self._block(answer, part))
            blocks[-1][KEYS[type(part)]] += part.text
        return self._message() | {"content": blocks} | self._end(answer) | self.stamp()

    def events(self, answer: Answer, news: News) -> Iterator[Json]:
        if len(answer.generated) == 1:
            yield {"type": "message_start", "message": self._message()}
        for part in news.parts:
            if type(part) is not self._open or isinstance(part, ToolCall):
                yield from self._close()
                self._index, self._open = self._index + 1, type(part)
                yield self._event("start", content_block=self._block(answer, part))
            if isinstance(part, ToolCall):
                delta = {"type": "input_json_delta", "partial_json": part.arguments}
            else:
                delta = {"type": f"{KEYS[type(part)]}_delta", KEYS[type(part)]: part.text}
            yield self._event("delta", delta=delta)
        if answer.is_done:
            yield from self._close()
            yield {"type": "message_delta", "delta": self._end(answer), "usage": self._usage()}
            yield {"type": "message_stop"} | self.stamp()

    def _block(self, answer: Answer, part: Part) -> Json:
        """As it starts, empty."""
        if isinstance(part, ToolCall):
            identity = f"toolu_{answer.call_id(next(self._calls))}"
            return {"type": "tool_use", "id": identity, "name": part.name, "input": {}}
        key = KEYS[type(part)]
        return {"type": key, key: ""} | ({"signature": ""} if key == "thinking" else {})

    def _close(self) -> Iterator[Json]:
        if self._open:
            yield self._event("stop")

    def _event(self, kind: str, **rest: Json) -> Json:
        return {"type": f"content_block_{kind}", "index": self._index, **rest}

    def _message(self) -> Json:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.service.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _end(self, answer: Answer) -> Json:
        reason = "stop_sequence" if answer.reader.stop else "end_turn"
        if answer.finish_reason == "tool_calls":
            reason = "tool_use"
        elif answer.finish_reason == "length":
            is_all = len(answer.generated) == self._max_tokens
            reason = "max_tokens" if is_all else "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": answer.reader.stop}

    def _usage(self) -> Json:
        prompt, cached, generated = self.counts()
        inputs = {"input_tokens": prompt - cached, "cache_read_input_tokens": cached}
        return inputs | {"cache_creation_input_tokens": 0, "output_tokens": generated}
