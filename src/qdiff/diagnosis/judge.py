"""The order of a diagnosis: the tokens, the sampler, then the taps, the logits or the text."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from qdiff.diagnosis.catalogue.faults import FAULTS, sampling
from qdiff.diagnosis.catalogue.roundings import HONEST_CAUSES, ORDER, ROUNDINGS
from qdiff.diagnosis.emulation.emulator import Executor
from qdiff.diagnosis.logits.observation import Observation, broken_rows, has_rows
from qdiff.diagnosis.logits.symptoms import check_sampler, judge_broken
from qdiff.diagnosis.logits.verdict import judge_logits, measure
from qdiff.diagnosis.pair import judge_pair
from qdiff.diagnosis.results import Diagnosis, PairDiagnosis, Spread
from qdiff.diagnosis.statistics.effects import Announce, Trials
from qdiff.diagnosis.statistics.projection import sample_ids
from qdiff.diagnosis.subject import Case
from qdiff.diagnosis.taps.verdict import beside_logits, judge_taps
from qdiff.diagnosis.tokens.transcript import read_transcript
from qdiff.diagnosis.tokens.verdict import judge_text
from qdiff.engine.model import Model
from qdiff.engine.session import checked_ids
from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.graph import MatMul
from qdiff.runs import Run, load_run
from qdiff.runs.reading import check_run
from qdiff.sources import open_model
from qdiff.text import readings
from qdiff.text.prompt import Prompt
from qdiff.text.readings import Meant, Remark

Path = str | os.PathLike[str]


def diagnose(
    run: Run | Path,
    model: Path | ModelFile | Model,
    *,
    prompt: str | Prompt | None = None,
    greedy: bool | None = None,
    allow: Iterable[str] | None = None,
    threads: int | None = None,
) -> Diagnosis:
    """Is this run's output expected or a bug, and where. `Judge` explains the arguments."""
    return Judge(model, threads=threads, allow=allow).diagnose(run, prompt=prompt, greedy=greedy)


