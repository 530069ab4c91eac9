"""From generated tokens to what a response shows. The server and `verify` both read them so."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qdiff.files.model_file import ModelFile
from qdiff.text.prompt import chat_template
from qdiff.text.replies import Content, Reasoning, ReplyFormat, ReplyParser, ToolCall, reply_format
from qdiff.text.tokenizer import Tokenizer

Part = Reasoning | Content | ToolCall


@dataclass(frozen=True)
class Reading:
    """All that a request says about that. A receipt holds it."""

    stop: Sequence[str] = ()
    ignore_eos: bool = False
    echo: bool = False  # Whether the text starts with the prompt.
    chat: bool = False  # Whether reasoning and tool calls are set apart.
    template: str | None = None  # One that replaced the file's own.
    tools: Sequence[Mapping[str, Any]] = ()  # Those that the prompt shows.
    most_calls: int | None = None  # With 0 nothing is a call. With 1 the first ends the answer.

    def form(self, file: ModelFile) -> ReplyFormat:
        return reply_format(self.template or chat_template(file, tools=bool(self.tools)))


class Reader:
    """Reads one choice. Once it has `ended`, it takes no more tokens."""

    def __init__(
        self, reading: Reading, file: ModelFile, tokenizer: Tokenizer, prompt_text: str
    ) -> None:
        self.ended = False
        self.stop: str | None = None  # The stop string that ended it, if one did.
        self._reading, self._held, self._tokens = reading, "", len(tokenizer)
        self._stop_ids = () if reading.ignore_eos else tokenizer.stop_ids
        self._parser, self._stream = None, tokenizer.stream(special=False)
        if reading.chat:
            form, tools = reading.form(file), () if reading.most_calls == 0 else reading.tools
            self._parser = ReplyParser(form, prompt_text, tools)
            self._stream = tokenizer.stream(special=False, keep=form.markers)

    def push(self, token: int, is_last: bool) -> list[Part]:
        self.ended = token in self._stop_ids
        text = "" if self.ended or token >= self._tokens else self._stream.push(token)
        flushes = self.ended or is_last
        text = self._before_stop(text + self._stream.finish() if flushes else text, flushes)
        if self._parser is None:
            return [Content(text)] if text else []
        parts: list[Part] = list(self._parser.push(text))
        if self.ended or is_last:
            parts += self._parser.finish()
        if self._reading.most_calls == 1:
            for at, part in enumerate(parts):
                if isinstance(part, ToolCall):
                    self.ended = True
                    return parts[: at + 1]
        return parts

    def _before_stop(self, text: str, flushes: bool) -> str:
        """Text waits for as long as it could be the start of a stop string."""
        stops, text = self._reading.stop, self._held + text
        if not stops:
            return text
        if found := [(text.index(stop), len(stop), stop) for stop in stops if stop in text]:
            at, _, self.stop = min(found)
            self.ended = True
            return text[:at]
        cut = len(text)
        if not flushes:
            starts = (at for at in range(cut) if any(stop.startswith(text[at:]) for stop in stops))
            cut = next(starts, cut)
        self._held = text[cut:]
        return text[:cut]


def text_of(parts: Sequence[Part], kind: type[Reasoning] | type[Content]) -> str:
    return "".join([part.text for part in parts if isinstance(part, kind)])


def piece_of(token: int, tokenizer: Tokenizer) -> bytes:
    """Some models have more rows of logits than their tokenizer has tokens."""
    return tokenizer.token_bytes(token) if token < len(tokenizer) else b""


def spelling(piece: bytes) -> str:
    """A token's name among log-probabilities. Part of a character is written as OpenAI does."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
