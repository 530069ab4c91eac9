"""`qdiff inspect`."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from qdiff.cli import options
from qdiff.cli.output import print_json, show
from qdiff.inspection.contents import USUAL_CONTEXT, inspect
from qdiff.reports.terminal.inspection import prompt_report, report


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("named", nargs="?", metavar="MODEL", help=options.MODEL_HELP)
    options.add_model(parser)
    parser.add_argument("--tensors", action="store_true", help="list every tensor")
    parser.add_argument(
        "-c",
        "--ctx-size",
        dest="context",
        type=options.positive,
        metavar="N",
        help=f"the tokens to size the cache for (default: {USUAL_CONTEXT})",
    )
    options.add_prompt(parser)


def main(args: Namespace) -> int:
    if args.named is not None:
        args.model = [*args.model, args.named]
    file = options.model_of(args)
    prompt = options.prompt_of(args, file) if options.has_prompt(args) else None
    result = inspect(file, prompt, context=args.context)
    if args.json:
        print_json(asdict(result))
    else:
        show(*(prompt_report(result.prompt) if result.prompt else report(result, args.tensors)))
    return 0
