"""The report of bare `qdiff`. Every figure and every claim in it comes from this run."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType

from qdiff.comparison.demo import CPU, CPU_DEQ, METAL, METAL_DEQ, Experiment
from qdiff.making.demo import NAME
from qdiff.reports.terminal import comparison as parts
from qdiff.reports.terminal import layout
from qdiff.reports.terminal.layout import GOOD, NOTABLE, Cell, paragraph, section, styled
from qdiff.wording import figure, quoted, size

ROWS = (
    (CPU, METAL, "8-bit activations"),
    (CPU_DEQ, METAL, "f16 weights"),
    (METAL, METAL_DEQ, "f16 weights"),
    (CPU_DEQ, METAL_DEQ, "the order of sums"),
)


def report(experiments: Sequence[Experiment]) -> Iterator[RenderableType]:
    last = experiments[-1].comparison
    on_gpu = [side for side in last.runs if "@" in side.name]
    yield Group(
        styled("One model, one prompt, greedy decoding. Do a CPU and a GPU agree?", "bold"),
        paragraph(
            f"This is {NAME}, rounded as candle rounds it on a CPU and on Apple's Metal. Both are "
            "emulated on this CPU. +deq dequantizes the weights to float32 at load."
        ),
        *(paragraph(f"{side.name} is real: {side.run.machine}.") for side in on_gpu[:1]),
        *(styled(note, NOTABLE) for note in last.notes),
    )
    for one in experiments:
        for tried in (*one.without_fork, one):
            yield _texts(tried, again=bool(one.without_fork) and tried is one)
    yield _differences(experiments)
    yield section(parts.verdict_title(last), paragraph(last.diagnosis.summary))
    yield _cure(experiments)


def _texts(one: Experiment, again: bool) -> RenderableType:
    comparison = one.comparison
    pair = comparison.pair(CPU, METAL)
    outcome = f"they fork at token {pair.fork}" if pair.fork else "they write the same text"
    question = f"{'another prompt, ' * again}{quoted(one.question)}"
    body = [parts.texts(comparison.runs)]
    if pair.fork:
        body += ["", parts.candidates(pair)]
    return section(f"{one.quantization}, {question}: {outcome}", *body)


def _differences(experiments: Sequence[Experiment]) -> RenderableType:
    comparisons = [one.comparison for one in experiments]
    names = [side.name for side in comparisons[0].runs]
    switched = any(side.setup and side.setup.switch for side in comparisons[0].runs)
    pairs = [(a, b, "" if switched else shows) for a, b, shows in ROWS]
    for gpu in (name for name in names if name.startswith("f32@")):
        pairs += [(CPU, gpu, "8-bit activations"), ("f32", gpu, "the order of sums")]
    rows: list[list[Cell]] = [
        [
            f"{a} vs {b}",
            *(figure(c.pair(a, b).distance.first_step_max_abs_diff) for c in comparisons),
            shows,
        ]
        for a, b, shows in pairs
    ]
    head = ["max abs diff", *(one.quantization for one in experiments), "what differs"]
    return section("The first step's logits", layout.table(head, rows, "lrrl"))


def _cure(experiments: Sequence[Experiment]) -> RenderableType:
    comparisons, costed = [one.comparison for one in experiments], experiments[-1]
    rows = []
    on_gpu = [side.name for side in costed.comparison.runs if "@" in side.name]
    for name in CPU, METAL, CPU_DEQ, "f32", "exact", *on_gpu:
        sides = [comparison.side(name) for comparison in comparisons]
        errors = (side.from_reference for side in sides)
        cost = sides[-1].cost
        assert cost is not None
        figures = [figure(error.first_step_max_abs_diff if error else None) for error in errors]
        rows.append([name, *figures, parts.milliseconds(cost), size(cost.weight_bytes)])
    head = [
        "max abs diff from the\ntrue answer (float64)",
        *(one.quantization for one in experiments),
        f"ms a token,\n{costed.quantization}",
        f"weights,\n{costed.quantization}",
    ]
    return section(
        "The cure",
        paragraph(
            "Dequantizing shrinks the difference, for more memory and time. qdiff's exact sums "
            "integers, so it keeps the weights packed and gives the same bits on every device."
        ),
        "",
        layout.table(head, rows),
        "",
        _proof(experiments),
    )


def _proof(experiments: Sequence[Experiment]) -> RenderableType:
    pairs = [one.exact.pair for one in experiments]
    style = f"bold {GOOD if all(pair.identical for pair in pairs) else layout.BAD}"
    figures = ", ".join(
        f"{figure(one.exact.pair.distance.max_abs_diff)} on {one.quantization}"
        for one in experiments
    )
    return styled(f"{pairs[0].a} vs {pairs[0].b}: {figures}", style)
