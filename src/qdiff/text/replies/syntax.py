"""The ways to spell one tool call. Each reads a call, and gives the grammar of one."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qdiff.text.messages import Schema, Tool
from qdiff.text.replies.cursor import Cursor, Malformed
from qdiff.text.replies.lark import Lark
from qdiff.text.replies.values import (
    choices,
    listed_values,
    literal,
    properties,
    typed,
)

Call = tuple[str, Any]  # a name and its arguments
Tools = Mapping[str, Tool]

_CALL_KEYS = {"arguments", "parameters", "id", "type"}
_SHORT_ID = "/[0-9A-Za-z]{9}/"
NAME = r"[^\s<>(){}\[\],\"'`]+"


class Syntax:
    before = ""  # what a call starts with
    is_closed = True  # A call's own text shows where it ends.

    @property
    def markers(self) -> tuple[str, ...]:
        return ()

    def read(self, cursor: Cursor, tools: Tools) -> Call:
        raise NotImplementedError

    def grammar(self, lark: Lark, tool: Tool) -> str:
        raise NotImplementedError

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        """Needed only where some template does not print calls itself."""
        return ""


def json_arguments(lark: Lark, tool: Tool) -> str:
    # JSON Schema allows any further key by default, which no tool that lists its own means.
    closed = {"additionalProperties": False} if "properties" in tool.parameters else {}
    return lark.json({"type": "object", **closed, **tool.parameters}, tool)


@dataclass(frozen=True)
class JsonCall(Syntax):
    """`{"name": "f", "arguments": {"a": 1}}`"""

    key: str = "arguments"
    with_id: bool = False  # An id may follow the arguments.
    before = "{"

    def read(self, cursor: Cursor, tools: Tools) -> Call:
        match cursor.json():
            case {"name": str(name), **rest} if name:
                arguments = rest.get("arguments", rest.get("parameters"))
                if arguments is not None or rest.keys() <= _CALL_KEYS:
                    arguments = arguments or {}
                    return name, Cursor(arguments).json() if type(arguments) is str else arguments
        raise Malformed("no call")

    def grammar(self, lark: Lark, tool: Tool) -> str:
        start = self.write(tool.name, {}).removesuffix("{}}")
        before_id, quote = lark.text(', "id": "'), lark.text('"')
        identity = f"({before_id} {lark.terminal(_SHORT_ID)} {quote})?" if self.with_id else ""
        return f'{lark.text(start)} {json_arguments(lark, tool)} {identity} "}}"'

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        return json.dumps({"name": name, self.key: arguments}, ensure_ascii=False)


@dataclass(frozen=True)
class NamedJson(Syntax):
    """`f[ARGS]{"a": 1}`"""

    before: str = ""
    between: str = ""
    after: str = ""
    before_id: str = ""  # An id may follow the name.

    @property
    def markers(self) -> tuple[str, ...]:
        return self.before, self.between, self.after, self.before_id

    def read(self, cursor: Cursor, tools: Tools) -> Call:
        cursor.expect(self.before)
        name = cursor.match(NAME)
        if self.before_id and cursor.takes(self.before_id):
            cursor.match(NAME)
        cursor.expect(self.between)
        arguments = cursor.json()
        cursor.expect(self.after)
        return name, arguments

    def grammar(self, lark: Lark, tool: Tool) -> str:
        middle = lark.text(self.between)
        if self.before_id:
            identity = lark.terminal(_SHORT_ID)
            middle = lark.either([middle, f"{lark.text(self.before_id)} {identity} {middle}"])
        start, arguments = lark.text(self.before + tool.name), json_arguments(lark, tool)
        return f"{start} {middle} {arguments} {lark.text(self.after)}"


@dataclass(frozen=True)
class TaggedCall(Syntax):
    """`<function=f><parameter=a>1</parameter></function>`. Only the schema tells 1 from "1"."""

    before: str = ""
    after_name: str = ""
    key: tuple[str, str] = ("", "")
    value: tuple[str, str] = ("", "")
    after: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "is_closed", bool(self.after))

    @property
    def markers(self) -> tuple[str, ...]:
        return self.before, *self.key, *self.value, self.after

    def read(self, cursor: Cursor, tools: Tools) -> Call:
        cursor.expect(self.before)
        name = cursor.match(NAME)
        cursor.expect(self.after_name)
        root = tools[name].parameters if name in tools else {}
        declared, arguments = properties(root, root), {}
        # A value may hold its own closing tag, so that counts only if a tag of the call follows.
        follows = f"{re.escape(self.key[0])}|{re.escape(self.after or '</tool_call>')}"
        end = rf"{re.escape(self.value[1].strip())}(?=\s*(?:{follows}))"
        while cursor.takes(self.key[0]):
            key = cursor.match(r"[^<>\n]+").strip()
            cursor.expect(self.key[1])
            cursor.expect(self.value[0])
            schema, start = declared.get(key, ({}, False))[0], cursor.at
            if any(one.get("type") in ("array", "object") for one in choices(schema, root)):
                cursor.skip_json()  # Its strings may hold any tags.
            text = cursor.text[start : cursor.at] + cursor.until(end)
            if self.value[1].startswith("\n"):  # The tags have lines of their own.
                text = text.removeprefix("\n").removesuffix("\n")
            arguments[key] = typed(text, schema, root)
        cursor.expect(self.after)
        return name, arguments

    def grammar(self, lark: Lark, tool: Tool) -> str:
        arguments = []
        for key, (schema, required) in properties(tool.parameters, tool.parameters).items():
            start = lark.text(self.key[0] + key + self.key[1] + self.value[0])
            options = [self._value(lark, one, tool) for one in choices(schema, tool.parameters)]
            arguments.append((f"{start} {lark.either(options)}", required))
        start = lark.text(self.before + tool.name + self.after_name)
        return f"{start} {lark.sequence(arguments)} {lark.text(self.after)}"

    def _value(self, lark: Lark, schema: Schema, tool: Tool) -> str:
        end = self.value[1]
        if values := listed_values(schema):
            texts = (one if isinstance(one, str) else json.dumps(one) for one in values)
            return lark.either(lark.text(text + end) for text in texts)
        if schema.get("type", "string") == "string":
            return lark.until(end, schema)
        return f"{json_or_python(lark, schema, tool)} {lark.text(end)}"


def json_or_python(lark: Lark, schema: Schema, tool: Tool) -> str:
    """Templates print these three values as Python does, so the models have learnt that."""
    words = {"boolean": ['"True"', '"False"'], "null": ['"None"']}
    others = [] if listed_values(schema) else words.get(str(schema.get("type")), [])
    return lark.either([lark.json(schema, tool), *others])


@dataclass(frozen=True)
class PythonCall(Syntax):
    """`f(a=1, b="x")`"""

    def read(self, cursor: Cursor, tools: Tools) -> Call:
        def argument() -> tuple[str, Any]:
            key = cursor.match(r"[^=,()]+").strip()
            cursor.expect("=")
            return key, literal(cursor)

        name = cursor.match(NAME)
        cursor.expect("(")
        return name, dict(cursor.items(argument, ")"))

    def grammar(self, lark: Lark, tool: Tool) -> str:
        arguments = []
        for key, (schema, required) in properties(tool.parameters, tool.parameters).items():
            options = [self._value(lark, one, tool) for one in choices(schema, tool.parameters)]
            arguments.append((f"{lark.text(key + '=')} {lark.either(options)}", required))
        listed = lark.sequence(arguments, lark.text(", "))
        return f'{lark.text(tool.name + "(")} {listed} ")"'

    def _value(self, lark: Lark, schema: Schema, tool: Tool) -> str:
        """Some of its models put a string in single quotes."""
        options = [json_or_python(lark, schema, tool)]
        if values := listed_values(schema):
            options += [lark.text(repr(one)) for one in values if isinstance(one, str)]
        elif schema.get("type") == "string":
            options.append(lark.single_quoted(schema))
        return lark.either(options)

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        def spelled(value: Any) -> str:
            is_word = value is None or isinstance(value, bool)
            return str(value) if is_word else json.dumps(value, ensure_ascii=False)

        return f"{name}({', '.join(f'{key}={spelled(v)}' for key, v in arguments.items())})"
