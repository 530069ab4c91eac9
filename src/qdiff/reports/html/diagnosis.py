"""The page of `qdiff diagnose`."""

import math
from collections.abc import Iterator, Sequence

from qdiff.diagnosis.results import Choice, Diagnosis, Operation
from qdiff.diagnosis.thresholds import NEAR_TIE
from qdiff.files.model_file import ModelFile
from qdiff.reports.html import findings
from qdiff.reports.html.page import Content, facts, page, section, table, tag
from qdiff.reports.html.plot import SERIES, Axis, Plot
from qdiff.runs.run import Run
from qdiff.text.tokenizer import Tokenizer

CHOICES = (
    ("the reference's choice", SERIES[0]),
    ("another, in a near tie", "unsure"),
    ("another, beyond a near tie", "bad"),
    ("another", "muted"),
)
STATUS_TONES = {"found": "bad", "open": "unsure", "ruled-out": "muted"}
DECADES = 7  # Of relative error that the grid's shades span, up to 1.


def diagnosis_page(found: Diagnosis, file: ModelFile, run: Run | None = None) -> str:
    engine = engine_name(run) if run else None
    about = [
        ("model", f"{file.path.name}, SHA-256 {file.sha256()}"),
        ("run", run.path.name if run and run.path else None),
        ("engine", engine),
        ("machine", run.machine if run else None),
        ("judged from", found.basis.replace("top-logprobs", "the top log-probabilities")),
    ]
    return page(
        "qdiff diagnose",
        findings.verdict(found, place(found)),
        sections(found, Tokenizer(file), run),
        section("About this run", facts(about)),
        subtitle=" · ".join(filter(None, (file.path.name, engine))),
    )


def engine_name(run: Run) -> str | None:
    if run.setup and run.setup.startswith(("candle-", "llamacpp-")):
        return f"{run.setup} (emulated)"
    return run.setup or run.engine


def place(found: Diagnosis) -> str | None:
    return found.op if found.layer is None else f"layer {found.layer}, {found.op}"


def sections(found: Diagnosis, tokenizer: Tokenizer, run: Run | None) -> Iterator[Content]:
    if found.operations:
        yield _operations(found.operations)
    if found.choices:
        yield _choices(found.choices, tokenizer, run)
    if found.hypotheses:
        yield _hypotheses(found)
    if found.spreads and found.error is not None:
        yield _spreads(found, found.error)
    if found.not_ruled_out:
        yield section("Not ruled out", findings.bullets(found.not_ruled_out))


def _choices(choices: Sequence[Choice], tokenizer: Tokenizer, run: Run | None) -> Content:
    generated = [choice for choice in choices if not run or choice.position >= len(run.prompt)]
    is_given = not generated or (run is not None and run.followed)
    choices = generated or choices
    fork = next((at for at, x in enumerate(choices, 1) if x.margin < 0 and not is_given), None)

    steps, words, stream = [], [], tokenizer.stream()
    for at, choice in enumerate(choices, 1):
        colour = "unsure" if choice.margin >= -NEAR_TIE * choice.noise else "bad"
        colour = SERIES[0] if choice.margin >= 0 else "muted" if is_given else colour
        title = (
            f"{tokenizer.piece(choice.token)!r} is {abs(choice.margin):.3g} "
            f"{'behind' if choice.margin < 0 else 'ahead of'} {tokenizer.piece(choice.rival)!r}; "
            f"the noise is {choice.noise:.2g}"
        )
        steps.append((choice.margin, choice.noise, colour, title))
        # A server may report no row for some tokens.
        after = choices[at - 2].position + 1 if at > 1 else choice.position
        skipped = run.tokens[after : choice.position].tolist() if run else []
        piece = "".join(map(stream.push, (*skipped, choice.token)))
        mark = f"{colour} fork" if at == fork else colour
        is_marked = choice.margin < 0 and not is_given
        words.append(tag("mark", piece, class_=mark, title=title) if is_marked else piece)

    before = run.tokens[: choices[0].position].tolist() if run else []
    note = "Each token's lead over the best other, in the reference: the file's true answer."
    return section(
        "Text, and margin against noise",
        findings.folded_prompt(tokenizer.decode(before), len(before)) if before else None,
        tag("div", words, stream.finish(), class_="text"),
        findings.margin_plot(steps, CHOICES, fork),
        note=f"{note} The engine was given these tokens." if is_given else note,
    )


