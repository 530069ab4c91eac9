"""Why some of a text's tokens are beyond a near tie: the prompt, the sampler or the arithmetic."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from qdiff.arrays import Floats
from qdiff.diagnosis.catalogue.faults import sampling, tokenization
from qdiff.diagnosis.catalogue.variants import Fault, Variant
from qdiff.diagnosis.results import Diagnosis
from qdiff.diagnosis.statistics.effects import Effects
from qdiff.diagnosis.subject import Subject
from qdiff.diagnosis.thresholds import BUG_ODDS, LEANING, LEAST_TEMPERATURE, NEAR_TIE, RIVAL_ODDS
from qdiff.diagnosis.tokens.likelihood import AsSample, as_greedy, leaning
from qdiff.diagnosis.tokens.sampler import Picks, true_picks
from qdiff.text import readings
from qdiff.text.readings import Remark

SMALL_BUGS = "Any bug too small to change one of these tokens."


@dataclass(frozen=True)
class Fit:
    """A fault under which every token is the best, or in a near tie with it."""

    likelihood: float
    fault: Fault
    variant: Variant


def explain(
    subject: Subject,
    effects: Effects,
    picks: Picks,
    noise: Floats,
    sample: AsSample,
    found: Diagnosis,
) -> Diagnosis:
    def bug(fault: Fault, summary: str) -> Diagnosis:
        step = subject.step(fault.fix)
        return replace(found, verdict="bug", causes=(fault.cause,), summary=summary, next_step=step)

    def expected(summary: str, doubt: str) -> Diagnosis:
        return replace(found, verdict="expected", summary=summary, not_ruled_out=(doubt,))

    misses = int((picks.deficits() > NEAR_TIE * noise).sum())
    needed = sample.likelihood + math.log(BUG_ODDS)
    temperature = picks.temperature() or (sample.temperature if sample.plausible else None)
    if subject.greedy is False and temperature:
        summary = f"The text is a plausible sample at a temperature near {temperature}."
        return expected(summary, "Any bug that leaves the text fluent.")
    if reading := _other_reading(subject, picks, noise, needed):
        if reading.is_bug:
            return replace(bug(tokenization, reading.words), at_fault=reading.culprit)
        fits_another = expected(reading.words, SMALL_BUGS)
        return replace(fits_another, next_step=reading.cure, at_fault=reading.culprit)
    if misses > 1 and (penalty := picks.penalty(NEAR_TIE * noise)):
        return bug(sampling, f"The text is greedy under a repeat penalty of about {penalty}.")

    fits = sorted(_fits(subject, effects, picks, noise, sample), key=lambda fit: -fit.likelihood)
    doubts = [f"{fit.fault.cause}: {fit.variant.words}." for fit in fits[:3]]
    if misses > 1 and fits and fits[0].likelihood > needed:
        least = fits[0].likelihood - math.log(RIVAL_ODDS)
        causes = tuple(dict.fromkeys(fit.fault.cause for fit in fits if fit.likelihood > least))
        if len(causes) == 1:
            return bug(fits[0].fault, f"The text is greedy with {fits[0].variant.words}.")
        summary = "The text is greedy with any of several bugs."
        return replace(found, verdict="bug", summary=summary, candidates=causes).doubting(*doubts)
    if misses > 2 and not sample.plausible:
        summary = "The text is far from anything that this model writes after this prompt."
        doubt = "Another model or prompt, or a temperature well over 1."
        return replace(found, verdict="bug", summary=summary).doubting(*doubts, doubt)
    if misses > 2 and temperature and temperature >= LEAST_TEMPERATURE and not fits:
        summary = f"The text is not greedy: it looks sampled at a temperature near {temperature}."
        doubt = "A bug that leaves the text fluent, a 4-bit cache or another prompt."
        return bug(sampling, summary).doubting(doubt)
    doubts += ["A low temperature.", "A quantized cache.", "Another prompt, or a small bug."]
    summary = "Some tokens are beyond a near tie, but the text alone cannot say why."
    return replace(found, summary=summary).doubting(*doubts)


def _fits(
    subject: Subject, effects: Effects, picks: Picks, noise: Floats, sample: AsSample
) -> Iterator[Fit]:
    """A text that could be a sample is tried only against the faults that it leans towards."""
    may_fit = _screen(subject, picks, noise)
    for fault in subject.faults:
        if sample.plausible and not fault.fluent:
            continue
        usual = (variant for variant in fault.variants(subject.conditions) if not variant.rare)
        for index, variant in enumerate(usual):
            is_scout = sample.plausible and not index
            if not (is_scout or may_fit(variant)) or not (effect := effects.effect(variant)):
                continue
            logits = picks.logits + effect.values
            likelihood = as_greedy(logits, noise)
            # A bug that flattens the logits puts every token in a near tie, and explains none.
            if (
                picks.deficits(logits) <= NEAR_TIE * noise
            ).all() and likelihood > sample.likelihood:
                yield Fit(likelihood, fault, variant)
            lean = leaning(picks.logits, effect.values, max(sample.temperature, LEAST_TEMPERATURE))
            if is_scout and abs(lean) < LEANING:
                break


def _opening(subject: Subject, picks: Picks, noise: Floats) -> int | None:
    """The tokens up to the second miss, if a pass over them alone is much shorter.

    A cause must explain these too, and nearly none does.
    """
    misses = np.flatnonzero(picks.deficits() > NEAR_TIE * noise)[:2]
    if not len(misses):
        return None
    end = subject.conditions.call_ends[picks.positions[misses[-1]]]
    return int((picks.positions < end).sum()) if 4 * end < 3 * len(picks.history) else None


def _screen(subject: Subject, picks: Picks, noise: Floats) -> Callable[[Variant], bool]:
    if not (count := _opening(subject, picks, noise)):
        return lambda variant: True
    tokens = picks.history[: picks.positions[count - 1] + 1]

    def may_fit(variant: Variant) -> bool:
        baseline = subject.cache.baseline(tokens, picks.positions[:count])
        effect = subject.cache.effects(baseline, picks.ids[:count]).effect(variant)
        if not effect:
            return False
        deficits = picks.deficits(picks.logits[:count] + effect.values)
        return bool((deficits <= NEAR_TIE * noise[:count]).all())

    return may_fit


def _other_reading(subject: Subject, seen: Picks, noise: Floats, needed: float) -> Remark | None:
    if subject.meant is None or subject.tokens_seen:
        return None
    fits, model, count = [], subject.model, _opening(subject, seen, noise)
    for remark, ids in readings.other_readings(model.file, model.tokenizer, subject.meant):
        if count:
            opening = true_picks(subject.cache, ids, subject.run.generated[:count])[1]
            if (opening.deficits() > NEAR_TIE * noise[:count]).any():
                continue
        picks = true_picks(subject.cache, ids, subject.run.generated)[1]
        likelihood = as_greedy(picks.logits, noise)
        if (picks.deficits() <= NEAR_TIE * noise).all() and (
            likelihood > needed or not remark.is_bug
        ):
            fits.append((likelihood, remark))
    return max(fits, key=lambda fit: fit[0])[1] if fits else None
