"""The report of `qdiff bench`."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from qdiff.numerics.setup import Setup
from qdiff.reports.terminal.layout import facts, section, table
from qdiff.speed.measure import Speeds, Timing
from qdiff.wording import counted


def speed_report(results: Sequence[Speeds]) -> Iterator[RenderableType]:
    ratios: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for speeds in results:
        rows = []
        for timing in sorted(speeds.ours + speeds.peers, key=_place):
            own = speeds.ratios(timing) if timing in speeds.ours else {}
            for peer, ratio in own.items():
                ratios[_label(timing), peer][_phase(timing)].append(ratio)
            rows.append(
                [
                    _phase(timing),
                    _label(timing) if timing in speeds.ours else timing.engine,
                    f"{timing.rate:,.1f}",
                    f"{min(timing.samples):,.1f} to {max(timing.samples):,.1f}",
                    ", ".join(f"{ratio:.2f}x" for ratio in own.values()),
                    _bandwidth(speeds, timing) if timing in speeds.ours else timing.detail,
                ]
            )
        head = ["", "engine", "tokens/s", "range", "of peer" if speeds.peers else "", ""]
        yield section(speeds.model, table(head, rows, align="lLrrrl"))

    lines = [("qdiff on", detail) for detail in dict.fromkeys(t.detail for t in results[0].ours)]
    # A terminal too narrow for the table cuts its labels, but not these.
    engines = dict.fromkeys(timing.engine for timing in results[0].ours)
    lines += [("emulated", engine) for engine in engines if Setup.parse(engine).emulated]
    for (engine, peer), phases in ratios.items():
        means = (f"{phase} {statistics.geometric_mean(r):.2f}x" for phase, r in phases.items())
        lines.append(("geometric mean", f"{engine} against {peer}: {', '.join(means)}"))
    yield facts(lines)


def _place(timing: Timing) -> tuple[bool, int]:
    return timing.phase != "prefill", timing.sequences or 0


def _phase(timing: Timing) -> str:
    return counted(timing.sequences, "sequence") if timing.sequences else timing.phase


def _label(timing: Timing) -> str:
    return timing.engine + " (emulated)" * Setup.parse(timing.engine).emulated


def _bandwidth(speeds: Speeds, timing: Timing) -> str:
    if timing.phase != "decode" or (timing.sequences or 1) > 1:
        return ""
    read = timing.rate * speeds.step_bytes[timing.engine]
    if speeds.bandwidth is None or "@" in timing.engine:
        return f"{read / 1e9:,.0f} GB/s"
    return f"{read / speeds.bandwidth:.0%} of {speeds.bandwidth / 1e9:.0f} GB/s"
