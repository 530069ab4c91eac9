"""The verdict on a run's logits or top log-probabilities."""

from dataclasses import replace

import numpy as np

from qdiff.arrays import Floats
from qdiff.diagnosis.catalogue.faults import sampling
from qdiff.diagnosis.catalogue.roundings import EIGHT_BIT, EXACT, FLOAT32, HALF_PRECISION
from qdiff.diagnosis.logits import wording
from qdiff.diagnosis.logits.attribution import Account, Inquiry
from qdiff.diagnosis.logits.observation import Observation
from qdiff.diagnosis.results import Diagnosis, Spread
from qdiff.diagnosis.statistics.fit import Likeness
from qdiff.diagnosis.statistics.regression import Test
from qdiff.diagnosis.subject import Case
from qdiff.diagnosis.thresholds import FEW_OUTLIERS, REPEATED_SHARE, SUSPECT, SUSPECT_SHARE
from qdiff.diagnosis.tokens.verdict import choices, margin_noise


def measure(case: Case, seen: Observation, account: Account | None = None) -> Diagnosis:
    """The run's distance and each token's margin, with no verdict yet."""
    fit = account.fit if account else None
    # Only here is `f32`'s own error a visible part of the run's, and `reference` worth its time.
    is_close = account is not None and not account.bugs and _is_float32(seen, fit)
    error, largest = seen.distance(seen.truth.reference if is_close else seen.truth.logits)
    noise = fit.error if fit else seen.trial.honest(EIGHT_BIT, case.calls) or seen.error
    picks = seen.true_picks()
    return Diagnosis(
        "inconclusive",
        causes=(),
        summary="",
        basis=seen.basis,
        error=error,
        max_error=largest,
        choices=choices(picks, margin_noise(seen.trial, noise)[: len(picks.ids)]),
    )


def judge_logits(case: Case, seen: Observation) -> Diagnosis:
    inquiry = Inquiry(case, seen)
    account = inquiry.account()
    found, hypotheses = measure(case, seen, account), inquiry.hypotheses(account)
    found = replace(
        found,
        spreads=tuple(
            Spread(x.rounding.name, x.rounding.causes, x.size, x.correlation, x is account.fit)
            for x in account.likenesses
        ),
        hypotheses=hypotheses,
        not_ruled_out=tuple(wording.doubt(h) for h in hypotheses if h.status == "open"),
    ).noting(wording.distance(found, seen))
    if kind := seen.storage.kind:
        found = found.noting(f"The logits were kept in {kind.name}. That counts as rounding.")

    if account.trace:
        found = found.noting(wording.trace(account.trace, seen))
    elif account.bugs:
        rest = wording.rest(account.fit, seen.lens.size(account.rest))
        found = found.noting(*map(wording.test, account.bugs), rest)
    if account.bugs:
        return replace(
            found,
            verdict="bug",
            causes=tuple(test.fault.cause for test in account.bugs),
            summary=f"The logits show {' and '.join(t.variant.words for t in account.bugs)}.",
            next_step=" ".join(test.fault.cure for test in account.bugs),
        )
    if strays := _strays(case, seen, account, found):
        return strays
    if account.fit:
        doubts = [test for test in inquiry.tests if not account.clears(test)]
        return _honest(inquiry, account.fit, doubts, found.noting(wording.fit(account.fit)))
    return _unexplained(inquiry, account.likenesses, found)


