"""Times qdiff and its peers in turn, so that they meet the same noise."""

import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qdiff.backends.cpu import CpuBackend
from qdiff.backends.cpu.options import choose_threads
from qdiff.backends.split import Split
from qdiff.engine.generation import collect
from qdiff.engine.model import AHEAD, GREEDY, Model, load
from qdiff.errors import QdiffError, require_count
from qdiff.files.model_file import ModelFile
from qdiff.numerics.sampling import Sampling
from qdiff.numerics.setup import Setup
from qdiff.sources import open_model
from qdiff.speed.llama_bench import Peer, Phase, Setting, Workload, peers_at

Source = str | os.PathLike[str]
BANDWIDTH_BYTES = 1 << 30  # Far more than any cache holds.
CLOSE = 0.85  # A peer's setting that comes this near its best is timed again.
WARMING_STEPS = 2  # A GPU plans a size of step at its first, and records it at its second.


@dataclass(frozen=True)
class Timing:
    """One engine's tokens a second in one phase, "prefill" or "decode"."""

    engine: str  # A setup, or a peer's name.
    phase: str
    samples: tuple[float, ...]  # One for each round.
    detail: str  # The kernels that ran, or the peer's best flags.
    sequences: int | None = None  # Of a batch, whose rate is that of them all.

    @property
    def rate(self) -> float:
        return statistics.median(self.samples)


@dataclass(frozen=True)
class Speeds:
    """The timings on one model."""

    model: str
    ours: tuple[Timing, ...]
    peers: tuple[Timing, ...]
    # By setup, the weights that a decode step reads. On a CPU, the bytes a second that it can read.
    step_bytes: dict[str, int]
    bandwidth: float | None

    def ratios(self, timing: Timing) -> dict[str, float]:
        """By peer, how many times its speed one of our timings is."""
        work = timing.phase, timing.sequences
        alike = (peer for peer in self.peers if (peer.phase, peer.sequences) == work)
        return {peer.engine: timing.rate / peer.rate for peer in alike}


def bench(
    model: Source | ModelFile,
    setups: Iterable[str] = ("exact",),
    *,
    against: Iterable[Source] = (),
    prompt: int = 256,
    generated: int = 32,
    depth: int = 0,
    rounds: int = 3,
    threads: int | None = None,
    sequences: Iterable[int] = (),
    sampling: Sampling = GREEDY,
    digest: bool = False,
    gpu_layers: int | None = None,
    cpu_moe: bool = False,
    progress: Callable[[str], None] = lambda label: None,
) -> Speeds:
    """Time a prefill of `prompt` tokens and a decode of `generated`, each `depth` tokens deep.

    With `sequences`, `sampling` or `digest`, decodes are those of `generate_batch`, for each number
    of sequences. Nothing speculates: random weights repeat themselves, which would flatter it.

    `against` has paths of `llama-bench`. Each is reported at its best settings for each phase.
    """
    parsed = [Setup.parse(setup) for setup in setups]
    counts: list[int | None] = [*dict.fromkeys(sequences)]
    for count in counts:
        require_count("a number of sequences", count, 1)
    counts = counts or [1 if digest or sampling != GREEDY else None]
    if min(prompt, generated, depth) < 0 or not prompt + generated or rounds < 1 or not parsed:
        raise QdiffError("there is nothing to time. Give a setup, a round, and tokens to run.")
    if counts[0] and not generated:
        raise QdiffError("sequences, sampling and digests are for a decode. Give -n some steps.")
    phases = [Phase("prefill")] * bool(prompt) + [Phase("decode", n) for n in counts if generated]
    on_gpu, split = {setup.device != "cpu" for setup in parsed}, Split(gpu_layers, cpu_moe)
    work = Workload(prompt, generated, depth, choose_threads(threads), any(on_gpu), split)
    peers = [peer for path in against for peer in peers_at(path, work, phases)]
    if peers and len(on_gpu) > 1:
        raise QdiffError("a peer runs on one device. Time CPU and GPU setups apart.")
    file = open_model(model)
    progress(f"{file.path.name}: loading")
    models = (load(file, x, threads=work.threads, speculate=False, **vars(split)) for x in parsed)
    timers = [_Timer(loaded, work, sampling, digest) for loaded in models]

    ours: dict[tuple[_Timer, Phase], list[float]] = defaultdict(list)
    races = [_Race(peer) for peer in peers]
    for number in range(rounds):
        progress(f"{file.path.name}: round {number + 1} of {rounds}")
        for timer in timers:
            for phase in phases:
                ours[timer, phase].append(timer.rate(phase))
        for race in races:
            race.lap(file.path)

    if len({peer.name for peer in peers}) < len(peers):  # Builds of one commit.
        for peer in peers:
            peer.name = str(peer.path)
    backend = timers[0].model.runner.backend
    return Speeds(
        file.path.name,
        tuple(
            _timing(str(timer.model.setup), phase, rates, timer.model.runner.backend.description)
            for (timer, phase), rates in ours.items()
        ),
        tuple(race.best(phase) for race in races for phase in race.peer.phases),
        {str(timer.model.setup): timer.model.runner.step_bytes() for timer in timers},
        backend.machine.read_rate(BANDWIDTH_BYTES) if isinstance(backend, CpuBackend) else None,
    )


