"""The options that commands share. Each `add_x` declares a group, and `x_of` reads it back."""

import datetime
import json
import re
from argparse import (
    ArgumentParser,
    ArgumentTypeError,
    BooleanOptionalAction,
    Namespace,
    _ArgumentGroup,
)
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from qdiff.cli import STATUS
from qdiff.cli.output import note, progress_bars
from qdiff.cli.overwriting import require_outputs
from qdiff.engine import offload
from qdiff.engine.session import checked_ids
from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.numerics.sampling import Sampling
from qdiff.numerics.setup import Setup
from qdiff.runs.reading import load_tokens
from qdiff.runs.requests import SavedRequest, read_saved_request
from qdiff.runs.run import Run
from qdiff.runs.sizes import vocabulary_and_context
from qdiff.sources import DEMO_PREFIX, from_hub, open_model, resolve
from qdiff.text.intended import IntendedPrompt
from qdiff.text.prompt import Prompt, read_text
from qdiff.text.tokenizer import Tokenizer
from qdiff.wording import listed

MODEL_HELP = "a GGUF, any of its shards, a name in Ollama's store, or demo:Q8_0"
SETUP_HELP = "NUMERICS[+deq|+deq16][@DEVICE], such as exact@cuda or candle-cpu+deq"


def positive(text: str) -> int:
    """An argument's type."""
    if not re.fullmatch("[0-9]{1,18}", text) or not int(text):
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_model(parser: ArgumentParser, many: bool = False) -> None:
    """`-m` and `-hf`. With `many`, each may be repeated."""
    group = parser.add_argument_group("model")
    again = "; may be repeated" if many else ""
    group.add_argument("-m", "--model", action="append", default=[], help=MODEL_HELP + again)
    group.add_argument(
        "-hf",
        "--hf-repo",
        action="append",
        default=[],
        metavar="REPO[:QUANT]",
        help="a GGUF on Hugging Face, through its cache" + again,
    )


def models_of(args: Namespace) -> list[ModelFile]:
    """The models. Every command starts here, so this also refuses an output that is an input."""
    if not args.model and not args.hf_repo:
        raise QdiffError("no model was given. Name one with -m FILE or -hf REPO[:QUANT].")
    files = [*map(_open, args.model), *map(_download, args.hf_repo)]
    require_outputs(args, files)
    return files


def model_of(args: Namespace) -> ModelFile:
    if len(args.model) + len(args.hf_repo) > 1:
        raise QdiffError("more than one model was given. Name one, with -m or -hf.")
    return models_of(args)[0]


def _open(name: str) -> ModelFile:
    if not name.startswith(DEMO_PREFIX):
        return open_model(name)
    with progress_bars() as progress:
        return open_model(resolve(name, progress))


def _download(name: str) -> ModelFile:
    with progress_bars() as progress:
        return open_model(from_hub(name, progress))


def add_machine(parser: ArgumentParser, context: bool = True) -> None:
    """`args.threads` and `args.context`, each None unless given."""
    group = parser.add_argument_group("machine")
    group.add_argument(
        "-t", "--threads", type=positive, metavar="N", help="CPU threads (default: the cores)"
    )
    if context:
        group.add_argument(
            "-c",
            "--ctx-size",
            dest="context",
            type=positive,
            metavar="N",
            help="the most tokens in a sequence (default: the model's own limit)",
        )


