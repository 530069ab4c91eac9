"""`qdiff devices`."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from qdiff.cli.output import print_json, progress_bars, show
from qdiff.engine.devices import devices
from qdiff.host import default_threads
from qdiff.reports.terminal.inspection import devices_report


def declare(parser: ArgumentParser) -> None:
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--no-probe", action="store_true", help="only list them")
    how.add_argument("--report", action="store_true", help="print a block to paste into an issue")


def main(args: Namespace) -> int:
    if args.report:
        return _report(args)
    with progress_bars() as progress:
        progress("Probing the devices")
        found = devices(probe=not args.no_probe)
    if args.json:
        print_json({"threads": default_threads(), "devices": [asdict(one) for one in found]})
    else:
        show(*devices_report(found, default_threads()))
    return 0


def _report(args: Namespace) -> int:
    from qdiff.engine.survey import survey
    from qdiff.reports.survey import as_block

    with progress_bars() as progress:
        found = survey(progress)
    if args.json:
        print_json(asdict(found))
    else:
        print(as_block(found))
    return 0
