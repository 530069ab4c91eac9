"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterator, Sequence

from qdiff.numerics.scores import Score
from qdiff.runs.served.reading import Part, text_of
from qdiff.server import limits
from qdiff.server.answer import Answer, News
from qdiff.server.apis.choices import Choices
from qdiff.server.asking import read_max_tokens, read_schema
from qdiff.server.conversation import Conversation, read_tool_choice, tool_call
from qdiff.server.errors import Json
from qdiff.server.fields import Fields
from qdiff.server.service import Service
from qdiff.text.messages import effort_variables
from qdiff.text.replies import Content, Reasoning, ToolCall

ROLES = ("system", "developer", "user", "assistant", "tool")


def read_conversation(fields: Fields) -> Conversation:
    fields.require("messages", list)
    return Conversation(
        [_message(message) for message in fields.each("messages")],
        [
            tool.values
            for tool in fields.each("tools")
            if tool.one_of("type", ["function"], "function")
        ],
        *read_tool_choice(fields),
        fields.get("parallel_tool_calls", bool, default=True),
        read_schema(fields, fields.inner("response_format")),
        effort_variables(fields.get("reasoning_effort", str)),
    )


def _message(message: Fields) -> Json:
    if message.one_of("role", ROLES) != "assistant":
        message.require("content", str, list)
    return message.values | {"content": message.text("content")}


class ChatCompletion(Choices):
    id_prefix, objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, service: Service, fields: Fields) -> None:
        names = "max_completion_tokens", "max_tokens"
        max_tokens = read_max_tokens(fields, service.settings.max_tokens, *names)
        n = fields.number("n", int, 1, limits.N, 1)
        top = fields.number("top_logprobs", int, 0, limits.TOP_LOGPROBS, 0)
        if not fields.get("logprobs", bool):
            if top:
                raise fields.wrong("top_logprobs", 'needs "logprobs": true. Add that')
            top = None
        ask = read_conversation(fields).ask(service, fields, max_tokens, n=n, top=top)
        super().__init__(service, fields, ask)

    def choice(self, answer: Answer) -> Json:
        message = {"role": "assistant", "content": None if answer.calls else "", "refusal": None}
        message |= self._said(answer, answer.parts)
        return {"message": message, "logprobs": self._logprobs(answer.scores)}

    def deltas(self, answer: Answer, news: News) -> Iterator[Json]:
        if len(answer.generated) == 1:
            yield {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        if news.parts or news.scores:
            yield {"delta": self._said(answer, news.parts), "logprobs": self._logprobs(news.scores)}
        if answer.is_done:
            yield {"delta": {}, "logprobs": None}

    def _said(self, answer: Answer, parts: Sequence[Part]) -> Json:
        """`parts` are the answer's last."""
        said: Json = {
            "reasoning_content": text_of(parts, Reasoning),
            "content": text_of(parts, Content),
        }
        if calls := [part for part in parts if isinstance(part, ToolCall)]:
            said["tool_calls"] = [
                ({"index": number} if self.streams else {})
                | tool_call(f"call_{answer.call_id(number)}", call.name, call.arguments)
                for number, call in enumerate(calls, len(answer.calls) - len(calls))
            ]
        return {name: value for name, value in said.items() if value}

    def _logprobs(self, scores: Sequence[Score]) -> Json | None:
        return {"content": self.logprobs(scores), "refusal": None} if scores else None
