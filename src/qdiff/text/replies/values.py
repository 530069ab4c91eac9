"""The values of arguments: Python's and Gemma's literals, and plain text typed by a schema."""

import codecs
import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from qdiff.text.messages import Schema
from qdiff.text.replies.cursor import Cursor, Malformed

GEMMA_QUOTE = '<|"|>'
_WORDS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}
_TYPES |= {list: "array", dict: "object", type(None): "null"}
_ESCAPE = re.compile(
    r"""(?:\\(?:[\\'"abfnrtv]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00[0-9a-fA-F]{6}))+"""
)


def literal(cursor: Cursor) -> Any:
    """A value as JSON, Python or Gemma 4 writes it. Their templates and models mix the three."""
    if cursor.takes("["):
        return cursor.items(lambda: literal(cursor), "]")
    if cursor.takes("{"):
        return dict(cursor.items(lambda: _pair(cursor), "}"))
    if cursor.takes(GEMMA_QUOTE):
        return cursor.until(re.escape(GEMMA_QUOTE))
    for quote in "'\"":
        if cursor.takes(quote):
            return _python_string(cursor, quote)
    for word, value in _WORDS.items():
        if cursor.takes(word):
            return value
    return cursor.json()


def _pair(cursor: Cursor) -> tuple[str, Any]:
    quoted = any(map(cursor.sees, (GEMMA_QUOTE, "'", '"')))
    key = literal(cursor) if quoted else cursor.match(r"[^:,{}<]+").strip()
    cursor.expect(":")
    return key, literal(cursor)


def _python_string(cursor: Cursor, quote: str) -> str:
    # LFM2's template escapes nothing, so a quote ends the string only where the syntax can go on.
    start = cursor.at
    while True:
        part = cursor.until(rf"{quote}(?=\s*(?:[,:)\]}}]|\Z))")
        if (len(part) - len(part.rstrip("\\"))) % 2 == 0:
            break
    try:
        text = _ESCAPE.sub(
            lambda found: codecs.decode(found[0], "unicode_escape"),
            cursor.text[start : cursor.at - 1],
        )
        return text.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON escapes by halves.
    except UnicodeError as error:
        raise Malformed(error) from None


def choices(schema: Any, root: Schema) -> Iterator[Schema]:
    """The plain schemas that a schema allows, with references followed and unions opened."""
    waiting, followed = [schema], set()
    while waiting:
        schema = waiting.pop(0)
        if not isinstance(schema, Mapping):
            yield {}
        elif isinstance(path := schema.get("$ref"), str):
            if path not in followed:
                followed.add(path)
                waiting.append(_referred(path, root))
        elif isinstance(union := schema.get("anyOf") or schema.get("oneOf"), list):
            waiting += union
        elif isinstance(parts := schema.get("allOf"), list) and len(parts) == 1:
            waiting += parts
        elif isinstance(kinds := schema.get("type"), list):
            waiting += [{**schema, "type": kind} for kind in kinds]
        else:
            yield schema
            if schema.get("nullable"):
                yield {"type": "null"}


def _referred(path: str, root: Any) -> Any:
    for step in path.split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        root = root.get(step) if isinstance(root, Mapping) else None
    return root


def properties(schema: Schema, root: Schema) -> dict[str, tuple[Any, bool]]:
    """Each property's schema, and whether it is required."""
    schema = next(choices(schema, root), {})
    declared, required = schema.get("properties"), schema.get("required")
    declared = declared if isinstance(declared, Mapping) else {}
    required = [str(key) for key in required] if isinstance(required, list) else []
    return {key: (declared.get(key, {}), key in required) for key in [*declared, *required]}


def listed_values(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def typed(text: str, schema: Any, root: Schema) -> Any:
    """The value that `text` spells, if the schema allows it. Otherwise the text itself."""
    kinds: set[Any] = set()
    for choice in choices(schema, root):
        if (values := listed_values(choice)) is None:
            kinds.add(str(choice.get("type", "any")))
        elif text in values:
            return text
        else:
            kinds.update(_TYPES.get(type(value)) for value in values)
    with contextlib.suppress(Malformed, RecursionError):
        cursor = Cursor(text.strip())
        value = literal(cursor)
        kind = _TYPES[type(value)]
        if cursor.at == len(cursor.text) and kind != "string":
            if {kind, "any"} & kinds or (kind == "integer" and "number" in kinds):
                return value
            if kind == "number" and "integer" in kinds and value.is_integer():
                return int(value)
    return text
