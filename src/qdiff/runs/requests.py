"""The prompt of a request to a server, saved as it was sent."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from qdiff.errors import QdiffError
from qdiff.runs.replies import unfenced
from qdiff.text.messages import EXAMPLE, ChatRequest
from qdiff.text.prompt import read_text

# These change the prompt in ways that only the server knows.
UNKNOWABLE = ("images", "suffix", "template", "context", "previous_response_id", "prompt_embeds")
# These change which token is chosen, and no logit.
STEERING = (
    "response_format", "format", "grammar", "json_schema", "structured_outputs", "logit_bias",
    "ignore_eos", "min_tokens",
)  # fmt: skip
# Of OpenAI's Responses, and of Anthropic's Messages.
FOREIGN_ITEMS = (
    "function_call", "function_call_output", "reasoning",
    "tool_use", "tool_result", "thinking", "redacted_thinking",
)  # fmt: skip
OLLAMAS_OWN = ("raw", "system", "options", "keep_alive", "think")


@dataclass(frozen=True)
class SavedRequest:
    parts: Mapping[str, Any]  # Arguments of `build_prompt`.
    steering: tuple[str, ...] = ()  # Its fields that keep the server from choosing freely.
    samples: bool = False  # It asks for a temperature above 0.


def read_saved_request(
    path: str | os.PathLike[str],
    goes_on: bool,
    as_chat: Callable[[dict[str, Any]], dict[str, Any]],
) -> SavedRequest:
    """A chat or completion request, or only its messages. With `goes_on`, a turn follows them.

    `as_chat` rewrites a request whose tools or reasoning are in another API's shape.
    """
    try:
        request = json.loads(unfenced(read_text(path)))
    except (ValueError, RecursionError) as error:
        raise QdiffError(f"{path} is not JSON: {error}. Write it as {EXAMPLE}.") from None
    if not isinstance(request, dict):
        return SavedRequest({"messages": ChatRequest.of(request, str(path)).messages})
    turns = request.get("messages", request.get("input"))
    for holder in [request, *(turns if isinstance(turns, list) else ())]:
        if isinstance(holder, dict) and (name := next(filter(holder.get, UNKNOWABLE), None)):
            raise QdiffError(
                f"{path} has {name}, from which only the server can make the prompt. "
                "Give the very text that it read, with --raw."
            )
    steering = [name for name in STEERING if request.get(name) not in (None, False, {}, [], "")]
    if request.get("tool_choice") not in (None, "auto", "none"):
        steering.append("tool_choice")

    options = request["options"] if isinstance(request.get("options"), dict) else request
    samples = isinstance(heat := options.get("temperature"), int | float) and heat > 0
    if _is_foreign(request, turns):
        request = as_chat(request)
        turns = request["messages"]

    if turns is None and "prompt" in request:
        match request["prompt"]:
            case str(prompt) | [str(prompt)]:
                pass
            case _:
                raise QdiffError(f"the prompt in {path} is not one text. Give ids with --tokens.")
        # Ollama's /api/generate applies the template, and the other completion APIs do not.
        if request.get("raw") or not any(name in request for name in OLLAMAS_OWN):
            return SavedRequest({"text": prompt, "raw": True}, tuple(steering), samples)
        turns = prompt
    return SavedRequest(_chat_parts(request, turns, str(path), goes_on), tuple(steering), samples)


def _is_foreign(request: dict[str, Any], turns: Any) -> bool:
    def objects(value: Any) -> list[dict[str, Any]]:
        return [one for one in value if isinstance(one, dict)] if isinstance(value, list) else []

    blocks = [block for turn in objects(turns) for block in objects(turn.get("content"))]
    return (
        any(one.get("type") in FOREIGN_ITEMS for one in (*objects(turns), *blocks))
        or any("input_schema" in tool for tool in objects(request.get("tools")))
        or ("input" in request and isinstance(request.get("reasoning"), dict))
        or ("messages" in request and isinstance(request.get("thinking"), dict))
    )


def _chat_parts(request: dict[str, Any], turns: Any, name: str, goes_on: bool) -> dict[str, Any]:
    turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
    system = next(filter(None, map(request.get, ("system", "instructions", "system_prompt"))), None)
    if system and isinstance(turns, list):
        turns = [{"role": "system", "content": system}, *turns]
    chat = ChatRequest.of(request | {"messages": turns}, name)

    variables: dict[str, Any] = {
        key: request[key] for key in ("documents", "enable_thinking") if key in request
    }
    match request.get("think"):  # Ollama's.
        case bool(think):
            variables["enable_thinking"] = think
        case str(effort):
            variables["reasoning_effort"] = effort
    last = chat.messages[-1]
    # llama-server and Ollama go on with an assistant's last message. vLLM is told what to do.
    is_open = last["role"] == "assistant" and "tool_calls" not in last and not goes_on
    is_open = request.get(
        "continue_final_message", is_open and "add_generation_prompt" not in request
    )
    if request.get("add_generation_prompt") is False and not is_open:
        variables["add_generation_prompt"] = False
    # Content stays in its parts, since servers join them differently.
    messages = [
        turn | {"content": given["content"]} if isinstance(given.get("content"), list) else turn
        for turn, given in zip(map(dict, chat.messages), turns, strict=True)
    ]
    parts = {"messages": messages, "tools": chat.tools, "continue_final": bool(is_open)}
    if isinstance(template := request.get("chat_template"), str):
        parts["template"] = template
    return parts | {"variables": {**variables, **chat.variables}}
