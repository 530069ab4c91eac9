"""The command line.

A command is a line of `COMMANDS` and a module of that name here, with `declare(parser)` and
`main(args) -> status`. Only the module that is asked for is imported. That, and the option groups
which most commands share, is why this is argparse and not Typer.
"""

import argparse
import difflib
import importlib
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from qdiff.errors import QdiffError
from qdiff.host import is_closed_pipe, prepare_streams
from qdiff.version import __version__

COMMANDS = {
    "compare": "show where setups or run files part ways, and why",
    "run": "generate text, streaming",
    "serve": "answer OpenAI's and Anthropic's clients, the same under any load",
    "check": "find what changes the output on this machine",
    "verify": "check a saved exact run, bit for bit",
    "capture": "record a real engine or server in a run file",
    "diagnose": "tell whether an output is expected or a bug, and where",
    "quality": "measure the distance from the unquantized model",
    "inspect": "show a file's formats, roundings and memory, or a prompt's ids",
    "devices": "list the devices, and whether exact holds on each",
    "bench": "measure the speed",
}
TEXT_OPTIONS = {"-p": "--prompt", "-sys": "--system"}
TEXT_OPTIONS |= {name: name for name in ("--prompt", "--system", "--text", "--tokens")}
BAD_INPUT = 2
CLOSED_PIPE = 141  # As after SIGPIPE, which Windows lacks.
STATUS = {"identical": 0, "expected": 0, "bug": 1, "inconclusive": 3}  # By verdict.


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise QdiffError(f"{message}. See `{self.prog} --help`.")

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        """Unlike `parse_args`, take a text that starts with a dash, and a list in any place."""
        joined: list[str] = []
        for word in argv:
            if joined and joined[-1] in TEXT_OPTIONS and word.startswith("-"):
                joined[-1] = f"{TEXT_OPTIONS[joined[-1]]}={word}"
            else:
                joined.append(word)
        for word in joined[: joined.index("--") if "--" in joined else None]:
            self._require_known(word.partition("=")[0])
        has_list = any(not one.option_strings and one.nargs in ("*", "+") for one in self._actions)
        return self.parse_intermixed_args(joined) if has_list else self.parse_args(joined)

    def _require_known(self, word: str) -> None:
        """argparse would read an unknown `-fa` as `-f a`, and `-ctk` as `-c tk`."""
        known = [name for action in self._actions for name in action.option_strings]
        if re.fullmatch("-[a-z][a-z_-]+", word) and word not in known:
            hint = f", but there is -{word}" if f"-{word}" in known else ""
            if self.get_default("flags") is not None:
                hint = hint or ". llama.cpp's own flags go last, after --"
            self.error(f"there is no option {word}{hint}")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command line, and return its exit status."""
    # NumPy's idle threads would spin for a while after each product, on the kernels' cores.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    try:
        status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return status
    except (QdiffError, MemoryError) as error:
        from qdiff.wording import one_line

        no_memory = "out of memory. Try a shorter context (-c), or a setup without +deq."
        line = one_line(str(error)) if isinstance(error, QdiffError) else no_memory
        print(f"qdiff: {line}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 128 + signal.SIGINT
    except OSError as error:
        if not is_closed_pipe(error):
            raise
        # Python flushes once more as it exits, and would report the same error then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return CLOSED_PIPE


def _dispatch(argv: list[str]) -> int:
    prepare_streams()
    if not argv or argv[0].startswith("-"):
        args = _front_door().parse(argv)
        return importlib.import_module("qdiff.cli.demo").main(args)

    name, *rest = argv
    if name not in COMMANDS:
        close = difflib.get_close_matches(name, COMMANDS, n=1)
        hint = f"Did you mean {close[0]}? " if close else ""
        raise QdiffError(f"unknown command {name!r}. {hint}Choose from {', '.join(COMMANDS)}.")
    command = importlib.import_module(f"qdiff.cli.{name}")
    summary = f"{COMMANDS[name][0].upper()}{COMMANDS[name][1:]}."
    parser = Parser(f"qdiff {name}", description=summary, allow_abbrev=False)
    command.declare(parser)
    _add_json(parser)
    if getattr(command, "TAKES_FLAGS", False):
        cut = rest.index("--") if "--" in rest else len(rest)
        parser.set_defaults(flags=rest[cut + 1 :])
        rest = rest[:cut]
    return command.main(parser.parse(getattr(command, "translated", list)(rest)))


def _front_door() -> Parser:
    commands = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    parser = Parser(
        "qdiff",
        usage="qdiff [COMMAND] [options]",
        description=(
            "Show, explain and remove the differences between engines that run the same GGUF.\n"
            "With no command, qdiff fetches a small model and shows a CPU and a GPU disagree.\n\n"
            f"commands:\n{commands}"
        ),
        epilog=(
            "`qdiff COMMAND --help` lists a command's options. The exit status is 0 for identical\n"
            "or expected, 1 for a bug or a failed check, 2 for bad input, 3 for inconclusive."
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"qdiff {__version__}")
    parser.add_argument("-t", "--threads", type=int, metavar="N", help="CPU threads")
    _add_json(parser)
    return parser


def _add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
