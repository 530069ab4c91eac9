"""One run, with all that is known about it and all that it may be judged by."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qdiff.diagnosis.catalogue.fixes import Fix
from qdiff.diagnosis.catalogue.roundings import KnownRounding
from qdiff.diagnosis.catalogue.variants import Conditions, Fault
from qdiff.diagnosis.emulation.emulator import Call, Emulator
from qdiff.diagnosis.statistics.effects import EffectsCache
from qdiff.runs import Run
from qdiff.text.intended import IntendedPrompt


@dataclass(frozen=True, eq=False)
class Subject:
    model: Emulator
    run: Run
    meant: IntendedPrompt | None
    greedy: bool | None  # Whether the engine was to choose greedily. None if nobody said.
    roundings: tuple[KnownRounding, ...]
    faults: tuple[Fault, ...]
    allowed: frozenset[str]  # The roundings that the user accepts.
    cache: EffectsCache
    tokens_seen: bool = True  # Or the prompt's are only what the engine should have read.

    @cached_property
    def conditions(self) -> Conditions:
        return Conditions(self.model, tuple(tokens for tokens, _ in self.calls))

    def step(self, fix: Fix) -> str:
        """A fix, in the terms of the run's own engine."""
        return fix.words(self.run.engine)

    @cached_property
    def calls(self) -> tuple[Call, ...]:
        run = self.run
        sizes, positions = run.calls, run.row_positions
        if run.batch_sizes is None and run.prompt_length is None and len(run.prompt) == 1:
            sizes = [len(run.tokens)]  # Logits for every position nearly always come from one call.
        ends = np.cumsum(sizes)
        wanted = np.diff(np.searchsorted(positions, ends), prepend=0) if not run.taps else sizes
        return tuple(zip(sizes, map(int, wanted), strict=True))
