"""Runs setups on one prompt, and feeds each of them one shared text as well."""

import statistics
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from qdiff.comparison.results import Cost, Side
from qdiff.comparison.sides import side_of
from qdiff.engine.generation import Step
from qdiff.engine.model import GREEDY, Model, load
from qdiff.errors import NotFinite
from qdiff.files.model_file import ModelFile
from qdiff.inspection.roundings import held_bytes
from qdiff.numerics.sampling import Sampling
from qdiff.numerics.setup import Setup
from qdiff.progress import Progress
from qdiff.runs.recording import provenance, record, replay, step_positions
from qdiff.runs.run import Run
from qdiff.text.prompt import Prompt
from qdiff.text.tokenizer import Tokenizer


@dataclass
class SetupRunner:
    file: ModelFile
    tokenizer: Tokenizer
    prompt: Prompt
    max_tokens: int
    sampling: Sampling = GREEDY
    threads: int | None = None
    context: int | None = None
    progress: Progress | None = None
    anchor: Run | None = None  # Has the shared tokens. By default it is the first run made.
    follows: bool = False  # Setups take the anchor's tokens, and choose none of their own.

    _done: dict[str, Side] = field(default_factory=dict, init=False)
    _loaded: dict[object, Model] = field(default_factory=dict, init=False)

    def run(self, name: str, setup: Setup) -> Side:
        self.report(f"Running {name}")
        model, ticks = self.model(setup), []
        generated = self.anchor.generated if self.anchor else []
        given, written = self.anchor if self.follows and self.anchor else self.prompt, []

        def note(step: Step) -> None:
            ticks.append(time.perf_counter())
            written.append(step.token)

        try:
            run = record(
                model,
                given,
                self.max_tokens,
                sampling=self.sampling,
                ignore_eos=not self.tokenizer.stop_ids.isdisjoint(generated[:-1]),
                hash_model=False,
                on_step=note,
            )
        except NotFinite:  # That is a finding, so the run ends with the broken row.
            ids = self.prompt.ids
            run = Run(
                np.array([*ids, *written]),
                prompt_length=len(ids),
                sampling=self.sampling,
                followed=isinstance(given, Run),
                **provenance(model, hash_model=False),
            )
            rows = np.arange(len(ids) - 1, len(run.tokens))
            run = replace(run, logits=replay(model, run, rows))
        self.anchor = self.anchor or run
        decoded = len(ticks) > 1 and not self.follows
        cost = Cost(
            statistics.median(np.diff(ticks).tolist()) if decoded else None,
            held_bytes(model.runner.graph().matrices, model.setup),
        )
        shared = run if self._covers_anchor(run) else self.on_shared_tokens(model)
        side = replace(side_of(name, run, self.tokenizer), shared=shared, setup=setup, cost=cost)
        self._done.setdefault(str(setup), side)
        return side

    def get(self, setup: Setup) -> Side:
        """The setup's side, which is run only if it has not been."""
        done = self._done.get(str(setup))
        return replace(done, name=str(setup)) if done else self.run(str(setup), setup)

    def prepare(self, setups: Iterable[Setup]) -> None:
        """`get` each, in the order that loads the weights least often."""
        setups = list(setups)
        for index in self.order(setups):
            self.get(setups[index])

    def order(self, setups: Sequence[Setup]) -> list[int]:
        turns = [*self._loaded, *map(_residence, setups)]
        return sorted(range(len(setups)), key=lambda i: turns.index(_residence(setups[i])))

    def model(self, setup: Setup) -> Model:
        """Setups in a row that hold the weights alike share them. Only one copy is ever held."""
        if held := self._loaded.get(_residence(setup)):
            model = held.under(setup)
        else:
            self.unload()
            model = load(
                self.file, setup, threads=self.threads, context=self.context, speculate=False
            )
            model.tokenizer = self.tokenizer
        self._loaded[_residence(setup)] = model
        return model

    def unload(self) -> None:
        self._loaded.clear()

    def on_shared_tokens(self, model: Model) -> Run:
        assert self.anchor is not None
        tokens, calls = self.anchor.tokens, np.array(self.anchor.calls)
        fed = Run(tokens, prompt_length=len(self.anchor.prompt), batch_sizes=calls)
        return replace(fed, logits=replay(model, fed, self._positions), positions=self._positions)

    def report(self, label: str) -> None:
        if self.progress:
            self.progress(f"{self.file.path.name}: {label}", 0, 0)

    @cached_property
    def _positions(self) -> np.typing.NDArray[np.int64]:
        assert self.anchor is not None
        return np.union1d(self.anchor.row_positions, step_positions(self.anchor))

    def _covers_anchor(self, run: Run) -> bool:
        assert self.anchor is not None
        return (
            np.array_equal(run.tokens, self.anchor.tokens)
            and np.array_equal(run.row_positions, self._positions)
            and run.calls == self.anchor.calls
        )


def _residence(setup: Setup) -> tuple[object, ...]:
    """Equal for setups that can share a back end. A GPU's is probed only if opened for `exact`."""
    probed = setup.is_exact and setup.device != "cpu"
    return setup.device, setup.form, setup.numerics.arithmetic == "float64", probed
