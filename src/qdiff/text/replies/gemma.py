"""Gemma 4's way to spell a tool call."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qdiff.text.messages import Schema, Tool
from qdiff.text.replies.cursor import Cursor
from qdiff.text.replies.lark import Lark
from qdiff.text.replies.syntax import NAME, Call, Syntax, Tools, json_or_python
from qdiff.text.replies.values import GEMMA_QUOTE, choices, listed_values, literal, properties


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
        return json_or_python(lark, schema, self._tool)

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
