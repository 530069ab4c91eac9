"""The shell of every page, and its parts. A `str` is always text; only `Markup` is HTML."""

import os
import re
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path
from typing import TypeAlias

from markupsafe import Markup

from qdiff.storage import replacing
from qdiff.version import __version__

Content: TypeAlias = "str | Iterable[Content] | None"

# Should markup ever slip through, the browser still runs nothing and fetches nothing.
POLICY = "default-src 'none'; style-src 'unsafe-inline'"
# Controls, lone surrogates, and the marks that reorder the text around them.
UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def tag(name: str, /, *children: Content, **attributes: object) -> Markup:
    """An element. `class_` becomes `class`, `text_anchor` `text-anchor`; None is left out."""
    pairs = Markup().join(
        Markup(' {}="{}"').format(key.rstrip("_").replace("_", "-"), _visible(str(value)))
        for key, value in attributes.items()
        if value is not None
    )
    return Markup("<{0}{1}>{2}</{0}>").format(name, pairs, join(children))


def join(content: Content) -> Markup:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return Markup.escape(_visible(content))
    return Markup().join(join(part) for part in content or ())


def section(title: str, *body: Content, note: Content = None) -> Markup:
    """A titled card. `note` says how to read it."""
    return tag("section", tag("h2", title), tag("p", note, class_="note") if note else None, body)


def table(head: Sequence[Content], rows: Iterable[Sequence[Content]], labels: int = 1) -> Markup:
    """The first `labels` columns are words; the others are figures, aligned to the right."""

    def line(cell: str, row: Sequence[Content]) -> Markup:
        cells = (tag(cell, x, class_=None if i < labels else "figure") for i, x in enumerate(row))
        return tag("tr", cells)

    body = tag("tbody", (line("td", row) for row in rows))
    return tag("div", tag("table", tag("thead", line("th", head)), body), class_="scroll")


def facts(pairs: Iterable[tuple[str, Content]]) -> Markup:
    """Names and values. A pair with no value is left out."""
    return tag("dl", ((tag("dt", name), tag("dd", value)) for name, value in pairs if value))


def page(title: str, *body: Content, subtitle: Content = None) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    head = Markup(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" content="{}">'
    ).format(POLICY)
    header = tag("header", tag("h1", title), tag("p", subtitle) if subtitle else None)
    document = tag(
        "html",
        tag("head", head, tag("title", title), tag("style", Markup(style))),
        tag("body", header, tag("main", body), tag("footer", f"qdiff {__version__}")),
        lang="en",
    )
    return f"<!doctype html>\n{document}\n"


def write_page(path: str | os.PathLike[str], document: str) -> None:
    with replacing(Path(path)) as scratch:
        scratch.write_text(document, encoding="utf-8")


def _visible(text: str) -> str:
    return UNSEEN.sub(lambda match: ascii(match[0])[1:-1], text)
