"""`qdiff check`."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from qdiff.cli import options
from qdiff.cli.output import print_json, progress_bars, show
from qdiff.comparison.inputs import MAX_TOKENS
from qdiff.comparison.sensitivity import PROMPT, check
from qdiff.numerics.setup import DEVICES, Setup
from qdiff.reports.terminal.check import report


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("setup", nargs="?", default="exact", help=options.SETUP_HELP)
    options.add_model(parser)
    options.add_prompt(parser)
    options.add_length(parser, MAX_TOKENS)
    parser.add_argument(
        "--device",
        action="append",
        choices=DEVICES,
        help="a device to try; may be repeated (default: every GPU that is hardware)",
    )
    options.add_requirement(parser)
    options.add_machine(parser)


def main(args: Namespace) -> int:
    setup, file = Setup.parse(args.setup), options.model_of(args)
    if not options.has_prompt(args):
        args.prompt = PROMPT
    prompt = options.prompt_of(args, file)
    with progress_bars() as progress:
        result = check(
            file,
            setup,
            prompt,
            args.max_tokens,
            devices=args.device,
            threads=args.threads,
            context=args.context,
            progress=progress,
        )
    if args.json:
        print_json(asdict(result))
    else:
        show(*report(result))
    return options.status_of(args, result.verdict)
