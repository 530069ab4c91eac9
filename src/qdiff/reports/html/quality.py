"""`qdiff quality` as a page."""

import itertools
import math

from qdiff.quality.results import LEVELS, Quality
from qdiff.quality.statistics import Estimate
from qdiff.reports import quality as report
from qdiff.reports.html.page import Content, facts, page, section, table, tag
from qdiff.reports.html.plot import SERIES, Axis, Plot

ROW_HEIGHT = 26


def quality_page(quality: Quality) -> str:
    forks = report.forks(quality)
    return page(
        "Quality against the unquantized model",
        section("What was measured", facts(report.overview(quality))),
        _sheet(report.distances(quality), _tails(quality)),
        _sheet(report.split(quality), _split(quality)),
        _sheet(forks, _survival(quality)) if forks else None,
        _pairs(quality) if quality.pairs else None,
    )


def _sheet(sheet: report.Sheet, plot: Content) -> Content:
    return section(sheet.title, table(sheet.head, sheet.rows), plot, note=sheet.note)


def _colours(quality: Quality) -> tuple[list[str], list[tuple[str, str]]]:
    """Each row's colour, and the legend. With more rows than colours, a file's rows share one."""
    many = len(quality.rows) > len(SERIES)
    names = [row.model for row in quality.rows] if many else report.labels(quality)
    colours = dict(zip(dict.fromkeys(names), itertools.cycle(SERIES)))
    return [colours[name] for name in names], list(colours.items())


def _tails(quality: Quality) -> Content:
    def place(level: float) -> float:  # The logit, which gives the tail room.
        return math.log(level / (1 - level))

    ticks = [(place(level), f"{level * 100:g}%") for level in LEVELS]
    x = Axis("share of tokens", ticks[0][0] - 0.2, ticks[-1][0] + 0.2, ticks=ticks)
    values = (kl for row in quality.rows for _, kl in row.kl_quantiles)
    plot = Plot(x, Axis.logarithmic("have a KL under", values), height=300)
    colours, legend = _colours(quality)
    for row, label, colour in zip(quality.rows, report.labels(quality), colours, strict=True):
        plot.line(((place(level), kl) for level, kl in row.kl_quantiles), colour)
        for level, kl in row.kl_quantiles:
            plot.dot(place(level), kl, colour, f"{label}: {kl:.3g}", radius=2.5)
    return plot.render("The quantiles of each row's KL divergence", legend)


def _split(quality: Quality) -> Content:
    parts = {"weights": SERIES[0], "arithmetic": SERIES[1], "both": "muted"}
    marks: list[tuple[float, Estimate, str]] = [
        (index + shift, estimate, part)
        for index, row in enumerate(quality.rows)
        for shift, estimate, part in zip(
            (-0.22, 0, 0.22), (row.weights_kl, row.arithmetic_kl, row.mean_kl), parts, strict=True
        )
        if estimate
    ]
    ends = (end for _, estimate, _ in marks for end in (estimate.value, *(estimate.interval or ())))
    axes = Axis.logarithmic("mean KL divergence", ends), Axis.categories(report.labels(quality))
    plot = Plot(*axes, height=50 + ROW_HEIGHT * 3 // 2 * len(quality.rows))
    for y, estimate, part in marks:
        plot.line(((end, y) for end in estimate.interval or ()), parts[part])
        plot.dot(estimate.value, y, parts[part], f"{part}: {report.spread(estimate)}")
    return plot.render("What the weights cost and what the arithmetic adds", parts.items())


def _survival(quality: Quality) -> Content:
    x = Axis.linear("tokens generated", [0, quality.max_tokens], integers=True)
    plot = Plot(x, Axis.linear("% still the reference's text", [0, 100]))
    colours, legend = _colours(quality)
    for row, colour in zip(quality.rows, colours, strict=True):
        assert row.forks is not None
        forked, step = sorted(filter(None, row.forks.positions)), 100 / len(row.forks.positions)
        points = [(at, 100 - step * count) for count, at in enumerate([0, *forked])]
        plot.line([*points, (quality.max_tokens, points[-1][1])], colour, steps=True)
    return plot.render("The share of prompts that have not forked, by token", legend)


def _pairs(quality: Quality) -> Content:
    labels = report.labels(quality)
    rows = (
        [
            labels[pair.a],
            labels[pair.b],
            f"{pair.difference.value:+.2e}",
            " to ".join(f"{end:+.2e}" for end in pair.difference.interval or ()),
            "-" if pair.p_value is None else f"{max(pair.p_value, 0.001):.3f}",
            "yes" if pair.differs else "cannot tell",
        ]
        for pair in quality.pairs
    )
    head = ["a", "b", "b less a", "interval", "p at most", "differ"]
    return section(
        "Do the rows really differ in mean KL?",
        tag("ul", (tag("li", finding) for finding in report.findings(quality))),
        tag("details", tag("summary", "Every pair"), table(head, rows, labels=2)),
        note="Rows are compared token by token. The p-values allow for the number of pairs.",
    )
