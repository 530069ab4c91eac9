"""Reads llama-server's command line, so that `qdiff serve` can take its place.

A flag that is in no table here, and is not qdiff's own, is an error: it could change an answer.
"""

import os
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections import deque
from collections.abc import Sequence
from typing import Any

from qdiff.capture.llamacpp.pasted import SLOTS, SPECULATION, UPKEEP, is_bare
from qdiff.cli import options
from qdiff.cli.output import note
from qdiff.engine.devices import real_gpu
from qdiff.numerics.setup import Setup
from qdiff.wording import listed

LAYERS = ("-ngl", "--gpu-layers", "--n-gpu-layers")
UNSAID = -1  # Of -ngl, whose None is all.
SYNONYMS = {
    "--temperature": "--temp",
    "--predict": "--n-predict",
    "-hfr": "--hf-repo",
    "--spec-draft-model": "--model-draft",
    "--cors-origins": "--allow-origin",
}


def _each(names: str, *values: str) -> dict[str, tuple[str, ...]]:
    return dict.fromkeys(names.split(), values)


# These ask for what qdiff does anyway: alone, or with one of these values.
USUAL = {
    **_each(
        "--jinja --metrics --embedding --embeddings -cb --cont-batching --cache-prompt --warmup "
        "--no-context-shift -kvu --kv-unified --no-mmproj --no-slots --ui --webui --mmap"
    ),
    **_each("-c --ctx-size", "0"),
    **_each("-t --threads -np --parallel -n --n-predict --reasoning-budget", "-1"),
    **_each("--reasoning-format", "auto", "deepseek"),
    **_each("--mirostat --dry-multiplier --xtc-probability --dynatemp-range", "0", "0.0"),
    **_each("--typical --typical-p", "1", "1.0"),
}
TUNING = (
    "-b --batch-size -ub --ubatch-size -tb --threads-batch -ctk --cache-type-k -ctv --cache-type-v "
    "-fa --flash-attn",
    "--swa-full --repack -nr --no-repack -bs --backend-sampling",
)
# These tune llama.cpp's kernels, memory, speculation or logs. True for those that take a value.
PASSED_OVER = {
    flag: flag in valued.split()
    for valued, switches in (TUNING, SLOTS, SPECULATION, UPKEEP)
    for flag in f"{valued} {switches}".split()
}


def declare(parser: ArgumentParser) -> None:
    add = parser.add_argument
    parser.set_defaults(gpu_layers=UNSAID)
    add("-rea", "--reasoning", choices=("on", "off", "auto"), default="auto", help=SUPPRESS)
    add("--reasoning-budget", choices=("0",), help=SUPPRESS)
    add("--reasoning-effort", default="default", help=SUPPRESS)


def translated(argv: Sequence[str]) -> list[str]:
    words, kept, passed = deque(argv), [], []
    while words:
        word = words.popleft()
        word, value = SYNONYMS.get(word, word), words[0] if words else ""
        if word in LAYERS and value == "auto":
            words[0] = "all"
        if word in PASSED_OVER:
            passed.append(word)
            if PASSED_OVER[word] and words and not is_bare(word, value):
                words.popleft()
        elif value in USUAL.get(word, ()):
            words.popleft()
        elif USUAL.get(word) != ():
            kept.append(word)
    if passed:
        note(f"Passed over, as llama.cpp's own tuning: {listed(passed)}.")
    if "LLAMA_ARG_API_KEY_FILE" in os.environ and "--api-key-file" not in kept:
        kept += ["--api-key-file", os.environ["LLAMA_ARG_API_KEY_FILE"]]
    named = (name for name in os.environ if name.startswith("LLAMA_ARG_"))
    if unread := sorted(name for name in named if name != "LLAMA_ARG_API_KEY_FILE"):
        note(f"qdiff does not read {listed(unread)}. Give flags instead.")
    return kept


def placement_of(args: Namespace) -> tuple[Setup, dict[str, Any]]:
    """The setup, and the arguments of `load` that split it.

    As in llama-server, `-ngl` takes a GPU if there is one. Under `exact` that changes no bit.
    """
    setup, layers = Setup.parse(args.setup), args.gpu_layers
    if layers not in (UNSAID, 0) and "@" not in args.setup:
        gpu, problems = real_gpu()
        for problem in problems:
            note(problem)
        if gpu:
            setup = Setup.parse(f"{args.setup}@{gpu}")
        else:
            note("-ngl finds no GPU, so the CPU serves. `qdiff devices` says what is missing.")
            layers = UNSAID
    split = Namespace(gpu_layers=None if layers == UNSAID else layers, cpu_moe=args.cpu_moe)
    return setup, options.split_of(split, setup)


def variables_of(args: Namespace) -> dict[str, Any]:
    """Those of the chat template."""
    variables: dict[str, Any] = {}
    if args.reasoning != "auto" or args.reasoning_budget:
        variables["enable_thinking"] = args.reasoning == "on" and not args.reasoning_budget
    if args.reasoning_effort != "default":
        variables["reasoning_effort"] = args.reasoning_effort
    return variables
