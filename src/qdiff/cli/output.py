"""Results go to stdout. Notes and progress go to stderr."""

import json
import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol

from qdiff.wording import one_line

if TYPE_CHECKING:
    from rich.console import RenderableType

JSON_VERSION = 1


class StatusLine(Protocol):
    """A `Progress` whose counts may be left out."""

    def __call__(self, label: str, done: int = 0, total: int = 0, /) -> None:
        """Say what is being done, and how far it is if that is known."""


def note(message: str) -> None:
    print(one_line(message), file=sys.stderr)


def show(*parts: "RenderableType") -> None:
    """Print a report, made of the pieces in `reports.terminal.layout`."""
    from qdiff.reports.terminal.layout import render

    page = render(*parts, colour=sys.stdout.isatty())
    if not (sys.stdout.encoding or "utf").lower().startswith("utf"):
        page = page.replace("─", "-").replace("▸", ">")
    sys.stdout.write(page)
    sys.stdout.flush()


def print_json(fields: Mapping[str, Any]) -> None:
    """Print a command's one object. JSON has no NaN or infinity, so those become null."""
    print(json.dumps(_plain({"version": JSON_VERSION, **fields}), allow_nan=False))


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def progress_bars() -> Iterator[StatusLine]:
    """One line on a terminal, which goes when the block ends. In a log, a line for each bar."""
    if not sys.stderr.isatty():
        logged: set[str] = set()

        def log(label: str, done: int = 0, total: int = 0, /) -> None:
            if total and label not in logged:
                logged.add(label)
                note(label)

        yield log
        return

    from rich import progress as bars
    from rich.console import Console

    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
    )

    def draw(label: str, done: int = 0, total: int = 0, /) -> None:
        label = one_line(label)
        if [task.description for task in display.tasks] != [label]:
            for task in display.task_ids:
                display.remove_task(task)
            display.add_task(label, total=total or None)
        display.update(display.task_ids[0], completed=done, total=total or None)

    with display:
        yield draw
