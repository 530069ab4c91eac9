"""What the benchmarks of `qdiff serve` share: their arguments, and starting either server."""

import argparse
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from qdiff.host import default_threads
from qdiff.making.seeded import SHAPES, SPECIAL_TOKENS, _tokenizer, write_seeded
from qdiff.sources import resolve

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support import texts
from support.server import loads, replicas, serving

__all__ = ["arguments", "llama_server", "loads", "qdiff_server", "replicas", "serving", "texts"]

HOUR = 3600
_folder = tempfile.TemporaryDirectory()
FOLDER = Path(_folder.name)


def arguments(description, peer=False, **counts):
    """MODEL [SETUP] [-t N], and a flag for each of `counts`, with that default."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a GGUF, demo:Q8_0, or a seeded shape such as 1b:Q4_K_M")
    parser.add_argument("setup", nargs="?", default="exact")
    parser.add_argument("-t", "--threads", type=int, default=default_threads())
    for name, default in counts.items():
        many = "+" if isinstance(default, list) else None
        kind = type(default[0] if many else default)
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(
            flag, type=kind, nargs=many, default=default, help=f"default: {default}"
        )
    if peer:
        about = {"metavar": "COMMAND", "help": "such as 'llama-server -fa on'"}
        parser.add_argument("--llama", action="append", default=[], **about)
    args = parser.parse_args()
    shape, _, mix = args.model.partition(":")
    if shape in SHAPES:
        path, sizes = FOLDER / f"{shape}.gguf", SHAPES[shape]
        args.model = write_seeded(path, _in_ascii(sizes) if peer else sizes, mix or "Q8_0")
    else:
        args.model = resolve(args.model)
    return args


def _in_ascii(shape):
    """Random weights choose random bytes, and llama-server fails on a text that is not UTF-8."""
    key = "tokenizer.ggml.tokens"
    tokens, first = _tokenizer(shape.vocabulary)[key], len(SPECIAL_TOKENS)
    tokens[first + 128 : first + 256] = [f"#{byte}" for byte in range(128, 256)]
    return replace(shape, metadata={**shape.metadata, key: tokens})


@contextmanager
def qdiff_server(args, *flags, setup=None, **options):
    words = setup or args.setup, "-m", args.model, "-t", args.threads, *flags
    with serving.command(*words, stderr=None, **options) as server:
        server.timeout = HOUR
        yield server


@contextmanager
def llama_server(args, command, slots, context):
    """With `context` tokens for each slot, since it cannot preempt."""
    probe = socket.socket()  # While it is bound, nobody else is given its port.
    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    probe.bind(("127.0.0.1", 0))
    server = serving.Client(probe.getsockname()[1], timeout=HOUR)
    program, *own = command.split()
    flags = f"--host 127.0.0.1 --port {server.port} -t {args.threads} -np {slots} --offline"
    flags += " --seed 0"  # Its /v1/messages takes none from a request.
    words = [program, "-m", args.model, *flags.split(), "-c", str(slots * context), *own]

    def is_ready():
        if process.poll() is not None:
            log.seek(0)
            sys.exit(f"this failed: {' '.join(map(str, words))}\n{log.read()[-1000:].decode()}")
        with suppress(ConnectionError):
            return server.send("/health").status == 200

    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(words, stdout=log, stderr=log) as process,
    ):
        try:
            serving.wait_until(is_ready, 600)
            yield server
        finally:
            process.kill()
            probe.close()
