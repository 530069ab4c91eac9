"""What the model itself adds to sides that have no logits."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qdiff.comparison.results import Pair, Side
from qdiff.comparison.setups import SetupRunner
from qdiff.numerics.presets import NUMERICS
from qdiff.numerics.setup import Setup
from qdiff.runs.run import Run
from qdiff.text.tokenizer import Tokenizer


def split_text(run: Run, tokenizer: Tokenizer) -> Run:
    """A text with the tokenizer's own ids, where no model can say which ones made it."""
    *fed, last = tokenizer.encode_fragment(run.text or "")
    return replace(run, tokens=np.array(run.prompt + fed), next_token=last, transcribed=True)


def with_presets(sides: Sequence[Side], runner: SetupRunner) -> list[Side]:
    """Each side with the presets whose greedy text is its own."""
    presets = [Setup(numerics) for numerics in NUMERICS.values() if numerics.emulates]
    texts = [side.text.strip() for side in sides]
    given: list[list[str]] = [[] for _ in sides]
    for setup in [*presets, Setup.parse("f32")]:
        runner.report(f"Trying {setup}")
        written = _greedy_text(runner, setup, texts)
        for text, names in zip(texts, given, strict=True):
            names += [setup.numerics.name] * written.startswith(text)
    return [replace(side, presets=tuple(names)) for side, names in zip(sides, given, strict=True)]


def _greedy_text(runner: SetupRunner, setup: Setup, texts: Sequence[str]) -> str:
    """A setup's text, up to where it has left or passed all of `texts`."""
    written, most = "", 1 + max(len(text.encode()) for text in texts)
    for step in runner.model(setup).stream(runner.prompt.ids, most):
        written = (written + step.text).lstrip()
        if not any(text.startswith(written) and text != written for text in texts):
            break
    return written


def with_margins(pair: Pair, a: Side, b: Side, runner: SetupRunner) -> Pair:
    """Where a side has no logits at the fork, its margin is that of `f32`."""
    if pair.fork is None or all(one.margin is not None for one in pair.candidates):
        return pair
    model, candidates = runner.model(Setup.parse("f32")), []
    for side, own, rival in zip((a, b), pair.candidates, pair.candidates[::-1], strict=True):
        if own.margin is None:
            row = model.logits([*side.run.prompt, *side.generated[: pair.fork - 1]], last=1)[0]
            own = replace(own, margin=float(row[own.token] - row[rival.token]), own_logits=False)
        candidates.append(own)
    return replace(pair, candidates=tuple(candidates))
