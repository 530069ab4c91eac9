"""The page of `qdiff compare`."""

from collections.abc import Iterator, Sequence

import numpy as np

from qdiff.arrays import first_difference
from qdiff.comparison.results import Candidate, Comparison, Pair, Side
from qdiff.files.model_file import ModelFile
from qdiff.reports.html import diagnosis, findings
from qdiff.reports.html.page import Content, facts, page, section, table, tag
from qdiff.reports.html.plot import SERIES
from qdiff.reports.terminal import comparison as words
from qdiff.runs.distance import scores_at
from qdiff.text.tokenizer import Tokenizer
from qdiff.wording import figure, quoted, size

LEGEND = ("both prefer the same token", SERIES[0]), ("they disagree", "bad")


def comparison_page(comparison: Comparison, file: ModelFile) -> str:
    tokenizer, focus = Tokenizer(file), comparison.focus
    sides = comparison.side(focus.a), comparison.side(focus.b)
    about = [("model", f"{file.path.name}, SHA-256 {file.sha256()}")]
    for side in comparison.runs:
        origin = diagnosis.engine_name(side.run), side.run.machine
        about.append((side.name, "; ".join(filter(None, origin))))
    prompt, presets = comparison.prompt.ids, list(words.presets(comparison.runs))
    return page(
        "qdiff compare",
        findings.verdict(comparison.diagnosis),
        section(
            "Texts",
            findings.folded_prompt(tokenizer.decode(prompt), len(prompt)),
            _texts(comparison.runs),
            _candidates(
                focus if focus.fork else next((p for p in comparison.pairs if p.fork), focus)
            ),
        ),
        section("Presets", facts(presets), note=words.ONLY_EMULATED) if presets else None,
        _margins(*sides, focus.fork, tokenizer),
        _distances(comparison),
        _cures(comparison) if comparison.cures else None,
        _diagnoses(comparison, sides, tokenizer),
        section("About these runs", facts(about), findings.bullets(comparison.notes)),
        subtitle=f"{file.path.name} · {_label(sides[0])} against {_label(sides[1])}",
    )


def _label(side: Side) -> str:
    return f"{side.name} (emulated)" if side.emulated else side.name


def _texts(runs: Sequence[Side]) -> Iterator[Content]:
    """Each text once, under the runs that wrote it, marked where it leaves another."""
    groups: dict[tuple[int, ...], list[Side]] = {}
    for side in runs:
        groups.setdefault(side.generated, []).append(side)
    for generated, sides in groups.items():
        forks = {first_difference(generated, other) for other in groups}
        pieces = [
            tag("mark", piece, class_="bad fork") if at in forks else piece
            for at, piece in enumerate(sides[0].pieces)
        ]
        yield tag("h3", ", ".join(map(_label, sides))), tag("div", pieces, class_="text")


def _candidates(pair: Pair) -> Content:
    if not pair.candidates:
        return None
    rows = [
        (name, tag("code", quoted(own.piece)), _lead(own))
        for name, own in zip((pair.a, pair.b), pair.candidates, strict=True)
    ]
    return table((f"Fork at token {pair.fork}", "chose", "lead over the other's choice"), rows, 2)


def _lead(own: Candidate) -> str:
    return (
        "-" if own.margin is None else f"{own.margin:.3f}{'' if own.own_logits else ' under f32'}"
    )


def _margins(a: Side, b: Side, fork: int | None, tokenizer: Tokenizer) -> Content:
    """The first side's lead of its best token, against how far the two sides' logits are apart."""
    parted = first_difference(a.shared.tokens.tolist(), b.shared.tokens.tolist())
    last = len(a.shared.tokens) if parted is None else parted
    steps = []
    for step in range(last - len(a.shared.prompt) + 1):
        ours, theirs = scores_at(a.shared, step), scores_at(b.shared, step)
        if not ours or not theirs:
            break
        _, in_a, in_b = np.intersect1d(ours[0], theirs[0], return_indices=True)
        with np.errstate(invalid="ignore"):
            differences = ours[1][in_a] - theirs[1][in_b]
        if len(differences := differences[np.isfinite(differences)]) < 2:
            break
        second, best = np.argsort(ours[1])[-2:]
        margin, noise = ours[1][best] - ours[1][second], 2**0.5 * differences.std()
        agree = ours[0][ours[1].argmax()] == theirs[0][theirs[1].argmax()]
        first, rival = (tokenizer.piece(int(ours[0][at])) for at in (best, second))
        title = f"{first!r} is {margin:.3g} ahead of {rival!r}; the noise is {noise:.2g}"
        steps.append((float(margin), float(noise), SERIES[0] if agree else "bad", title))
    if not steps:
        return None
    return section(
        "Margin against noise",
        findings.margin_plot(steps, LEGEND, fork if fork and fork <= len(steps) else None),
        note=f"The lead of the best token in {a.name}, on tokens that both runs read. "
        f"The noise is the difference between its logits and those of {b.name}.",
    )


def _distances(comparison: Comparison) -> Content:
    rows = [
        (f"{pair.a} vs {pair.b}", *words.figures(pair.distance), str(pair.fork or "-"))
        for pair in comparison.pairs
    ]
    against = {"reference", *(pair.a for pair in comparison.pairs if pair.b == "reference")}
    rows += [
        (f"{side.name} vs reference", *words.figures(side.from_reference), "")
        for side in comparison.runs
        if side.from_reference and side.name not in against
    ]
    head = "", "max abs diff, first step", "all steps", "mean KL", "same top", "fork"
    note = "The reference is the file's true answer, in float64." if comparison.reference else None
    return section("Logits", table(head, rows), note=note)


def _cures(comparison: Comparison) -> Content:
    focus = comparison.focus
    tried = [("as they are", focus, (comparison.side(focus.a), comparison.side(focus.b)))]
    tried += [(words.CURES[cure.name], cure.pair, cure.sides) for cure in comparison.cures]
    rows = [
        (
            name,
            figure(pair.distance.max_abs_diff),
            f"forks at {pair.fork}" if pair.fork else "same",
            " / ".join(words.milliseconds(side.cost) for side in sides if side.cost),
            " / ".join(size(side.cost.weight_bytes) for side in sides if side.cost),
        )
        for name, pair, sides in tried
    ]
    return section("Cures", table(("", "max abs diff", "text", "ms a token", "weights"), rows))


def _diagnoses(
    comparison: Comparison, sides: Sequence[Side], tokenizer: Tokenizer
) -> Iterator[Content]:
    for side, found in zip(sides, comparison.diagnosis.sides, strict=False):
        yield tag("h2", f"{_label(side)}, against the reference", class_="part")
        yield findings.verdict(found, diagnosis.place(found))
        yield diagnosis.sections(found, tokenizer, side.run)
