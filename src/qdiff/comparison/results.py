"""What a comparison returns."""

from dataclasses import dataclass, field

from qdiff.diagnosis.results import PairDiagnosis, Verdict
from qdiff.numerics.setup import Setup
from qdiff.runs.distance import Distance
from qdiff.runs.run import Run
from qdiff.text.prompt import Prompt


@dataclass(frozen=True)
class Candidate:
    """The token that a run chose at a fork."""

    token: int
    piece: str
    margin: float | None  # In that run's own logits, its lead over the other run's choice.
    own_logits: bool = True  # If the run has none there, the margin is that of `f32`.


@dataclass(frozen=True)
class Pair:
    a: str
    b: str
    distance: Distance
    fork: int | None  # The first generated token that differs, counted from 1.
    candidates: tuple[Candidate, ...] = ()  # At the fork: a's, then b's.
    gap: str | None = None  # How one side covers less than the other.

    @property
    def identical(self) -> bool:
        """The same tokens, the same length and the same bits."""
        return self.fork is None and self.gap is None and self.distance.is_zero


@dataclass(frozen=True)
class Cost:
    seconds_per_token: float | None  # The median step of decoding.
    weight_bytes: int  # Of the matrices, as the back end holds them.


@dataclass(frozen=True, eq=False)
class Side:
    """One of the things compared: a setup that ran here, or a run that was given."""

    name: str
    run: Run = field(repr=False)  # On its own tokens.
    shared: Run = field(repr=False)  # On the comparison's shared tokens, if it could be rerun.
    generated: tuple[int, ...]
    pieces: tuple[str, ...]  # The text that each generated token adds.
    setup: Setup | None = None  # None for a given run.
    cost: Cost | None = None
    from_reference: Distance | None = None
    presets: tuple[str, ...] | None = None  # For a text: those that give it, and `f32` if it does.

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def emulated(self) -> bool:
        if self.setup is None:
            return (self.run.setup or "").startswith(("candle-", "llamacpp-"))
        return self.setup.emulated


@dataclass(frozen=True)
class Cure:
    """A change to both sides, and the difference that is left after it."""

    name: str  # "dequantize", "f32" or "exact".
    sides: tuple[Side, Side]
    pair: Pair


@dataclass(frozen=True)
class Comparison:
    model: str
    prompt: Prompt
    runs: tuple[Side, ...]
    pairs: tuple[Pair, ...]
    verdict: Verdict  # The worst of any pair.
    causes: tuple[str, ...]  # Largest first.
    focus: Pair  # The widest pair with that verdict. The diagnosis and the cures are about it.
    diagnosis: PairDiagnosis
    cures: tuple[Cure, ...] = ()
    shared_with: str = ""  # The run whose tokens all setups were fed, to compare past a fork.
    reference: Run | None = field(default=None, repr=False)  # `reference` on those tokens.
    notes: tuple[str, ...] = ()

    def side(self, name: str) -> Side:
        return {side.name: side for side in self.runs}[name]

    def pair(self, a: str, b: str) -> Pair:
        """The pair of two runs, named in either order."""
        return {frozenset((pair.a, pair.b)): pair for pair in self.pairs}[frozenset((a, b))]
