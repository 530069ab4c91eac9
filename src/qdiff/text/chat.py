"""Renders a chat template as transformers does, within limits.

A template is a stranger's program. Jinja's sandbox keeps it from files, but not from endless loops
or huge strings, and many of those run inside C where no hook sees them. So it gets its own process.
"""

import datetime
import json
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qdiff.errors import QdiffError

Message = Mapping[str, Any]

DATE = datetime.date(2024, 7, 26)  # what Llama 3's templates print when they have no clock
MAX_SECONDS = 2  # of CPU time
MAX_MEMORY = 512 << 20
MAX_ADDED_CHARACTERS = 1 << 20  # beyond twice those of its input


def render(
    template: str,
    messages: Sequence[Message],
    variables: Mapping[str, Any] | None = None,
    date: datetime.date | None = None,
) -> str:
    """The conversation, up to where the assistant's answer starts."""
    # OpenAI's API writes null where templates expect no key.
    turns = [{key: value for key, value in turn.items() if value is not None} for turn in messages]
    given: dict[str, Any] = {"tools": None, "documents": None, "add_generation_prompt": True}
    given |= {**(variables or {}), "messages": turns}
    try:
        size = len(json.dumps(given))
    except (TypeError, ValueError, RecursionError) as error:
        raise QdiffError(f"a chat template takes only JSON's types: {error}.") from None
    request = {
        "template": template,
        "variables": given,
        "date": (date or DATE).isoformat(),
        "path": [str(folder) for folder in sys.path if folder],
        "seconds": MAX_SECONDS,
        "memory": MAX_MEMORY,
        "characters": MAX_ADDED_CHARACTERS + 2 * size,
    }
    program = Path(__file__).with_name("template_process.py")
    done = subprocess.run(
        [sys.executable, "-I", "-S", program],
        input=json.dumps(request).encode(),
        capture_output=True,
        check=False,
    )
    if done.returncode == -signal.SIGXCPU:
        raise _failed(f"it ran for more than {MAX_SECONDS} seconds")
    if done.returncode:
        raise _failed(f"its process ended with status {done.returncode}")
    reply = json.loads(done.stdout)
    if "error" in reply:
        raise _failed(repr(reply["error"]))
    return reply["text"]


def _failed(reason: str) -> QdiffError:
    return QdiffError(
        f"the chat template failed: {reason}. Change the messages, or skip the template with --raw."
    )
