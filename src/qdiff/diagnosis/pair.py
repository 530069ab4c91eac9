"""Judges two runs: together up to their fork, then each against the reference."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qdiff.diagnosis.catalogue.roundings import ORDER
from qdiff.diagnosis.emulation.emulator import Emulator
from qdiff.diagnosis.results import Diagnosis, PairDiagnosis
from qdiff.diagnosis.thresholds import CHAOTIC, FLOAT32_NOISE, FORBIDDEN, LARGER_ERROR
from qdiff.errors import QdiffError
from qdiff.runs import Run
from qdiff.runs.distance import distance as measure
from qdiff.runs.distance import length_gap, scores_of
from qdiff.text import readings
from qdiff.text.intended import IntendedPrompt
from qdiff.text.prompt import Prompt

ORDINALS = "first", "second"


def pair_verdict(
    model: Emulator, runs: tuple[Run, Run], diagnose: Callable[..., Diagnosis]
) -> PairDiagnosis:
    a, b = runs
    histories = [run.prompt + run.generated for run in runs]
    shared = next((i for i, (x, y) in enumerate(zip(*histories, strict=False)) if x != y), None)
    distance = _distance(a, b, min(map(len, histories)) if shared is None else shared)
    gap = length_gap(a, b)
    if shared is None and distance == 0 and measure(a, b).is_zero:
        return same_bits_verdict(gap)

    is_prompt = shared is not None and shared < max(len(run.prompt) for run in runs)
    meant = _same_text(model, a, b) if is_prompt else None
    sides = tuple(diagnose(run, prompt=meant) for run in runs)
    evidence = [f"The {n} run: {side.summary}" for n, side in zip(ORDINALS, sides, strict=True)]
    if distance is not None:
        evidence.insert(0, f"On the tokens that they share, the runs are {distance:.2g} RMS apart.")
    found = PairDiagnosis("inconclusive", (), "", sides=sides, evidence=tuple(evidence))

    if off := tuple(index for index, side in enumerate(sides) if side.verdict == "bug"):
        worst = sorted((sides[index] for index in off), key=lambda side: -(side.error or np.inf))
        who = "Both runs are" if len(off) == 2 else f"The {ORDINALS[off[0]]} run is"
        return replace(
            found,
            verdict="bug",
            causes=tuple(dict.fromkeys(cause for side in worst for cause in side.causes)),
            summary=f"{who} off. {worst[0].summary}",
            off=off,
            next_step=worst[0].next_step,
        )
    if is_prompt:
        summary = f"The runs were given different prompts, from position {shared}."
        seen = (side for run, side in zip(runs, sides, strict=True) if not run.is_text)
        if blaming := [side for side in seen if side.at_fault]:
            # Its first evidence is the check of its tokens.
            summary += f" {blaming[-1].evidence[0]}"
            return replace(found, summary=summary, next_step=blaming[-1].next_step)
        return replace(found, summary=summary, next_step=readings.TEMPLATE_CURE)
    for name, side in zip(ORDINALS, sides, strict=True):
        if side.verdict == "inconclusive":
            summary = f"The {name} run cannot be settled. {side.summary}"
            return replace(found, summary=summary, next_step=side.next_step)
    if shared is None and distance is None and not any(side.error for side in sides):
        if gap:
            return replace(found, verdict="expected", summary=f"The tokens agree. {gap}")
        return replace(found, verdict="identical", summary="The runs have the same tokens.")
    causes = _causes(runs, sides, distance)
    summary = "Both runs are right, up to their rounding."
    return replace(found, verdict="expected", causes=causes, summary=summary)


def same_bits_verdict(gap: str | None) -> PairDiagnosis:
    if gap is None:
        return PairDiagnosis("identical", (), "The runs have the same tokens and the same bits.")
    return PairDiagnosis(
        "expected",
        (),
        f"Every bit is the same as far as both runs go, but they are not identical. {gap}",
        next_step="Give both the same length (-n), and save a row for each step.",
    )


def _causes(
    runs: tuple[Run, Run], sides: tuple[Diagnosis, ...], distance: float | None
) -> tuple[str, ...]:
    """A rounding that both runs use only amplifies a difference that has another cause."""
    if distance is not None and 0 < distance < FLOAT32_NOISE * _spread(runs[0]):
        return (ORDER,)
    ordered = sorted(sides, key=lambda side: -(side.error or 0))
    causes = tuple(dict.fromkeys(c for side in ordered for c in side.causes if c != ORDER))
    errors = [side.error or 0 for side in ordered]
    if not causes or sides[0].causes != sides[1].causes or errors[0] > LARGER_ERROR * errors[1]:
        return causes or (ORDER,)
    labels = {run.setup.partition("@")[0] if run.setup else None for run in runs}
    fits = [{s.rounding for s in side.spreads if s.fits} for side in sides]
    alike = len(labels) == 1 and (fits[0] == fits[1] or errors[1] > CHAOTIC)
    return (ORDER, *causes) if alike else (*causes, ORDER)


def _distance(a: Run, b: Run, shared: int) -> float | None:
    """The RMS distance of the rows that both runs have for their first `shared` tokens."""
    positions, rows_a, rows_b = np.intersect1d(
        a.row_positions, b.row_positions, return_indices=True
    )
    variances = []
    for i, j in zip(rows_a[positions < shared], rows_b[positions < shared], strict=True):
        (ids_a, x), (ids_b, y) = scores_of(a, i), scores_of(b, j)
        if a.logits is None or b.logits is None:
            _, in_a, in_b = np.intersect1d(ids_a, ids_b, return_indices=True)
            x, y = x[in_a], y[in_b]
        if len(x) > 1:
            with np.errstate(invalid="ignore"):
                variances.append(np.where(x == y, 0, x - y).var(dtype=np.float64))
    return float(np.sqrt(np.mean(variances))) if variances else None


def _spread(run: Run) -> float:
    values = scores_of(run, 0)[1]
    return float(values[values > FORBIDDEN].std())


def _same_text(model: Emulator, a: Run, b: Run) -> IntendedPrompt | None:
    """Two splits of one text: the file's tokenizer says which is right."""
    try:
        text = model.tokenizer.decode(a.prompt)
        if text == model.tokenizer.decode(b.prompt):
            return IntendedPrompt(
                Prompt(text, tuple(readings.encode_decoded(model.tokenizer, text)))
            )
    except QdiffError:  # The file has no tokenizer that qdiff can use.
        pass
    return None
