"""`qdiff serve`."""

import gc
import importlib.util
import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from qdiff.cli import llama_flags, options
from qdiff.cli.output import note, print_json
from qdiff.engine.model import load
from qdiff.errors import QdiffError
from qdiff.inspection.roundings import setup_notes
from qdiff.numerics.scores import Pooling
from qdiff.server import limits
from qdiff.text.prompt import read_text

if TYPE_CHECKING:
    from qdiff.server.service import Service, Settings

PACKAGES = ("starlette", "uvicorn", "llguidance", "prometheus_client")
# After each step the model's thread waits for the GIL, by default for up to 5 ms.
SWITCH_SECONDS = 0.0002

translated = llama_flags.translated


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("setup", nargs="?", default="exact", help=options.SETUP_HELP)
    options.add_model(parser)
    count: dict[str, Any] = {"type": options.positive, "metavar": "N"}
    many: dict[str, Any] = {"action": "append", "default": []}

    add = parser.add_argument_group("access").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=int, default=8080, help="default: 8080; 0 takes a free one")
    add("--api-key", metavar="KEY", help="or several, with commas (default: $QDIFF_API_KEY)")
    add("--api-key-file", type=Path, metavar="FILE", help="keys, one on each line")
    add("--allow-host", **many, metavar="NAME", help="a name that clients call the server by")
    add("--allow-origin", **many, metavar="ORIGIN", help="a site whose pages may use the server")

    add = parser.add_argument_group("load").add_argument
    add("-np", "--parallel", **count, help="the most sequences in a step (default: all that fit)")
    add("--cache-tokens", **count, help="the KV cache of all sequences (default: as memory allows)")
    add("--queue", **count, default=limits.QUEUE, help=f"its places (default: {limits.QUEUE})")

    add = (group := parser.add_argument_group("answers")).add_argument
    add("-a", "--alias", metavar="NAME", help="what responses call the model")
    options.add_template(group)
    add("--parse-special", action="store_true", help="read control tokens in any message")
    add("--pooling", choices=get_args(Pooling), help="for embeddings (default: the file's)")
    options.add_length(parser, None, "as the API has it")
    options.add_sampling(parser)
    options.add_speculation(parser)
    options.add_split(parser)
    options.add_machine(parser)
    llama_flags.declare(parser)


def main(args: Namespace) -> int:
    if missing := [name for name in PACKAGES if not importlib.util.find_spec(name)]:
        raise QdiffError(f'the server needs {missing[0]}. Run: pip install "gguf-qdiff[server]"')
    from qdiff.server.listening import listen, make_server, url_of

    settings = _settings(args)
    with listen(args.host, args.port) as listener:  # A port in use must not wait for the load.
        service, url = _load(args, settings), url_of(listener)
        server = make_server(service)
        # uvicorn takes this over while it runs, and afterwards passes the signal on.
        signal.signal(signal.SIGTERM, server.handle_exit)
        sys.setswitchinterval(SWITCH_SECONDS)
        gc.freeze()  # Or each full collection walks the vocabulary, and every stream waits.
        if not settings.api_keys and not url.startswith(("http://127.", "http://[::1]")):
            note("Whoever reaches this address can use the model. Set --api-key.")
        context = service.model.context
        note(
            f"Serving {service.name} under {service.notes['setup']}, with {context:,} tokens: {url}"
        )
        if args.json:
            print_json({"url": url, "model": service.name, "context": context, **service.notes})
            sys.stdout.flush()
        server.run([listener])
    return 0


def _settings(args: Namespace) -> "Settings":
    from qdiff.server.service import Settings

    if args.cache_tokens and args.cache_tokens < (args.context or 0):
        raise QdiffError("--cache-tokens is less than the context. Raise it, or lower -c.")
    origins = (one.strip().lower() for given in args.allow_origin for one in given.split(","))
    draws_seed, path = args.seed == -1, args.chat_template_file
    return Settings(
        alias=args.alias,
        sampling=options.sampling_of(Namespace(**vars(args) | {"seed": 0}) if draws_seed else args),
        draws_seed=draws_seed,
        max_tokens=args.max_tokens,
        template=read_text(path, whole=True) if path else None,
        variables=llama_flags.variables_of(args) | (args.chat_template_kwargs or {}),
        date=args.date,
        parse_special=args.parse_special,
        pooling=args.pooling,
        queue=args.queue,
        api_keys=_keys(args),
        hosts=tuple(name.lower() for name in (args.host, *args.allow_host)),
        origins=tuple(origin.removesuffix("/") for origin in origins),
    )


def _keys(args: Namespace) -> tuple[str, ...]:
    # llama-server's variable counts too, or its user would be left with an open server.
    inherited = os.environ.get("QDIFF_API_KEY", os.environ.get("LLAMA_API_KEY"))
    given = inherited if args.api_key is None else args.api_key
    keys = [] if given is None else [key.strip() for key in given.split(",")]
    if args.api_key_file:
        lines = map(str.strip, read_text(args.api_key_file).splitlines())
        keys += [line for line in lines if line and not line.startswith("#")] or [""]
    if not all(key and key.isascii() for key in keys):
        raise QdiffError("an API key is empty, or is not ASCII. Choose another.")
    return tuple(keys)


def _load(args: Namespace, settings: "Settings") -> "Service":
    from qdiff.server.service import Service

    (setup, split), file = llama_flags.placement_of(args), options.model_of(args)
    model = load(
        file,
        setup,
        threads=args.threads,
        context=args.context,
        cache_tokens=args.cache_tokens,
        **options.speculation_of(args),
        **split,
    )
    model.context = min(model.context, args.cache_tokens or model.context)
    if args.parallel:
        model.scheduler.slots = args.parallel
    if setup.emulated:
        note(f"{setup} is an emulation of the roundings of {setup.numerics.emulates}.")
    if not setup.is_exact:
        note("Only exact batches requests, shares their prefixes and gives receipts.")
    for line in setup_notes(setup, file):
        note(line)
    service = Service(model, settings)
    for line in service.warm_up():
        note(line)
    return service
