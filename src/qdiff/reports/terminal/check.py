"""The reports of `qdiff check` and `qdiff verify`."""

from collections.abc import Iterator

from rich.console import Group, RenderableType

from qdiff.comparison.sensitivity import Check
from qdiff.reports.terminal import layout
from qdiff.reports.terminal.layout import (
    BAD,
    GOOD,
    NOTABLE,
    QUIET,
    Cell,
    paragraph,
    section,
    styled,
)
from qdiff.runs.verification import Verification
from qdiff.wording import counted, figure, listed

FAILURES = {
    "version": "an unknown version",
    "model": "another model",
    "token": "a token is not the model's",
    "logits": "the logits differ",
    "digest": "the digest differs",
    "text": "the text was changed",
}


def report(check: Check) -> Iterator[RenderableType]:
    lengths = f"{counted(len(check.prompt_tokens), 'token')} in, {len(check.generated)} out"
    yield layout.facts(
        [
            ("setup", f"{check.setup}{' (emulated)' * check.emulated}, on {check.machine}"),
            ("run", f"{lengths}, digest {check.digest}"),
            ("text", styled(check.text)),
        ]
    )
    rows: list[list[Cell]] = []
    for index, one in enumerate(check.variations):
        same = one.digest == check.digest
        rows.append(
            [
                "" if index and one.kind == check.variations[index - 1].kind else one.kind,
                one.name + " (emulated)" * one.emulated,
                styled("same bits", GOOD) if same else styled(figure(one.max_abs_diff), NOTABLE),
                styled(f"forks at {one.fork}", BAD) if one.fork else "same",
            ]
        )
    yield layout.table(["change", "", "logits", "text"], rows, "llrr")
    yield Group(_conclusion(check), *(styled(note, QUIET) for note in check.notes))


def _conclusion(check: Check) -> RenderableType:
    title = styled(check.verdict.capitalize(), f"bold {layout.VERDICT_STYLES[check.verdict]}")
    if check.verdict == "identical":
        return paragraph(title, f": none of the {len(check.variations)} changes moves a bit.")
    moved = [one for one in check.variations if one.digest != check.digest]
    logits = listed(list(dict.fromkeys(one.kind for one in moved)))
    text = listed(list(dict.fromkeys(one.kind for one in moved if one.fork)))
    forks = {"": "the text does not", logits: "so does the text"}.get(text, f"the text with {text}")
    cure = "Under exact nothing does."
    if check.verdict == "bug":
        cure = "exact promises otherwise: please report this, with the output of `qdiff devices`."
    return paragraph(title, f": the logits change with {logits}, and {forks}. {cure}")


def verification_report(result: Verification) -> Iterator[RenderableType]:
    title = styled("Verified", f"bold {GOOD}")
    if result.failure:
        title = styled(f"Not verified: {FAILURES[result.failure]}", f"bold {BAD}")
    known = [("digest", result.digest), ("made on", result.machine)]
    facts = [(label, styled(value)) for label, value in known if value]
    yield section(title, paragraph(result.summary), *([layout.facts(facts)] if facts else []))
