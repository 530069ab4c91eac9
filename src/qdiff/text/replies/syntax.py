"""The five ways to spell one tool call. Each reads a call, and gives the grammar of one."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qdiff.text.messages import Schema, Tool
from qdiff.text.replies.cursor import Cursor, Malformed
from qdiff.text.replies.lark import Lark
from qdiff.text.replies.values import (
    GEMMA_QUOTE,
    choices,
    listed_values,
    literal,
    properties,
    typed,
)

Call = tuple[str, Any]  # a name and its arguments
Tools = Mapping[str, Tool]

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
    before = "{"

    def read(self, cursor: Cursor, tools: Tools) -> Call:
        match cursor.json():
            case {"name": str(name), **rest} if name:
                arguments = rest.get("arguments", rest.get("parameters"))
                if arguments is not None or rest.keys() <= {
                    "arguments",
                    "parameters",
                    "id",
                    "type",
                }:
                    arguments = arguments or {}
                    return name, Cursor(arguments).json() if type(arguments) is str else arguments
        raise Malformed("no call")

    def grammar(self, lark: Lark, tool: Tool) -> str:
        start = self.write(tool.name, {}).removesuffix("{}}")
        return f'{lark.text(start)} {json_arguments(lark, tool)} "}}"'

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
            identity = lark.terminal("/[0-9A-Za-z]{9}/")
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
            text = cursor.until(end)
            if self.value[1].startswith("\n"):  # The tags have lines of their own.
                text = text.removeprefix("\n").removesuffix("\n")
            arguments[key] = typed(text, declared.get(key, ({}, False))[0], root)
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
        return f"{_json_or_python(lark, schema, tool)} {lark.text(end)}"


def _json_or_python(lark: Lark, schema: Schema, tool: Tool) -> str:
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
            options = [_json_or_python(lark, one, tool) for one in choices(schema, tool.parameters)]
            arguments.append((f"{lark.text(key + '=')} {lark.either(options)}", required))
        listed = lark.sequence(arguments, lark.text(", "))
        return f'{lark.text(tool.name + "(")} {listed} ")"'

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        def spelled(value: Any) -> str:
            is_word = value is None or isinstance(value, bool)
            return str(value) if is_word else json.dumps(value, ensure_ascii=False)

        return f"{name}({', '.join(f'{key}={spelled(v)}' for key, v in arguments.items())})"


@dataclass(frozen=True)
class GemmaCall(Syntax):
    """`call:f{a:1,b:<|"|>x<|"|>}`"""

    before = "call:"

    @property
    def markers(self) -> tuple[str, ...]:
        return (GEMMA_QUOTE,)

    def read(self, cursor: Cursor, tools: Tools) -> Call:
        cursor.expect(self.before)
        return cursor.match(NAME), literal(cursor)

    def grammar(self, lark: Lark, tool: Tool) -> str:
        arguments = _GemmaValues(lark, tool).object({"type": "object", **tool.parameters})
        return f"{lark.text(self.before + tool.name)} {arguments}"


class _GemmaValues:
    """The grammar of Gemma's values under a schema. They are not JSON, so llguidance lacks it."""

    def __init__(self, lark: Lark, tool: Tool) -> None:
        self._lark, self._tool = lark, tool
        self._rules: dict[str, str] = {}

    def value(self, schema: Any) -> str:
        if (key := json.dumps(schema)) not in self._rules:  # A schema may refer to itself.
            self._rules[key] = self._lark.rule()
            options = map(self._choice, choices(schema, self._tool.parameters))
            self._lark.rule(self._lark.either(options), self._rules[key])
        return self._rules[key]

    def object(self, schema: Schema) -> str:
        lark, declared = self._lark, properties(schema, self._tool.parameters)
        if declared or "properties" in schema or schema.get("additionalProperties") is False:
            # In the order of the template, which is the one that the model has learnt.
            ordered = sorted(declared.items(), key=lambda item: item[0].lower())
            pairs = [
                (f"{lark.text(k + ':')} {self.value(s)}", needed) for k, (s, needed) in ordered
            ]
            return f'"{{" {lark.sequence(pairs, lark.text(","))} "}}"'
        key = lark.terminal("/[0-9A-Za-z_-]{1,64}:/")
        pair = lark.rule(f"{key} {self.value(schema.get('additionalProperties', {}))}")
        return f'"{{" ({pair} ("," {pair})*)? "}}"'

    def _choice(self, schema: Schema) -> str:
        lark = self._lark
        if values := listed_values(schema):
            return lark.either(lark.text(_as_gemma(value)) for value in values)
        match schema.get("type", "object" if "properties" in schema else None):
            case "string":
                return f"{lark.text(GEMMA_QUOTE)} {lark.until(GEMMA_QUOTE, schema)}"
            case "object":
                return self.object(schema)
            case "array":
                return self._array(schema)
            case None:
                kinds = ["string", "number", "boolean", "null", "array", "object"]
                return self.value({"type": kinds})
        return _json_or_python(lark, schema, self._tool)

    def _array(self, schema: Schema) -> str:
        least, most = schema.get("minItems"), schema.get("maxItems")
        if most == 0:
            return '"[" "]"'
        least = least if type(least) is int else 0
        more = f"{{{max(least - 1, 0)},{most - 1 if type(most) is int else ''}}}"
        item = self.value(schema.get("items", {}))
        rest = "" if most == 1 else f'("," {item}){more}'
        return f'"[" ({item} {rest}){"" if least else "?"} "]"'


def _as_gemma(value: Any) -> str:
    if isinstance(value, str):
        return GEMMA_QUOTE + value + GEMMA_QUOTE
    if isinstance(value, list):
        return f"[{','.join(map(_as_gemma, value))}]"
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{key}:{_as_gemma(item)}' for key, item in value.items())}}}"
    return json.dumps(value)