def _strays(case: Case, seen: Observation, account: Account, found: Diagnosis) -> Diagnosis | None:
    """A few wrong logits in a row come from the head or the sampler. The sample may miss them."""
    like = account.fit or min(account.likenesses, key=lambda x: abs(np.log(x.ratio or 1.0)))
    floors = np.maximum(seen.lens.sizes(like.error), like.size) * (1 if seen.full is None else 0.5)
    if not (strays := seen.strays(floors)):
        return None
    found = replace(found, verdict="bug").noting(
        f"{len(strays):,} logits are far more wrong than the rest of their rows. The first is "
        f"that of id {strays[0][1]} after position {strays[0][0]}."
    )
    repeats = np.mean([token in case.run.tokens[: at + 1] for at, token in strays[:1000]])
    if repeats > REPEATED_SHARE and len(strays) > 2:
        summary = "The logits of tokens that came earlier were changed, as by a repeat penalty."
        return replace(found, causes=(sampling.cause,), summary=summary, next_step=sampling.cure)
    if not account.fit and len(strays) > FEW_OUTLIERS * seen.lens.counts.sum():
        return None
    summary = "A few logits are far more wrong than the rest."
    return replace(found, summary=summary, next_step=wording.CHECK_THE_HEAD)


def _honest(inquiry: Inquiry, fit: Likeness, doubts: list[Test], found: Diagnosis) -> Diagnosis:
    seen, name, causes = inquiry.seen, fit.rounding.name, fit.rounding.causes
    if _is_float32(seen, fit) and _equals(seen, seen.truth.reference):
        return replace(found, verdict="identical", summary="The logits are those of `reference`.")
    is_exact = fit.rounding is EXACT and fit.correlation > 0.999
    if is_exact and _equals(seen, seen.truth.under(EXACT.numerics)):
        summary = "The logits are those of `exact`, bit for bit."
        return replace(found, verdict="identical", summary=summary, not_ruled_out=())
    if forbidden := tuple(cause for cause in causes if cause not in inquiry.case.allowed):
        summary = f"The error is that of {name}, which is not among the allowed roundings."
        cure = f"Turn that rounding off, or allow {' and '.join(forbidden)}."
        return replace(found, verdict="bug", causes=forbidden, summary=summary, next_step=cure)
    for test in doubts:
        leans = test.slope > max(0.5, SUSPECT * test.uncertainty)
        if leans and (not test.excluded or test.explained > SUSPECT_SHARE):
            summary = f"The error has an honest size, but leans towards {test.variant.words}."
            return replace(found, summary=summary, next_step=wording.more(seen))

    if fit.rounding is FLOAT32 and seen.storage.kind:
        name, causes = f"float32, kept in {seen.storage.kind.name}", (HALF_PRECISION,)
    found = replace(
        found, verdict="expected", causes=causes, summary=f"The error is that of {name}."
    )
    if _is_float32(seen, fit):
        return found
    if not fit.shown:
        found = found.doubting("Another rounding of this size: the cause rests on the size alone.")
    return replace(found.doubting(wording.hidden(fit)), next_step=wording.IF_IN_DOUBT)


def _unexplained(inquiry: Inquiry, likenesses: list[Likeness], found: Diagnosis) -> Diagnosis:
    seen = inquiry.seen
    if like := next((like for like in likenesses if like.nearly), None):
        at = seen.lens.positions[seen.lens.sizes(seen.error).argmax()]
        summary = f"The error is that of {like.rounding.name}, but far larger at position {at}."
        return replace(
            found.noting(wording.fit(like)), summary=summary, next_step=wording.IN_FLOATS
        )
    found = found.noting(wording.misfit(likenesses) + wording.where(seen, inquiry.scene.onset))
    found = found.doubting(wording.UNKNOWN_ROUNDING)
    if any(map(inquiry.ladder.leaves_doubt, likenesses)):
        summary = "The error has an honest size, but not the pattern of an honest rounding."
        return replace(found, summary=summary, next_step=wording.more(seen))
    summary = "No honest rounding gives this error, and no bug in the catalogue explains it."
    return replace(found, verdict="bug", summary=summary, next_step=wording.TAPS)


def _is_float32(seen: Observation, fit: Likeness | None) -> bool:
    return fit is not None and fit.rounding is FLOAT32 and not seen.storage.kind


def _equals(seen: Observation, logits: Floats) -> bool:
    return seen.full is not None and np.array_equal(seen.full, logits.astype(seen.full.dtype))