def add_split(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("a model larger than the GPU")
    group.add_argument(
        "-ngl",
        "--gpu-layers",
        "--n-gpu-layers",
        type=_layers,
        metavar="N",
        help="the layers on the GPU, the output among them (default: all)",
    )
    group.add_argument("-cmoe", "--cpu-moe", action="store_true", help="keep experts on the CPU")


def _layers(text: str) -> int | None:
    if text not in ("all", "-1") and not re.fullmatch("[0-9]{1,18}", text):
        raise ArgumentTypeError(f"{text!r} is not a number of layers, or all")
    return int(text) if text.isdigit() else None


def split_of(args: Namespace, setup: Setup) -> dict[str, Any]:
    """Arguments of `load`. A mistake in them must not wait for a download."""
    offload.split_of(setup, args.gpu_layers, args.cpu_moe)
    return {"gpu_layers": args.gpu_layers, "cpu_moe": args.cpu_moe}


def add_speculation(parser: ArgumentParser) -> None:
    group = parser.add_argument_group(
        "speculation, which changes no bit"
    ).add_mutually_exclusive_group()
    group.add_argument(
        "-md", "--model-draft", metavar="MODEL", help="a smaller model, to guess tokens ahead"
    )
    group.add_argument("--no-speculation", action="store_true", help="not even from repeats")


def speculation_of(args: Namespace) -> dict[str, Any]:
    """Arguments of `load`."""
    draft = None if args.model_draft is None else _open(args.model_draft)
    if draft:
        require_outputs(args, [draft])
    return {"speculate": not args.no_speculation, "draft": draft}


def add_prompt(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("prompt")
    source = group.add_mutually_exclusive_group()
    source.add_argument("-p", "--prompt", metavar="TEXT", help="the user's message")
    source.add_argument("-f", "--file", type=Path, help="the same, from a file")
    source.add_argument("--tokens", type=_ids, metavar="1,2,3", help="ids, with nothing added")
    group.add_argument("--raw", action="store_true", help="skip the chat template")
    group.add_argument("-sys", "--system", metavar="TEXT", help="the system message")
    group.add_argument(
        "--messages", type=Path, metavar="FILE", help="a conversation or a whole request, as JSON"
    )
    group.add_argument(
        "--bos",
        action=BooleanOptionalAction,
        help="start with the BOS token, or do not (default: as the file says)",
    )
    add_template(group)


def add_template(group: _ArgumentGroup) -> None:
    group.add_argument(
        "--date", type=_date, metavar="YYYY-MM-DD", help="today, for templates that print it"
    )
    group.add_argument(
        "--chat-template-file", type=Path, metavar="FILE", help="in place of the model's template"
    )
    group.add_argument(
        "--chat-template-kwargs",
        type=_object,
        metavar="JSON",
        help="the template's arguments, such as '{\"enable_thinking\": false}'",
    )


def has_prompt(args: Namespace) -> bool:
    return any(given is not None for given in (args.prompt, args.file, args.tokens, args.messages))


def prompt_of(args: Namespace, file: ModelFile, tokenizer: Tokenizer | None = None) -> Prompt:
    """The prompt. One that was given as `--tokens` has no text."""
    return intended_of(args, file, tokenizer).prompt


def intended_of(
    args: Namespace, file: ModelFile, tokenizer: Tokenizer | None = None
) -> IntendedPrompt:
    """The prompt with what it was made from, to set against what another engine read."""
    if not has_prompt(args):
        raise QdiffError("no prompt was given. Use -p TEXT, -f FILE, --messages or --tokens.")
    if args.tokens is not None:
        shaping = args.system, args.messages, args.bos, args.date, args.chat_template_file
        if any(given is not None for given in (*shaping, args.chat_template_kwargs)):
            raise QdiffError("--tokens is the whole prompt. Leave out the other prompt options.")
        vocabulary = vocabulary_and_context(file)[0]
        ids = checked_ids(args.tokens, vocabulary, len(args.tokens))
        return IntendedPrompt(Prompt("", tuple(ids)))
    parts = parts_of(args)
    intended = IntendedPrompt.build(file, tokenizer or Tokenizer(file), **parts)
    if not intended.prompt.templated and not parts.get("raw"):
        note(f"{file.path.name} has no chat template, so the prompt goes in as it is.")
    return intended


def request_of(args: Namespace) -> SavedRequest:
    goes_on = args.file is not None or args.prompt is not None
    return read_saved_request(args.messages, goes_on, _as_chat)


def _as_chat(request: dict[str, Any]) -> dict[str, Any]:
    """A request to the Responses or the Messages API, as `qdiff serve` reads it."""
    try:
        from qdiff.server.apis import messages, responses
        from qdiff.server.fields import Fields
    except ImportError:
        raise QdiffError(
            "a request with this API's tools or reasoning is read by the server's code. "
            'Run: pip install "gguf-qdiff[server]"'
        ) from None
    chat = (responses if "input" in request else messages).read_conversation(Fields(request))
    made = {"messages": list(chat.messages), "tools": chat.tools}
    return made | chat.variables | {"chat_template_kwargs": request.get("chat_template_kwargs")}


def parts_of(args: Namespace) -> dict[str, Any]:
    """The arguments of `build_prompt`. An option overrides the same field of a saved request."""
    text = read_text(args.file) if args.file else args.prompt
    parts: dict[str, Any] = {}
    if args.messages:
        request = request_of(args)
        parts |= request.parts
        if "text" in parts and text is not None:
            raise QdiffError(f"{args.messages} has the whole prompt. Leave out the other.")
        if request.steering:
            fields = listed(request.steering)
            note(f"The request's {fields} would steer the choice of tokens, and is not applied.")
    given = {
        "text": text,
        "system": args.system,
        "raw": args.raw or None,
        "bos": args.bos,
        "date": args.date,
        "template": read_text(path, whole=True) if (path := args.chat_template_file) else None,
        "variables": (parts.get("variables", {}) | (args.chat_template_kwargs or {})) or None,
    }
    return parts | {name: value for name, value in given.items() if value is not None}


def add_follow(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--follow", type=Path, metavar="RUNFILE", help="feed that run's tokens, and choose none"
    )


def followed_of(args: Namespace, file: ModelFile) -> Run | None:
    if args.follow is None:
        return None
    if has_prompt(args):
        raise QdiffError("--follow takes the prompt from its run file. Leave out the other prompt.")
    # Only its tokens count, so it may be the run of another file with the same vocabulary.
    return load_tokens(args.follow, file)


def _ids(text: str) -> list[int]:
    try:
        return [int(token) for token in text.strip("[]").replace(",", " ").split()]
    except ValueError:
        raise ArgumentTypeError(f"{text!r:.40} is not a list of ids, such as 1,2,3") from None


def _object(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise ArgumentTypeError(f"{text!r:.60} is not a JSON object")


def _date(text: str) -> datetime.date:
    try:
        return datetime.date.fromisoformat(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a date, such as 2025-01-31") from None


def add_length(parser: ArgumentParser, default: int | None, meaning: str = "") -> None:
    """`args.max_tokens`. `meaning` describes a default of None."""
    parser.add_argument(
        "-n",
        "--n-predict",
        dest="max_tokens",
        type=positive,
        default=default,
        metavar="N",
        help=f"the most tokens to generate (default: {meaning or default})",
    )


def add_sampling(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    group.add_argument("--temp", type=float, default=0.0, metavar="T", help="default: 0, greedy")
    group.add_argument("--top-k", type=int, default=0, metavar="K", help="default: 0, off")
    group.add_argument("--top-p", type=float, default=1.0, metavar="P", help="default: 1, off")
    group.add_argument("--min-p", type=float, default=0.0, metavar="P", help="default: 0, off")
    group.add_argument("-s", "--seed", type=int, default=0, metavar="N", help="default: 0")
    penalty = partial(group.add_argument, type=float, default=0.0, metavar="X")
    penalty("--repeat-penalty", default=1.0, help="default: 1, off")
    penalty("--repeat-last-n", type=int, default=64, metavar="N", help="default: 64; -1 is all")
    penalty("--presence-penalty", help="default: 0, off")
    penalty("--frequency-penalty", help="default: 0, off")


def sampling_of(args: Namespace) -> Sampling:
    repeats = args.repeat_penalty, args.repeat_last_n, args.presence_penalty, args.frequency_penalty
    return Sampling(args.temp, args.top_k, args.top_p, args.min_p, args.seed, *repeats)


def add_requirement(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--require", choices=["identical"], help="exit with status 1 on any difference"
    )


def status_of(args: Namespace, verdict: str) -> int:
    return 1 if args.require not in (None, verdict) else STATUS[verdict]
