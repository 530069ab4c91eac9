"""Puts a conversation in the shape that one chat template expects.

Templates disagree on how to take tools, calls and reasoning, and most drop in silence what they do
not know. Small trial renders show what each one takes. What it has no place for is an error.
"""

import functools
import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from qdiff.errors import QdiffError
from qdiff.text import chat
from qdiff.text.chat import Message
from qdiff.text.messages import Tool
from qdiff.text.replies.formats import CallFormat, reply_format

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_QUESTION = {"role": "user", "content": "Why?"}
_TRIAL_TOOL = Tool(
    "trial",
    "trial_description",
    {"type": "object", "properties": {"key": {"type": "string", "description": "Any"}}},
).declaration
_remembered = functools.lru_cache(maxsize=16)


class _Style(NamedTuple):
    """How a template takes an assistant's calls."""

    arguments_as_text: bool
    no_content: str | None


def fitted(template: str, messages: Sequence[Message], tools: Sequence[Any]) -> list[Message]:
    """`messages` and `tools` are checked ones."""
    calls = reply_format(template).calls
    turns = [_with_reasoning(template, turn) for turn in _with_roles(template, messages)]
    if tools and calls and calls.tools_in_system:
        system = turns.pop(0) if turns[0]["role"] == "system" else {"role": "system", "content": ""}
        listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
        turns.insert(0, {**system, "tools": listed})
    elif tools and not _shows_tools(template):
        raise _no_place("tools")
    if any(turn["role"] == "tool" for turn in turns) and not _shows_results(template):
        raise _no_place("a tool's result")
    if any("tool_calls" in turn for turn in turns):
        turns = _with_calls(template, calls, _with_ids(turns, bool(calls and calls.short_ids)))
    return turns


def _no_place(what: str) -> QdiffError:
    return QdiffError(
        f"the chat template has no place for {what}. "
        "Leave that out, or give another template with --chat-template-file."
    )


def _with_roles(template: str, messages: Sequence[Message]) -> list[Message]:
    """Coding agents send `developer` turns, and system turns anywhere. Few templates take them."""
    role = "developer" if re.search("[\"']developer[\"']", template) else "system"
    turns = [{**turn, "role": role} if turn["role"] == "developer" else turn for turn in messages]
    systems = [turn["role"] in ("system", "developer") for turn in turns]
    if not any(systems[1:]) or _shows_late_system(template):
        return turns
    count = [*systems, False].index(False)
    first = {**turns[0], "content": "\n\n".join(turn["content"] for turn in turns[:count])}
    return [first] * (count > 0) + [
        {**turn, "role": "user"} if is_system else turn
        for turn, is_system in zip(turns[count:], systems[count:], strict=True)
    ]


def _with_reasoning(template: str, turn: Message) -> Message:
    thought = next((turn[key] for key in _REASONING_KEYS if turn.get(key)), None)
    if not isinstance(thought, str):
        return turn
    if "reasoning_content" in template:
        return {**turn, "reasoning_content": thought}
    if "block['thinking']" in template:  # Mistral's takes it as a part of the content.
        parts = [
            {"type": "thinking", "thinking": thought},
            {"type": "text", "text": turn["content"]},
        ]
        return {**turn, "content": parts}
    calls = reply_format(template).calls
    if calls and calls.channels and "tool_calls" in turn and turn["content"]:
        # Harmony's template has one place for both.
        return {**turn, "thinking": f"{thought}\n\n{turn['content']}", "content": ""}
    return {**turn, "thinking": thought}


def _with_ids(turns: Sequence[Message], short: bool) -> list[Message]:
    """Each result gets the name of its call, which OpenAI's API leaves out."""

    def own(identity: Any) -> Any:
        if not short or re.fullmatch("[0-9A-Za-z]{9}", str(identity)):
            return identity
        return hashlib.sha256(ascii(identity).encode()).hexdigest()[:9]

    names: dict[str, str] = {}
    result: list[Message] = []
    for turn in turns:
        if calls := turn.get("tool_calls"):
            names |= {str(call.get("id")): call["function"]["name"] for call in calls}
            if short:
                turn = {**turn, "tool_calls": [{**c, "id": own(c.get("id"))} for c in calls]}
        elif turn["role"] == "tool":
            identity = turn.get("tool_call_id")
            turn = {"name": names.get(str(identity)), **turn, "tool_call_id": own(identity)}
        result.append(turn)
    return result


