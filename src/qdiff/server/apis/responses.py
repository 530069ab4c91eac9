"""OpenAI's /v1/responses, without state: the client sends the whole history each time."""

import itertools
from collections.abc import Iterator

from qdiff.runs.served.reading import Part
from qdiff.server import limits
from qdiff.server.answer import Answer, News
from qdiff.server.asking import read_max_tokens, read_schema
from qdiff.server.conversation import Conversation, read_tool_choice, tool_call
from qdiff.server.errors import Json, Refusal
from qdiff.server.fields import Fields
from qdiff.server.reply import Reply
from qdiff.server.service import Service
from qdiff.text.messages import effort_variables
from qdiff.text.replies import Reasoning, ToolCall

ITEMS = ("message", "function_call", "function_call_output", "reasoning")
TEXTS = ("input_text", "output_text", "reasoning_text", "text")
ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "tool_choice": "auto",
}
ECHOED |= {"parallel_tool_calls": True, "reasoning": None, "text": {"format": {"type": "text"}}}


def read_conversation(fields: Fields) -> Conversation:
    messages, tools = [], []
    if instructions := fields.get("instructions", str):
        messages.append({"role": "system", "content": instructions})
    if isinstance(text := fields.require("input", str, list), str):
        messages.append({"role": "user", "content": text})
    else:
        for item in fields.each("input"):
            _add(messages, item)
    for tool in fields.each("tools"):
        # Coding agents always offer tools that only OpenAI can run, and do without them.
        if tool.get("type", str, default="function") == "function":
            tools.append(tool.values)
        else:
            tool.ignore()
    return Conversation(
        messages,
        tools,
        *read_tool_choice(fields),
        fields.get("parallel_tool_calls", bool, default=True),
        read_schema(fields, fields.inner("text").inner("format")),
        effort_variables(fields.inner("reasoning").get("effort", str)),
    )


def _add(messages: list[Json], item: Fields) -> None:
    """An assistant's reasoning, text and calls are items of their own, and one turn of a chat."""
    kind = item.one_of("type", ITEMS, "message")
    if kind == "function_call_output":
        result = {
            "tool_call_id": item.require("call_id", str),
            "content": item.text("output", TEXTS),
        }
        return messages.append({"role": "tool", **result})
    if kind == "message":
        item.require("content", str, list)
        if (
            role := item.one_of("role", ("user", "assistant", "system", "developer"))
        ) != "assistant":
            return messages.append({"role": role, "content": item.text("content", TEXTS)})
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    turn = messages[-1]
    if kind == "function_call":
        call = tool_call(*(item.require(name, str) for name in ("call_id", "name", "arguments")))
        turn.setdefault("tool_calls", []).append(call)
    else:
        key = "content" if kind == "message" else "reasoning_content"
        turn[key] = turn.get(key, "") + item.text("content", TEXTS)


