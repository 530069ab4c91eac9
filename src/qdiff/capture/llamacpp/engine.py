"""Records llama.cpp."""

import contextlib
import json
import math
import os
import re
import shlex
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from qdiff.arrays import Floats
from qdiff.capture.llamacpp.flags import read_flags, split_flags
from qdiff.capture.llamacpp.library import find_library
from qdiff.capture.llamacpp.pasted import sort_flags
from qdiff.capture.local import LocalEngine
from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.host import default_threads
from qdiff.text.prompt import Prompt

COMPLAINT = re.compile(r"error|failed|assert|requires|must |not supported", re.IGNORECASE)
NOTABLE_FEATURES = ("AVX2", "AVX512", "AVX512_VNNI", "AMX_INT8", "NEON", "MATMUL_INT8", "SVE")


class LlamaCpp(LocalEngine):
    """A build of llama.cpp, with flags as its programs take them: `"-fa off -ctk q8_0"`.

    `build` is its library, one of its programs, or a folder near them. By default it is the
    llama.cpp on the PATH, or else the one inside llama-cpp-python.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | ModelFile,
        flags: str | Sequence[object] = (),
        *,
        build: str | os.PathLike[str] | None = None,
    ) -> None:
        pasted = sort_flags(split_flags(flags))
        words, self.notes = pasted.kept, pasted.notes
        # llama.cpp's programs, unlike its library, keep only the window of a sliding layer.
        settings = {"swa_full": False} | read_flags(words)
        if settings.get("n_threads", 0) < 1:
            settings["n_threads"] = default_threads()
        if settings.get("n_threads_batch", 0) < 1:
            settings["n_threads_batch"] = settings["n_threads"]
        self.context = settings.get("n_ctx") or None
        self.library = find_library(build)
        super().__init__(model)

        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the child)
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", "qdiff.capture.llamacpp.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, "GGML_NO_BACKTRACE": "1"},
        )
        self._stop = weakref.finalize(self, _stop, self._child, self._log)
        found = self._ask("load", str(self.library), str(self.file.path), settings)
        features = [name for name in NOTABLE_FEATURES if name in found["features"]]
        about = ", ".join([f"ggml {found['version']}", *found["devices"], *features])
        self.description = f"llama.cpp ({about}) {shlex.join(words)}".rstrip()

    def close(self) -> None:
        self._stop()

    def _tokenize(self, prompt: Prompt) -> list[int]:
        """llama.cpp's own ids, so that a diagnosis can check them."""
        adds_bos = self._tokenizer.adds_bos and prompt.ids[0] == self._tokenizer.bos
        marker = self._tokenizer.named_tokens["bos_token"] if adds_bos else ""
        return self._ask("tokenize", prompt.text.removeprefix(marker), adds_bos)["ids"]

    def _begin(self, capacity: int, taps: bool) -> None:
        # LongRoPE's factors depend on the context's size. This one gets those that qdiff takes.
        capacity = max(capacity, self._architecture.long_rope_from if self._architecture else 0)
        self._batch, self._microbatch = self._ask("begin", self.context or capacity, taps)["sizes"]

    def _split(self, count: int) -> list[int]:
        return [part for size in _cut(count, self._batch) for part in _cut(size, self._microbatch)]

    def _feed(self, ids: Sequence[int], start: int, wanted: int) -> dict[str, Floats]:
        return self._ask("feed", list(ids), start, wanted)["arrays"]

    def _ask(self, method: str, *arguments: object) -> dict[str, Any]:
        if not self._stop.alive:
            raise QdiffError("this llama.cpp is closed. Make a new LlamaCpp.")
        requests, replies = self._child.stdin, self._child.stdout
        assert requests is not None
        assert replies is not None
        logged = os.fstat(self._log.fileno()).st_size
        try:
            requests.write(json.dumps([method, arguments]).encode() + b"\n")
            requests.flush()
            reply = json.loads(replies.readline())
            reply["arrays"] = {
                name: np.frombuffer(replies.read(4 * math.prod(shape)), np.float32).reshape(shape)
                for name, shape in reply["shapes"].items()
            }
        except (OSError, ValueError):
            reply = {"failure": f"crashed (status {self._child.wait()})"}
        if "error" in reply or "failure" in reply:
            message = reply.get("error") or self._explain(reply["failure"], logged)
            self.close()
            raise QdiffError(message)
        return reply

    def _explain(self, failure: str, logged: int) -> str:
        self._log.seek(logged)
        lines = self._log.read().decode(errors="replace").splitlines()[-6:]
        reason = next(filter(COMPLAINT.search, lines), lines[-1] if lines else "it gave no reason")
        return f"llama.cpp {failure}: {reason.strip():.300}. Check the flags, or try another build."


def _cut(count: int, size: int) -> list[int]:
    return [min(size, count - start) for start in range(0, count, size)]


def _stop(child: "subprocess.Popen[bytes]", log: IO[bytes]) -> None:
    child.kill()
    with contextlib.suppress(OSError), log, child:
        pass  # Leaving closes the pipes and the log, and reaps the child.
