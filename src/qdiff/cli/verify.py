"""`qdiff verify`."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from qdiff.cli import options
from qdiff.cli.output import print_json, progress_bars, show
from qdiff.numerics.setup import DEVICES
from qdiff.reports.terminal.check import verification_report
from qdiff.runs.verification import verify


def declare(parser: ArgumentParser) -> None:
    parser.add_argument(
        "run",
        type=Path,
        metavar="RUNFILE",
        help="from `qdiff run --save`, or a response of `qdiff serve`",
    )
    options.add_model(parser)
    parser.add_argument(
        "--device", choices=DEVICES, default="cpu", help="where to compute (default: cpu)"
    )
    parser.add_argument(
        "--allow-followed",
        action="store_true",
        help="accept a receipt whose tokens were given to the model, and not chosen by it",
    )
    options.add_machine(parser, context=False)


def main(args: Namespace) -> int:
    file = options.model_of(args)
    with progress_bars() as progress:
        result = verify(
            args.run,
            file,
            device=args.device,
            threads=args.threads,
            allow_followed=args.allow_followed,
            progress=progress,
        )
    if args.json:
        print_json({"verified": result.verified, **asdict(result)})
    else:
        show(*verification_report(result))
    return 0 if result.verified else 1
