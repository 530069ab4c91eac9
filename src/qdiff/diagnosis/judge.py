"""The order of a diagnosis: the tokens, the sampler, then the taps, the logits or the text."""

import os
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import replace

import numpy as np

from qdiff.diagnosis.catalogue.faults import FAULTS, sampling
from qdiff.diagnosis.catalogue.roundings import ORDER, ROUNDING_CAUSES, ROUNDINGS
from qdiff.diagnosis.emulation.dialects import other_dialects
from qdiff.diagnosis.emulation.emulator import Emulator
from qdiff.diagnosis.logits.observation import Observation, broken_rows, has_rows
from qdiff.diagnosis.logits.symptoms import check_sampler, nan_verdict
from qdiff.diagnosis.logits.verdict import logits_verdict, measure
from qdiff.diagnosis.pair import pair_verdict
from qdiff.diagnosis.results import Diagnosis, PairDiagnosis, Spread
from qdiff.diagnosis.statistics.effects import Announce, EffectsCache
from qdiff.diagnosis.statistics.projection import sample_ids
from qdiff.diagnosis.subject import Subject
from qdiff.diagnosis.taps.verdict import beside_logits, taps_verdict
from qdiff.diagnosis.tokens.transcript import read_transcript
from qdiff.diagnosis.tokens.verdict import text_verdict
from qdiff.engine.model import Model
from qdiff.engine.session import checked_ids
from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.runs import Run, load_run
from qdiff.runs.excerpts import excerpt, misalignment
from qdiff.runs.reading import check_run
from qdiff.sources import open_model
from qdiff.text import readings
from qdiff.text.intended import IntendedPrompt
from qdiff.text.prompt import Prompt
from qdiff.text.readings import Remark