class Judge:
    """Diagnoses runs of one model. Runs of the same tokens share most of the work.

    `allow` names the honest causes that are acceptable; by default all are. `catalogue` names the
    bugs that may be given as causes; by default all.
    """

    def __init__(
        self,
        model: Path | ModelFile | Model,
        *,
        threads: int | None = None,
        allow: Iterable[str] | None = None,
        catalogue: Iterable[str] | None = None,
        progress: Announce | None = None,
    ) -> None:
        self.allow = frozenset((*_chosen(allow, HONEST_CAUSES), ORDER))
        self.catalogue = frozenset(_chosen(catalogue, tuple(FAULTS)))
        file = model.file if isinstance(model, Model) else model
        self.file = open_model(file)
        self._model = Executor(self.file, threads)
        self._trials = Trials(self._model, progress or (lambda label: None))
        matrices = (node.op for node in self._model.graph.nodes if isinstance(node.op, MatMul))
        kinds = {None, *(not op.weights.tensor.format.is_float for op in matrices)}
        self._roundings = tuple(rounding for rounding in ROUNDINGS if rounding.quantized in kinds)

    def diagnose(
        self,
        run: Run | Path,
        *,
        prompt: str | Prompt | Meant | None = None,
        greedy: bool | None = None,
    ) -> Diagnosis:
        """Judge a run or a run file.

        `prompt` is the user's message, or a whole `Prompt`, to check the tokens against. `greedy`
        says whether the engine was meant to choose greedily; by default that is inferred.
        """
        case = self._case(run, prompt, greedy)
        if case.run.text and not (case.run.generated or case.run.taps or has_rows(case.run)):
            meant = case.meant or Meant(Prompt("", tuple(case.run.prompt)))
            return self.diagnose_text(meant, case.run.text, greedy=case.greedy)
        remarks = [(readings.CAUSE, self._check_tokens(case))]
        seen = Observation(case) if has_rows(case.run) and not len(broken_rows(case.run)) else None
        if seen:
            remarks.append((sampling.cause, check_sampler(case, seen)))
        found = _judge_numbers(case, seen)
        for cause, remark in reversed(remarks):
            found = _with_remark(found, cause, remark) if remark else found
        return self._within_catalogue(found)

    def diagnose_text(
        self, prompt: str | Prompt | Meant, text: str, *, greedy: bool | None = None
    ) -> Diagnosis:
        """Judge from a prompt and the text that came out, with no more."""
        meant = Meant.of(prompt, self.file, self._model.tokenizer)
        run = read_transcript(self._model, self._trials, meant.prompt.ids, text)
        case = replace(self._case(run, meant, greedy), tokens_seen=False)
        return self._within_catalogue(judge_text(case))

    def compare(self, a: Run | Path, b: Run | Path) -> PairDiagnosis:
        """Why two runs differ, and which is off."""
        return judge_pair(self._model, (self._read(a), self._read(b)), self.diagnose)

    def spreads(self, tokens: Sequence[int]) -> tuple[Spread, ...]:
        """The error that each allowed common rounding gives on `tokens`, fed in one call."""
        sizes = self._model.architecture
        ids = checked_ids(tokens, sizes.vocabulary, sizes.context)
        truth = self._trials.truth(ids, np.arange(len(ids)))
        trial = self._trials.trial(truth, sample_ids(np.arange(sizes.vocabulary)))
        return tuple(
            Spread(rounding.name, rounding.causes, trial.lens.size(error), 0.0, False)
            for rounding in self._roundings
            if rounding.common and self.allow.issuperset(rounding.causes)
            if (error := trial.honest(rounding, [(len(ids), len(ids))]))
        )

    def _within_catalogue(self, found: Diagnosis) -> Diagnosis:
        causes = (c for c in found.causes if c in self.catalogue or c in HONEST_CAUSES)
        return replace(found, causes=tuple(causes))

    def _read(self, run: Run | Path, prompt: str | Prompt | Meant | None = None) -> Run:
        if not isinstance(run, Run):
            return load_run(run, self.file, prompt=prompt)
        check_run(run, self.file)
        return run

    def _case(
        self, run: Run | Path, prompt: str | Prompt | Meant | None, greedy: bool | None
    ) -> Case:
        run, meant = self._read(run, prompt), None
        if prompt is not None:
            meant = Meant.of(prompt, self.file, self._model.tokenizer)
        elif run.prompt_text:
            meant = Meant.of_text(run.prompt_text, self.file, self._model.tokenizer)
        if greedy is None and (run.followed or run.sampling):
            greedy = not run.followed and run.sampling is not None and not run.sampling.temperature
        faults = tuple(fault for cause, fault in FAULTS.items() if cause in self.catalogue)
        return Case(
            self._model, run, meant, greedy, self._roundings, faults, self.allow, self._trials
        )

    def _check_tokens(self, case: Case) -> Remark | None:
        ids = case.run.tokens.tolist()
        try:
            tokenizer = self._model.tokenizer
            tokenizer.encode(tokenizer.decode(ids))
        except QdiffError:  # Numbers can be judged without a tokenizer.
            return None
        # A model may write a special token's name as text, so look at the prompt alone.
        length = len(case.run.prompt)
        ids = ids if case.meant or length == 1 else ids[:length]
        return readings.check_tokens(tokenizer, ids, case.meant)


def _judge_numbers(case: Case, seen: Observation | None) -> Diagnosis:
    broken = judge_broken(case) if len(broken_rows(case.run)) else None
    if not case.run.taps:
        return broken or (judge_logits(case, seen) if seen else judge_text(case))

    tapped = judge_taps(case, seen.lens if seen and seen.full is not None else None)
    if tapped.verdict == "bug" and (tapped.causes or not seen):
        found = measure(case, seen) if seen else tapped
        return replace(tapped, error=found.error, max_error=found.max_error, choices=found.choices)
    whole = broken or (judge_logits(case, seen) if seen else None)
    return beside_logits(tapped, whole) if whole else tapped


def _with_remark(found: Diagnosis, cause: str, remark: Remark) -> Diagnosis:
    if not remark.is_bug:
        return replace(found, evidence=(remark.words, *found.evidence))
    causes, steps = [cause], [FAULTS[cause].cure]
    if found.verdict == "bug":
        causes, steps = [*causes, *found.causes], [*steps, found.next_step or ""]
    return replace(
        found,
        verdict="bug",
        causes=tuple(dict.fromkeys(causes)),
        summary=remark.words,
        evidence=(f"On the tokens as they are: {found.summary}", *found.evidence),
        next_step=" ".join(dict.fromkeys(steps)).strip(),
    )


def _chosen(names: Iterable[str] | None, choices: Sequence[str]) -> Sequence[str]:
    chosen = choices if names is None else [names] if isinstance(names, str) else list(names)
    for name in chosen:
        if name not in choices:
            raise QdiffError(f"unknown cause {name!r}. Choose from {', '.join(choices)}.")
    return chosen
