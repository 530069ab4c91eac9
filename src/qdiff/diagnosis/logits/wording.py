"""The sentences of a verdict on logits."""

from collections.abc import Iterable, Iterator

import numpy as np

from qdiff.diagnosis.catalogue.variants import Conditions
from qdiff.diagnosis.logits.observation import Observation
from qdiff.diagnosis.results import Diagnosis, Hypothesis
from qdiff.diagnosis.statistics.fit import RoundingFit
from qdiff.diagnosis.statistics.regression import Regression
from qdiff.diagnosis.statistics.retrace import Trace
from qdiff.diagnosis.statistics.shape import Shape
from qdiff.diagnosis.thresholds import SIGNIFICANT

DOUBTS = 3, 10  # The most that are listed of one cause, and the room for all causes.
IF_IN_DOUBT = (
    "Nothing needs fixing. To rule out smaller bugs, record taps (`qdiff capture --taps`) or run "
    "the engine in floats."
)
IN_FLOATS = (
    "One large activation can wipe out its block, which is no bug. Run the engine in floats, or "
    "record taps (`qdiff capture --taps`), to see whether that is all."
)
WITHOUT_NOISE = "Run the engine in floats, or record taps (`qdiff capture --taps`)."
SECOND_ROUNDING = "A second rounding, which qdiff does not know."
FLIPS = "A bug at only a few positions: a router that flips at a near tie can move a row as far."
CHECK_THE_HEAD = "Check the output head's rows for those ids, and that no logit bias is set."
UNKNOWN_ROUNDING = "A rounding that qdiff does not know, such as one of the weights themselves."


def more(seen: Observation) -> str:
    if seen.full is None:
        return "Record a longer text, more log-probabilities per token, or the full logits."
    return "Save logits for every position of 64 tokens or more, or taps."


def distance(found: Diagnosis, seen: Observation) -> str:
    rows = len(seen.projection.positions)
    what = (
        "logits"
        if seen.full is not None
        else f"top {seen.projection.counts.max()} log-probabilities"
    )
    return (
        f"At {rows} position{'s' * (rows > 1)}, the {what} are {found.error:.2g} RMS from the "
        f"reference, and {found.max_error:.2g} at most."
    )


def test(found: Regression) -> str:
    return (
        f"The error lies along the direction of {found.variant.words}: the slope is "
        f"{found.slope:.2f} ± {found.uncertainty:.2f}, and it explains {found.explained:.1%} of "
        "the squared error."
    )


def trace(found: Trace, seen: Observation) -> str:
    bug = f" and {found.bugs[0].words}" if found.bugs else ""
    return (
        f"Position 0 is {seen.projection.sizes(seen.error)[0]:.2g} RMS from the reference. With "
        f"{found.rounding.name}{bug}, it is reproduced to {found.distance:.1g}"
        f"{', which no emulated rounding does' if bug else ''}."
    )


def rest(match: RoundingFit | None, size: float) -> str:
    if match is None:
        return f"What is left is {size:.2g} RMS."
    return f"What is left, {size:.2g} RMS, is the error of {match.rounding.name}."


def doubts(hypotheses: Iterable[Hypothesis]) -> tuple[str, ...]:
    """The first of each cause, and then the next few while there is room."""
    by_cause: dict[str, list[str]] = {}
    for hypothesis in hypotheses:
        by_cause.setdefault(hypothesis.cause, []).append(_doubt(hypothesis))
    each = min(DOUBTS[0], max(1, DOUBTS[1] // max(len(by_cause), 1)))
    return tuple(words for some in by_cause.values() for words in some[:each])


def _doubt(hypothesis: Hypothesis) -> str:
    if hypothesis.slope > SIGNIFICANT * hypothesis.uncertainty:
        return (
            f"{hypothesis.cause}: the error leans towards {hypothesis.description}, which explains "
            f"only {max(hypothesis.explained, 0):.0%} of it."
        )
    return (
        f"{hypothesis.cause}: {hypothesis.description} would add only {hypothesis.size:.2g} RMS, "
        "which this run's noise hides."
    )


def fit(match: RoundingFit) -> str:
    return (
        f"Emulating {match.rounding.name} on these tokens gives {match.size:.2g} RMS, and that "
        f"error's correlation with the run's is {match.correlation:.2f}."
    )


def hidden(match: RoundingFit) -> str:
    size = match.size * (2 if match.rounding.narrow else 1)
    return f"A bug outside the catalogue that adds less than about {size:.1g} RMS."


def misfit(rounding_fits: list[RoundingFit]) -> str:
    if shown := [match for match in rounding_fits if match.correlated and not match.tight]:
        match = max(shown, key=lambda match: match.correlation)
        return (
            f"It shows {match.rounding.name} (a correlation of {match.correlation:.2f}), but is "
            f"at least {match.excess:.2g} times as large in some of the rows."
        )
    if sized := [match for match in rounding_fits if match.sized]:
        match = max(sized, key=lambda match: match.correlation)
        return (
            f"That is the size of the error of {match.rounding.name} ({match.size:.2g}), but the "
            f"two have little in common: their correlation is {match.correlation:.2f}."
        )
    match = min(rounding_fits, key=lambda match: abs(np.log(match.ratio or 1.0)))
    return (
        f"The nearest rounding, {match.rounding.name}, gives {match.size:.2g}, and does not "
        "match position by position."
    )


def lead(found: Regression) -> str:
    return (
        f"It resembles {found.variant.words} ({found.fault.cause}), with a correlation of "
        f"{found.alignment:.2f}. That is not enough to name it."
    )


def layer(found: Regression) -> str:
    return f"It resembles {found.variant.words}, with a correlation of {found.alignment:.2f}."


def shape(found: Shape, conditions: Conditions, seen: Observation) -> Iterator[str]:
    sizes = seen.projection.sizes(seen.error)
    if found.step is not None:
        place = ", where a call starts" * int(conditions.call_starts[found.step] == found.step)
        place = ", the first decoded token" if found.step == conditions.decode else place
        yield f"The error jumps at position {found.step}{place}, by a factor of {found.ratio:,.1f}."
    elif found.grows:
        yield f"The error grows with the position, by a factor of {found.ratio:,.1f}."
    if seen.projection.positions[0] == 0 and not found.step and sizes[0] < np.median(sizes) / 30:
        yield "Position 0 is right, which points to attention or RoPE."