Path = str | os.PathLike[str]
MILDEST_FIRST = "identical", "expected", "inconclusive", "bug"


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

    `allow` names the roundings that are acceptable; by default all are. `catalogue` names the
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
        self.allow = frozenset((*_chosen(allow, ROUNDING_CAUSES), ORDER))
        self.catalogue = frozenset(_chosen(catalogue, tuple(FAULTS)))
        file = model.file if isinstance(model, Model) else model
        self.file = open_model(file)
        self._model, self._threads = Emulator(self.file, threads), threads
        self._progress = progress or (lambda label: None)
        self._cache = EffectsCache(self._model, self._progress)
        kinds = None, any(not x.tensor.format.is_float for x in self._model.graph.matrices)
        self._roundings = tuple(rounding for rounding in ROUNDINGS if rounding.quantized in kinds)

    def diagnose(
        self,
        run: Run | Path,
        *,
        prompt: str | Prompt | IntendedPrompt | None = None,
        greedy: bool | None = None,
    ) -> Diagnosis:
        """Judge a run or a run file.

        `prompt` is the user's message, or a whole `Prompt`, to check the tokens against. `greedy`
        says whether the engine was meant to choose greedily; by default that is inferred.
        """
        run = self._read(run, prompt)
        if cut := run.truncation:
            found = Diagnosis("bug", (readings.CAUSE,), cut.words, "text", next_step=cut.cure)
            return self._within_catalogue(found)
        run = excerpt(run, self.file, self._threads)
        found = self._in_any_dialect(lambda judge: judge._diagnose(run, prompt, greedy))
        if found.verdict in ("bug", "inconclusive") and found.basis != "text":
            self._require_aligned(run)
        return found.noting(*run.remarks)

    def _in_any_dialect(self, diagnose: Callable[["Judge"], Diagnosis]) -> Diagnosis:
        """Where correct engines read a file differently, the reading that suits the run best."""
        found = [diagnose(self)]
        is_right = found[0].verdict in ("identical", "expected")
        for dialect in () if is_right and found[0].basis == "text" else other_dialects(self.file):
            judge = copy(self)
            judge._model = Emulator(dialect.file, self._threads, dialect.as_llama_cpp)
            judge._cache = EffectsCache(judge._model, self._progress)
            other = diagnose(judge).noting(
                f"The run is judged with {dialect.words}. That is no bug."
            )
            found.append(
                replace(other, verdict="expected") if other.verdict == "identical" else other
            )
        return min(found, key=lambda x: (MILDEST_FIRST.index(x.verdict), x.error or 0))

    def _require_aligned(self, run: Run) -> None:
        tokens = run.tokens.tolist()
        if mistake := misalignment(run, lambda at: self._cache.baseline(tokens, at).logits):
            raise QdiffError(mistake)

    def _diagnose(
        self, run: Run, prompt: str | Prompt | IntendedPrompt | None, greedy: bool | None
    ) -> Diagnosis:
        subject = self._subject(run, prompt, greedy)
        if subject.run.text and subject.run.is_text:
            meant = subject.meant or IntendedPrompt(Prompt("", tuple(subject.run.prompt)))
            return self._diagnose_text(meant, subject.run.text, subject.greedy)
        remarks = [(readings.CAUSE, self._check_tokens(subject))]
        seen = (
            Observation(subject)
            if has_rows(subject.run) and not len(broken_rows(subject.run))
            else None
        )
        if seen:
            remarks.append((sampling.cause, check_sampler(subject, seen)))
        found = _numbers_verdict(subject, seen)
        for cause, remark in reversed(remarks):
            found = _with_remark(subject, found, cause, remark) if remark else found
        return self._within_catalogue(found)

    def diagnose_text(
        self, prompt: str | Prompt | IntendedPrompt, text: str, *, greedy: bool | None = None
    ) -> Diagnosis:
        """Judge from a prompt and the text that came out, with no more."""
        return self._in_any_dialect(lambda judge: judge._diagnose_text(prompt, text, greedy))

    def _diagnose_text(
        self, prompt: str | Prompt | IntendedPrompt, text: str, greedy: bool | None
    ) -> Diagnosis:
        meant = IntendedPrompt.of(prompt, self.file, self._model.tokenizer)
        run = read_transcript(self._model, self._cache, meant.prompt.ids, text)
        subject = replace(self._subject(run, meant, greedy), tokens_seen=False)
        return self._within_catalogue(text_verdict(subject))

    def compare(
        self, a: Run | Path, b: Run | Path, *, prompt: str | Prompt | IntendedPrompt | None = None
    ) -> PairDiagnosis:
        """Why two runs differ, and which is off. `prompt` is as for `diagnose`."""
        first, second = (self.transcribe(self._read(run, prompt)) for run in (a, b))
        runs, given = (first, second), prompt
        return pair_verdict(
            self._model, runs, lambda run, prompt: self.diagnose(run, prompt=prompt or given)
        )

    def transcribe(self, run: Run) -> Run:
        """A run that has only a text gets the tokens that most likely made it."""
        if not run.text or not run.is_text or run.transcribed:
            return run
        read = read_transcript(self._model, self._cache, run.prompt, run.text)
        ends = {"prompt_length": read.prompt_length, "next_token": read.next_token}
        return replace(run, tokens=read.tokens, batch_sizes=None, transcribed=True, **ends)  # type: ignore[arg-type]

    def spreads(self, tokens: Sequence[int]) -> tuple[Spread, ...]:
        """The error that each allowed common rounding gives on `tokens`, fed in one call."""
        sizes = self._model.architecture
        ids = checked_ids(tokens, sizes.vocabulary, sizes.context)
        baseline = self._cache.baseline(ids, np.arange(len(ids)))
        effects = self._cache.effects(baseline, sample_ids(np.arange(sizes.vocabulary)))
        return tuple(
            Spread(rounding.name, rounding.causes, effects.projection.size(error), 0.0, False)
            for rounding in self._roundings
            if rounding.common and self.allow.issuperset(rounding.causes)
            if (error := effects.emulated(rounding, [(len(ids), len(ids))]))
        )

    def _within_catalogue(self, found: Diagnosis) -> Diagnosis:
        causes = (c for c in found.causes if c in self.catalogue or c in ROUNDING_CAUSES)
        return replace(found, causes=tuple(causes))

    def _read(self, run: Run | Path, prompt: str | Prompt | IntendedPrompt | None = None) -> Run:
        if not isinstance(run, Run):
            return load_run(run, self.file, prompt=prompt)
        check_run(run, self.file)
        return run

    def _subject(
        self, run: Run | Path, prompt: str | Prompt | IntendedPrompt | None, greedy: bool | None
    ) -> Subject:
        run, meant = self._read(run, prompt), None
        if prompt is not None:
            meant = IntendedPrompt.of(prompt, self.file, self._model.tokenizer)
            meant = meant.dated_as(run.prompt_text)
        elif run.prompt_text:
            meant = IntendedPrompt.of_text(run.prompt_text, self.file, self._model.tokenizer)
        if greedy is None and (run.followed or run.sampling):
            greedy = not run.followed and run.sampling is not None and not run.sampling.temperature
        faults = tuple(fault for cause, fault in FAULTS.items() if cause in self.catalogue)
        return Subject(
            self._model, run, meant, greedy, self._roundings, faults, self.allow, self._cache
        )

    def _check_tokens(self, subject: Subject) -> Remark | None:
        ids = subject.run.tokens.tolist()
        try:
            tokenizer = self._model.tokenizer
            tokenizer.encode(tokenizer.decode(ids))
        except QdiffError:  # Numbers can be judged without a tokenizer.
            return None
        # A model may write a special token's name as text, so look at the prompt alone.
        length = len(subject.run.prompt)
        ids = ids if subject.meant or length == 1 else ids[:length]
        return readings.check_tokens(tokenizer, ids, subject.meant)


