"""Checks a quality job's inputs, runs its tasks here or on a cluster, and sums them up."""

import os
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing, nullcontext
from pathlib import Path

import numpy as np

from qdiff.arrays import Floats
from qdiff.errors import QdiffError
from qdiff.families.architecture import read_architecture
from qdiff.files.model_file import ModelFile
from qdiff.numerics.setup import Setup
from qdiff.progress import Progress
from qdiff.quality import cluster
from qdiff.quality.job import (
    MIN_CONTEXT,
    Job,
    Task,
    Tasks,
    cut_text,
    fingerprint,
    scored_tokens,
    with_yardstick,
)
from qdiff.quality.journal import Journal
from qdiff.quality.reference import check_origin, open_reference
from qdiff.quality.results import Quality, Subject, summarize
from qdiff.quality.worker import Score, Worker
from qdiff.sources import open_model
from qdiff.text.prompt import build_prompt
from qdiff.text.tokenizer import Tokenizer

Source = str | os.PathLike[str] | ModelFile

CONTEXT = 512
MAX_TOKENS = 32


def measure_quality(
    models: Source | Sequence[Source],
    setups: str | Sequence[str] = "exact",
    *,
    reference: str | os.PathLike[str],
    text: str,
    context: int = CONTEXT,
    chunks: int | None = None,
    prompts: Sequence[str] = (),
    raw: bool = False,
    max_tokens: int = MAX_TOKENS,
    reference_setup: str = "f32",
    threads: int | None = None,
    ray: str | None = None,
    resume: bool = True,
    progress: Progress | None = None,
) -> Quality:
    """Measure each GGUF, under each setup, against the model that it was made from.

    `reference` is a checkpoint's folder or name on the hub, or a GGUF. The first `chunks` runs of
    `context` tokens of `text` are scored. Each of `prompts` goes through the chat template, unless
    `raw`, and is continued greedily for `max_tokens`. `ray` is the address of a running cluster.
    A job that was interrupted goes on from where it stopped, unless `resume` is false.
    `progress` is called with a label, the work done and its total.
    """
    sources = [models] if isinstance(models, str | os.PathLike | ModelFile) else list(models)
    parsed = [Setup.parse(setup) for setup in ([setups] if isinstance(setups, str) else setups)]
    if not sources or not parsed:
        raise QdiffError("there is nothing to measure. Give at least one model and one setup.")
    if not isinstance(text, str) or isinstance(prompts, str):
        raise QdiffError(
            "`text` takes a string and `prompts` a list of them. Read the files first."
        )
    if not text.strip():
        raise QdiffError("the text is empty. Give a file of a few thousand words or more (-f).")
    _check_counts(context=context, chunks=chunks, max_tokens=max_tokens, threads=threads)
    reference_setup, names = str(Setup.parse(reference_setup)), with_yardstick(parsed)
    files = _open_models(sources)

    with nullcontext() if ray is None else cluster.connected(ray):
        label = os.fspath(reference)
        original = open_reference(label, next(iter(files.values())), progress)
        for name, file in files.items():
            check_origin(file, name, original, label)
        everything = [original, *files.values()]
        room = min(read_architecture(file).context for file in everything)
        tokenizer = Tokenizer(everything[1])
        tasks = Tasks(
            cut_text(text, tokenizer, context, chunks),
            [np.array(_prompt_ids(everything[1], tokenizer, p, raw), np.int32) for p in prompts],
        )
        _check_room(tasks, max_tokens, room)
        job = Job(
            reference=str(Path(label).resolve()) if Path(label).exists() else label,
            reference_setup=reference_setup,
            models=tuple(str(file.path.absolute()) for file in files.values()),
            setups=names,
            max_tokens=max_tokens,
            stop_ids=tuple(sorted(tokenizer.stop_ids)),
            fingerprint=fingerprint(everything, (reference_setup, *names)),
        )
        results = _Results(job, tasks, resume, progress)
        if left := results.unfinished():
            outcomes = (
                _work(job, everything, left, threads)
                if ray is None
                else cluster.spread(job, left, threads)
            )
            with closing(outcomes):
                results.collect(outcomes)

    subjects = [
        Subject(name, file.sha256(), file.size, setup, job.pass_of(number, names.index(setup)))
        for number, (name, file) in enumerate(files.items())
        for setup in dict.fromkeys(map(str, parsed))
    ]
    quality = summarize(job, label, subjects, tasks.chunks.shape[1], results.scores, results.forks)
    results.journal.discard()
    return quality


class _Results:
    """A slot for each task, so that the order in which they finish changes no sum."""

    def __init__(self, job: Job, tasks: Tasks, resume: bool, progress: Progress | None) -> None:
        count, context = tasks.chunks.shape
        self.scores = np.zeros((count, job.passes, len(Score), scored_tokens(context)), np.float32)
        self.forks = np.zeros((len(tasks.prompts), job.passes, 2), np.float32)
        self.tasks, self.progress, self.journal = tasks, progress, Journal(job, tasks)
        self.slots, self.done = [*self.scores, *self.forks], set[int]()
        if not resume:
            self.journal.discard()
        for number, result in self.journal.recover():
            self._place(number, result)
        self.label = "Resuming" if self.done else "Measuring"

    def unfinished(self) -> list[Task]:
        return [task for task in self.tasks if task.number not in self.done]

    def collect(self, outcomes: Iterable[tuple[int, Floats]]) -> None:
        self._report()
        for number, result in outcomes:
            self.journal.add(number, result)
            self._place(number, result)
            self._report()

    def _place(self, number: int, result: Floats) -> None:
        self.slots[number][:] = result.reshape(self.slots[number].shape)
        self.done.add(number)

    def _report(self) -> None:
        if self.progress:
            self.progress(self.label, len(self.done), len(self.tasks))


def _work(
    job: Job, files: Sequence[ModelFile], tasks: Iterable[Task], threads: int | None
) -> Generator[tuple[int, Floats], None, None]:
    worker = Worker(job, files, threads)
    for task in tasks:
        yield task.number, worker.do(task)


def _open_models(sources: Sequence[Source]) -> dict[str, ModelFile]:
    """Each file once, by its name, or by what the user wrote where names would not tell."""
    files = {}
    for source in sources:
        if isinstance(source, ModelFile):
            files[str(source.path)] = source
        else:
            files[os.fspath(source)] = open_model(source)
    short = {Path(source).name: file for source, file in files.items()}
    return short if len(short) == len(files) else files


def _prompt_ids(file: ModelFile, tokenizer: Tokenizer, prompt: str, raw: bool) -> Sequence[int]:
    return build_prompt(file, tokenizer, text=prompt, raw=raw).ids


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        least = MIN_CONTEXT if name == "context" else 1
        if count is not None and count < least:
            raise QdiffError(f"{name} is {count}. Give {least} or more.")


def _check_room(tasks: Tasks, max_tokens: int, room: int) -> None:
    if (context := tasks.chunks.shape[1]) > room:
        raise QdiffError(f"the context is {context}, but the model has room for {room}. Lower -c.")
    for number, prompt in enumerate(tasks.prompts, 1):
        if len(prompt) + max_tokens > room:
            raise QdiffError(
                f"prompt {number} has {len(prompt)} tokens, and with {max_tokens} more is past the "
                f"model's context of {room}. Shorten it, or lower -n."
            )
