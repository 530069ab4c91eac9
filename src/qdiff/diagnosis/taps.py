"""Judges a run's taps: the first operation that no rounding explains, and its bug if known."""

from collections import Counter
from dataclasses import replace

import numpy as np

from qdiff.diagnosis.case import Case
from qdiff.diagnosis.lens import Lens
from qdiff.diagnosis.operations import Examination, split_tap
from qdiff.diagnosis.replay import Replay
from qdiff.diagnosis.reproducer import cut_reproducer
from qdiff.diagnosis.results import Diagnosis
from qdiff.diagnosis.roundings import ORDER
from qdiff.diagnosis.search import Test
from qdiff.engine.graph import Attention, MatMul

OVERFLOW = "overflow"
EXPLAINS = 0.6  # The share of an operation's squared error for which a bug is named.
SAVE = "`--reproducer FILE` saves the operation with its inputs."


def judge_taps(case: Case, lens: Lens | None) -> Diagnosis:
    replay = Replay(case.model, case.run, case.calls, lens)
    exam = Examination(replay, case.roundings, case.calls)
    hidden = _hidden_bugs(case, exam)
    operations = exam.operations(condemned=hidden)
    found = Diagnosis("expected", (), "", "taps", operations=operations)
    failing = [operation for operation in operations if not operation.healthy]
    if not failing:
        return _healthy(case, exam, found)

    first = failing[0]
    tap, sources = first.tap, replay.stretches[first.tap][1]
    steps = f"the {len(replay.nodes(tap))} operations from {' and '.join(sources) or 'the tokens'}"
    same = sum(operation.op == first.op for operation in failing)
    evidence = [
        f"On the engine's own input, {tap} is off by {first.own:.2g} (relative RMS), and by "
        f"{first.unexplained:.2g} after the nearest honest rounding. It inherits {first.inherited:.2g}.",
        f"The {operations.index(first)} taps before it are healthy. {first.op} fails in {same} of "
        f"the {len(exam.siblings(tap)) + 1} places where it is tapped.",
    ]
    found = replace(
        found,
        verdict="bug",
        layer=first.layer,
        op=first.op,
        evidence=tuple(evidence),
        not_ruled_out=(f"Any of {steps} to {tap}. More taps would tell which.",)
        * (len(replay.nodes(tap)) > 3),
        reproducer=cut_reproducer(replay, tap, exam.row_errors(tap)),
    )
    if not np.isfinite(replay.observed[tap]).all():
        causes = tuple(fault.cause for fault in case.faults if fault.cause == OVERFLOW)
        summary = f"The first values that are not finite are in {tap}."
        cures = [fault.cure for fault in case.faults if fault.cause == OVERFLOW]
        return replace(found, causes=causes, summary=summary, next_step=" ".join([*cures, SAVE]))
    if test := hidden.get(tap) or _named(exam.search(tap, case.faults, thorough=True).best):
        evidence.append(
            f"With {test.variant.words}, {test.explained:.1%} of that squared error goes: the slope "
            f"is {test.slope:.2f} ± {test.uncertainty:.2f}."
        )
        return replace(
            found,
            causes=(test.fault.cause,),
            summary=f"The first bad operation is {tap}, which shows {test.variant.words}.",
            evidence=tuple(evidence),
            next_step=f"{test.fault.cure} {SAVE}",
        )
    layout = f"A tap that was saved wrongly: {tap} must be in the GGUF's own order."
    found = replace(found, not_ruled_out=(*found.not_ruled_out, layout))
    rounds = any(isinstance(node.op, MatMul) for node in replay.nodes(tap))
    if rounds and same > max(1, len(exam.siblings(tap))) and first.own < 3 * exam.largest[tap]:
        summary = f"Every {first.op} has an error of a rounding's size, but of no known rounding."
        return replace(
            found,
            verdict="inconclusive",
            summary=summary,
            next_step=f"Run the engine in floats. {SAVE}",
        )
    summary = f"The first bad operation is {tap}. No bug in the catalogue explains it."
    return replace(found, summary=summary, next_step=f"Debug that operation alone. {SAVE}")


def _named(test: Test | None) -> Test | None:
    return test if test and test.explained > EXPLAINS else None


def _hidden_bugs(case: Case, exam: Examination) -> dict[str, Test]:
    """A small bug can pass for rounding in an operation that was not matched to the last bits."""
    found = {}
    for tap in exam.own:
        if tap not in exam.fits:
            break
        loose = not exam.fits[tap].matched
        if loose and any(isinstance(n.op, Attention) for n in exam.replay.nodes(tap)):
            if test := _named(exam.search(tap, case.faults, thorough=False).best):
                found[tap] = test
                break
    return found


def _healthy(case: Case, exam: Examination, found: Diagnosis) -> Diagnosis:
    squares: Counter[str] = Counter()
    for tap, fit in exam.fits.items():
        for cause in fit.causes[:1]:
            squares[cause] += exam.sizes[tap] ** 2  # type: ignore[assignment]
    causes = tuple(cause for cause, _ in squares.most_common() if cause != ORDER) or (ORDER,)
    matched = sum(fit.matched for fit in exam.fits.values())
    evidence = (
        f"Replayed on the engine's own input, {matched} of {len(exam.fits)} taps match a known "
        "rounding as closely as float32 can.",
    )
    loose = {split_tap(tap)[1]: None for tap, fit in exam.fits.items() if not fit.matched}
    doubts = (f"A bug smaller than the rounding of {', '.join(loose)}.",) * bool(loose)
    summary = "Every tapped operation is right, up to its rounding."
    found = replace(found, causes=causes, summary=summary, evidence=evidence, not_ruled_out=doubts)
    for tap, fit in exam.fits.items():
        if forbidden := tuple(cause for cause in fit.causes if cause not in case.allowed):
            layer, op = split_tap(tap)
            summary = f"{tap} uses {fit.words}, which is not among the allowed roundings."
            return replace(
                found, verdict="bug", causes=forbidden, summary=summary, layer=layer, op=op
            )
    return found
