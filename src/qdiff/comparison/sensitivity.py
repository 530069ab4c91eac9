"""`qdiff check`: one prompt, run in every way that should not matter."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from qdiff.arrays import first_difference
from qdiff.backends import cpu
from qdiff.comparison.inputs import MAX_TOKENS
from qdiff.diagnosis.results import Verdict
from qdiff.engine.devices import devices as find_devices
from qdiff.engine.generation import Step, steps_of
from qdiff.engine.model import GREEDY, Model, load
from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.host import default_threads
from qdiff.inspection.roundings import setup_notes
from qdiff.numerics.digest import run_digest, step_hash
from qdiff.numerics.presets import NUMERICS
from qdiff.numerics.setup import Setup
from qdiff.progress import Progress
from qdiff.runs.distance import distance
from qdiff.runs.recording import as_prompt
from qdiff.runs.rows import RowStore
from qdiff.runs.run import Run
from qdiff.sources import open_model
from qdiff.text.prompt import Prompt
from qdiff.text.tokenizer import Tokenizer
from qdiff.wording import counted

PROMPT = "Why is the sky blue by day, and red at sunset? Answer in two sentences."
THREADS = (1, 2, 3, 7)
CHUNKS = (1, 4, 16)  # Engines change kernels at 2, 9 and 32 tokens.
ONLY_ROUNDINGS = (
    "A preset has an engine's roundings and qdiff's own order of sums, which is fixed. The real "
    "engine's order may change with threads and batches too: capture it twice, and compare."
)

Steps = Iterable[Step]


@dataclass(frozen=True)
class Variation:
    """One change to how the prompt is run, against the usual way."""

    kind: str  # "repeat", "batch", "cache", "threads", "instruction set" or "device".
    name: str
    emulated: bool  # Another machine's roundings, and not this one's hardware.
    max_abs_diff: float  # Up to the fork.
    fork: int | None  # The first generated token that differs, counted from 1.
    digest: str


@dataclass(frozen=True)
class Check:
    setup: str
    emulated: bool
    machine: str
    prompt_tokens: tuple[int, ...]
    generated: tuple[int, ...]
    text: str
    digest: str
    variations: tuple[Variation, ...]
    verdict: Verdict  # A change is "expected", except under `exact`, where it is a "bug".
    notes: tuple[str, ...] = ()


def check(
    model: str | os.PathLike[str] | ModelFile,
    setup: str | Setup = "exact",
    prompt: str | Prompt | Iterable[int] = PROMPT,
    max_tokens: int = MAX_TOKENS,
    *,
    devices: Sequence[str] | None = None,
    threads: int | None = None,
    context: int | None = None,
    progress: Progress | None = None,
) -> Check:
    """Find which of batching, cache use, threads, instruction set and device change the output.

    `devices` defaults to the CPU and every GPU that is hardware.
    """
    file = open_model(model)
    setup, tokenizer = Setup.parse(setup), Tokenizer(file)
    ids = list(as_prompt(prompt, file, tokenizer, context).ids)
    reloads, notes = _reloads(setup, threads, devices)

    def opened(
        setup: Setup = setup, threads: int | None = threads, isa: str | None = None
    ) -> Model:
        loaded = load(file, setup, threads=threads, context=context, isa=isa, speculate=False)
        loaded.tokenizer = tokenizer
        return loaded

    def measure(kind: str, name: str, steps: Steps, emulated: bool = False) -> None:
        if progress:
            progress("Checking", len(variations), len(calls) + len(reloads))
        run = _run(ids, steps)
        fork = first_difference(usual.generated, run.generated)
        largest = distance(usual, run).max_abs_diff or 0.0
        fork = None if fork is None else fork + 1
        variations.append(Variation(kind, name, emulated, largest, fork, run.digest or ""))

    loaded, variations = opened(), list[Variation]()
    machine = loaded.runner.backend.description
    usual, calls = _run(ids, loaded.stream(ids, max_tokens)), _calls(len(ids))
    for kind, name, call in calls:
        measure(kind, name, call(loaded, ids, max_tokens))
    del loaded  # One copy of the weights at a time.
    shared = cache(opened)  # Presets differ only in their graphs, and come last.
    for kind, name, changes in reloads:
        emulated = changes.get("setup", setup).numerics != setup.numerics
        try:
            vary = shared().under if emulated else opened
            measure(kind, name, vary(**changes).stream(ids, max_tokens), emulated)
        except QdiffError as error:
            if kind != "device" or devices:
                raise
            notes.append(f"{name} is left out: {error}")  # It was found, and not asked for.

    changed = any(variation.digest != usual.digest for variation in variations)
    return Check(
        setup=str(setup),
        emulated=setup.emulated,
        machine=machine,
        prompt_tokens=tuple(ids),
        generated=tuple(usual.generated),
        text=usual.text or "",
        digest=usual.digest or "",
        variations=tuple(variations),
        verdict="identical" if not changed else "bug" if setup.is_exact else "expected",
        notes=(*setup_notes(setup, file), *notes),
    )


def _run(prompt: list[int], steps: Steps) -> Run:
    tokens, texts, hashes, rows = [], [], [], RowStore()
    for step in steps:
        tokens.append(step.token)
        texts.append(step.text)
        hashes.append(step_hash(step.logits))
        rows.append(step.logits)
    return Run(
        np.array(prompt + tokens[:-1]),
        rows.finish(np.float32, len(tokens), -1),
        next_token=tokens[-1],
        text="".join(texts),
        digest=run_digest(prompt, tokens, hashes),
    )


def _calls(length: int) -> list[tuple[str, str, Callable[[Model, list[int], int], Steps]]]:
    """The variations that need no second load."""
    return [
        ("repeat", "the same again", _afresh),
        *(
            ("batch", f"the prompt {size} at a time", partial(_in_chunks, size=size))
            for size in CHUNKS
            if size < length
        ),
        ("batch", "beside 1 other sequence", partial(_in_company, others=1)),
        ("batch", "beside 8 other sequences", partial(_in_company, others=8)),
        ("cache", "half of the prompt cached", partial(_after_request, shared=length // 2)),
        ("cache", "all of the prompt cached", partial(_after_request, shared=length)),
    ]


def _afresh(model: Model, ids: list[int], count: int) -> Steps:
    """In a session, which finds no earlier pages in the cache."""
    return model.stream(ids, count, session=model.session())


def _in_chunks(model: Model, ids: list[int], count: int, size: int) -> Steps:
    session = model.session(len(ids) + count)
    for start in range(0, len(ids) - size, size):
        session.feed(ids[start : start + size], last=0)
    return model.stream(ids, count, session=session)


def _in_company(model: Model, ids: list[int], count: int, others: int) -> Steps:
    """As in one of a server's parallel slots."""
    prompts = [ids, *(ids[::-1][: 2 + other] for other in range(others))]
    sessions = [model.session() for _ in prompts]  # Or the prompt would be found in the cache.
    jobs = [model._job(p, count, GREEDY, False, s) for p, s in zip(prompts, sessions, strict=True)]
    requests = model.scheduler.submit(jobs)
    steps = list(steps_of(model.scheduler, requests, model.tokenizer))
    if error := requests[0].error:
        raise error
    return (step for index, step in steps if index == 0)


