"""Messages and tools in the shape of OpenAI's chat API, checked and given one spelling."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from qdiff.errors import QdiffError
from qdiff.text.chat import Message

Schema = Mapping[str, Any]

EXAMPLE = '[{"role": "user", "content": "Hello"}]'
_TOOL = '{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}'
_CALL = '{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}'


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Schema
    strict: bool = False

    @property
    def declaration(self) -> dict[str, Any]:
        """What a template gets. llama-server gives it these keys too, and in this order."""
        function = {"name": self.name, "description": self.description}
        return {"type": "function", "function": {**function, "parameters": self.parameters}}


@dataclass(frozen=True)
class ChatRequest:
    """The fields of a request to a chat API that shape its prompt."""

    messages: tuple[Message, ...]
    tools: tuple[Mapping[str, Any], ...] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)  # its `chat_template_kwargs`

    @classmethod
    def of(cls, value: Any, source: str = "the request") -> "ChatRequest":
        """From a request's JSON, or from a plain list of messages."""
        request = value if isinstance(value, Mapping) else {"messages": value}
        variables = request.get("chat_template_kwargs") or {}
        if not isinstance(variables, Mapping):
            raise QdiffError(
                f"chat_template_kwargs in {source} is no object. "
                'Write it as {"enable_thinking": false}.'
            )
        if isinstance(effort := request.get("reasoning_effort"), str):
            variables = {**effort_variables(effort), **variables}
        return cls(
            tuple(checked_messages(request.get("messages"), source)),
            tuple(tool.declaration for tool in checked_tools(request.get("tools"))),
            variables,
        )


def effort_variables(effort: str | None) -> dict[str, Any]:
    """Templates know an effort, or a switch."""
    if effort == "none":
        return {"enable_thinking": False}
    return {"reasoning_effort": effort} if effort else {}


def checked_tools(tools: Any) -> tuple[Tool, ...]:
    if tools is None:
        return ()
    if not isinstance(tools, list | tuple):
        raise QdiffError(f"tools is no list. Write it as [{_TOOL}].")
    checked: dict[str, Tool] = {}
    for number, tool in enumerate(tools, 1):
        function = _function(tool)
        parameters = function.get("parameters") or {"type": "object", "properties": {}}
        match function.get("name"), function.get("description") or "", parameters:
            case str(name), str(description), Mapping() if name and name not in checked:
                checked[name] = Tool(name, description, parameters, bool(function.get("strict")))
            case _:
                raise QdiffError(
                    f"tool {number} is not a function with a name of its own. Write it as {_TOOL}."
                )
    return tuple(checked.values())


def checked_messages(messages: Any, source: str = "the messages", joint: str = "") -> list[Message]:
    """The messages, each with one string as its content, and its calls' arguments as objects."""
    if not isinstance(messages, list | tuple) or not messages:
        raise QdiffError(f"found no list of messages in {source}. Write them as {EXAMPLE}.")
    return [_message(one, f"message {n} of {source}", joint) for n, one in enumerate(messages, 1)]


def _message(message: Any, place: str, joint: str) -> Message:
    given = message if isinstance(message, Mapping) else {}
    checked = {key: value for key, value in given.items() if value is not None}
    if calls := checked.get("tool_calls"):
        listed = calls if isinstance(calls, list | tuple) else [None]
        checked["tool_calls"] = [_call(call, place) for call in listed]
    else:
        checked.pop("tool_calls", None)  # Some templates ask only whether the key is there.
    match checked:
        case {"role": str(), "content": str()}:
            return checked
        case {"role": str(), "content": [*parts]} if all(map(_is_text_part, parts)):
            return checked | {"content": joint.join(part["text"] for part in parts)}
        case {"role": str(role)} if "content" not in checked and (calls or role == "assistant"):
            return checked | {"content": ""}
    raise QdiffError(f"{place} needs a role, and content that is text. Write it as in {EXAMPLE}.")


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _function(holder: Any) -> Mapping[str, Any]:
    """A tool's or a call's function. Some clients leave the wrapper out."""
    if not isinstance(holder, Mapping) or holder.get("type") not in (None, "function"):
        return {}
    function = holder.get("function", holder)
    return function if isinstance(function, Mapping) else {}


def _call(call: Any, place: str) -> dict[str, Any]:
    function = _function(call)
    name, arguments = function.get("name"), function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(name, str) or not isinstance(arguments, Mapping):
        raise QdiffError(
            f"a tool call in {place} needs a name, and arguments that are a JSON object. "
            f"Write it as {_CALL}."
        )
    identity = {} if call.get("id") is None else {"id": str(call["id"])}
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **identity}
