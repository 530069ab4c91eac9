"""`qdiff capture`: record a real engine or server."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from qdiff.capture import MLX, LlamaCpp, Server, Transformers
from qdiff.capture.llamacpp.flags import split_flags
from qdiff.capture.local import MAX_TOKENS, LocalEngine
from qdiff.capture.server import TOP
from qdiff.capture.transformers import ATTENTIONS, DTYPES
from qdiff.cli import options
from qdiff.cli.output import note, print_json, progress_bars
from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.runs.run import Run
from qdiff.wording import counted, printable, size

ENGINES = ("llama.cpp", "transformers", "mlx", "server")
ALIASES = {
    "llamacpp": "llama.cpp",
    "llama-cpp": "llama.cpp",
    "llama-server": "server",
    "ollama": "server",
    "mlx-lm": "mlx",
}
OWN_OPTIONS = {
    "llama.cpp": ("build", "flags", "taps", "follow", "threads", "context"),
    "transformers": ("dtype", "device", "attention", "checkpoint", "taps", "follow", "threads"),
    "mlx": ("dtype", "device", "checkpoint", "kv_bits", "taps", "follow"),
    "server": ("url", "name", "api_key", "top", "keep_penalties"),
}
TAKES_FLAGS = True  # What follows `--` is not parsed, and arrives as `args.flags`.


def declare(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s ENGINE -m MODEL -p PROMPT -o RUNFILE [options] [-- LLAMA.CPP FLAGS]"
    parser.add_argument("engine", type=lambda name: ALIASES.get(name, name), choices=ENGINES)
    options.add_model(parser)
    options.add_prompt(parser)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="RUNFILE", help="safetensors, or .npz"
    )
    options.add_length(parser, MAX_TOKENS)
    options.add_follow(parser)
    parser.add_argument("--taps", action="store_true", help="keep every operation's output")
    options.add_machine(parser)

    group = parser.add_argument_group("llama.cpp", "Its own flags go last: -- -fa off -ctk q8_0")
    group.add_argument(
        "--build", type=Path, metavar="PATH", help="its build folder (default: from the PATH)"
    )
    group = parser.add_argument_group("transformers and mlx")
    group.add_argument("--dtype", choices=DTYPES, help=f"default: {DTYPES[0]}")
    group.add_argument("--device", help="as torch names it (default: cpu); for mlx, cpu or gpu")
    group.add_argument("--kv-bits", type=int, metavar="N", help="mlx: quantize the KV cache")
    group.add_argument("--attention", choices=ATTENTIONS, help=f"default: {ATTENTIONS[0]}")
    group.add_argument(
        "--checkpoint", metavar="REPO_OR_FOLDER", help="run these safetensors in the GGUF's place"
    )
    group = parser.add_argument_group("server")
    group.add_argument("--url", help="of llama-server, Ollama or another with the OpenAI API")
    group.add_argument("--name", help="what the server calls the model, if it has several")
    group.add_argument("--api-key", metavar="KEY", help="default: QDIFF_API_KEY")
    group.add_argument(
        "--top",
        type=options.positive,
        metavar="K",
        help=f"log-probabilities a step (default: {TOP})",
    )
    group.add_argument(
        "--keep-penalties", action="store_true", help="leave the server's penalties on repeats on"
    )


def main(args: Namespace) -> int:
    _refuse_others_options(args)
    file = options.model_of(args)
    run = _from_server(args, file) if args.engine == "server" else _from_engine(args, file)
    run.save(args.output)

    if args.json:
        print_json(
            {
                "engine": run.engine,
                "path": str(args.output),
                "prompt_tokens": run.prompt,
                "generated": run.generated,
                "text": run.text,
                "rows": len(run.row_positions),
                "taps": list(run.taps),
                "notes": run.remarks,
            }
        )
    else:
        print(printable(run.text or ""))
    held = counted(len(run.row_positions), "row")
    held += f" and {counted(len(run.taps), 'tap')}" if run.taps else ""
    note(f"Saved {args.output} ({size(args.output.stat().st_size)}): {held} of {run.engine}.")
    for remark in run.remarks:
        note(remark)
    if not len(run.row_positions):
        note("The server gave no usable log-probabilities, so only its text can be judged.")
    return 0


def _refuse_others_options(args: Namespace) -> None:
    for engine, names in OWN_OPTIONS.items():
        for name in names:
            if getattr(args, name) and name not in OWN_OPTIONS[args.engine]:
                spelled = {"flags": "what follows --", "context": "-c"}.get(name)
                option = spelled or "--" + name.replace("_", "-")
                raise QdiffError(f"{option} is for {engine}, not {args.engine}. Leave it out.")
    if args.engine == "server" and not args.url:
        raise QdiffError("no server was named. Give --url, such as http://localhost:8080.")


def _from_engine(args: Namespace, file: ModelFile) -> Run:
    prompt = options.followed_of(args, file) or options.prompt_of(args, file)
    with progress_bars() as progress:
        progress(f"Running {args.engine}")
        start = _llama_cpp if args.engine == "llama.cpp" else _library
        with start(args, file) as engine:
            return engine.run(prompt, args.max_tokens, taps=args.taps)


def _llama_cpp(args: Namespace, file: ModelFile) -> LocalEngine:
    shared = {"-t": args.threads, "-c": args.context}
    flags = [word for flag, value in shared.items() if value for word in (flag, value)]
    # A report's command may be pasted as one quoted word.
    pasted = split_flags(args.flags[0]) if len(args.flags) == 1 else args.flags
    return LlamaCpp(file, flags + pasted, build=args.build)


def _library(args: Namespace, file: ModelFile) -> LocalEngine:
    if args.threads:
        os.environ["OMP_NUM_THREADS"] = str(args.threads)  # torch reads it as it is imported.
    names = ("dtype", "device", "attention", "checkpoint", "kv_bits")
    return (MLX if args.engine == "mlx" else Transformers)(
        file, **{name: getattr(args, name) for name in names if getattr(args, name)}
    )


def _from_server(args: Namespace, file: ModelFile) -> Run:
    meant = options.intended_of(args, file)
    api_key = args.api_key or os.environ.get("QDIFF_API_KEY")
    server = Server(file, args.url, name=args.name, api_key=api_key)
    settings = {"top": args.top or TOP, "keep_penalties": args.keep_penalties}
    if not meant.prompt.templated or meant.recipe is None:
        return server.run(meant.prompt, args.max_tokens, **settings)
    parts = dict(meant.recipe.keywords)
    # A server's own template cannot be told about BOS, the date or another template.
    if parts.pop("continue_final", False) or parts.keys() & {"bos", "date", "template"}:
        return server.run(meant.prompt, args.max_tokens, **settings)
    system = [{"role": "system", "content": parts.pop("system")}] if "system" in parts else []
    parts["messages"] = [*system, *parts.get("messages", ())]
    return server.run(parts.pop("text", None), args.max_tokens, **parts, **settings)
