"""The prompt that a user meant an engine to read."""

import datetime
import re
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from qdiff.arrays import shared_length
from qdiff.files.model_file import ModelFile
from qdiff.text.messages import checked_messages
from qdiff.text.prompt import Prompt, build_prompt
from qdiff.text.tokenizer import Tokenizer

# Two days that differ in every part, in the first and the last character of each.
DAYS = datetime.date(1999, 12, 28), datetime.date(2024, 1, 1)
JOINTS = "\n", "\n\n"  # llama-server's, and that of servers that merge a message for each part.
DATE = r"[\w ,./-]{1,40}"


@dataclass(frozen=True)
class IntendedPrompt:
    """The prompt, and the message inside it if that is known."""

    prompt: Prompt
    message: str | None = None
    # The call of `build_prompt` that made it, for making it again as a server would have.
    recipe: partial[Prompt] | None = field(default=None, repr=False, compare=False)

    @classmethod
    def build(cls, file: ModelFile, tokenizer: Tokenizer, **parts: Any) -> "IntendedPrompt":
        """From the arguments of `build_prompt`."""
        recipe = partial(build_prompt, file, tokenizer, **parts)
        prompt, message = recipe(), parts.get("text")
        if message is None and len(parts.get("messages") or []) == 1 and not parts.get("tools"):
            message = checked_messages(parts["messages"])[0]["content"]
        return cls(prompt, message, recipe)

    @classmethod
    def of(
        cls, prompt: "str | Prompt | IntendedPrompt", file: ModelFile, tokenizer: Tokenizer
    ) -> "IntendedPrompt":
        if isinstance(prompt, str):
            return cls.build(file, tokenizer, text=prompt)
        return prompt if isinstance(prompt, IntendedPrompt) else cls(prompt)

    @classmethod
    def of_text(cls, text: str, file: ModelFile, tokenizer: Tokenizer) -> "IntendedPrompt":
        """From all that the engine was to tokenize, after any template."""
        return cls(build_prompt(file, tokenizer, text=text, raw=True))

    def rebuilt(self, **changes: Any) -> "IntendedPrompt":
        assert self.recipe is not None
        recipe = partial(self.recipe, **changes)
        return replace(self, prompt=recipe(), recipe=recipe)

    def joinings(self) -> list["IntendedPrompt"]:
        """Itself, and as other servers join the parts of a message."""
        messages = (self.recipe.keywords.get("messages") if self.recipe else None) or ()
        contents = (turn.get("content") for turn in messages)
        if not any(isinstance(content, list) and len(content) > 1 for content in contents):
            return [self]
        joined = (checked_messages(messages, joint=joint) for joint in JOINTS)
        return [self, *(self.rebuilt(messages=turns) for turns in joined)]

    @property
    def template(self) -> str | None:
        """The one that was given in place of the file's."""
        return self.recipe.keywords.get("template") if self.recipe else None

    @property
    def words(self) -> list[str]:
        """The texts of its messages, which every template keeps."""
        parts = self.recipe.keywords if self.recipe else {}
        contents = (turn.get("content") for turn in parts.get("messages") or ())
        pieces = (x if isinstance(x, list) else [{"text": x}] for x in contents)
        earlier = [piece["text"] for content in pieces for piece in content]
        texts = [parts.get("system"), *earlier, parts.get("text")]
        return [text for text in texts if text and isinstance(text, str)]

    @property
    def needs_date(self) -> bool:
        """Whether the template prints the day, and the user did not say which it was."""
        return self._on_any_day is not None

    def dated_as(self, read: str | None) -> "IntendedPrompt":
        """With the day that an engine printed, if the text that it `read` differs in no more."""
        if not read or read == self.prompt.text or not self._on_any_day or not self.recipe:
            return self
        if not re.fullmatch(self._on_any_day, read):
            return self
        prompt = build_prompt(*self.recipe.args, text=read, raw=True)
        return IntendedPrompt(replace(prompt, templated=True), self.message)

    @cached_property
    def _on_any_day(self) -> str | None:
        """A pattern for the prompt's text, if that depends on a date which was left open."""
        if not self.recipe or not self.prompt.templated or self.recipe.keywords.get("date"):
            return None
        first, second = (self.recipe(date=day).text.split("\n") for day in DAYS)
        if first == second or len(first) != len(second):
            return None
        return "\n".join(map(_line_pattern, first, second))


def _line_pattern(a: str, b: str) -> str:
    if a == b:
        return re.escape(a)
    start, end = shared_length(a, b), len(a) - shared_length(a[::-1], b[::-1])
    return re.escape(a[:start]) + DATE + re.escape(a[end:])
