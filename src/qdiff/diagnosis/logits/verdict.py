"""The verdict on a run's logits or top log-probabilities."""

from dataclasses import replace

import numpy as np

from qdiff.arrays import Floats
from qdiff.diagnosis.catalogue.faults import sampling
from qdiff.diagnosis.catalogue.fixes import RECORD_TAPS
from qdiff.diagnosis.catalogue.lookalikes import lookalike
from qdiff.diagnosis.catalogue.roundings import CURES, EIGHT_BIT, EXACT, FLOAT32, HALF_PRECISION
from qdiff.diagnosis.logits import wording
from qdiff.diagnosis.logits.attribution import Attribution, Decomposition
from qdiff.diagnosis.logits.observation import Observation
from qdiff.diagnosis.results import Diagnosis, Spread
from qdiff.diagnosis.statistics.fit import RoundingFit, surplus
from qdiff.diagnosis.subject import Subject
from qdiff.diagnosis.thresholds import (
    FEW_OUTLIERS,
    LEAST_PROMISE,
    REPEATED_SHARE,
    RUINED,
    SURPLUS,
)
from qdiff.diagnosis.tokens.verdict import choices, margin_noise

CANDIDATES = 3  # The most that are listed.


def measure(subject: Subject, seen: Observation, parts: Decomposition | None = None) -> Diagnosis:
    """The run's distance and each token's margin, with no verdict yet."""
    fit = parts.fit if parts else None
    # Only here is `f32`'s own error a visible part of the run's, and `reference` worth its time.
    is_close = parts is not None and not parts.bugs and _is_float32(seen, fit)
    error, largest = seen.distance(seen.baseline.reference if is_close else seen.baseline.logits)
    noise = fit.error if fit else seen.effects.emulated(EIGHT_BIT, subject.calls) or seen.error
    picks = seen.true_picks()
    return Diagnosis(
        "inconclusive",
        causes=(),
        summary="",
        basis=seen.basis,
        error=error,
        max_error=largest,
        choices=choices(picks, margin_noise(seen.effects, noise)[: len(picks.ids)]),
    )


def logits_verdict(subject: Subject, seen: Observation) -> Diagnosis:
    attribution = Attribution(subject, seen)
    parts = attribution.decompose()
    found, hypotheses = measure(subject, seen, parts), attribution.hypotheses(parts)
    found = replace(
        found,
        spreads=tuple(
            Spread(x.rounding.name, x.rounding.causes, x.size, x.correlation, x is parts.fit)
            for x in parts.rounding_fits
        ),
        hypotheses=hypotheses,
        not_ruled_out=wording.doubts(h for h in hypotheses if h.status == "open"),
    ).noting(wording.distance(found, seen))
    if kind := seen.precision.kind:
        found = found.noting(f"The logits were kept in {kind.name}. That counts as rounding.")

    if parts.trace:
        found = found.noting(wording.trace(parts.trace, seen))
    elif parts.bugs:
        rest = wording.rest(parts.fit, seen.projection.size(parts.rest))
        found = found.noting(*map(wording.test, parts.bugs), rest)
    if parts.bugs or not parts.fit:
        found = found.noting(*wording.shape(attribution.shape, attribution.conditions, seen))
    if parts.rivals:
        tests = parts.bugs[0], *parts.rivals
        words = " or ".join(test.variant.words for test in tests)
        summary = f"The logits show a bug, which may as well be {words}."
        causes = tuple(test.fault.cause for test in tests if test.fault is not lookalike)
        step = subject.step(RECORD_TAPS)
        return replace(found, verdict="bug", candidates=causes, summary=summary, next_step=step)
    if parts.bugs:
        return replace(
            found,
            verdict="bug",
            causes=tuple(test.fault.cause for test in parts.bugs),
            summary=f"The logits show {' and '.join(t.variant.words for t in parts.bugs)}.",
            next_step=" ".join(subject.step(test.fault.fix) for test in parts.bugs),
        )
    if outliers := _outliers(subject, seen, parts, found):
        return outliers
    if parts.fit:
        return _rounded(attribution, parts, parts.fit, found.noting(wording.fit(parts.fit)))
    return _unexplained(attribution, parts.rounding_fits, found)


def _outliers(
    subject: Subject, seen: Observation, parts: Decomposition, found: Diagnosis
) -> Diagnosis | None:
    """A few wrong logits in a row come from the head or the sampler. The sample may miss them."""
    match = parts.fit or min(parts.rounding_fits, key=lambda x: abs(np.log(x.ratio or 1.0)))
    floors = np.maximum(seen.projection.sizes(match.error), match.size) * (
        1 if seen.full is None else 0.5
    )
    if not (outliers := seen.outliers(floors)):
        return None
    found = replace(found, verdict="bug").noting(
        f"{len(outliers):,} logits are far more wrong than the rest of their rows. The first is "
        f"that of id {outliers[0][1]} after position {outliers[0][0]}."
    )
    repeats = np.mean([token in subject.run.tokens[: at + 1] for at, token in outliers[:1000]])
    if repeats > REPEATED_SHARE and len(outliers) > 2:
        summary = "The logits of tokens that came earlier were changed, as by a repeat penalty."
        step = subject.step(sampling.fix)
        return replace(found, causes=(sampling.cause,), summary=summary, next_step=step)
    if not parts.fit and len(outliers) > FEW_OUTLIERS * seen.projection.counts.sum():
        return None
    summary = "A few logits are far more wrong than the rest."
    return replace(found, summary=summary, next_step=wording.CHECK_THE_HEAD)