def _after_request(model: Model, ids: list[int], count: int, shared: int) -> Steps:
    """After an earlier request that started with the same `shared` tokens."""
    session = model.session(len(ids) + count)
    session.feed(ids[:shared] + [(token + 1) % model.vocabulary_size for token in ids[shared:]], 1)
    return model.stream(ids, count, session=session)


def _reloads(
    setup: Setup, threads: int | None, devices: Sequence[str] | None
) -> tuple[list[tuple[str, str, dict[str, Any]]], list[str]]:
    """The variations that are arguments of `load`, and notes on what is left out."""
    if setup.numerics.arithmetic == "float64":
        return [], ["reference runs in NumPy, which chooses its own threads and instructions."]
    on_cpu = replace(setup, device="cpu")
    found: list[tuple[str, str, dict[str, Any]]] = []
    if setup.device == "cpu":
        usual = threads or default_threads()
        counts = (count for count in THREADS if count != usual)
        found += [("threads", counted(count, "thread"), {"threads": count}) for count in counts]
    for isa in reversed(cpu.instruction_sets()):
        found.append(("instruction set", isa, {"setup": on_cpu, "isa": isa}))
    if setup.emulated and not devices:
        return [*found, *_siblings(setup)], [ONLY_ROUNDINGS]

    notes = []
    if devices is None:
        gpus = {gpu.device: gpu for gpu in reversed(find_devices(probe=False)) if gpu.name}
        devices = sorted(name for name, gpu in gpus.items() if not gpu.software and name != "cpu")
        notes = [
            f"{name} has only a software adapter here, which is slow. Add it with --device {name}."
            for name, gpu in gpus.items()
            if gpu.software
        ]
    for device in devices:
        moved = Setup.parse(f"{on_cpu}@{device}")
        if moved != setup:
            found.append(("device", device, {"setup": moved}))
    return found, notes


def _siblings(setup: Setup) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The same engine on other instruction sets and devices, which only an emulation can show."""
    family = setup.numerics.name.partition(":")[0]
    for name, numerics in NUMERICS.items():
        if numerics.emulates == setup.numerics.emulates and numerics != setup.numerics:
            same_device = name.partition(":")[0] == family and "-cpu" in family
            if same_device or ":" not in name:
                kind = "instruction set" if same_device else "device"
                yield kind, name, {"setup": replace(setup, numerics=numerics)}
