"""Renders a chat template as transformers does, within limits, for any number of threads.

A template is a stranger's program. Jinja's sandbox keeps it from files, but not from endless loops
or huge strings, and many of those run inside C where no hook sees them. So it runs in another
process, which is kept for the next render unless it broke a limit.
"""

import atexit
import contextlib
import datetime
import json
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qdiff.errors import QdiffError
from qdiff.host import OUT_OF_TIME, OWN_GROUP, after_fork

Message = Mapping[str, Any]

DATE = datetime.date(2024, 7, 26)  # what Llama 3's templates print when they have no clock
MAX_SECONDS = 2  # of CPU time, for each render
MAX_MEMORY = 512 << 20
MAX_ADDED_CHARACTERS = 1 << 20  # beyond twice those of its input
MAX_PROCESSES = 4  # Each starts only when all the others are busy.
_OUT_OF_MEMORY = 3  # as a process's status


class TemplateError(QdiffError):
    """The template itself refused its input. The same input would fail again."""


def render(
    template: str,
    messages: Sequence[Message],
    variables: Mapping[str, Any] | None = None,
    date: datetime.date | None = None,
) -> str:
    """The conversation, up to where the assistant's answer starts."""
    # OpenAI's API writes null where templates expect no key.
    turns = [
        {k: v for k, v in turn.items() if v is not None or k == "content"} for turn in messages
    ]
    given: dict[str, Any] = {"tools": None, "documents": None, "add_generation_prompt": True}
    if date:  # As llama-server gives it. Llama 3.1's template reads no clock.
        given["date_string"] = f"{date:%d %b %Y}"
    request = {
        "template": template,
        "variables": {**given, **(variables or {}), "messages": turns},
        "date": (date or DATE).isoformat(),
        "seconds": MAX_SECONDS,
        "added_characters": MAX_ADDED_CHARACTERS,
    }
    try:
        line = json.dumps(request).encode() + b"\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise QdiffError(f"a chat template takes only JSON's types: {error}.") from None
    reply = json.loads(_pool.ask(line))
    if "error" in reply:
        raise TemplateError(_failure(repr(reply["error"])))
    return reply["text"]


def _failure(reason: str) -> str:
    return (
        f"the chat template failed: {reason}. Change the messages, or skip the template with --raw."
    )


class _Pool:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """After a fork, the processes are the parent's to talk to."""
        self._idle: list[subprocess.Popen[bytes]] = []
        self._turns = threading.Semaphore(MAX_PROCESSES)

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                _stop(self._idle.pop())

    def ask(self, line: bytes) -> bytes:
        with self._turns:
            process = self._take()
            try:
                reply = _exchange(process, line)
            except BaseException:  # After Ctrl-C too, its answer must not go to the next caller.
                _stop(process)
                raise
            self._idle.append(process)
            return reply

    def _take(self) -> subprocess.Popen[bytes]:
        with contextlib.suppress(IndexError):
            while (process := self._idle.pop()).poll() is not None:
                _stop(process)
            return process
        program = Path(__file__).with_name("template_process.py")
        settings = [MAX_MEMORY, _OUT_OF_MEMORY, *filter(None, sys.path)]
        return subprocess.Popen(
            [sys.executable, "-I", "-S", program, *map(str, settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            **OWN_GROUP,  # It ends with its input, not with a signal meant for a server.
        )


def _exchange(process: subprocess.Popen[bytes], line: bytes) -> bytes:
    assert process.stdin
    assert process.stdout
    with contextlib.suppress(OSError):  # Its status tells why.
        process.stdin.write(line)
        process.stdin.flush()
    reply = process.stdout.readline()
    if reply.endswith(b"\n"):
        return reply
    reasons = {
        OUT_OF_TIME: f"it ran for more than {MAX_SECONDS} seconds",
        _OUT_OF_MEMORY: f"it needs more than {MAX_MEMORY >> 20} MiB of memory",
    }
    status = process.wait()
    raise QdiffError(_failure(reasons.get(status, f"its process ended with status {status}")))


def _stop(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError), process:
        process.kill()


_pool = _Pool()
atexit.register(_pool.close)
after_fork(_pool.forget)