def _numbers_verdict(subject: Subject, seen: Observation | None) -> Diagnosis:
    broken = nan_verdict(subject) if len(broken_rows(subject.run)) else None
    if not subject.run.taps:
        return broken or (logits_verdict(subject, seen) if seen else text_verdict(subject))

    tapped = taps_verdict(subject, seen.projection if seen and seen.full is not None else None)
    if tapped.verdict == "bug" and (tapped.causes or not seen):
        found = measure(subject, seen) if seen else tapped
        return replace(tapped, error=found.error, max_error=found.max_error, choices=found.choices)
    whole = broken or (logits_verdict(subject, seen) if seen else None)
    return beside_logits(tapped, whole) if whole else tapped


def _with_remark(subject: Subject, found: Diagnosis, cause: str, remark: Remark) -> Diagnosis:
    found = replace(found, at_fault=remark.culprit or found.at_fault)
    if not remark.is_bug:
        steps = filter(None, [remark.cure, found.next_step])
        next_step = " ".join(steps) or None
        return replace(found, evidence=(remark.words, *found.evidence), next_step=next_step)
    causes, fixes = [cause], [remark.cure or subject.step(FAULTS[cause].fix)]
    if found.verdict == "bug":
        causes, fixes = [*causes, *found.causes], [*fixes, found.next_step or ""]
    return replace(
        found,
        verdict="bug",
        causes=tuple(dict.fromkeys(causes)),
        summary=remark.words,
        evidence=(f"On the tokens as they are: {found.summary}", *found.evidence),
        next_step=" ".join(dict.fromkeys(fixes)).strip(),
    )


def _chosen(names: Iterable[str] | None, choices: Sequence[str]) -> Sequence[str]:
    chosen = choices if names is None else [names] if isinstance(names, str) else list(names)
    for name in chosen:
        if name not in choices:
            raise QdiffError(f"unknown cause {name!r}. Choose from {', '.join(choices)}.")
    return chosen
