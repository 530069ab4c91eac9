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
from qdiff.engine.model import Model, load
from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.numerics.setup import Setup
from qdiff.sources import open_model
from qdiff.speed.llama_bench import LlamaBench, Workload

Source = str | os.PathLike[str]
BANDWIDTH_BYTES = 1 << 30  # Far more than any cache holds.
CLOSE = 0.85  # A peer's setting that comes this near its best is timed again.


@dataclass(frozen=True)
class Timing:
    """One engine's tokens a second in one phase, "prefill" or "decode"."""

    engine: str  # A setup, or a peer's name.
    phase: str
    samples: tuple[float, ...]  # One for each round.
    detail: str  # The kernels that ran, or the peer's best flags.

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
        return {p.engine: timing.rate / p.rate for p in self.peers if p.phase == timing.phase}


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
    progress: Callable[[str], None] = lambda label: None,
) -> Speeds:
    """Time a prefill of `prompt` tokens and a decode of `generated`, each `depth` tokens deep.

    `against` has paths of `llama-bench`. Each is reported at its best settings for each phase.
    """
    parsed = [Setup.parse(setup) for setup in setups]
    if min(prompt, generated, depth) < 0 or not prompt + generated or rounds < 1 or not parsed:
        raise QdiffError("there is nothing to time. Give a setup, a round, and tokens to run.")
    on_gpu = {setup.device != "cpu" for setup in parsed}
    work = Workload(prompt, generated, depth, choose_threads(threads), any(on_gpu))
    peers = [LlamaBench(path, work) for path in against]
    if peers and len(on_gpu) > 1:
        raise QdiffError("a peer runs on one device. Time CPU and GPU setups apart.")
    file = open_model(model)
    phases = [phase for phase, count in (("prefill", prompt), ("decode", generated)) if count]
    progress(f"{file.path.name}: loading")
    timers = [_Timer(load(file, setup, threads=work.threads), work) for setup in parsed]

    ours: dict[tuple[_Timer, str], list[float]] = defaultdict(list)
    races = [_Race(peer, phases) for peer in peers]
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
            Timing(
                str(timer.model.setup), phase, tuple(rates), timer.model.runner.backend.description
            )
            for (timer, phase), rates in ours.items()
        ),
        tuple(race.best(phase) for race in races for phase in phases),
        {str(timer.model.setup): timer.model.runner.step_bytes() for timer in timers},
        backend.machine.read_rate(BANDWIDTH_BYTES) if isinstance(backend, CpuBackend) else None,
    )


class _Race:
    """Finds a peer's best settings. One leaves the race only when it is clearly slower."""

    def __init__(self, peer: LlamaBench, phases: list[str]) -> None:
        self.peer = peer
        self.samples: dict[str, dict[tuple[str, ...], list[float]]] = {
            phase: {setting: [] for setting in peer.settings()} for phase in phases
        }

    def lap(self, model: Path) -> None:
        for running in self.samples.values():
            top = max(max(rates, default=0) for rates in running.values())
            for setting in [s for s, rates in running.items() if top and max(rates) < CLOSE * top]:
                del running[setting]
        for setting in self.peer.settings():
            if phases := {phase for phase, running in self.samples.items() if setting in running}:
                for phase, rate in self.peer.rates(model, setting, phases).items():
                    self.samples[phase][setting].append(rate)

    def best(self, phase: str) -> Timing:
        timings = (
            Timing(self.peer.name, phase, tuple(rates), " ".join(setting))
            for setting, rates in self.samples[phase].items()
        )
        return max(timings, key=lambda timing: timing.rate)


class _Timer:
    """Times one model as `llama-bench` does: random tokens, a warm-up, and no sampling."""

    def __init__(self, model: Model, work: Workload) -> None:
        self.model, self.work = model, work
        length = work.depth + max(work.prompt, work.generated)
        if length > model.context:
            raise QdiffError(f"{length} tokens are past the context of {model.context}. Use fewer.")
        self.ids: list[int] = (
            np.random.default_rng(0).integers(model.vocabulary_size, size=length).tolist()
        )
        self.session = model.session(length)
        self.session.feed(self.ids[: work.depth + max(work.prompt, 1)], last=1)

    def rate(self, phase: str) -> float:
        new = self.ids[self.work.depth :]
        self._seconds([new[:1]])
        if phase == "prefill":
            return self.work.prompt / self._seconds([new[: self.work.prompt]])
        return self.work.generated / self._seconds(
            [[token] for token in new[: self.work.generated]]
        )

    def _seconds(self, calls: list[list[int]]) -> float:
        prefix = self.ids[: self.work.depth]
        if (kept := self.session.keep_prefix(prefix)) < len(prefix):  # A state cannot be cut back.
            self.session.feed(prefix[kept:], last=0)
        start = time.perf_counter()
        for ids in calls:
            self.session.feed(ids, last=1)
        return time.perf_counter() - start
