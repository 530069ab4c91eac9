"""A quality report's words and tables, which the terminal and the page share, and its JSON."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from qdiff.quality.results import Forks, Quality, QualityRow
from qdiff.quality.statistics import Estimate
from qdiff.wording import counted, listed, size


@dataclass(frozen=True)
class Sheet:
    """A table whose first column is labels, and how to read it."""

    title: str
    head: list[str]
    rows: list[list[str]]
    note: str


def as_json(value: Any) -> Any:
    """The result's fields. An estimate `x` is a number, beside `x_interval`."""
    if isinstance(value, tuple):
        return [as_json(item) for item in value]
    if not is_dataclass(value):
        return value
    plain: dict[str, Any] = {}
    for field in fields(value):
        item = getattr(value, field.name)
        if isinstance(item, Estimate):
            plain[field.name], plain[f"{field.name}_interval"] = item.value, as_json(item.interval)
        else:
            plain[field.name] = as_json(item)
    return plain


def labels(quality: Quality) -> list[str]:
    """Each row's name, without the start that every file's name has."""
    names = [row.model.removesuffix(".gguf") for row in quality.rows]
    shared = re.sub(r"[^-./]*\Z", "", os.path.commonprefix(names))  # noqa: RUF071
    return [
        f"{name.removeprefix(shared)} {row.setup}{'*' if row.emulated else ''}"
        for name, row in zip(names, quality.rows, strict=True)
    ]


def overview(quality: Quality) -> list[tuple[str, str]]:
    sizes = {row.model: row.size for row in quality.rows}
    scored = f"{counted(quality.tokens, 'token')}, the second half of "
    scored += f"{counted(quality.chunks, 'chunk')} of {quality.context}"
    intervals = "95%, allowing for correlation along the text"
    lines = [
        ("Reference", f"{quality.reference} under {quality.reference_setup}"),
        ("Its perplexity", spread(quality.reference_perplexity)),
        ("Files", ", ".join(f"{name} ({size(count)})" for name, count in sizes.items())),
        ("Scored", scored),
        ("Intervals", intervals if quality.chunks > 1 else "none: give a longer text, or lower -c"),
    ]
    if any(row.emulated for row in quality.rows):
        lines.append(("*", "emulated: that engine's roundings, computed by qdiff on this CPU"))
    return lines


def distances(quality: Quality) -> Sheet:
    rows = [
        [
            label,
            spread(row.mean_kl),
            spread(row.p99_kl),
            percent(row.top1_agreement),
            f"{row.perplexity.value:#.5g}",
            f"{row.perplexity_ratio.value - 1:+.2%}{_margin(row.perplexity_ratio, '.2%')}",
        ]
        for label, row in zip(labels(quality), quality.rows, strict=True)
    ]
    head = ["", "mean KL", "tail KL", "same top", "perplexity", "its change"]
    note = "KL divergence is in nats a token; lower is better. One token in 100 is past the tail."
    return Sheet("Distance from the reference", head, rows, note)


def split(quality: Quality) -> Sheet:
    rows = [
        [label, spread(row.weights_kl), *_arithmetic(row)]
        for label, row in zip(labels(quality), quality.rows, strict=True)
    ]
    note = (
        f"Weights: KL from the reference to the file under {quality.yardstick}, the yardstick. "
        "Arithmetic: KL from there to the row."
    )
    if not any(row.arithmetic_kl for row in quality.rows):
        note += " To see what an engine adds, list its preset too, such as llamacpp-cpu."
    head = ["", "weights cost", "arithmetic adds", "arithmetic's share"]
    return Sheet("Where the loss comes from", head, rows, note)


def _arithmetic(row: QualityRow) -> list[str]:
    if row.arithmetic_kl is None:
        return ["yardstick", "-"]
    total = row.weights_kl.value + row.arithmetic_kl.value
    return [spread(row.arithmetic_kl), f"{row.arithmetic_kl.value / total:.1%}" if total else "-"]


def forks(quality: Quality) -> Sheet | None:
    if not (first := quality.rows[0].forks):
        return None
    rows = [
        [label, *_forks(row.forks), *_forks(row.arithmetic_forks)]
        for label, row in zip(labels(quality), quality.rows, strict=True)
    ]
    head = ["", "from the reference", "at token", f"from {quality.yardstick}", "at token"]
    note = (
        f"The share of {counted(len(first.positions), 'prompt')} whose greedy text forks within "
        f"{counted(quality.max_tokens, 'token')}, and the median fork among those."
    )
    return Sheet("Forks in greedy text", head, rows, note)


def _forks(found: Forks | None) -> list[str]:
    if found is None:
        return ["-", "-"]
    low, high = found.rate.interval or (0, 1)
    median = "-" if found.median_position is None else f"{found.median_position:g}"
    return [f"{found.rate.value:.0%} ({low:.0%} to {high:.0%})", median]


def findings(quality: Quality) -> Iterator[str]:
    """Which rows really differ in mean KL divergence."""
    if quality.chunks == 1:
        yield "One chunk is too little text to tell."
        return
    names, alike = labels(quality), [pair for pair in quality.pairs if not pair.differs]
    if len(quality.pairs) == 1 and not alike:
        (pair,) = quality.pairs
        near, far = names if pair.difference.value > 0 else names[::-1]
        yield f"Yes: {near} is nearer the reference than {far}."
        return
    grouped: list[list[int]] = []
    unsure = {(pair.a, pair.b) for pair in alike}
    for a, b in sorted(unsure):
        if not any(a in group and b in group for group in grouped):
            group = [a, b]
            for other in range(b + 1, len(names)):
                if all((member, other) in unsure for member in group):
                    group.append(other)
            grouped.append(group)
            yield f"This text cannot tell apart {listed([names[index] for index in group])}."
    if len(alike) < len(quality.pairs):
        yield f"Every {'other ' if alike else ''}pair of rows differs by more than chance."


def spread(estimate: Estimate) -> str:
    """Three digits, and the interval's longer arm."""
    value = estimate.value
    if not 1e-4 <= value < 1e5:
        return f"{value:.1e}{_margin(estimate, '.0e')}" if value else "0"
    style = f".{max(2 - math.floor(math.log10(value)), 0)}f"
    return f"{value:{style}}{_margin(estimate, style)}"


def percent(estimate: Estimate) -> str:
    return f"{estimate.value:.1%}{_margin(estimate, '.1%')}"


def _margin(estimate: Estimate, style: str) -> str:
    if estimate.interval is None:
        return ""
    arm = max(abs(end - estimate.value) for end in estimate.interval)
    return f" ±{arm:{style}}".removesuffix("%")
