"""The parts that the pages of `diagnose` and `compare` share."""

from collections.abc import Iterable, Sequence

from qdiff.diagnosis.results import Diagnosis, PairDiagnosis
from qdiff.diagnosis.thresholds import NEAR_TIE
from qdiff.reports.html.page import Content, tag
from qdiff.reports.html.plot import SERIES, Axis, Plot

TONES = {"identical": "good", "expected": "good", "bug": "bad", "inconclusive": "unsure"}
PROMPT_CHARACTERS = 2000  # Of its end.
SMALLEST_MARGIN = 1e-6


def verdict(found: Diagnosis | PairDiagnosis, place: str | None = None) -> Content:
    labels = [tag("code", label) for label in (*found.causes, place) if label]
    return tag(
        "section",
        tag("h2", tag("strong", found.verdict), labels),
        tag("p", prose(found.summary), class_="summary"),
        bullets(found.evidence),
        tag("p", tag("b", "Next: "), prose(found.next_step)) if found.next_step else None,
        class_=f"verdict {TONES[found.verdict]}",
    )


def prose(sentence: str) -> Content:
    """A sentence, with what is between backticks as code."""
    parts = sentence.split("`")
    if len(parts) % 2 == 0:
        return sentence
    return [tag("code", part) if index % 2 else part for index, part in enumerate(parts)]


def bullets(sentences: Sequence[str]) -> Content:
    return tag("ul", (tag("li", prose(each)) for each in sentences)) if sentences else None


def folded_prompt(text: str, count: int) -> Content:
    shown = text if len(text) <= PROMPT_CHARACTERS else "…" + text[-PROMPT_CHARACTERS:]
    title = f"The prompt, {count:,} token{'s' * (count != 1)}"
    return tag("details", tag("summary", title), tag("div", shown, class_="text"))


def margin_plot(
    steps: Sequence[tuple[float, float, str, str]],
    legend: Iterable[tuple[str, str]],
    fork: int | None = None,
) -> Content:
    """Each step is a margin, the standard deviation of its noise, a colour and a title."""
    margins = [max(abs(margin), SMALLEST_MARGIN) for margin, *_ in steps]
    ties = [max(NEAR_TIE * noise, SMALLEST_MARGIN) for _, noise, *_ in steps]
    x = Axis.linear("token", [1, len(steps)], integers=True)
    y = Axis.logarithmic("margin, in logits", [*margins, *ties, min(ties) / 2])
    plot = Plot(x, y, height=200)
    edges = [(at + side, y.low, tie) for at, tie in enumerate(ties, 1) for side in (-0.5, 0.5)]
    plot.band(edges, SERIES[1])
    if fork:
        plot.rule(fork, "fork")
    for at, (margin, (_, _, colour, title)) in enumerate(zip(margins, steps, strict=True), 1):
        plot.dot(at, margin, colour, title, radius=4 if len(steps) < 100 else 2.5)
    used = {colour for _, _, colour, _ in steps}
    band = f"near tie: within {NEAR_TIE:g} standard deviations of the noise", f"{SERIES[1]} pale"
    entries = [entry for entry in legend if entry[1] in used]
    return plot.render("Each token's margin, against the noise", [*entries, band])
