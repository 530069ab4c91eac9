"""What a diagnosis returns.

Errors of logits are RMS distances from `reference`, after each row's mean is taken away.
"""

from dataclasses import dataclass, field, replace
from typing import Literal

from qdiff.arrays import Array
from qdiff.text.remarks import Culprit

Verdict = Literal["identical", "expected", "bug", "inconclusive"]
Status = Literal["found", "ruled-out", "open"]
Basis = Literal["logits", "top-logprobs", "text", "taps"]


@dataclass(frozen=True)
class Spread:
    """The error that one known rounding gives on the run's own tokens."""

    rounding: str  # In words, such as "8-bit activations".
    causes: tuple[str, ...]
    error: float
    correlation: float  # Of its error with the run's.
    fits: bool


@dataclass(frozen=True)
class Hypothesis:
    """One bug, tried on the run's own tokens."""

    cause: str
    description: str
    size: float  # The error that this bug alone would cause.
    slope: float  # Of the run's error on the bug's: 1 with the bug, 0 without.
    uncertainty: float  # The slope's standard error.
    explained: float  # The share of the run's squared error that goes when the bug is assumed.
    status: Status


@dataclass(frozen=True)
class Choice:
    """One token, against what `reference` would choose there."""

    position: int
    token: int
    rival: int  # The best other token under `reference`.
    margin: float  # The token's logit less the rival's: negative where `reference` disagrees.
    noise: float  # The standard deviation that rounding gives such a margin.


@dataclass(frozen=True)
class Operation:
    """One tap, replayed on the engine's own input. Errors are relative RMS."""

    tap: str  # Such as "blk.3.rope_q".
    layer: int | None
    op: str  # Such as "rope_q".
    own: float  # From the same operation in floats, on the engine's input.
    inherited: float  # What the error of that input alone causes.
    unexplained: float  # What is left of `own` after the nearest rounding.
    rounding: str | None  # In words. None where no known rounding fits.

    @property
    def healthy(self) -> bool:
        return self.rounding is not None


@dataclass(frozen=True, eq=False)
class Reproducer:
    """A failing operation with its inputs. `save_reproducer` writes it as a run file."""

    tap: str
    arrays: dict[str, Array] = field(repr=False)
    notes: dict[str, str]


@dataclass(frozen=True)
class Diagnosis:
    verdict: Verdict
    causes: tuple[str, ...]  # Largest first. For a bug, only the bugs; empty when unknown.
    summary: str  # One sentence.
    basis: Basis = "logits"
    evidence: tuple[str, ...] = ()  # Sentences. They may quote the user's text.
    not_ruled_out: tuple[str, ...] = ()
    next_step: str | None = None
    layer: int | None = None
    op: str | None = None
    error: float | None = None
    max_error: float | None = None
    spreads: tuple[Spread, ...] = ()
    hypotheses: tuple[Hypothesis, ...] = ()
    choices: tuple[Choice, ...] = ()
    operations: tuple[Operation, ...] = ()
    reproducer: Reproducer | None = None
    candidates: tuple[str, ...] = ()  # Of a bug with no cause: those that it resembles, best first.
    at_fault: Culprit | None = None  # Where the ids are not those of the prompt.

    def noting(self, *evidence: str) -> "Diagnosis":
        return replace(self, evidence=(*self.evidence, *evidence))

    def doubting(self, *doubts: str) -> "Diagnosis":
        return replace(self, not_ruled_out=(*self.not_ruled_out, *doubts))


@dataclass(frozen=True)
class PairDiagnosis:
    """Why two runs differ."""

    verdict: Verdict
    causes: tuple[str, ...]
    summary: str
    off: tuple[int, ...] = ()  # The sides, 0 or 1, that have a bug.
    sides: tuple[Diagnosis, ...] = ()  # Each against `reference`. Empty for identical runs.
    evidence: tuple[str, ...] = ()
    next_step: str | None = None
