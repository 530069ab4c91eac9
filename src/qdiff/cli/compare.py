"""`qdiff compare`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from qdiff.cli import options
from qdiff.cli.output import note, print_json, progress_bars, show
from qdiff.comparison.compare import compare
from qdiff.comparison.inputs import MAX_TOKENS
from qdiff.reports.comparison import as_json
from qdiff.reports.terminal.comparison import report


def declare(parser: ArgumentParser) -> None:
    parser.add_argument(
        "sides",
        nargs="*",
        metavar="SETUP|FILE",
        help=f"{options.SETUP_HELP}, a run file, a response or a .txt. "
        "One is compared with reference. "
        "Default: candle-cpu and candle-metal, and a GPU if there is one",
    )
    options.add_model(parser)
    options.add_prompt(parser)
    options.add_follow(parser)
    options.add_length(parser, None, f"a run file's, or {MAX_TOKENS}")
    options.add_requirement(parser)
    parser.add_argument("--no-reference", action="store_true", help="skip the float64 pass")
    parser.add_argument("--no-cures", action="store_true", help="do not try the cures")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page to share")
    options.add_sampling(parser)
    options.add_machine(parser)


def main(args: Namespace) -> int:
    file = options.model_of(args)
    followed = options.followed_of(args, file)
    prompt = options.intended_of(args, file) if options.has_prompt(args) else followed
    with progress_bars() as progress:
        comparison = compare(
            file,
            args.sides,
            prompt,
            args.max_tokens,
            sampling=options.sampling_of(args),
            reference=not args.no_reference,
            cures=not args.no_cures,
            threads=args.threads,
            context=args.context,
            progress=progress,
        )
    if args.json:
        print_json(as_json(comparison))
    else:
        show(*report(comparison))
    if args.html:
        from qdiff.reports.html.save import save_html

        save_html(comparison, args.html, file)
    if (
        args.require
        and comparison.verdict == "identical"
        and not all(p.identical for p in comparison.pairs)
    ):
        note("The runs have no logits, so they cannot be shown to have the same bits.")
        return 1
    return options.status_of(args, comparison.verdict)