def _rounded(
    attribution: Attribution, parts: Decomposition, fit: RoundingFit, found: Diagnosis
) -> Diagnosis:
    subject, seen = attribution.subject, attribution.seen
    name, causes = fit.rounding.name, fit.rounding.causes
    if _is_float32(seen, fit) and _equals(seen, seen.baseline.reference):
        return replace(found, verdict="identical", summary="The logits are those of `reference`.")
    if fit.rounding is EXACT and _equals(seen, seen.baseline.under(EXACT.numerics)):
        summary = "The logits are those of `exact`, bit for bit."
        return replace(found, verdict="identical", summary=summary, not_ruled_out=())
    if forbidden := tuple(cause for cause in causes if cause not in subject.allowed):
        summary = f"The error is that of {name}, which is not among the allowed roundings."
        fix = f"{subject.step(CURES[forbidden[0]])} Or allow {' and '.join(forbidden)}."
        return replace(found, verdict="bug", causes=forbidden, summary=summary, next_step=fix)
    for test in attribution.tests:
        if test.suspect and not parts.rules_out(test):
            summary = f"The error has a rounding's size, but leans towards {test.variant.words}."
            return replace(found, summary=summary, next_step=wording.more(seen))
    if surplus(fit, parts.rounding_fits) > SURPLUS[1]:
        summary = "The error shows a rounding, but not the size that this rounding alone gives."
        found = found.noting(*wording.shape(attribution.shape, attribution.conditions, seen))
        found = found.doubting("A bug of about the noise's size.", wording.SECOND_ROUNDING)
        return replace(found, summary=summary, next_step=wording.WITHOUT_NOISE)

    if fit.rounding is FLOAT32 and seen.precision.kind:
        name, causes = f"float32, kept in {seen.precision.kind.name}", (HALF_PRECISION,)
    found = replace(
        found, verdict="expected", causes=causes, summary=f"The error is that of {name}."
    )
    if _is_float32(seen, fit):
        return found
    if not fit.correlated:
        found = found.doubting("Another rounding of this size: the cause rests on the size alone.")
    found, rows = found.doubting(wording.hidden(fit)), len(seen.projection.positions)
    if subject.model.routers:
        found = found.doubting(wording.FLIPS)
    changed = seen.changed_tops()
    if causes[0] in CURES and (fit.rounding.coarse or changed > max(2, RUINED * rows)):
        harm = f"It is no bug, but it changes the top token at {changed} of {rows} positions."
        return replace(found, next_step=f"{harm} {subject.step(CURES[causes[0]])}")
    return replace(found, next_step=wording.IF_IN_DOUBT)


def _unexplained(
    attribution: Attribution, rounding_fits: list[RoundingFit], found: Diagnosis
) -> Diagnosis:
    seen = attribution.seen
    if match := next((match for match in rounding_fits if match.nearly), None):
        at = seen.projection.positions[seen.projection.sizes(seen.error).argmax()]
        summary = f"The error is that of {match.rounding.name}, but far larger at position {at}."
        return replace(
            found.noting(wording.fit(match)), summary=summary, next_step=wording.IN_FLOATS
        )
    leads = [x for x in attribution.leads if x.significant and x.promise > LEAST_PROMISE]
    leads = [lead for lead in leads if lead.fault is not lookalike][:CANDIDATES]
    found = found.noting(wording.misfit(rounding_fits), *map(wording.lead, leads))
    if (layer := attribution.layer) and layer.significant and layer.promise > LEAST_PROMISE:
        found = found.noting(wording.layer(layer))
    found = replace(found, candidates=tuple(lead.fault.cause for lead in leads))
    found = found.doubting(wording.UNKNOWN_ROUNDING)
    if attribution.may_be_flips:
        summary = "No known rounding fits, but a router that flips at a near tie can do as much."
        return replace(found, summary=summary, next_step=attribution.subject.step(RECORD_TAPS))
    if attribution.fitter.leaves_doubt(seen.error, rounding_fits):
        summary = "The error has a rounding's size, but not the pattern of a known rounding."
        return replace(found, summary=summary, next_step=wording.more(seen))
    summary = "No known rounding gives this error, and no bug in the catalogue explains it."
    step = attribution.subject.step(RECORD_TAPS)
    return replace(found, verdict="bug", summary=summary, next_step=step)


def _is_float32(seen: Observation, fit: RoundingFit | None) -> bool:
    return fit is not None and fit.rounding is FLOAT32 and not seen.precision.kind


def _equals(seen: Observation, logits: Floats) -> bool:
    return seen.full is not None and np.array_equal(seen.full, logits.astype(seen.full.dtype))
