"""The program that renders chat templates: a line of JSON in, a line out. `chat.py` starts it.

It imports nothing of qdiff's, so that it starts quickly and its limits are the template's alone.
"""

import contextlib
import datetime
import functools
import json
import resource
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn


def _limit(memory: int) -> None:
    for kind, most in (resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, memory):
        with contextlib.suppress(ValueError, OSError):  # It is lower already, or this is macOS.
            resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))

    def check_memory(*_: object) -> None:
        if resource.getrusage(resource.RUSAGE_SELF).ru_maxrss > memory:
            raise MemoryError

    # With no handler, the timer of CPU time ends the process, even inside a call of C.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    if sys.platform == "darwin":  # It refuses so low an RLIMIT_AS, and counts ru_maxrss in bytes.
        signal.signal(signal.SIGVTALRM, check_memory)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02, 0.02)


def _compiler() -> Callable[[str], Any]:
    import jinja2.ext
    import jinja2.sandbox

    class Generation(jinja2.ext.Extension):
        """`{% generation %}` marks the assistant's words for training, and prints its body."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            body = parser.parse_statements(["name:endgeneration"], drop_needle=True)
            return jinja2.nodes.Scope(body)

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
        # Jinja's own filter escapes HTML and sorts keys; that of transformers does neither.
        value = list(value) if isinstance(value, Iterator) else value  # as llama.cpp allows
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)

    # Immutable, so that one render can leave nothing for the next.
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = tojson
    environment.globals.update(raise_exception=raise_exception)
    return functools.lru_cache(maxsize=8)(environment.from_string)


def _answer(line: bytes, compiled: Callable[[str], Any]) -> dict[str, str]:
    try:
        request = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, request["seconds"])
        now = datetime.datetime.fromisoformat(request["date"])
        variables = {"strftime_now": now.strftime} | request["variables"]
        text = compiled(request["template"]).render(variables)
        most = request["added_characters"] + 2 * len(line)
        if len(text) > most:
            raise OverflowError(f"it wrote more than {most:,} characters")
        return {"text": text}
    except MemoryError:
        raise
    except Exception as error:  # A template can raise anything.
        return {"error": str(error)[:300] or type(error).__name__}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def main(memory: str, out_of_memory: str, *path: str) -> int:
    sys.path[:] = path
    _limit(int(memory))
    compiled = _compiler()
    try:
        for line in sys.stdin.buffer:
            print(json.dumps(_answer(line, compiled)), flush=True)
    except MemoryError:
        return int(out_of_memory)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
