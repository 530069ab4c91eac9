"""A diagnosis: the verdict, its evidence, what it leaves open and what to do next."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from rich.console import RenderableType

from qdiff.diagnosis.results import Diagnosis, Operation
from qdiff.reports.terminal import layout
from qdiff.reports.terminal.layout import BAD, GOOD, NOTABLE, QUIET, section, styled, table

SHOWN = 8  # Rows of a table. JSON has them all.
STATUS_STYLES = {"found": BAD, "open": NOTABLE, "ruled-out": QUIET}


def report(diagnosis: Diagnosis) -> Iterator[RenderableType]:
    causes = f" ({', '.join(diagnosis.causes)})" if diagnosis.causes else ""
    style = f"bold {layout.VERDICT_STYLES[diagnosis.verdict]}"
    yield layout.paragraph(styled(diagnosis.verdict + causes, style), ": ", diagnosis.summary)
    if diagnosis.evidence:
        yield section("Evidence", layout.bullets(diagnosis.evidence))
    if diagnosis.operations:
        yield from _operations(diagnosis.operations)
    if diagnosis.spreads:
        yield _spreads(diagnosis)
    if diagnosis.hypotheses:
        yield _hypotheses(diagnosis)
    if diagnosis.not_ruled_out:
        yield section("Not ruled out", layout.bullets(diagnosis.not_ruled_out))
    if diagnosis.next_step:
        yield section("Next step", layout.paragraph(diagnosis.next_step))


def plain_text(diagnosis: Diagnosis) -> str:
    return layout.render(*report(diagnosis), width=layout.MAX_WIDTH)


def as_json(diagnosis: Diagnosis) -> dict[str, Any]:
    fields = asdict(replace(diagnosis, reproducer=None))
    del fields["reproducer"]
    return fields


def _spreads(diagnosis: Diagnosis) -> RenderableType:
    spreads = sorted(diagnosis.spreads, key=lambda spread: (not spread.fits, -spread.correlation))
    rows = [
        (s.rounding, f"{s.error:.2g}", f"{s.correlation:.2f}", styled("fits" * s.fits, GOOD))
        for s in sorted(spreads[:SHOWN], key=lambda spread: spread.error)
    ]
    head = "rounding", "RMS error", "correlation with the run", ""
    return section("Roundings on these tokens", table(head, rows))


def _hypotheses(diagnosis: Diagnosis) -> RenderableType:
    firsts = {h.cause: h for h in reversed(diagnosis.hypotheses)}
    others = [h for h in diagnosis.hypotheses if h is not firsts[h.cause]]
    shown = {*firsts.values(), *[h for h in others if h.status != "ruled-out"][:SHOWN]}
    rows = [
        (
            h.description,
            f"{h.size:.2g}",
            f"{h.slope:.2f} ± {h.uncertainty:.2f}",
            styled(h.status.replace("-", " "), STATUS_STYLES[h.status]),
        )
        for h in diagnosis.hypotheses
        if h in shown
    ]
    head = "bug", "RMS effect", "slope", ""
    return section("Bugs tried (the slope is 1 with the bug, 0 without)", table(head, rows, "lrrl"))


def _operations(operations: tuple[Operation, ...]) -> Iterator[RenderableType]:
    if bad := [operation for operation in operations if not operation.healthy]:
        rows = [(o.tap, f"{o.own:.1e}", f"{o.inherited:.1e}", f"{o.unexplained:.1e}") for o in bad]
        head = "tap", "own error", "inherited", "after the nearest rounding"
        more = f", first {SHOWN} of {len(bad)}" if len(bad) > SHOWN else ""
        yield section(f"Failing operations{more}", table(head, rows[:SHOWN]))

    kinds: dict[str, list[Operation]] = {}
    for operation in operations:
        if operation.healthy:
            kinds.setdefault(operation.op, []).append(operation)
    healthy = []
    for op, group in kinds.items():
        counts = Counter(operation.rounding for operation in group).most_common()
        words = "; ".join(f"{name} ({n})" if len(counts) > 1 else f"{name}" for name, n in counts)
        own, left = max(o.own for o in group), max(o.unexplained for o in group)
        healthy.append((op, str(len(group)), f"{own:.1e}", f"{left:.1e}", words))
    if healthy:
        titles = "operation", "taps", "own error", "after rounding", "rounding"
        yield section(
            "Healthy operations (largest relative error)", table(titles, healthy, "lrrrl")
        )