def _with_calls(template: str, form: CallFormat | None, turns: list[Message]) -> list[Message]:
    if style := _style(template):
        several = any(len(turn.get("tool_calls", ())) > 1 for turn in turns)
        if several and not _shows_several_calls(template, style):
            turns = list(_one_call_a_turn(turns))
        return [_styled(turn, style) for turn in turns]
    # Granite 3 and LFM2 print only content, so the calls go there, as the model wrote them.
    result = []
    for turn in turns:
        if calls := turn.get("tool_calls"):
            written = form and form.write([call["function"] for call in calls])
            if not written:
                raise _no_place("a tool call")
            turn = {**turn, "content": turn["content"] + written, "tool_calls": None}
        result.append(turn)
    return result


def _one_call_a_turn(turns: Sequence[Message]) -> Iterator[Message]:
    """Calls that were made together, as calls in a row, each with its result after it."""
    waiting = list(turns)
    while waiting:
        turn = waiting.pop(0)
        if len(calls := turn.get("tool_calls", ())) < 2:
            yield turn
            continue
        results = list(itertools.takewhile(lambda after: after["role"] == "tool", waiting))
        del waiting[: len(results)]
        for call in calls:
            yield {**turn, "tool_calls": [call]}
            turn = {"role": turn["role"], "content": ""}
            ids = [result.get("tool_call_id") for result in results]
            if call.get("id") in ids:
                yield results.pop(ids.index(call.get("id")))
        yield from results


def _styled(turn: Message, style: _Style) -> Message:
    def as_text(call: Any) -> Any:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": text}}

    if not (calls := turn.get("tool_calls")):
        return turn
    calls = list(map(as_text, calls)) if style.arguments_as_text else calls
    return {**turn, "content": turn["content"] or style.no_content, "tool_calls": calls}


def _trial(template: str, *turns: Message) -> str:
    variables = {"bos_token": "", "eos_token": "", "tools": [_TRIAL_TOOL]}
    try:
        return chat.render(template, turns, variables)
    except chat.TemplateError:
        return ""


def _trial_of_calls(template: str, style: _Style, count: int = 1) -> str:
    calls, results = [], []
    for number in range(count):
        function = {"name": "trial", "arguments": {"key": f"trial_value_{number}"}}
        calls.append({"type": "function", "function": function, "id": f"{number:09}"})
        results.append({"name": "trial", "content": "trial_result", "tool_call_id": f"{number:09}"})
    turn = _styled({"role": "assistant", "content": "", "tool_calls": calls}, style)
    return _trial(template, _QUESTION, turn, *({"role": "tool", **one} for one in results))


@_remembered
def _shows_tools(template: str) -> bool:
    return "trial_description" in _trial(template, _QUESTION)


@_remembered
def _style(template: str) -> _Style | None:
    for as_text in False, True:
        texts = {s: _trial_of_calls(template, s) for s in (_Style(as_text, x) for x in ("", None))}
        # Python's spelling of an object shows that the template wanted text.
        shown = [s for s, text in texts.items() if "trial_value" in text and "{'key'" not in text]
        if shown:  # The wrong one of "" and null prints an empty turn, or the word None.
            return min(shown, key=lambda style: len(texts[style]))
    return None


@_remembered
def _shows_several_calls(template: str, style: _Style) -> bool:
    return "trial_value_1" in _trial_of_calls(template, style, count=2)


@_remembered
def _shows_results(template: str) -> bool:
    return "trial_result" in _trial_of_calls(template, _style(template) or _Style(False, ""))


@_remembered
def _shows_late_system(template: str) -> bool:
    first, late = ({"role": "system", "content": text} for text in ("trial_first", "trial_late"))
    answer = {"role": "assistant", "content": "So."}
    text = _trial(template, first, _QUESTION, answer, late, _QUESTION)
    return "trial_first" in text and "trial_late" in text
