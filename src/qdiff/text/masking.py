"""Tells a template's own control tokens from their text in a user's or a tool's message.

Jinja does not say where a character of its output came from. So the conversation is rendered again,
with the brackets of such messages masked. A control token in both renders is the template's.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from qdiff.errors import QdiffError
from qdiff.text.chat import Message

_MASK = "~"  # It has no case and is no space, and neither JSON nor Python escapes it.
_BRACKETS = "<>[]"
_TRUSTED_ROLES = ("system", "developer")


def masked_render(
    text: str,
    controls: Collection[str],
    markers: Collection[str],
    render: Callable[[Sequence[Message], Sequence[Any]], str],
    messages: Sequence[Message],
    tools: Sequence[Any],
) -> str:
    """`text`, which is `render(messages, tools)`, with only the template's `controls` whole.

    An assistant may have quoted a user or a tool, so it keeps only those in its replies' `markers`.
    """
    spoilt = {control: _spoil(control) for control in controls if control.strip().strip(_MASK)}
    brackets = {ord(sign): _MASK for sign in _BRACKETS if any(sign in one for one in spoilt)}
    foreign = [control for control in spoilt if not any(control in one for one in markers)]

    def tokens_only(piece: str, among: Collection[str] = spoilt) -> str:
        for control in among:
            while control in piece:  # Two may overlap.
                piece = piece.replace(control, spoilt[control])
        return piece

    def every_bracket(piece: str) -> str:
        return tokens_only(piece.translate(brackets))

    def masked_turn(turn: Message, mask: Callable[[str], str]) -> Message:
        if turn["role"] != "assistant":
            return turn if turn["role"] in _TRUSTED_ROLES else _masked(turn, mask)
        own = _masked(turn, lambda piece: tokens_only(piece, foreign))
        return {key: _masked(v, mask) if key == "tool_calls" else v for key, v in own.items()}

    # A template that deletes words, as Nemotron's does, could join a token from two harmless parts:
    # hence every bracket. One that looks for a tag, as Qwen's does, then takes another course.
    for mask in every_bracket, tokens_only:
        turns, declared = [masked_turn(turn, mask) for turn in messages], _masked(tools, mask)
        if turns == list(messages) and declared == list(tools):
            return text
        if _differs_only_by_masks(masked := render(turns, declared), text):
            return masked
    raise QdiffError(
        "the chat template acts on the text of a control token in a message. "
        "Take that text out, or let it be a token with --parse-special."
    )


def _spoil(control: str) -> str:
    sign = next((sign for sign in _BRACKETS if sign in control), control.strip().strip(_MASK)[0])
    return control.replace(sign, _MASK, 1)


def _masked(value: Any, mask: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return mask(value)
    if isinstance(value, Mapping):
        return {_masked(key, mask): _masked(item, mask) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(item, mask) for item in value]
    return value


def _differs_only_by_masks(masked: str, text: str) -> bool:
    a, b = (np.frombuffer(t.encode("utf-32-le", "surrogatepass"), "<u4") for t in (masked, text))
    return len(a) == len(b) and bool(np.all((a == b) | (a == ord(_MASK))))
