"""From what a user wrote to the ids that a model reads."""

import datetime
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
from qdiff.text.tokenizer import Tokenizer

_EXAMPLE = '[{"role": "user", "content": "Hello"}]'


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
) -> Prompt:
    """`system`, then `messages`, then `text` as the user's turn, through the chat template.

    With `raw`, or if the model has no template, the prompt is `text` as it is. `bos` insists on
    BOS or on none, in place of the file's choice. `template` replaces the file's own, and
    `variables` are passed to it, as in `{"enable_thinking": False}`.
    """
    if not text and not messages:
        raise QdiffError("the prompt is empty. Give some text, or messages.")
    if raw and template is not None:
        raise QdiffError("a raw prompt takes no chat template. Leave out one of the two.")
    if template is None and not raw:
        template = file.text("tokenizer.chat_template", "")
    if template:
        turns = _conversation(system, messages, text)
        text = chat.render(template, turns, {**tokenizer.named_tokens, **(variables or {})}, date)
    elif messages or system is not None:
        reason = "a raw prompt has" if raw else f"{file.path} has no chat template, and so"
        raise QdiffError(f"{reason} no place for messages or a system prompt. Give one plain text.")
    assert text is not None

    ids = tokenizer.encode(text)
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


def _conversation(
    system: str | None, messages: Sequence[Message] | None, text: str | None
) -> list[Message]:
    turns = _checked(messages, "the messages") if messages else []
    if system is not None:
        if turns and turns[0]["role"] == "system":
            raise QdiffError("the messages have a system prompt already. Give only one.")
        turns.insert(0, {"role": "system", "content": system})
    if text:
        turns.append({"role": "user", "content": text})
    return turns


def _checked(messages: Any, source: str) -> list[Message]:
    """The messages, with content that came in parts joined into one string."""
    if not isinstance(messages, list | tuple) or not messages:
        raise QdiffError(f"found no list of messages in {source}. Write them as {_EXAMPLE}.")
    checked: list[Message] = []
    for number, message in enumerate(messages, 1):
        match message:
            case {"role": str(), "content": str()}:
                checked.append(message)
            case {"role": str(), "content": [*parts]} if all(map(_is_text_part, parts)):
                checked.append({**message, "content": "".join(part["text"] for part in parts)})
            case {"role": str(), "tool_calls": [_, *_]} if message.get("content") is None:
                checked.append(message)
            case _:
                raise QdiffError(
                    f"message {number} of {source} needs a role, and content that is text. "
                    f"Write it as in {_EXAMPLE}."
                )
    return checked


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def read_text(path: str | os.PathLike[str], *, whole: bool = False) -> str:
    """A file in UTF-8, UTF-16 or UTF-32, with no byte-order mark and every line end as LF.

    Unless it is wanted `whole`, one final line end is dropped, as llama.cpp's `-f` drops it.
    """
    try:
        data = Path(path).read_bytes()
        # The standard library's test for the three encodings. Nothing in it is about JSON.
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise QdiffError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise QdiffError(
            f"{path} is not {error.encoding.upper()} text at byte {error.start + 1:,}. "
            "Save it as UTF-8."
        ) from None
    text = io.StringIO(text, newline=None).read()
    return text if whole else text.removesuffix("\n")


def read_messages(path: str | os.PathLike[str]) -> list[Message]:
    """The messages in a JSON file: a list, or a request to a chat API that holds one."""
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise QdiffError(f"{path} is not JSON: {error}. Write it as {_EXAMPLE}.") from None
    return _checked(value.get("messages") if isinstance(value, dict) else value, str(path))
