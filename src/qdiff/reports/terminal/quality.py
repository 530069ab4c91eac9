"""`qdiff quality` on the terminal."""

from collections.abc import Iterator

from rich.console import RenderableType

from qdiff.quality.results import Quality
from qdiff.reports import quality as report
from qdiff.reports.terminal.layout import QUIET, bullets, facts, section, styled, table


def quality_report(quality: Quality) -> Iterator[RenderableType]:
    yield facts(report.overview(quality))
    for sheet in report.distances(quality), report.split(quality), report.forks(quality):
        if sheet:
            yield section(sheet.title, table(sheet.head, sheet.rows), styled(sheet.note, QUIET))
    if quality.pairs:
        yield section("Do the rows really differ in mean KL?", bullets(report.findings(quality)))
