"""The program that renders chat templates: a line of JSON in, a line out. `chat.py` starts it.

It does not import qdiff, so that it starts quickly and its limits are the template's alone.
"""

import datetime
import functools
import importlib.util
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn


def _host() -> Any:
    """`qdiff.host`, without the package around it."""
    spec = importlib.util.spec_from_file_location("host", Path(__file__).parents[1] / "host.py")
    assert spec is not None
    assert spec.loader is not None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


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


def _answer(line: bytes, compiled: Callable[[str], Any], host: Any) -> dict[str, str]:
    try:
        request = json.loads(line)
        host.limit_time(request["seconds"])
        now = datetime.datetime.fromisoformat(request["date"])
        dated = {"strftime_now": lambda format: now.strftime(host.date_format(format))}
        variables = dated | request["variables"]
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
        host.limit_time(0)


def main(memory: str, out_of_memory: str, *path: str) -> int:
    sys.path[:] = path
    host = _host()
    host.limit_process(int(memory))
    compiled = _compiler()
    try:
        for line in sys.stdin.buffer:
            print(json.dumps(_answer(line, compiled, host)), flush=True)
    except MemoryError:
        return int(out_of_memory)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