class Response(Reply):
    def __init__(self, service: Service, fields: Fields) -> None:
        names = "max_output_tokens", "max_tokens"
        max_tokens = read_max_tokens(fields, service.settings.max_tokens, *names)
        top = fields.number("top_logprobs", int, 0, limits.TOP_LOGPROBS)
        if "message.output_text.logprobs" in fields.get("include", list, default=[]):
            top = top or 0
        else:
            top = top or None
        fields.inner("stream_options")
        conversation = read_conversation(fields)
        super().__init__(service, fields, conversation.ask(service, fields, max_tokens, top=top))
        self._echoed = {name: fields.values.get(name) for name in ECHOED if name in fields}
        self._echoed = ECHOED | self._echoed | {"tools": conversation.tools}
        self._numbers = itertools.count()
        self._output: list[Json] = []
        self._open: type[Part] | None = None  # What the last item is of, while more may join it.
        self._logprobs: list[Json] = []  # Of tokens since the last text.

    def whole(self) -> Json:
        (answer,) = self.answers
        *_, last = self._events(answer, News(answer.parts, answer.scores))
        return last["response"]

    def events(self, answer: Answer, news: News) -> Iterator[Json]:
        if len(answer.generated) == 1:
            for kind in "created", "in_progress":
                yield self._event(kind, response=self._response("in_progress"))
        yield from self._events(answer, news)

    def failure(self, refusal: Refusal, path: str) -> Json:
        code = "invalid_prompt" if refusal.status < 500 else "server_error"
        error = {"error": {"code": code, "message": str(refusal)}}
        return self._event("failed", response=self._response("failed") | error)

    def _events(self, answer: Answer, news: News) -> Iterator[Json]:
        self._logprobs += self.logprobs(news.scores)
        for part in news.parts:
            if type(part) is not self._open:
                yield from self._close("completed")
            yield from self._call(answer, part) if isinstance(part, ToolCall) else self._text(part)
        if answer.is_done:
            for item in [item for item in self._output if item["type"] == "message"][-1:]:
                item["content"][0]["logprobs"] += self._logprobs
            status = "incomplete" if answer.finish_reason == "length" else "completed"
            yield from self._close(status)
            stamp = self.stamp()
            response = self._response(status) | self._usage(answer) | stamp
            yield self._event(status, response=response, **stamp)

    def _text(self, part: Part) -> Iterator[Json]:
        assert not isinstance(part, ToolCall)
        if self._open is None:
            self._open, content = type(part), dict[str, object](type="reasoning_text", text="")
            if isinstance(part, Reasoning):
                yield self._add("rs", type="reasoning", summary=[], content=[])
            else:
                yield self._add("msg", type="message", role="assistant", content=[])
                content |= {"type": "output_text", "annotations": [], "logprobs": []}
            self._output[-1]["content"].append(content)
            yield self._of_item("content_part.added", content_index=0, part=content)
        held, delta = self._output[-1]["content"][0], dict[str, object](delta=part.text)
        held["text"] += part.text
        if "logprobs" in held:
            held["logprobs"] += self._logprobs
            delta["logprobs"], self._logprobs = self._logprobs, []
        yield self._of_item(f"{held['type']}.delta", content_index=0, **delta)

    def _close(self, status: str) -> Iterator[Json]:
        if self._open:
            self._open, (content,) = None, self._output[-1]["content"]
            text = {name: content[name] for name in ("text", "logprobs") if name in content}
            yield self._of_item(f"{content['type']}.done", content_index=0, **text)
            yield self._of_item("content_part.done", content_index=0, part=content)
            yield self._done(status)

    def _call(self, answer: Answer, call: ToolCall) -> Iterator[Json]:
        number = sum(item["type"] == "function_call" for item in self._output)
        named = {"call_id": f"call_{answer.call_id(number)}", "name": call.name}
        yield self._add("fc", type="function_call", arguments="", **named)
        self._output[-1]["arguments"] = call.arguments
        yield self._of_item("function_call_arguments.delta", delta=call.arguments)
        yield self._of_item(
            "function_call_arguments.done", name=call.name, arguments=call.arguments
        )
        yield self._done("completed")

    def _add(self, prefix: str, **item: object) -> Json:
        index = len(self._output)
        self._output.append({"id": f"{prefix}_{self.id}{index}", "status": "in_progress", **item})
        return self._event("output_item.added", output_index=index, item=self._output[-1])

    def _done(self, status: str) -> Json:
        (item := self._output[-1])["status"] = status
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _of_item(self, kind: str, **rest: object) -> Json:
        index = len(self._output) - 1
        return self._event(kind, item_id=self._output[-1]["id"], output_index=index, **rest)

    def _event(self, kind: str, **rest: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **rest}

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.service.name,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": self._output,
            "temperature": self.ask.sampling.temperature,
            "top_p": self.ask.sampling.top_p,
            "store": False,
            **self._echoed,
        }

    def _usage(self, answer: Answer) -> Json:
        prompt, cached, generated = self.counts()
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": prompt + generated,
        }
        return {"usage": usage}
