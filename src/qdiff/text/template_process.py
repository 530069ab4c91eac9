"""The program that renders one chat template: JSON in, JSON out. `chat.py` starts it.

It imports nothing of qdiff's, so that it starts quickly and its limits are the template's alone.
"""

import contextlib
import datetime
import json
import resource
import signal
import sys
from typing import Any, NoReturn


def _limit(seconds: int, memory: int) -> None:
    for kind, most in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, seconds),
        (resource.RLIMIT_AS, memory),
    ):
        with contextlib.suppress(ValueError, OSError):  # It is lower already, or this is macOS.
            resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))

    def check_memory(*_: object) -> None:
        if resource.getrusage(resource.RUSAGE_SELF).ru_maxrss > memory:
            raise MemoryError

    signal.signal(signal.SIGXCPU, signal.SIG_DFL)
    if sys.platform == "darwin":  # It refuses so low an RLIMIT_AS, and counts ru_maxrss in bytes.
        signal.signal(signal.SIGVTALRM, check_memory)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02, 0.02)


def _render(template: str, variables: dict[str, Any], now: datetime.datetime) -> str:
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
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = tojson
    environment.globals.update(raise_exception=raise_exception, strftime_now=now.strftime)
    return environment.from_string(template).render(variables)


def main() -> None:
    request = json.load(sys.stdin.buffer)
    sys.path[:] = request["path"]
    _limit(request["seconds"], request["memory"])
    try:
        now = datetime.datetime.fromisoformat(request["date"])
        text = _render(request["template"], request["variables"], now)
        if len(text) > request["characters"]:
            raise OverflowError(f"it wrote more than {request['characters']:,} characters")
        reply = {"text": text}
    except MemoryError:
        reply = {"error": f"it needs more than {request['memory'] >> 20} MiB of memory"}
    except Exception as error:  # A template can raise anything.
        reply = {"error": str(error)[:300] or type(error).__name__}
    json.dump(reply, sys.stdout)


if __name__ == "__main__":
    main()
