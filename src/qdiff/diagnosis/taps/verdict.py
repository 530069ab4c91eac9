"""The verdict on a run's taps: the first operation that no rounding explains, and its bug."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from qdiff.diagnosis.catalogue.roundings import ORDER
from qdiff.diagnosis.catalogue.rows import overflow
from qdiff.diagnosis.emulation.forward import split_tap
from qdiff.diagnosis.results import Diagnosis, Operation
from qdiff.diagnosis.statistics.projection import Projection
from qdiff.diagnosis.statistics.regression import Regression
from qdiff.diagnosis.subject import Subject
from qdiff.diagnosis.taps.operations import OperationFits
from qdiff.diagnosis.taps.replay import HEAD, Replay
from qdiff.diagnosis.taps.reproducer import cut_reproducer
from qdiff.diagnosis.thresholds import OPERATION_SHARES, RATIOS, STANDS_OUT, TIGHT

SAVE = "`--reproducer FILE` saves the operation with its inputs."


def taps_verdict(subject: Subject, projection: Projection | None) -> Diagnosis:
    replayed = OperationFits(
        Replay(subject.model, subject.run, subject.calls, projection),
        subject.roundings,
        subject.calls,
    )
    hidden = _hidden_bug(subject, replayed)
    found = Diagnosis("expected", (), "", "taps", operations=replayed.operations(failed=hidden))
    first = next((operation for operation in found.operations if not operation.healthy), None)
    if first is None:
        return _healthy(subject, replayed, found)
    return _failing(subject, replayed, first, hidden.get(first.tap), found)


def beside_logits(tapped: Diagnosis, whole: Diagnosis) -> Diagnosis:
    """One verdict from those on the taps and on the logits."""
    named = whole.causes if whole.verdict == "bug" else ()
    both = replace(
        tapped.noting(*whole.evidence),
        causes=tapped.causes or named,
        error=whole.error,
        max_error=whole.max_error,
        spreads=whole.spreads,
        hypotheses=whole.hypotheses,
        choices=whole.choices,
    )
    if tapped.verdict != "expected":
        return both
    # Healthy taps that reach the logits leave no room for a bug that has no name.
    operations = tapped.operations
    is_proof = operations[-1].op == HEAD and all(o.unexplained < TIGHT for o in operations)
    if is_proof and not named and whole.verdict != "identical":
        return both
    return replace(whole.noting(*tapped.evidence), basis="taps", operations=operations)


def _hidden_bug(subject: Subject, replayed: OperationFits) -> dict[str, Regression]:
    """A small bug can pass for a rounding: a loosely matched one in attention, or float32's."""
    for tap in replayed.own:
        if tap not in replayed.fits:
            break
        is_loose = not replayed.fits[tap].matched and replayed.replay.attentions(tap)
        if not (is_loose or replayed.stands_out(tap)):
            continue
        if test := _named(subject, replayed, tap, thorough=False):
            return {tap: test}
    return {}


def _named(
    subject: Subject, replayed: OperationFits, tap: str, thorough: bool
) -> Regression | None:
    search = replayed.search(tap, subject.faults, thorough)
    if not (test := search.best) or test.explained < OPERATION_SHARES[0] or search.rivals(test):
        return None
    left = replayed.sizes[tap] * math.sqrt(max(1 - test.explained, 0))
    is_rounding = test.variant.rough or left < RATIOS[1] * replayed.allowance(tap)
    return test if is_rounding or test.explained > OPERATION_SHARES[1] else None


def _failing(
    subject: Subject,
    replayed: OperationFits,
    first: Operation,
    test: Regression | None,
    found: Diagnosis,
) -> Diagnosis:
    replay, tap, places = replayed.replay, first.tap, len(replayed.siblings(first.tap)) + 1
    failures = sum(o.op == first.op and not o.healthy for o in found.operations)
    reproducer = cut_reproducer(replay, tap, replayed.row_errors(tap))
    found = replace(found, verdict="bug", layer=first.layer, op=first.op, reproducer=reproducer)
    found = found.noting(
        f"On the engine's own input, {tap} is off by {first.own:.2g} (relative RMS), and by "
        f"{first.unexplained:.2g} after the nearest rounding. It inherits {first.inherited:.2g}.",
        f"The {found.operations.index(first)} taps before it are healthy. {first.op} fails in "
        f"{failures} of the {places} places where it is tapped.",
    )
    if (steps := len(replay.nodes(tap))) > 3:
        start = " and ".join(replay.stretches[tap][1]) or "the tokens"
        found = found.doubting(f"Any of the {steps} operations from {start} to {tap}.")

    if not np.isfinite(replay.observed[tap]).all():
        summary = f"The first values that are not finite are in {tap}."
        fix = f"{subject.step(overflow.fix)} {SAVE}"
        return replace(found, causes=(overflow.cause,), summary=summary, next_step=fix)
    if test := test or _named(subject, replayed, tap, thorough=True):
        found = found.noting(
            f"With {test.variant.words}, {test.explained:.1%} of that squared error goes: the "
            f"slope is {test.slope:.2f} ± {test.uncertainty:.2f}."
        )
        summary = f"The first bad operation is {tap}, which shows {test.variant.words}."
        fix = f"{subject.step(test.fault.fix)} {SAVE}"
        return replace(found, causes=(test.fault.cause,), summary=summary, next_step=fix)

    found = found.doubting(f"A tap that was saved wrongly: {tap} must be in the GGUF's own order.")
    has_product = any(node.op.matrices for node in replay.nodes(tap))
    if has_product and failures == places > 1 and first.own < STANDS_OUT * replayed.largest[tap]:
        summary = f"Every {first.op} has an error of a rounding's size, but of no known rounding."
        fix = f"Run the engine in floats, if it can. {SAVE}"
        return replace(found, verdict="inconclusive", summary=summary, next_step=fix)
    summary = f"The first bad operation is {tap}. No bug in the catalogue explains it."
    return replace(found, summary=summary, next_step=f"Debug that operation alone. {SAVE}")


def _healthy(subject: Subject, replayed: OperationFits, found: Diagnosis) -> Diagnosis:
    matched = sum(fit.matched for fit in replayed.fits.values())
    found = found.noting(
        f"Replayed on the engine's own input, {matched} of "
        f"{len(replayed.fits)} taps match a known rounding as closely as float32 can."
    )
    if loose := {split_tap(tap)[1]: None for tap, fit in replayed.fits.items() if not fit.matched}:
        found = found.doubting(f"A bug smaller than the rounding of {', '.join(loose)}.")
    if (last := found.operations[-1].tap) != HEAD:
        found = found.doubting(f"Anything after {last}.")

    squares: dict[str, float] = defaultdict(float)
    for operation in found.operations:
        fit = replayed.fits[operation.tap]
        if forbidden := tuple(cause for cause in fit.causes if cause not in subject.allowed):
            summary = f"{operation.tap} uses {fit.words}, which is not among the allowed roundings."
            place = replace(found, layer=operation.layer, op=operation.op)
            return replace(place, verdict="bug", causes=forbidden, summary=summary)
        if fit.causes and fit.causes[0] != ORDER:
            squares[fit.causes[0]] += operation.own**2
    causes = tuple(sorted(squares, key=lambda cause: -squares[cause])) or (ORDER,)
    summary = "Every tapped operation is right, up to its rounding."
    return replace(found, causes=causes, summary=summary)
