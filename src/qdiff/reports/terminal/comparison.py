"""The report of `qdiff compare`."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from qdiff.arrays import first_difference
from qdiff.comparison.results import Comparison, Cost, Cure, Pair, Side
from qdiff.reports.terminal import layout
from qdiff.reports.terminal.layout import GOOD, NOTABLE, QUIET, Cell, paragraph, section, styled
from qdiff.runs.distance import Distance
from qdiff.wording import counted, figure, listed, quoted, size

FORK_MARK = "▸"
CURES = {"dequantize": "dequantize both", "f32": "float activations", "exact": "exact"}
ADVICE = (
    "Change both sides as below. Where you cannot, test logits within a tolerance (qdiff.testing), "
    "never text for equality, and judge quality against the unquantized model (qdiff quality)."
)
ONLY_EMULATED = (
    "Presets are emulations. They have an engine's roundings and not its order of sums, so at a "
    "near tie the real engine may take either token."
)


def report(comparison: Comparison) -> Iterator[RenderableType]:
    runs, prompt = comparison.runs, counted(len(comparison.prompt.ids), "token")
    heading = paragraph(styled(comparison.model, "bold"), f", a prompt of {prompt}")
    yield Group(heading, *(styled(note, NOTABLE) for note in comparison.notes), *_origins(runs))
    yield section("Texts", texts(runs))
    forks = [pair for pair in comparison.pairs if pair.fork]
    if forks:
        shown = comparison.focus if comparison.focus.fork else forks[0]
        yield section(f"Fork at token {shown.fork}", candidates(shown))
    if found := list(presets(runs)):
        yield section("Presets", layout.facts(found), styled(ONLY_EMULATED, QUIET))
    if any(len(side.shared.row_positions) or side.run.step_hashes for side in runs):
        yield _differences(comparison)
    yield _verdict(comparison)
    if comparison.cures:
        yield section("Cures", ADVICE, "", cures(comparison), *_legend(comparison.cures))


def _origins(runs: Sequence[Side]) -> Iterator[Text]:
    if emulated := [side.name for side in runs if side.emulated]:
        yield styled(f"Emulated: {listed(emulated)}.", QUIET)
    for side in runs:
        if side.setup is None and (engine := side.run.setup or side.run.engine):
            yield styled(f"{side.name} is from {engine}.", QUIET)
    if any(side.setup and side.run.followed for side in runs):
        yield styled("The setups were fed a run's tokens, and chose none of their own.", QUIET)


def texts(runs: Sequence[Side]) -> RenderableType:
    """Each text once, under the runs that wrote it, marked where it first leaves another."""
    groups: dict[tuple[int, ...], list[Side]] = {}
    for side in runs:
        groups.setdefault(side.generated, []).append(side)
    blocks = []
    for generated, sides in groups.items():
        forks = {first_difference(generated, other) for other in groups}
        text = Text()
        for index, piece in enumerate(sides[0].pieces):
            if index in forks:
                text.append(FORK_MARK, f"bold {NOTABLE}")
            parted = any(fork is not None and fork <= index for fork in forks)
            text.append(styled(piece, NOTABLE if parted else ""))
        names = styled(", ".join(side.name for side in sides), QUIET)
        blocks.append(section(names, text or styled("(no text)", QUIET)))
    return Group(*blocks)


def presets(runs: Sequence[Side]) -> Iterator[tuple[str, str]]:
    for side in runs:
        if side.presets is not None:
            given = f"is the text of {listed(side.presets)}"
            yield side.name, given if side.presets else "is the text of no preset"


def candidates(pair: Pair) -> RenderableType:
    rows = []
    for name, own, other in zip(
        (pair.a, pair.b), pair.candidates, pair.candidates[::-1], strict=True
    ):
        line = f"chose {quoted(own.piece)}"
        if own.margin is not None:
            where = "above" if own.margin >= 0 else "below"
            whose = "in its logits" if own.own_logits else "under f32"
            line += f", {abs(own.margin):.3f} {where} {quoted(other.piece)} {whose}"
        rows.append((name, line))
    return layout.facts(rows)


def _differences(comparison: Comparison) -> RenderableType:
    rows = [
        [f"{pair.a} vs {pair.b}", *figures(pair.distance), str(pair.fork or "-")]
        for pair in comparison.pairs
    ]
    against = {pair.a for pair in comparison.pairs if pair.b == "reference"}
    rows += [
        [f"{side.name} vs reference", *figures(side.from_reference), ""]
        for side in comparison.runs
        if side.from_reference and side.name not in ("reference", *against)
    ]
    head = ["", "max abs diff,\nfirst step", "all\nsteps", "mean\nKL", "same\ntop", "fork"]
    lines = ["reference is the file's true answer, in float64."] if comparison.reference else []
    if any(pair.fork for pair in comparison.pairs):
        reruns = any(side.setup for side in comparison.runs)
        lines.append(
            f"Past a fork, setups are fed the tokens of {comparison.shared_with}."
            if reruns
            else "Run files are compared up to their fork."
        )
    return section("Logits", layout.table(head, rows), styled(" ".join(lines), QUIET))


def figures(distance: Distance) -> list[str]:
    kl, agreement = distance.mean_kl, distance.top1_agreement
    return [
        figure(distance.first_step_max_abs_diff),
        figure(distance.max_abs_diff),
        f"{kl:.1e}" if kl else figure(kl),
        "-" if agreement is None else f"{round(agreement * distance.steps)}/{distance.steps}",
    ]


def verdict_title(comparison: Comparison) -> Text:
    causes = f": {', '.join(comparison.causes)}" if comparison.causes else ""
    style = f"bold {layout.VERDICT_STYLES[comparison.verdict]}"
    return styled(comparison.verdict.capitalize() + causes, style)


def _verdict(comparison: Comparison) -> RenderableType:
    diagnosis, focus, title = comparison.diagnosis, comparison.focus, verdict_title(comparison)
    if len(comparison.pairs) > 1 and comparison.verdict != "identical":
        title = paragraph(title, styled(f" ({focus.a} vs {focus.b})"))
    body: list[RenderableType] = [paragraph(diagnosis.summary)]
    if diagnosis.evidence:
        body.append(layout.bullets(diagnosis.evidence))
    if diagnosis.next_step:
        body.append(paragraph(f"Next: {diagnosis.next_step}"))
    return section(title, *body)


def cures(comparison: Comparison) -> RenderableType:
    focus = comparison.focus
    rows = [_cure("as they are", focus, [comparison.side(name) for name in (focus.a, focus.b)])]
    rows += [_cure(CURES[cure.name], cure.pair, cure.sides) for cure in comparison.cures]
    head = ["", "first step", "all steps", "text", "ms a token", "weights"]
    return layout.table(head, rows)


def _cure(label: str, pair: Pair, sides: Sequence[Side]) -> list[Cell]:
    costs = [side.cost for side in sides if side.cost]
    return [
        styled(label, GOOD if pair.identical else ""),
        figure(pair.distance.first_step_max_abs_diff),
        figure(pair.distance.max_abs_diff),
        f"forks at {pair.fork}" if pair.fork else "same",
        " / ".join(map(milliseconds, costs)),
        " / ".join(dict.fromkeys(size(cost.weight_bytes) for cost in costs)),
    ]


def milliseconds(cost: Cost) -> str:
    return "-" if cost.seconds_per_token is None else f"{1000 * cost.seconds_per_token:.1f}"


def _legend(tried: Sequence[Cure]) -> Iterator[Text]:
    for cure in tried:
        line = f"{CURES[cure.name]}: {cure.pair.a} vs {cure.pair.b}"
        if cure.name == "exact" and cure.pair.identical:
            yield styled(f"{line}, every bit the same.", GOOD)
        else:
            yield styled(f"{line}.", QUIET)
