"""From what a user wrote to the ids that a model reads."""

import datetime
import functools
import io
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.text import chat
from qdiff.text.chat import Message
from qdiff.text.fitting import fitted
from qdiff.text.masking import masked_render
from qdiff.text.messages import EXAMPLE, ChatRequest, checked_messages, checked_tools
from qdiff.text.replies.formats import reply_format
from qdiff.text.tokenizer import Tokenizer

_TEMPLATE_KEY = "tokenizer.chat_template"
_GO_ON_HERE = "QDIFF_GOES_ON_HERE"


@dataclass(frozen=True)
class Prompt:
    text: str  # all that the model reads, BOS included
    ids: tuple[int, ...]
    templated: bool = False


def build_prompt(
    file: ModelFile,
    tokenizer: Tokenizer,
    *,
    text: str | None = None,
    messages: Sequence[Message] | None = None,
    system: str | None = None,
    raw: bool = False,
    bos: bool | None = None,
    date: datetime.date | None = None,
    template: str | None = None,
    variables: Mapping[str, Any] | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    parse_special: bool = True,
    continue_final: bool = False,
) -> Prompt:
    """`system`, then `messages`, then `text` as the user's turn, through the chat template.

    With `raw`, or if the model has no template, the prompt is `text` as it is. `bos` insists on
    BOS or on none, in place of the file's choice. `template` replaces the file's own, and
    `variables` are passed to it, as in `{"enable_thinking": False}`. Messages and `tools` are
    those of OpenAI's chat API. Without `parse_special`, the text of a control token in a user's or
    a tool's message stays text. `continue_final` leaves the last message, an assistant's, open.
    """
    if not text and not messages:
        raise QdiffError("the prompt is empty. Give some text, or messages.")
    if raw and template is not None:
        raise QdiffError("a raw prompt takes no chat template. Leave out one of the two.")
    declared = [tool.declaration for tool in checked_tools(tools)]
    if template is None and not raw:
        template = chat_template(file, tools=bool(declared))
    if template:
        turns = _conversation(system, messages, text)
        given = {**tokenizer.named_tokens, **(variables or {})}
        render = functools.partial(_render, template, given, date, continue_final)
        try:
            text = render(turns, declared)
            controls = () if parse_special else tokenizer.controls_in(text)
            markers, masked = reply_format(template).markers, text
            if controls:
                masked = masked_render(text, controls, markers, render, turns, declared)
        except RecursionError:
            raise QdiffError("a message or a tool is nested too deeply. Flatten it.") from None
        ids = tokenizer.encode_masked(text, masked)
    elif messages or system is not None or declared:
        reason = "a raw prompt has" if raw else f"{file.path} has no chat template, and so"
        raise QdiffError(
            f"{reason} no place for messages, tools or a system prompt. "
            f"Give one plain text{'' if raw else ', or a template with --chat-template-file'}."
        )
    else:
        assert text is not None
        ids = tokenizer.encode(text, special=parse_special)

    if tokenizer.bos is not None:
        marker = tokenizer.named_tokens["bos_token"]
        written = next((at for at, token in enumerate(ids) if token != tokenizer.bos), len(ids))
        # SmolLM calls `<|im_start|>` its BOS, but its template prints it as the start of a turn.
        is_markup = template and not tokenizer.adds_bos and "bos_token" not in template
        if bos is False:
            wanted = 1 if written and (is_markup or not template) else 0
        else:
            wanted = 1 if written or bos or tokenizer.adds_bos else 0
        ids = [tokenizer.bos] * wanted + ids[written:]
        text = marker * wanted + text.removeprefix(marker * written)
    elif bos:
        raise QdiffError(f"{file.path} has no BOS token. Do not ask for one.")
    if not ids:
        raise QdiffError("the prompt comes to no tokens. Give some text.")
    return Prompt(text, tuple(ids), templated=bool(template))


def chat_template(file: ModelFile, tools: bool = False) -> str:
    """The file's own template, or "". A file may have a second one, for requests with tools."""
    names = [".tool_use"] * tools + ["", ".default"]
    return next(filter(None, (file.text(_TEMPLATE_KEY + name, "") for name in names)), "")


def _render(
    template: str,
    variables: Mapping[str, Any],
    date: datetime.date | None,
    continue_final: bool,
    turns: Sequence[Message],
    tools: Sequence[Any],
) -> str:
    variables = {**variables, "tools": tools} if tools else variables
    if not continue_final:
        return chat.render(template, fitted(template, turns, tools), variables, date)
    *earlier, last = turns
    if last["role"] == "assistant" and "tool_calls" not in last:
        turns = fitted(
            template, [*earlier, {**last, "content": last["content"] + _GO_ON_HERE}], tools
        )
        text = chat.render(template, turns, {**variables, "add_generation_prompt": False}, date)
        if _GO_ON_HERE in text:
            return text.rpartition(_GO_ON_HERE)[0]
    raise QdiffError("the last message cannot be continued. End with an assistant's plain text.")


def _conversation(
    system: str | None, messages: Sequence[Message] | None, text: str | None
) -> list[Message]:
    turns = checked_messages(messages) if messages else []
    if system is not None:
        if turns and turns[0]["role"] == "system":
            raise QdiffError("the messages have a system prompt already. Give only one.")
        turns.insert(0, {"role": "system", "content": system})
    if text:
        turns.append({"role": "user", "content": text})
    return turns


def read_text(path: str | os.PathLike[str], *, whole: bool = False, errors: str = "strict") -> str:
    """A file in UTF-8, UTF-16 or UTF-32, with no byte-order mark and every line end as LF.

    Unless it is wanted `whole`, one final line end is dropped, as llama.cpp's `-f` drops it.
    """
    try:
        data = Path(path).read_bytes()
        # The standard library's test for the three encodings. Nothing in it is about JSON.
        text = data.decode(json.detect_encoding(data), errors)
    except OSError as error:
        raise QdiffError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise QdiffError(
            f"{path} is not {error.encoding.upper()} text at byte {error.start + 1:,}. "
            "Save it as UTF-8."
        ) from None
    text = io.StringIO(text, newline=None).read()
    return text if whole else text.removesuffix("\n")


def read_request(path: str | os.PathLike[str]) -> ChatRequest:
    """A JSON file that holds a request to a chat API, or only its list of messages."""
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise QdiffError(f"{path} is not JSON: {error}. Write it as {EXAMPLE}.") from None
    return ChatRequest.of(value, str(path))


def read_messages(path: str | os.PathLike[str]) -> list[Message]:
    return list(read_request(path).messages)
