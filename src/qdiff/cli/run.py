"""`qdiff run`."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from qdiff.cli import options
from qdiff.cli.output import note, print_json
from qdiff.engine.generation import Step
from qdiff.engine.model import MAX_TOKENS, Model, load
from qdiff.errors import QdiffError
from qdiff.inspection.roundings import setup_notes
from qdiff.numerics.setup import Setup
from qdiff.runs.recording import as_prompt, record
from qdiff.runs.run import Run
from qdiff.text.tokenizer import Tokenizer
from qdiff.wording import printable, size


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("setup", nargs="?", default="exact", help=options.SETUP_HELP)
    options.add_model(parser)
    options.add_prompt(parser)
    options.add_follow(parser)
    options.add_length(parser, MAX_TOKENS)
    parser.add_argument("--ignore-eos", action="store_true", help="go on past the text's end")
    parser.add_argument("--digest", action="store_true", help="print the run's digest too")
    parser.add_argument("--save", type=Path, metavar="RUNFILE", help="as safetensors, or .npz")
    parser.add_argument(
        "--no-logits", action="store_true", help="save only a receipt, of a few kilobytes"
    )
    options.add_sampling(parser)
    options.add_speculation(parser)
    options.add_split(parser)
    options.add_machine(parser)


def main(args: Namespace) -> int:
    setup, sampling = Setup.parse(args.setup), options.sampling_of(args)
    if args.no_logits and not args.save:
        raise QdiffError("--no-logits is about what --save writes. Add --save RUNFILE.")
    split, file = options.split_of(args, setup), options.model_of(args)
    tokenizer = Tokenizer(file)
    prompt = options.followed_of(args, file) or options.prompt_of(args, file, tokenizer)
    as_prompt(prompt, file, tokenizer, args.context)  # A bad prompt must not wait for the load.
    speculation = options.speculation_of(args)
    model = load(file, setup, threads=args.threads, context=args.context, **speculation, **split)
    model.tokenizer = tokenizer
    _introduce(model)

    run = record(
        model,
        prompt,
        args.max_tokens,
        sampling=sampling,
        ignore_eos=args.ignore_eos,
        logits=bool(args.save) and not args.no_logits,
        hash_model=bool(args.save),
        on_step=None if args.json else _write,
    )
    if not args.json:
        print(f"\ndigest {run.digest}" if args.digest else "", flush=True)
    if len(run.tokens) == model.context and len(run.generated) < args.max_tokens:
        note(f"The context of {model.context:,} tokens is full. Raise it with -c.")
    if (speculator := model.scheduler.speculator) and speculator.draft:
        note(f"{speculator.accepted:,} of {speculator.guessed:,} guessed tokens were right.")
    if args.save:
        run.save(args.save)
        note(f"Saved {args.save} ({size(args.save.stat().st_size)}), digest {run.digest}.")
    if args.json:
        print_json(_as_json(run, model))
    return 0


def _introduce(model: Model) -> None:
    if model.setup.emulated:
        note(f"{model.setup} is an emulation of the roundings of {model.setup.numerics.emulates}.")
    for line in setup_notes(model.setup, model.file):
        note(line)


def _write(step: Step) -> None:
    sys.stdout.write(printable(step.text))
    sys.stdout.flush()


def _as_json(run: Run, model: Model) -> dict[str, object]:
    return {
        "setup": str(model.setup),
        "emulated": model.setup.emulated,
        "prompt_tokens": run.prompt,
        "generated": run.generated,
        "text": run.text,
        "digest": run.digest,
        "machine": run.machine,
        "notes": setup_notes(model.setup, model.file),
    }
