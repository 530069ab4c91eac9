"""The sentences of a verdict on logits."""

import numpy as np

from qdiff.diagnosis.logits.observation import Observation
from qdiff.diagnosis.results import Diagnosis, Hypothesis
from qdiff.diagnosis.statistics.fit import Likeness
from qdiff.diagnosis.statistics.regression import Test
from qdiff.diagnosis.statistics.retrace import Trace
from qdiff.diagnosis.thresholds import SIGNIFICANT

TAPS = "Record taps (`qdiff capture --taps`): replaying each operation shows the first bad one."
IF_IN_DOUBT = (
    "Nothing needs mending. To rule out smaller bugs, record taps (`qdiff capture --taps`) or run "
    "the engine in floats."
)
IN_FLOATS = (
    "One large activation can wipe out its block, which is no bug. Run the engine in floats, or "
    "record taps (`qdiff capture --taps`), to see whether that is all."
)
CHECK_THE_HEAD = "Check the output head's rows for those ids, and that no logit bias is set."
UNKNOWN_ROUNDING = "An honest rounding that qdiff does not know, such as FP8 or a scale per row."


def more(seen: Observation) -> str:
    if seen.full is None:
        return "Record a longer text, more log-probabilities per token, or the full logits."
    return "Save logits for every position of 64 tokens or more, or taps."


def distance(found: Diagnosis, seen: Observation) -> str:
    rows = len(seen.lens.positions)
    what = "logits" if seen.full is not None else f"top {seen.lens.counts.max()} log-probabilities"
    return (
        f"At {rows} position{'s' * (rows > 1)}, the {what} are {found.error:.2g} RMS from the "
        f"reference, and {found.max_error:.2g} at most."
    )


def test(found: Test) -> str:
    return (
        f"The error lies along the direction of {found.variant.words}: the slope is "
        f"{found.slope:.2f} ± {found.uncertainty:.2f}, and it explains {found.explained:.1%} of "
        "the squared error."
    )


def trace(found: Trace, seen: Observation) -> str:
    bug = f" and {found.bug.words}" if found.bug else ""
    return (
        f"Position 0 is {seen.lens.sizes(seen.error)[0]:.2g} RMS from the reference. With "
        f"{found.rounding.name}{bug}, it is reproduced to {found.distance:.1g}"
        f"{', which no honest rounding does' if found.bug else ''}."
    )


def rest(like: Likeness | None, size: float) -> str:
    if like is None:
        return f"What is left is {size:.2g} RMS."
    return f"What is left, {size:.2g} RMS, is the error of {like.rounding.name}."


def doubt(hypothesis: Hypothesis) -> str:
    if hypothesis.slope > SIGNIFICANT * hypothesis.uncertainty:
        return (
            f"{hypothesis.cause}: the error leans towards {hypothesis.description}, which explains "
            f"only {max(hypothesis.explained, 0):.0%} of it."
        )
    return (
        f"{hypothesis.cause}: {hypothesis.description} would add only {hypothesis.size:.2g} RMS, "
        "which this run's noise hides."
    )


def fit(like: Likeness) -> str:
    return (
        f"Emulating {like.rounding.name} on these tokens gives {like.size:.2g} RMS, and that "
        f"error's correlation with the run's is {like.correlation:.2f}."
    )


def hidden(like: Likeness) -> str:
    return f"A bug outside the catalogue that adds less than about {2 * like.size:.1g} RMS."


def misfit(likenesses: list[Likeness]) -> str:
    if sized := [like for like in likenesses if like.sized]:
        like = max(sized, key=lambda like: like.correlation)
        return (
            f"That is the size of the error of {like.rounding.name} ({like.size:.2g}), but the two "
            f"have little in common: their correlation is {like.correlation:.2f}."
        )
    like = min(likenesses, key=lambda like: abs(np.log(like.ratio or 1.0)))
    return (
        f"The nearest honest rounding, {like.rounding.name}, gives {like.size:.2g}, and does not "
        "match position by position."
    )


def where(seen: Observation, onset: int | None) -> str:
    sizes = seen.lens.sizes(seen.error)
    if onset is not None:
        return f" The error jumps at position {onset}."
    if seen.lens.positions[0] == 0 and sizes[0] < np.median(sizes) / 30:
        return " Position 0 is right, which points to attention or the rotation."
    return ""
