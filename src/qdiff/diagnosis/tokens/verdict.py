"""Judges a run that has only tokens: was each one the best, or within a near tie of it?"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qdiff.arrays import Floats
from qdiff.diagnosis.catalogue.faults import Conditions, sampling
from qdiff.diagnosis.results import Choice, Diagnosis
from qdiff.diagnosis.statistics.effects import Baseline, Effects, EffectsCache
from qdiff.diagnosis.statistics.projection import Error
from qdiff.diagnosis.subject import Subject
from qdiff.diagnosis.thresholds import GARBLED, LEAST_TEMPERATURE, NEAR_TIE, SAMPLED_RANK, TEXT_GAIN
from qdiff.diagnosis.tokens import sampler
from qdiff.diagnosis.tokens.sampler import Picks
from qdiff.errors import QdiffError
from qdiff.text import readings
from qdiff.text.readings import Remark

MORE = (
    "Record the top log-probabilities (`qdiff capture server`) or the logits. They show far "
    "smaller bugs than a text can."
)
SMALL_BUGS = "Any bug too small to change one of these tokens."


def true_picks(
    cache: EffectsCache, prompt: Sequence[int], generated: Sequence[int]
) -> tuple[Baseline, Picks]:
    history = [*prompt, *generated]
    baseline = cache.baseline(history[:-1], np.arange(len(prompt) - 1, len(history) - 1))
    return baseline, sampler.picks(history, baseline.positions, baseline.logits)


def margin_noise(effects: Effects, error: Error) -> Floats:
    """The standard deviation of the difference of two logits, in each row."""
    sizes = effects.projection.sizes(error)
    return np.sqrt(2) * np.maximum(sizes, np.median(sizes))  # One draw may be small by luck.


def choices(picks: Picks, noise: Floats) -> tuple[Choice, ...]:
    columns = (
        picks.positions + 1,
        picks.ids[:, 0],
        picks.ids[:, 1],
        -np.diff(picks.logits[:, :2])[:, 0],
        noise,
    )
    return tuple(Choice(*row) for row in zip(*(x.tolist() for x in columns), strict=True))


def text_verdict(subject: Subject) -> Diagnosis:
    run = subject.run
    if not run.generated:
        raise QdiffError(
            f"{run.name} has no logits, taps or generated tokens, so there is nothing to judge. "
            "Save logits too, or prompt_length."
        )
    baseline, picks = true_picks(subject.cache, run.prompt, run.generated)
    effects = subject.cache.effects(baseline, picks.ids)
    noises = {
        rounding: margin_noise(effects, error)
        for rounding in subject.roundings
        if rounding.common and subject.allowed.issuperset(rounding.causes)
        if (error := effects.emulated(rounding, subject.calls))
    }
    noises = dict(sorted(noises.items(), key=lambda item: item[1].mean()))
    widest = [*noises.values()][-1]
    deficits, slack = picks.deficits(), NEAR_TIE * widest
    found = Diagnosis(
        "inconclusive", (), "", "text", choices=choices(picks, widest), next_step=MORE
    )
    count, forks = len(deficits), int((deficits > 0).sum())
    if not forks:
        summary = f"All {count} tokens are the reference's own greedy choices."
        return replace(found, verdict="identical", summary=summary, not_ruled_out=(SMALL_BUGS,))

    worst = int((deficits / widest).argmax())
    token, rival = (subject.model.tokenizer.piece(int(i)) for i in picks.ids[worst, :2])
    evidence = (
        f"{forks} of {count} tokens are not the reference's best, and {(deficits > slack).sum()} "
        "of those are beyond a near tie.",
        f"The furthest is token {worst + 1}: {token!r} is {deficits[worst]:.3g} behind {rival!r}, "
        f"where rounding moves a margin by about {widest[worst]:.2g}.",
    )
    found = replace(found, evidence=evidence)
    if covering := [r for r, noise in noises.items() if (deficits <= NEAR_TIE * noise).all()]:
        return replace(
            found,
            verdict="expected",
            causes=tuple(dict.fromkeys(c for r in reversed(covering) for c in r.causes)),
            summary="Wherever the text leaves the reference's, the two tokens are in a near tie.",
            evidence=(*evidence, f"The least rounding that allows this is {covering[0].name}."),
            not_ruled_out=(SMALL_BUGS,),
        )
    return _explain(subject, effects, picks, slack, found)


def _explain(
    subject: Subject, effects: Effects, picks: Picks, slack: Floats, found: Diagnosis
) -> Diagnosis:
    """Why some tokens are beyond a near tie: the prompt, the sampler, then the arithmetic."""

    def bug(cause: str, summary: str, fix: str) -> Diagnosis:
        return replace(found, verdict="bug", causes=(cause,), summary=summary, next_step=fix)

    deficits = picks.deficits()
    misses, temperature = int((deficits > slack).sum()), picks.temperature()
    if reading := _other_reading(subject, slack):
        if reading.is_bug:
            return bug(readings.CAUSE, reading.words, readings.CURE)
        return replace(
            found,
            verdict="expected",
            summary=reading.words,
            next_step=readings.TEMPLATE_CURE,
            not_ruled_out=(SMALL_BUGS,),
        )
    if subject.greedy is False and temperature:
        summary = f"The text is a plausible sample at a temperature near {temperature}."
        return replace(
            found,
            verdict="expected",
            summary=summary,
            not_ruled_out=("Any bug that leaves the text fluent.",),
        )
    if misses > 1 and (penalty := picks.penalty(slack)):
        summary = f"The text is greedy under a repeat penalty of about {penalty}."
        return bug(sampling.cause, summary, sampling.fix)

    fitting = []
    for fault in subject.faults:
        for variant in fault.variants(Conditions(subject.model, len(effects.tokens))):
            if effect := effects.effect(variant):
                left = picks.deficits(picks.logits + effect.values)
                if (left <= slack).all():
                    fitting.append((left.sum(), fault, variant))
    fitting.sort(key=lambda fit: fit[0])
    if fitting and misses > 1 and fitting[0][0] < deficits.sum() / TEXT_GAIN:
        _, fault, variant = fitting[0]
        return bug(fault.cause, f"The text is greedy with {variant.words}.", fault.fix)
    if misses > 2 and temperature and temperature >= LEAST_TEMPERATURE:
        summary = f"The text is not greedy: it looks sampled at a temperature near {temperature}."
        doubt = "A bug that leaves the text fluent, a 4-bit cache or another prompt."
        return replace(bug(sampling.cause, summary, sampling.fix), not_ruled_out=(doubt,))
    if misses > 2 and (picks.ranks() >= SAMPLED_RANK).mean() > GARBLED:
        summary = "The text is far from anything that this model writes after this prompt."
        return replace(
            found, verdict="bug", summary=summary, not_ruled_out=("Another model or prompt.",)
        )
    doubts = [f"{fault.cause}: {variant.words}." for _, fault, variant in fitting[:3]]
    doubts += ["A low temperature.", "A quantized cache.", "Another prompt, or a small bug."]
    summary = "Some tokens are beyond a near tie, but the text alone cannot say why."
    return replace(found, summary=summary, not_ruled_out=tuple(doubts))


def _other_reading(subject: Subject, slack: Floats) -> Remark | None:
    if subject.meant is None or subject.tokens_seen:
        return None
    fits = []
    for remark, ids in readings.other_readings(
        subject.model.file, subject.model.tokenizer, subject.meant
    ):
        deficits = true_picks(subject.cache, ids, subject.run.generated)[1].deficits()
        if (deficits <= slack).all():
            fits.append((deficits.sum(), remark))
    return min(fits, key=lambda fit: fit[0])[1] if fits else None