def _timing(engine: str, phase: Phase, rates: list[float], detail: str) -> Timing:
    return Timing(engine, phase.name, tuple(rates), detail, phase.sequences)


class _Race:
    """Finds a peer's best settings. One leaves the race only if it is clearly slower, or fails."""

    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        self.samples: dict[Phase, dict[Setting, list[float]]] = {
            phase: {setting: [] for setting in peer.settings()} for phase in peer.phases
        }
        self.failed: list[Setting] = []

    def lap(self, model: Path) -> None:
        for running in self.samples.values():
            top = max(max(rates, default=0) for rates in running.values())
            for setting in [s for s, rates in running.items() if top and max(rates) < CLOSE * top]:
                del running[setting]
        for setting in self.peer.settings():
            if phases := {phase for phase, running in self.samples.items() if setting in running}:
                self._run(model, setting, phases)

    def _run(self, model: Path, setting: Setting, phases: set[Phase]) -> None:
        try:
            for phase, rate in self.peer.rates(model, setting, phases).items():
                self.samples[phase][setting].append(rate)
        except QdiffError:
            self.failed.append(setting)
            for phase in phases:
                del self.samples[phase][setting]
            if not all(self.samples.values()):
                raise

    def best(self, phase: Phase) -> Timing:
        failed = "".join(f"; failed with {' '.join(setting)}" for setting in self.failed)
        timings = (
            _timing(self.peer.name, phase, rates, " ".join(setting) + failed)
            for setting, rates in self.samples[phase].items()
        )
        return max(timings, key=lambda timing: timing.rate)


class _Timer:
    """Times one model as llama.cpp's programs do: on random tokens, after a warm-up."""

    def __init__(self, model: Model, work: Workload, sampling: Sampling, digest: bool) -> None:
        self.model, self.work, self.sampling, self.digest = model, work, sampling, digest
        length = work.depth + max(work.prompt, work.generated)
        if length > model.context:
            raise QdiffError(f"{length} tokens are past the context of {model.context}. Use fewer.")
        self.rng = np.random.default_rng(0)
        self.ids: list[int] = self.rng.integers(model.vocabulary_size, size=length).tolist()
        self.session = model.session(length)
        self.session.feed(self.ids[: work.depth + max(work.prompt, 1)], last=1)

    def rate(self, phase: Phase) -> float:
        if count := phase.sequences:
            self._batch_rate(count, 1, WARMING_STEPS)
            return self._batch_rate(count, max(self.work.depth, 1), self.work.generated)
        new = self.ids[self.work.depth :]
        self._seconds([new[:1]])
        if phase.name == "prefill":
            return self.work.prompt / self._seconds([new[: self.work.prompt]])
        return self.work.generated / self._seconds(
            [[token] for token in new[: self.work.generated]]
        )

    def _batch_rate(self, sequences: int, depth: int, steps: int) -> float:
        """`generate_batch`, with the clock started once every prompt has its first token."""
        model, scheduler = self.model, self.model.scheduler
        prompts = self.rng.integers(model.vocabulary_size, size=(sequences, depth)).tolist()
        jobs = [
            model._job(ids, 1 + steps, self.sampling, True, None, False, self.digest)
            for ids in prompts
        ]
        requests = scheduler.submit(jobs, ahead=1)
        while scheduler.step():
            pass
        for request in requests:
            request.ahead = AHEAD
        start = time.perf_counter()
        results = collect(scheduler, requests, model.tokenizer, self.digest)
        seconds = time.perf_counter() - start
        for result in results:
            if isinstance(result, QdiffError):
                raise result
        return sum(job.max_tokens - 1 for job in jobs) / seconds

    def _seconds(self, calls: list[list[int]]) -> float:
        prefix = self.ids[: self.work.depth]
        if (kept := self.session.keep_prefix(prefix)) < len(prefix):  # A state cannot be cut back.
            self.session.feed(prefix[kept:], last=0)
        start = time.perf_counter()
        for ids in calls:
            self.session.feed(ids, last=1)
        return time.perf_counter() - start
