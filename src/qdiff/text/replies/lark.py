"""Writes the rules of a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from qdiff.text.messages import Schema, Tool
from qdiff.text.tokenizer import Tokenizer

# With no bound on the spaces in JSON, a small model may never get past them.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_INDENTED = {"whitespace_pattern": r"[ \t\n]{1,40}"}


class Lark:
    """Each method returns an expression, and adds the rules that it needs."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: dict[str, str] = {}

    def grammar(self, start: str) -> str:
        rules = {"start": start, **self._rules}
        return "".join(f"{name}: {body}\n" for name, body in rules.items())

    def rule(self, body: str = "", name: str = "") -> str:
        """A rule that refers to itself is first added with no body, and then under its name."""
        name = name or f"rule{len(self._rules)}"
        self._rules[name] = body
        return name

    def terminal(self, body: str) -> str:
        return self.rule(body, f"TEXT{len(self._rules)}")

    def either(self, options: Iterable[str]) -> str:
        return f"({' | '.join(options)})"

    def text(self, text: str) -> str:
        """A literal. llguidance matches a control token by its id, and never by its text."""
        controls = self._tokenizer.controls_in(text)
        parts = re.split(f"({'|'.join(map(re.escape, controls))})", text) if controls else [text]
        return " ".join(self._part(part, part in controls) for part in parts if part) or '""'

    def until(self, end: str, schema: Schema | None = None) -> str:
        """Any text that a string's schema allows and that lacks `end`, and then `end`."""
        body = rf"{_string(schema or {})} & ~/(?s:.*){_escaped(end.strip())}(?s:.*)/"
        if self._tokenizer.controls_in(end):
            return f"{self.terminal(body)} {self.text(end)}"
        # As one terminal, since the lexer never goes back to where the body should have ended.
        return self.terminal(f"({body}) {self.text(end)}")

    def avoiding(self, markers: Iterable[str]) -> str:
        """A terminal for any text, but for control tokens, that has none of the markers."""
        plain = [_escaped(one) for one in markers if not self._tokenizer.controls_in(one)]
        return self.terminal("/(?s:.*)/" + f" & ~/(?s:.*)({'|'.join(plain)})(?s:.*)/" * bool(plain))

    def after(self, terminal: str, marker: str) -> str:
        """A terminal's text and then a marker. As in `until`, the lexer must see them as one."""
        joined = f"{terminal} {self.text(marker)}"
        return joined if self._tokenizer.controls_in(marker) else self.terminal(joined)

    def single_quoted(self, schema: Schema) -> str:
        """A string of Python's that needs no escapes."""
        return self.terminal(rf'''"'" ({_string(schema)} & /[^'\\\n]*/) "'"''')

    def json(self, schema: Any, tool: Tool | None = None) -> str:
        """JSON under a schema: a whole answer, or else a part of a call of `tool`."""
        schema = dict(schema) if isinstance(schema, Mapping) else {}
        options: dict[str, Any] = {"coerce_one_of": True, **(_ONE_LINE if tool else _INDENTED)}
        if tool:
            shared = ("$defs", "definitions")
            schema = {
                key: tool.parameters[key] for key in shared if key in tool.parameters
            } | schema
            # As in OpenAI's API, only a strict tool is refused for a keyword that cannot be forced.
            options["lenient"] = not tool.strict
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def sequence(self, items: Sequence[tuple[str, bool]], between: str = "") -> str:
        """The items in order, of which those that are not required may be left out."""
        first = rest = '""'
        for item, required in reversed(items):
            item = self.rule(item)
            first = self.rule(f"{item} {rest}" + ("" if required else f" | {first}"))
            rest = self.rule(f"({between} {item}){'' if required else '?'} {rest}")
        return first

    def _part(self, part: str, is_control: bool) -> str:
        if is_control:
            return f"<[{self._tokenizer.encode(part)[0]}]>"
        return json.dumps(part, ensure_ascii=False)


def _escaped(text: str) -> str:
    return "".join(sign if sign.isalnum() else rf"\x{{{ord(sign):x}}}" for sign in text)


def _string(schema: Schema) -> str:
    least, most = (schema.get(key) for key in ("minLength", "maxLength"))
    bounds = ",".join(str(n) if type(n) is int else none for n, none in ((least, "0"), (most, "")))
    body = f"/(?s:.{{{bounds}}})/"
    if isinstance(pattern := schema.get("pattern"), str):
        pattern = re.sub(r"(?s)\\.|[/\n\r]", _in_slashes, pattern)
        ends = pattern.endswith("$") and not pattern.endswith(r"\$")
        before, after = "(?s:.*)" * (not pattern.startswith("^")), "(?s:.*)" * (not ends)
        body += f" & /{before}(?:{pattern[: -1 if ends else None].removeprefix('^')}){after}/"
    return body


def _in_slashes(found: re.Match[str]) -> str:
    return _escaped(found[0][-1]) if found[0][-1] in "/\n\r" else found[0]
