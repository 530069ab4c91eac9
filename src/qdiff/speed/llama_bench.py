"""Drives a build of `llama-bench`, from llama.cpp or its fork ik_llama.cpp."""

import itertools
import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from qdiff.errors import QdiffError


@dataclass(frozen=True)
class Workload:
    prompt: int  # Tokens of the prefill.
    generated: int  # Steps of the decode.
    depth: int  # Tokens already in the cache, for both.
    threads: int
    on_gpu: bool


class LlamaBench:
    def __init__(self, path: str | os.PathLike[str], workload: Workload) -> None:
        self.path, self.workload = Path(path), workload
        self.name = str(path)
        self._help = self._run("--help")
        if "--n-prompt" not in self._help:
            raise QdiffError(f"{path} is not llama-bench. Give --against that program's path.")
        if workload.depth and "--n-depth" not in self._help:
            raise QdiffError(f"{path} cannot start deep in a context. Leave out -d.")

    def settings(self) -> list[tuple[str, ...]]:
        """Every mix of the switches that decide its speed: flash attention, and repacking."""
        words = ("on", "off") if "--flash-attn <on" in self._help else ("1", "0")
        switches = [[("-fa", word) for word in words]]
        for flag in ("--repack", "-rtr"):
            if flag in self._help.replace(",", " ").split() and not self.workload.on_gpu:
                switches.append([(flag, "1"), (flag, "0")])
        return [tuple(itertools.chain(*mix)) for mix in itertools.product(*switches)]

    def rates(self, model: Path, setting: tuple[str, ...], phases: set[str]) -> dict[str, float]:
        """Tokens a second for "prefill" and "decode", after the program's own warm-up."""
        work = self.workload
        flags = ["-m", str(model), "-t", str(work.threads), "-r", "1", "-o", "json", *setting]
        flags += ["-p", str(work.prompt if "prefill" in phases else 0)]
        flags += ["-n", str(work.generated if "decode" in phases else 0)]
        flags += ["-d", str(work.depth)] if work.depth else []
        if not work.on_gpu:
            flags += ["-ngl", "0", *(["-dev", "none"] if "-dev," in self._help else [])]
        output = self._run(*flags)
        try:
            results = json.loads(output[output.index("[") :])
            if (commit := results[0]["build_commit"]) != "unknown":
                self.name = f"{self.path.name} {commit}"
            return {"decode" if r["n_gen"] else "prefill": float(r["avg_ts"]) for r in results}
        except (ValueError, LookupError, TypeError):
            raise QdiffError(f"{self.path} printed no timings. Try it alone on {model}.") from None

    def _run(self, *flags: str) -> str:
        try:
            command = [str(self.path.absolute()), *flags]
            done = subprocess.run(command, capture_output=True, check=False)
        except OSError as error:
            raise QdiffError(
                f"cannot run {self.path}: {error.strerror}. Give --against llama-bench's path."
            ) from None
        if done.returncode:
            reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise QdiffError(f"{self.path} failed ({reason}). Check that it runs this model.")
        return done.stdout.decode(errors="replace")
