"""`qdiff` with no command."""

from argparse import Namespace

from qdiff.cli import STATUS
from qdiff.cli.output import note, print_json, progress_bars, show
from qdiff.comparison.demo import Experiment, experiment
from qdiff.reports.comparison import as_json, cure_as_json
from qdiff.reports.terminal.demo import report


def main(args: Namespace) -> int:
    with progress_bars() as progress:
        experiments = experiment(threads=args.threads, progress=progress)
    if args.json:
        print_json({"experiments": [_as_json(one) for one in experiments]})
    else:
        show(*report(experiments))
        note("")
        note('Next, on a model of your own: qdiff compare -m FILE.gguf -p "Hello"')
    if not all(one.exact.pair.identical for one in experiments):
        return STATUS["bug"]
    return max(STATUS[one.comparison.verdict] for one in experiments)


def _as_json(one: Experiment) -> dict[str, object]:
    return {
        "quantization": one.quantization,
        "question": one.question,
        **as_json(one.comparison),
        "exact": cure_as_json(one.exact),
        "without_fork": [_as_json(earlier) for earlier in one.without_fork],
    }
