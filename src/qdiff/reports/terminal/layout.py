"""The pieces of a report. Every string that they take is plain text, never markup."""

import io
import shutil
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from qdiff.wording import one_line, printable

MAX_WIDTH = 100
GOOD, BAD, NOTABLE, QUIET = "green", "red", "yellow", "dim"
VERDICT_STYLES = {"identical": GOOD, "expected": GOOD, "bug": BAD, "inconclusive": NOTABLE}

Cell = str | Text


def render(*parts: RenderableType, colour: bool = False, width: int | None = None) -> str:
    """The parts with a blank line between them, as wide as the terminal or `MAX_WIDTH`."""
    width = width or min(shutil.get_terminal_size((MAX_WIDTH, 24)).columns, MAX_WIDTH)
    page = io.StringIO()
    console = Console(
        file=page,
        width=width,
        force_terminal=colour,
        legacy_windows=False,  # Or a redirected page is laid out differently there.
        markup=False,
        emoji=False,
        highlight=False,
    )
    for index, part in enumerate(parts):
        if index:
            console.line()
        console.print(part)
    return "".join(f"{line.rstrip()}\n" for line in page.getvalue().splitlines())


def styled(text: str, style: str = "") -> Text:
    return Text(one_line(text), style)


def paragraph(*pieces: Cell) -> Text:
    return Text.assemble(*(printable(p) if isinstance(p, str) else p for p in pieces))


def section(title: Cell, *body: RenderableType) -> Group:
    """A heading, and its body indented under it."""
    heading = styled(title, "bold") if isinstance(title, str) else title
    return Group(heading, *(Padding(part, (0, 0, 0, 2)) for part in body))


def table(head: Sequence[str], rows: Iterable[Sequence[Cell]], align: str = "") -> Table:
    """`align` has "l" or "r" for each column. By default all but the first go right.

    "L" is a column whose cells stay on one line, while the others wrap.
    """
    align = align or "l".ljust(len(head), "r")
    result = Table(
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
        header_style=QUIET,
        border_style=QUIET,
    )
    for title, side in zip(head, align, strict=True):
        result.add_column(
            paragraph(title),
            justify="right" if side == "r" else "left",
            overflow="fold",
            no_wrap=side == "L",
        )
    for row in rows:
        result.add_row(*map(paragraph, row))
    return result


def facts(pairs: Iterable[tuple[Cell, Cell]]) -> Table:
    """Labels, each with a text that wraps beside it."""
    result = Table.grid(padding=(0, 2))
    result.add_column(no_wrap=True, overflow="fold")
    result.add_column(overflow="fold")
    for label, value in pairs:
        result.add_row(styled(label, QUIET) if isinstance(label, str) else label, paragraph(value))
    return result


def bullets(lines: Iterable[Cell]) -> Table:
    result = Table.grid(padding=(0, 1))
    result.add_column(no_wrap=True)
    result.add_column(overflow="fold")
    for line in lines:
        result.add_row("-", paragraph(line))
    return result
