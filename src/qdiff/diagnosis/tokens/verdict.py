"""Judges a run that has only tokens: was each one the best, or within a near tie of it?"""

import math
from dataclasses import replace

import numpy as np

from qdiff.arrays import Floats
from qdiff.diagnosis.catalogue.roundings import EIGHT_BIT, KnownRounding
from qdiff.diagnosis.results import Choice, Diagnosis
from qdiff.diagnosis.statistics.effects import Effects
from qdiff.diagnosis.statistics.projection import Error
from qdiff.diagnosis.subject import Subject
from qdiff.diagnosis.thresholds import FLIP_RATIO, NEAR_TIE, ROUNDING_ODDS, WIDEST
from qdiff.diagnosis.tokens.causes import SMALL_BUGS, explain
from qdiff.diagnosis.tokens.likelihood import AsSample, as_greedy
from qdiff.diagnosis.tokens.sampler import Picks, true_picks
from qdiff.errors import QdiffError

MORE = (
    "Record the top log-probabilities (`qdiff capture server`) or the logits. They show far "
    "smaller bugs than a text can."
)


def margin_noise(effects: Effects, error: Error) -> Floats:
    """The standard deviation of the difference of two logits, in each row."""
    sizes = effects.projection.sizes(error) * (FLIP_RATIO if effects.model.routers else 1)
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
    noises = _noises(subject, effects, picks)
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
    sample = AsSample.of(baseline.logits, picks.ids[:, 0])
    if covering := [r for r, noise in noises.items() if (deficits <= NEAR_TIE * noise).all()]:
        causes = tuple(dict.fromkeys(c for r in reversed(covering) for c in r.causes))
        odds = as_greedy(picks.logits, widest) - sample.likelihood
        is_greedy = subject.greedy or (subject.greedy is None and odds > math.log(ROUNDING_ODDS))
        return replace(
            found,
            verdict="expected",
            causes=causes if is_greedy else (),
            summary="Wherever the text leaves the reference's, the two tokens are in a near tie.",
            evidence=(*evidence, f"The least rounding that allows this is {covering[0].name}."),
            not_ruled_out=(SMALL_BUGS, *([] if is_greedy else ["A sampler, in so short a text."])),
        )
    if flips := effects.flips:  # A flipped router can change any one token.
        widest = np.maximum(widest, np.sqrt(2) * np.median(effects.projection.sizes(flips)))
    return explain(subject, effects, picks, widest, sample, found)


def _noises(subject: Subject, effects: Effects, picks: Picks) -> dict[KnownRounding, Floats]:
    """What each allowed common rounding does to the margins, from the least."""
    noises = {}
    for rounding in reversed(subject.roundings):
        is_allowed = rounding.common and subject.allowed.issuperset(rounding.causes)
        if is_allowed and (error := effects.emulated(rounding, subject.calls)):
            noises[rounding] = noise = margin_noise(effects, error)
            if rounding is EIGHT_BIT and (picks.deficits() > WIDEST * NEAR_TIE * noise).any():
                break
    return dict(sorted(noises.items(), key=lambda item: item[1].mean()))
