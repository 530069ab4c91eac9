"""`qdiff bench`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import asdict

from qdiff.cli import options
from qdiff.cli.output import StatusLine, print_json, progress_bars, show
from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.making.demo import demo_file
from qdiff.making.seeded import SHAPES, write_seeded
from qdiff.numerics.setup import Setup
from qdiff.sources import open_model
from qdiff.speed.measure import bench
from qdiff.storage import cache_folder


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("setups", nargs="*", metavar="SETUP", help=options.SETUP_HELP)
    options.add_model(parser, many=True)
    parser.add_argument(
        "--seeded",
        action="append",
        default=[],
        metavar="SHAPE:QUANT",
        help="random weights in a real shape, such as 1b:Q4_K_M or 8b:Q8_0, kept in the cache",
    )
    parser.add_argument(
        "--against",
        action="append",
        default=[],
        metavar="LLAMA_BENCH",
        help="a build of llama-bench to time in the same run; may be repeated",
    )
    for flags, default, meaning in (
        (("-p", "--n-prompt"), 256, "tokens of the prefill"),
        (("-n", "--n-gen"), 32, "steps of the decode"),
        (("-d", "--n-depth"), 0, "tokens already in the cache"),
        (("-r", "--repetitions"), 3, "rounds"),
    ):
        text = f"{meaning} (default: {default})"
        parser.add_argument(*flags, type=int, default=default, metavar="N", help=text)
    parser.add_argument(
        "-npl",
        "--sequences",
        type=lambda text: [options.positive(count) for count in text.split(",")],
        default=[],
        metavar="1,4,16",
        help="decode batches of so many sequences, beside llama-batched-bench",
    )
    parser.add_argument("--digest", action="store_true", help="compute each sequence's digest")
    options.add_sampling(parser)
    options.add_split(parser)
    options.add_machine(parser, context=False)


def main(args: Namespace) -> int:
    setups, sampling = args.setups or ["exact"], options.sampling_of(args)
    for setup in setups:
        split = options.split_of(args, Setup.parse(setup))
    given = options.models_of(args) if args.model or args.hf_repo else []
    with progress_bars() as progress:
        results = [
            bench(
                file,
                setups,
                against=args.against,
                prompt=args.n_prompt,
                generated=args.n_gen,
                depth=args.n_depth,
                rounds=args.repetitions,
                threads=args.threads,
                sequences=args.sequences,
                sampling=sampling,
                digest=args.digest,
                progress=progress,
                **split,
            )
            for file in [*given, *_made(args.seeded, progress, demos=not given)]
        ]
    if args.json:
        rows = [
            {"model": speeds.model, **asdict(timing), "rate": timing.rate}
            | ({"ratios": speeds.ratios(timing)} if timing in speeds.ours else {"peer": True})
            for speeds in results
            for timing in speeds.ours + speeds.peers
        ]
        print_json({"rows": rows, "bandwidth": results[0].bandwidth})
    else:
        from qdiff.reports.terminal.speed import speed_report

        show(*speed_report(results))
    return 0


def _made(seeded: list[str], progress: StatusLine, demos: bool) -> Iterator[ModelFile]:
    """The seeded models, or else the demo's if no model was named at all."""
    for name in seeded:
        shape, _, quantization = name.partition(":")
        if shape not in SHAPES or not quantization.isidentifier():
            raise QdiffError(f"cannot make {name!r}. Name a shape and a format, as in 1b:Q4_K_M.")
        path = cache_folder() / f"seeded-{shape}-{quantization.upper()}.gguf"
        if not path.exists():
            progress(f"Writing {path.name}")
            write_seeded(path, shape, quantization.upper())
        yield open_model(path)
    if demos and not seeded:
        yield from (open_model(demo_file(name, progress)) for name in ("Q8_0", "Q4_K_M"))
