"""Findings that need no comparison of errors: NaN, and tokens that are not the run's own best."""

import numpy as np

from qdiff.diagnosis.catalogue.roundings import EIGHT_BIT
from qdiff.diagnosis.catalogue.rows import HALF_MAX, overflow
from qdiff.diagnosis.emulation.emulator import F32_NUMERICS
from qdiff.diagnosis.emulation.forward import Forward
from qdiff.diagnosis.logits.observation import Observation, broken_rows
from qdiff.diagnosis.results import Diagnosis
from qdiff.diagnosis.subject import Subject
from qdiff.diagnosis.thresholds import NEAR_TIE, OFFSET_SLACK, TELLING_LENGTH
from qdiff.diagnosis.tokens.verdict import margin_noise
from qdiff.text.readings import Remark

PEAK_TOKENS = 128


def nan_verdict(subject: Subject) -> Diagnosis:
    run, broken = subject.run, broken_rows(subject.run)
    tokens = run.tokens[: broken[0] + 1].tolist()
    subject.cache.baseline(tokens, broken[:1])  # Raises if the file is at fault.
    call = subject.calls[
        int(np.searchsorted(np.cumsum([c[0] for c in subject.calls]), broken[0] + 1))
    ]
    name, peak = _peak(subject, tokens[:PEAK_TOKENS])
    return Diagnosis(
        "bug",
        (overflow.cause,),
        f"{len(broken)} of {len(run.row_positions)} rows of logits hold NaN or overflow.",
        "logits" if run.logits is not None else "top-logprobs",
        evidence=(
            f"The first is at position {broken[0]}, in a call of {call[0]} tokens. The right "
            "logits there are finite.",
            f"The model's values reach {peak:,.0f} in {name}, and f16 ends at {HALF_MAX:,.0f}. A "
            "square or a block's sum gets there much sooner.",
        ),
        not_ruled_out=("A softmax over a row that is all masked, or memory that was never set.",),
        next_step=f"{subject.step(overflow.fix)} Taps show the first such operation.",
    )


def _peak(subject: Subject, tokens: list[int]) -> tuple[str, float]:
    """Where the largest activation is. It is nearly always at one of the first tokens."""
    names = [name for name in subject.model.graph.named if name.endswith(("ffn_act", ".out"))]

    def watch(forward: Forward) -> Forward:
        return forward.forced(names, ())

    values = subject.model.run(F32_NUMERICS, [(len(tokens), len(tokens))], watch, tokens)
    return max(((name, float(np.abs(x).max())) for name, x in values.items()), key=lambda p: p[1])


def check_sampler(subject: Subject, seen: Observation) -> Remark | None:
    """A run does not always say whether its tokens were chosen or given, so that is inferred."""
    run = subject.run
    is_stated = subject.greedy or run.prompt_length is not None or subject.meant is not None
    if subject.greedy is False or (len(run.prompt) == 1 and not is_stated):
        return None
    picks, rows = seen.own_picks()
    deficits = picks.deficits()
    if not len(deficits):
        return None
    if not (forks := int((deficits > 0).sum())):
        return Remark("Each generated token is the best of the run's own logits.")

    fact = f"{forks} of {len(deficits)} generated tokens are not the best of the run's own logits"
    penalty = (
        picks.penalty(OFFSET_SLACK * run.holds_logprobs) if forks > 1 or subject.greedy else None
    )
    if penalty and (is_stated or forks > 2):
        return Remark(f"{fact}, but all are under a repeat penalty of about {penalty}.", True)
    temperature = picks.temperature()
    how = f", as at a temperature near {temperature}" if temperature else ""
    if subject.greedy:
        return Remark(f"{fact}{how}.", True)
    if temperature and (is_stated or len(deficits) >= TELLING_LENGTH):
        noise = seen.effects.emulated(EIGHT_BIT, subject.calls)
        # Another correct engine's greedy tokens may have been given to this one.
        if noise and (deficits > NEAR_TIE * margin_noise(seen.effects, noise)[rows]).any():
            return Remark(f"{fact}{how}. (If that was meant, say --no-greedy.)", True)
    return Remark(f"{fact}. They look given, not chosen; if they were chosen, say --greedy.")
