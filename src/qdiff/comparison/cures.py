"""Tries each way of bringing two sides together."""

from dataclasses import replace

import numpy as np

from qdiff.arrays import first_difference
from qdiff.comparison.causes import dequantized, plain
from qdiff.comparison.results import Cure, Side
from qdiff.comparison.setups import SetupRunner
from qdiff.comparison.sides import pair_of, side_of
from qdiff.engine.choosing import Chooser
from qdiff.engine.model import Model
from qdiff.numerics.presets import EXACT, GPU_FLOAT, NUMERICS
from qdiff.numerics.sampling import Sampling
from qdiff.numerics.setup import Setup
from qdiff.runs.recording import replay
from qdiff.runs.rows import row_of
from qdiff.runs.run import Run

# Two engines never add in one order, so f32 against itself would promise too much.
REORDERED = replace(
    NUMERICS["f32"], name="f32 in a GPU's order", matmul=lambda *_: GPU_FLOAT, emulates="a GPU"
)


def try_cures(a: Setup, b: Setup, runner: SetupRunner, gpu: str | None) -> tuple[Cure, ...]:
    """`exact` comes last. It is tried on `gpu` too, if both sides are on one device."""
    devices = (a.device, b.device) if a.device != b.device else ("cpu", gpu or a.device)
    floats = [plain(a), plain(b)]
    plans = {
        "dequantize": [dequantized(setup, runner.file) for setup in (a, b)],
        "f32": floats if floats[0] != floats[1] else [floats[0], Setup(REORDERED)],
        "exact": [Setup(EXACT, device=device) for device in devices],
    }
    if plans["dequantize"] == floats:
        del plans["dequantize"]
    plans = {name: setups for name, setups in plans.items() if setups != [a, b]}
    runner.prepare(setup for setups in plans.values() for setup in setups)

    cures = []
    for name, (x, y) in plans.items():
        first, second = runner.get(x), runner.get(y)
        if x == y:  # A run that met itself would prove nothing.
            again = f"{x} in one batch", runner.model(x), runner.sampling
            cures.append(against_one_batch(name, first, *again))
        else:
            cures.append(Cure(name, (first, second), pair_of(first, second, runner.tokenizer)))
    return tuple(cures)


def against_one_batch(cure: str, side: Side, name: str, model: Model, sampling: Sampling) -> Cure:
    """Set a side, which was decoded a token at a time, against one prefill of the same tokens."""
    own, prompt = side.run, side.run.prompt
    logits = replay(model, replace(own, batch_sizes=np.array([len(own.tokens)])))
    chosen = own.generated
    if not own.followed:
        choose = Chooser(sampling, model.tokenizer, model.vocabulary_size, len(prompt))
        chosen = [choose(row_of(logits, i), prompt + chosen[:i]) for i in range(len(logits))]
    fork = first_difference(chosen, own.generated)
    chosen = chosen if fork is None else chosen[: fork + 1]
    run = Run(
        np.array(prompt + chosen[:-1]),
        logits[: len(chosen)],
        next_token=chosen[-1],
        machine=model.runner.backend.description,
    )
    sides = (
        replace(side, shared=own),
        replace(side_of(name, run, model.tokenizer), setup=model.setup),
    )
    return Cure(cure, sides, pair_of(*sides, model.tokenizer))
