"""Drives builds of `llama-bench` and `llama-batched-bench`, from llama.cpp or ik_llama.cpp."""

import itertools
import json
import os
import re
import subprocess
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from qdiff.backends.split import Split
from qdiff.errors import QdiffError

BATCHED = "llama-batched-bench"
# Its table has PP, TG, B, N_KV, T_PP, S_PP, T_TG and S_TG, and more.
STACK_FRAME = re.compile(r"^.*\[0x[0-9a-f]+\]$", re.MULTILINE)  # ggml prints them as it aborts.
BATCHED_ROW = re.compile(
    r"^(?:\|[^|\n]*){2}\| *(\d+) (?:\|[^|\n]*){4}\| *([\d.]+) \|", re.MULTILINE
)
CONTEXT_STEP = 256  # llama.cpp rounds each sequence's context to this.
ALL_LAYERS = 999
Setting = tuple[str, ...]


class Phase(NamedTuple):
    name: str  # "prefill" or "decode".
    sequences: int | None = None  # Of a decode that chooses its tokens, in a batch.


@dataclass(frozen=True)
class Workload:
    prompt: int  # Tokens of the prefill.
    generated: int  # Steps of the decode.
    depth: int  # Tokens already in the cache, for both.
    threads: int
    on_gpu: bool
    split: Split = Split()  # noqa: RUF009 - it is frozen


def peers_at(path: str | os.PathLike[str], work: Workload, phases: list[Phase]) -> list["Peer"]:
    """The program at `path`, for the phases that it can time, and its sibling for the others."""
    path = Path(path)
    single = path.with_name("llama-bench") if path.name == BATCHED else path
    peers: list[Peer] = []
    if own := [phase for phase in phases if not phase.sequences]:
        peers.append(LlamaBench(single, work, own))
    if own := [phase for phase in phases if phase.sequences]:
        peers.append(BatchedBench(path.parent / BATCHED, work, own))
    return peers


class Peer:
    def __init__(self, path: Path, workload: Workload, phases: list[Phase]) -> None:
        self.path, self.workload, self.phases, self.name = path, workload, phases, str(path)
        self._help = self._run("--help")
        self._flags = set(self._help.replace(",", " ").split())

    def settings(self) -> list[Setting]:
        """Every mix of the switches that decide its speed."""
        mixes = itertools.product(*self._switches())
        return [tuple(itertools.chain(*mix)) for mix in mixes]

    def rates(self, model: Path, setting: Setting, phases: Collection[Phase]) -> dict[Phase, float]:
        """Tokens a second, after a warm-up."""
        raise NotImplementedError

    def _switches(self) -> list[list[Setting]]:
        raise NotImplementedError

    def _machine(self) -> list[object]:
        work, layers = self.workload, self.workload.split.gpu_layers
        if not work.on_gpu:
            return ["-t", work.threads, "-ngl", 0, *["-dev", "none"] * ("-dev" in self._flags)]
        experts = ["--n-cpu-moe", ALL_LAYERS] * work.split.cpu_moe
        return ["-t", work.threads, "-ngl", ALL_LAYERS if layers is None else layers, *experts]

    def _run(self, *flags: object) -> str:
        try:
            command = [str(word) for word in (self.path.absolute(), *flags)]
            done = subprocess.run(command, capture_output=True, check=False)
        except OSError as error:
            raise QdiffError(
                f"cannot run {self.path}: {error.strerror}. Give --against llama-bench's path, "
                f"with {BATCHED} beside it for -npl."
            ) from None
        # ik_llama.cpp's llama-batched-bench fails after its help, and logs its table.
        if done.returncode and not (flags == ("--help",) and done.stdout):
            logged = STACK_FRAME.sub("", done.stderr.decode(errors="replace"))
            reason = logged.strip().rpartition("\n")[2]
            raise QdiffError(f"{self.path} failed ({reason}). Check that it runs this model.")
        return (done.stdout or done.stderr).decode(errors="replace")

    def _no_timings(self, model: Path) -> QdiffError:
        return QdiffError(f"{self.path} printed no timings. Try it alone on {model}.")


class LlamaBench(Peer):
    def __init__(self, path: Path, workload: Workload, phases: list[Phase]) -> None:
        super().__init__(path, workload, phases)
        if "--n-prompt" not in self._help:
            raise QdiffError(f"{path} is not llama-bench. Give --against that program's path.")
        if workload.depth and "--n-depth" not in self._help:
            raise QdiffError(f"{path} cannot start deep in a context. Leave out -d.")

    def _switches(self) -> list[list[Setting]]:
        """Flash attention, and repacking."""
        words = ("on", "off") if "--flash-attn <on" in self._help else ("1", "0")
        switches: list[list[Setting]] = [[("-fa", word) for word in words]]
        for flag in ("--repack", "-rtr"):
            if flag in self._flags and not self.workload.on_gpu:
                switches.append([(flag, "1"), (flag, "0")])
        return switches

    def rates(self, model: Path, setting: Setting, phases: Collection[Phase]) -> dict[Phase, float]:
        work, prefill, decode = self.workload, Phase("prefill"), Phase("decode")
        flags = ["-m", model, "-r", 1, "-o", "json", *setting, *self._machine()]
        flags += [
            "-p",
            work.prompt * (prefill in phases),
            "-n",
            work.generated * (decode in phases),
        ]
        output = self._run(*flags, *(["-d", work.depth] if work.depth else []))
        try:
            results = json.loads(output[output.index("[") :])
            if (commit := results[0]["build_commit"]) != "unknown":
                self.name = f"{self.path.name} {commit}"
            return {decode if r["n_gen"] else prefill: float(r["avg_ts"]) for r in results}
        except (ValueError, LookupError, TypeError):
            raise self._no_timings(model) from None


class BatchedBench(Peer):
    def __init__(self, path: Path, workload: Workload, phases: list[Phase]) -> None:
        super().__init__(path, workload, phases)
        self.name = path.name

    def _switches(self) -> list[list[Setting]]:
        """Flash attention, one KV cache for all sequences or one for each, and repacking."""
        on_cpu = not self.workload.on_gpu
        has_values = bool(re.search(r"--flash-attn (\[|\(auto\|)on", self._help))
        switches: list[tuple[bool, list[Setting]]] = [
            (has_values, [("-fa", "on"), ("-fa", "off")]),
            ("-kvu" in self._flags, [(), ("-kvu",)]),
            (on_cpu and "--no-repack" in self._flags, [(), ("--no-repack",)]),
            (on_cpu and "-rtr" in self._flags, [(), ("-rtr",)]),
        ]
        return [choices for has_it, choices in switches if has_it]

    def rates(self, model: Path, setting: Setting, phases: Collection[Phase]) -> dict[Phase, float]:
        work, counts = self.workload, sorted(phase.sequences or 1 for phase in phases)
        prompt = max(work.depth, 1)
        context = counts[-1] * -(-(prompt + work.generated) // CONTEXT_STEP) * CONTEXT_STEP
        # Its own warm-up decodes nothing, and a GPU's first steps of each size are slow.
        sizes = ",".join(map(str, counts * (1 + work.on_gpu)))
        flags = ["-m", model, "-c", context, "-npp", prompt, "-ntg", work.generated, "-npl", sizes]
        output = self._run(*flags, *setting, *self._machine())
        rates = {Phase("decode", int(n)): float(rate) for n, rate in BATCHED_ROW.findall(output)}
        if rates.keys() != set(phases):
            raise self._no_timings(model)
        return rates
