"""`qdiff devices`."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from qdiff.cli.output import print_json, progress_bars, show
from qdiff.engine.devices import devices
from qdiff.host import default_threads
from qdiff.reports.terminal.inspection import devices_report


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("--no-probe", action="store_true", help="only list them")


def main(args: Namespace) -> int:
    with progress_bars() as progress:
        progress("Probing the devices")
        found = devices(probe=not args.no_probe)
    if args.json:
        print_json({"threads": default_threads(), "devices": [asdict(one) for one in found]})
    else:
        show(*devices_report(found, default_threads()))
    return 0