def _operations(operations: Sequence[Operation]) -> Content:
    rows: dict[str, dict[int | None, Operation]] = {}
    for operation in operations:
        rows.setdefault(operation.op, {})[operation.layer] = operation
    layers = sorted({o.layer for o in operations if o.layer is not None}) or [0]

    def grid(title: str, is_own: bool) -> Content:
        head = (tag("th", str(x) if i % 4 == 0 else "") for i, x in enumerate(layers))
        lines = []
        for op, found in rows.items():
            if None in found:
                cells = [_cell(found[None], is_own, len(layers))]
            else:
                cells = [_cell(found.get(layer), is_own) for layer in layers]
            lines.append(tag("tr", tag("th", op), cells))
        body = tag("caption", title), tag("tr", tag("th", "layer"), head), lines
        return tag("table", body, class_="heat")

    scale = [
        tag("span", tag("i", class_=SERIES[0], style=_shade(10.0**-power)), f"1e-{power}")
        for power in range(DECADES, 0, -2)
    ]
    return section(
        "Error by layer and operation",
        tag("div", grid("Its own", True), grid("Inherited from its input", False), class_="pair"),
        tag("figcaption", scale, tag("span", tag("i", class_="bad"), "no known rounding fits")),
        tag("details", tag("summary", "Figures and roundings"), _roundings(operations)),
        note="Each operation is replayed on the engine's own input. Errors are relative RMS.",
    )


def _cell(operation: Operation | None, is_own: bool, span: int | None = None) -> Content:
    if operation is None:
        return tag("td", class_="absent")
    title = (
        f"{operation.tap}: own {operation.own:.1e}, inherited {operation.inherited:.1e}; "
        f"{operation.rounding or 'no known rounding fits'}"
    )
    if is_own and not operation.healthy:
        return tag("td", class_="bad", title=title, colspan=span)
    shade = _shade(operation.own if is_own else operation.inherited)
    return tag("td", class_=SERIES[0], style=shade, title=title, colspan=span)


def _shade(error: float) -> str:
    share = 1 + math.log10(max(error, 10.0**-DECADES)) / DECADES if error < 1 else 1
    return f"opacity:{0.06 + 0.94 * share**2:.2f}"


def _roundings(operations: Sequence[Operation]) -> Content:
    groups: dict[tuple[str, str | None], list[Operation]] = {}
    for operation in sorted(operations, key=lambda o: o.healthy):
        groups.setdefault((operation.op, operation.rounding), []).append(operation)
    rows = [
        (
            op,
            rounding or tag("b", f"none fits, first in {group[0].tap}", class_="bad"),
            str(len(group)),
            *(
                f"{max(getattr(o, x) for o in group):.1e}"
                for x in ("own", "unexplained", "inherited")
            ),
        )
        for (op, rounding), group in groups.items()
    ]
    return table(("operation", "rounding", "taps", "own", "after rounding", "inherited"), rows, 2)


def _hypotheses(found: Diagnosis) -> Content:
    firsts = {h.cause: h for h in reversed(found.hypotheses)}
    rows = [
        (
            h.description,
            tag("b", h.status.replace("-", " "), class_=STATUS_TONES[h.status]),
            f"{h.size:.2g}",
            f"{h.slope:.2f} ± {h.uncertainty:.2f}",
        )
        for h in found.hypotheses
        if h is firsts[h.cause] or h.status != "ruled-out"
    ]
    return section(
        "Bugs tried",
        table(("bug", "", "RMS effect", "slope"), rows, labels=2),
        note="The slope of the run's error on the bug's effect is 1 with the bug, and 0 without.",
    )


def _spreads(found: Diagnosis, error: float) -> Content:
    spreads = sorted(found.spreads, key=lambda spread: spread.error)
    x = Axis.logarithmic("RMS error of the logits", [error, *(s.error for s in spreads)])
    plot = Plot(x, Axis.categories([s.rounding for s in spreads]), height=60 + 22 * len(spreads))
    plot.rule(error, f"this run, {error:.2g}", findings.TONES[found.verdict])
    for row, spread in enumerate(spreads):
        title = f"{spread.error:.2g}, correlation with the run {spread.correlation:.2f}"
        plot.dot(spread.error, row, "good" if spread.fits else "muted", title, radius=4.5)
    legend = [("fits the run", "good")] * any(spread.fits for spread in spreads)
    return section("Roundings on these tokens", plot.render("The error of each rounding", legend))
