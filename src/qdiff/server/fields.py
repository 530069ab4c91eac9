"""A request's JSON, read field by field.

Pydantic would check the types too. This also knows which fields were never read, so that one
table can say what becomes of those on every route.
"""

import difflib
import json
import math
import re
from collections.abc import Collection, Sequence
from typing import Any

from qdiff.server import limits
from qdiff.server.errors import Json, Refusal
from qdiff.server.unsupported import HARMLESS, NEUTRAL

_KINDS = {str: "a string", bool: "true or false", int: "a whole number", float: "a number"}
_KINDS |= {list: "an array", dict: "an object"}
_MISSPELT = 0.88  # "temprature" is this close to a field, and "top_a" to none.


def parse(body: bytes) -> "Fields":
    too_deep = Refusal(f"the body is nested more than {limits.BODY_DEPTH} deep. Flatten it.")
    try:
        values = json.loads(body.decode("utf-8-sig"), parse_float=_finite, parse_constant=_finite)
        if re.search(rb"\\u[dD][89a-fA-F]", body):  # JSON can spell half a character.
            json.dumps(values, ensure_ascii=False).encode()
    except UnicodeError:
        raise Refusal("the body is not valid Unicode. Send whole characters, as UTF-8.") from None
    except ValueError as error:
        raise Refusal(f"the body is not JSON: {error!s:.200}. Send one JSON object.") from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(values, dict):
        raise Refusal("the body is not a JSON object. Send one.")
    if depth(values) > limits.BODY_DEPTH:
        raise too_deep
    return Fields(values)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def depth(value: Any) -> int:
    level, count = [value], 0
    while level := [one for one in level if type(one) in (list, dict)]:
        level = [item for one in level for item in (one.values() if type(one) is dict else one)]
        count += 1
    return count


class Fields:
    """One object of a request. A null counts as left out."""

    def __init__(self, values: Json, path: str = "", ignored: list[str] | None = None) -> None:
        self.values, self._path = values, path
        self.ignored = [] if ignored is None else ignored  # The response names these.
        self._read: set[str] = set()
        self._inner: list[Fields] = []

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def get(self, name: str, *kinds: type, default: Any = None) -> Any:
        self._read.add(name)
        if (value := self.values.get(name)) is None:
            return default
        if int in kinds and type(value) is float and value.is_integer():
            return int(value)
        if type(value) not in kinds and not (type(value) is int and float in kinds):
            raise self.wrong(name, f"must be {' or '.join(_KINDS[kind] for kind in kinds)}")
        return value

    def require(self, name: str, *kinds: type) -> Any:
        if name not in self:
            raise self.wrong(name, "is missing. Add it", "missing_required_parameter")
        return self.get(name, *kinds)

    def number(self, name: str, kind: type, least: float, most: float, default: Any = None) -> Any:
        if (value := self.get(name, kind)) is None:
            return default
        if not least <= value <= most:
            raise self.wrong(name, f"must be from {least:,} to {most:,}")
        return kind(value)

    def one_of(self, name: str, options: Sequence[str], default: str | None = None) -> str:
        """With no default, the field is required."""
        value = self.get(name, str, default=default) if default else self.require(name, str)
        if value not in options:
            reason = f"is {value!r:.40}, which is not supported. Use {' or '.join(options)}"
            raise self.wrong(name, reason, "unsupported_value")
        return value

    def first_of(self, *names: str) -> str:
        """Of several names for one field, the first that is given."""
        self._read.update(names)
        return next(filter(self.__contains__, names), names[0])

    def inner(self, name: str) -> "Fields":
        """An object of settings, which may be left out."""
        inner = Fields(self.get(name, dict, default={}), f"{self._path}{name}.", self.ignored)
        self._inner.append(inner)
        return inner

    def each(self, name: str) -> list["Fields"]:
        items = self.get(name, list, default=[])
        if not all(isinstance(item, dict) for item in items):
            raise self.wrong(name, "must be an array of objects")
        path = self._path + name
        return [Fields(item, f"{path}[{i}].", self.ignored) for i, item in enumerate(items)]

    def text(self, name: str, kinds: Collection[str] = ("text",)) -> str:
        """A string, or an array of parts that are all text. No URL of an image is ever fetched."""
        if isinstance(value := self.get(name, str, list, default=""), str):
            return value
        parts = self.each(name)
        return "".join(p.require("text", str) for p in parts if p.one_of("type", [*kinds], "text"))

    def ignore(self, name: str = "") -> None:
        self.ignored.append(f"{self._path}{name:.60}".removesuffix("."))

    def wrong(self, name: str, reason: str, code: str = "invalid_value") -> Refusal:
        param = f"{self._path}{name:.60}"
        return Refusal(f"{param} {reason}.", param=param, code=code)

    def finish(self) -> None:
        """Refuse what was not read and would change the answer. Note what is unknown."""
        unread = [name for name in self.values if name in self and name not in self._read]
        for name in (name for name in unread if name not in HARMLESS):
            if not self._path and name in NEUTRAL:
                if self.values[name] not in NEUTRAL[name]:
                    reason = "would change the answer, and is not supported here. Leave it out"
                    raise self.wrong(name, reason, "unsupported_parameter")
            elif len(unread) > len(NEUTRAL) + len(HARMLESS):
                raise self.wrong(name, "is one of too many unknown fields. Leave them out")
            elif meant := difflib.get_close_matches(name[:60], self._read, 1, _MISSPELT):
                raise self.wrong(name, f"is unknown. Write {meant[0]}", "unknown_parameter")
            else:
                self.ignore(name)
        for inner in self._inner:
            inner.finish()
