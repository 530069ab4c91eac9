"""`qdiff diagnose`: is this output expected or a bug, and where."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path

from qdiff.cli import STATUS, options
from qdiff.cli.output import note, print_json, progress_bars, show
from qdiff.diagnosis.catalogue.roundings import ROUNDING_CAUSES
from qdiff.diagnosis.judge import Judge
from qdiff.diagnosis.taps.reproducer import save_reproducer
from qdiff.errors import QdiffError
from qdiff.reports.terminal.diagnosis import as_json, report
from qdiff.runs import load_run
from qdiff.runs.texts import printed_run
from qdiff.text.tokenizer import Tokenizer


def declare(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("what the engine gave")
    group.add_argument(
        "run",
        nargs="?",
        type=Path,
        metavar="RUNFILE",
        help="a run file, a server's response, or a .txt",
    )
    text = group.add_mutually_exclusive_group()
    text.add_argument("--text", help="in place of a run file: the text that came out")
    text.add_argument("--text-file", type=Path, metavar="FILE", help="the same, from a file")
    options.add_model(parser)
    options.add_prompt(parser)
    parser.add_argument(
        "--greedy",
        action=BooleanOptionalAction,
        help="whether the engine was meant to choose its tokens greedily (default: inferred)",
    )
    parser.add_argument(
        "--allow",
        action="append",
        choices=ROUNDING_CAUSES,
        metavar="CAUSE",
        help=f"call any other rounding a bug; may be repeated ({', '.join(ROUNDING_CAUSES)})",
    )
    parser.add_argument(
        "--reproducer", type=Path, metavar="FILE", help="save the failing operation and its inputs"
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page to share")
    options.add_machine(parser, context=False)


def main(args: Namespace) -> int:
    has_text = args.text_file is not None or args.text is not None
    if args.run is None and not has_text:
        raise QdiffError("nothing to diagnose. Give a run file, or -p PROMPT with --text OUTPUT.")
    if args.run is not None and has_text:
        raise QdiffError("give a run file or the text that came out, not both.")
    file = options.model_of(args)
    meant = (
        options.intended_of(args, file) if args.run is None or options.has_prompt(args) else None
    )
    run = load_run(args.run, file, prompt=meant) if args.run else None
    if args.text_file and meant:
        run = printed_run(args.text_file, meant, Tokenizer(file))
    greedy = args.greedy
    if greedy is None and args.messages and options.request_of(args).samples:
        note("The request has a temperature, so its tokens need not be the best ones.")
        greedy = False
    with progress_bars() as progress:
        judge = Judge(file, threads=args.threads, allow=args.allow, progress=progress)
        if run is None:
            assert meant is not None
            diagnosis = judge.diagnose_text(meant, args.text, greedy=greedy)
        else:
            diagnosis = judge.diagnose(run, prompt=meant, greedy=greedy)

    if args.json:
        print_json(as_json(diagnosis))
    else:
        show(*report(diagnosis))
    if args.reproducer and diagnosis.reproducer:
        save_reproducer(diagnosis.reproducer, args.reproducer)
        note(f"Saved {diagnosis.reproducer.tap} with its inputs in {args.reproducer}.")
    elif args.reproducer:
        note("No tapped operation failed, so no reproducer was saved.")
    if args.html:
        from qdiff.reports.html.save import save_html

        save_html(diagnosis, args.html, file, run)
    return STATUS[diagnosis.verdict]
