"""Finds why two setups differ, by taking their roundings away and measuring each move.

Each side goes from its own setup to the dequantized form, and from there to plain float32 if the
two still differ. What is left at the end must be as small as a change in the order of sums.
"""

from dataclasses import dataclass, replace

from qdiff.comparison.results import Side
from qdiff.comparison.setups import SetupRunner
from qdiff.diagnosis.catalogue.roundings import ACTIVATIONS, HALF_PRECISION, ORDER
from qdiff.diagnosis.results import PairDiagnosis
from qdiff.diagnosis.thresholds import FLOAT32_NOISE
from qdiff.files.model_file import ModelFile
from qdiff.graph.builder import matmul_plan
from qdiff.host import physical_memory
from qdiff.inspection.roundings import matrices, weight_bytes
from qdiff.numerics.presets import NUMERICS
from qdiff.numerics.rounding import BlockRounding
from qdiff.numerics.setup import Setup
from qdiff.runs.distance import Distance, distance
from qdiff.wording import figure, listed

NOTABLE_SHARE = 0.1  # A move under this share of the largest is evidence, but not a cause.
ONLY_ORDER = PairDiagnosis(
    "expected",
    (ORDER,),
    "The two add the same products in another order. That is as close as float32 gets.",
)


@dataclass(frozen=True)
class Move:
    """What one rounding does to one side's logits."""

    cause: str
    side: str
    rounds: str  # What it rounds, in words.
    distance: Distance


def plain(setup: Setup) -> Setup:
    """Float activations and packed weights, on the same device."""
    if setup.numerics.arithmetic == "float64":
        return Setup(setup.numerics)
    return Setup(NUMERICS["f32"], device=setup.device)


def dequantized(setup: Setup, file: ModelFile) -> Setup:
    """A preset with float32 weights. For the rest, `plain` does those sums in far less memory."""
    if setup.form == "deq" and not setup.is_exact:
        return setup
    return Setup(setup.numerics, "deq") if setup.emulated and can_dequantize(file) else plain(setup)


def can_dequantize(file: ModelFile) -> bool:
    return weight_bytes(file, Setup.parse("f32+deq")) < physical_memory() // 2


def explain(a: Side, b: Side, runner: SetupRunner) -> PairDiagnosis | None:
    """Why two setups' logits differ, or None if their roundings do not account for it."""
    assert a.setup is not None
    assert b.setup is not None
    sides, file, before = (a, b), runner.file, distance(a.shared, b.shared)
    if _is_float32_noise(before, a):
        return ONLY_ORDER
    twins = [runner.get(dequantized(setup, file)) for setup in (a.setup, b.setup)]
    moves = [_move(side, side, twin, file) for side, twin in zip(sides, twins, strict=True)]
    left = distance(twins[0].shared, twins[1].shared)
    how = "dequantized" if a.setup.emulated or b.setup.emulated else "in floats"
    evidence = [
        f"With both sides {how}, the difference goes from {_first(before)} to {_first(left)}."
    ]
    if not _is_float32_noise(left, a):
        ends = [runner.get(plain(setup)) for setup in (a.setup, b.setup)]
        moves += [_move(*chain, file) for chain in zip(sides, twins, ends, strict=True)]
        left = distance(ends[0].shared, ends[1].shared)
        if not _is_float32_noise(left, a):
            return None
        evidence.append(f"With nothing left in half precision either, it goes to {_first(left)}.")

    moves = [move for move in moves if not _is_float32_noise(move.distance, a)]
    moves.sort(key=_size, reverse=True)
    if not moves:
        return ONLY_ORDER
    notable = [move for move in moves if _size(move) >= NOTABLE_SHARE * _size(moves[0])]
    evidence += [
        f"{move.side} moves by {_first(move.distance)} when it stops rounding {move.rounds}."
        for move in moves
    ]
    causes = tuple(dict.fromkeys(move.cause for move in notable))
    return PairDiagnosis("expected", causes, _summary(notable), evidence=tuple(evidence))


def _move(side: Side, start: Side, end: Side, file: ModelFile) -> Move:
    assert start.setup is not None
    setup, counts = start.setup, set(start.shared.calls)
    samples = {tensor.format: tensor for tensor in matrices(file)}.values()
    rules = [matmul_plan(tensor, setup, count)[1] for tensor in samples for count in counts]
    moved = Move(HALF_PRECISION, side.name, "", distance(start.shared, end.shared))
    if any(isinstance(rule.activations, BlockRounding) for rule in rules):
        bits = 16 if setup.is_exact else 8
        return replace(moved, cause=ACTIVATIONS, rounds=f"activations to {bits}-bit integers")
    keeps_cache = end.setup is not None and end.setup.numerics.cache == setup.numerics.cache
    halved = {
        "weights": setup.form == "deq16" or any(rule.weights != "none" for rule in rules),
        "activations": any(rule.activations for rule in rules),
        "sums": any(rule.half_total for rule in rules),
        "the key/value cache": not keeps_cache,
    }
    names = [name for name, holds in halved.items() if holds]
    return replace(moved, rounds=f"{listed(names)} to half precision")


def _summary(moves: list[Move]) -> str:
    lead = moves[0]
    alike = [move.side for move in moves if move.rounds == lead.rounds]
    who = "Both sides round" if len(alike) > 1 else f"{lead.side} rounds"
    where = " before each matrix product" if lead.cause == ACTIVATIONS else ""
    if len(alike) > 1:
        why = ". One value that rounds the other way is enough to give each its own noise"
    else:
        why = ", and the other side does not"
    return f"{who} {lead.rounds}{where}{why}. Neither has a bug."


def _is_float32_noise(measured: Distance, side: Side) -> bool:
    assert side.run.logits is not None
    limit = FLOAT32_NOISE * float(side.run.logits[0].std())
    return measured.rms_diff is not None and measured.rms_diff <= limit


def _size(move: Move) -> float:
    return move.distance.rms_diff or 0.0


def _first(measured: Distance) -> str:
    """The figure that the tables lead with, unless the first step hides the difference."""
    first, largest = measured.first_step_max_abs_diff, measured.max_abs_diff
    return figure(first) if first or not largest else f"{figure(largest)} (after the first step)"
