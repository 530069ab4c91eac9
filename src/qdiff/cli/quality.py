"""`qdiff quality`: the distance from the unquantized model."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from pathlib import Path

from qdiff.cli import options
from qdiff.cli.output import note, print_json, progress_bars, show
from qdiff.errors import QdiffError
from qdiff.quality.measure import CONTEXT, MAX_TOKENS, measure_quality
from qdiff.reports.quality import as_json
from qdiff.text.prompt import read_text


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("setups", nargs="*", metavar="SETUP", help=options.SETUP_HELP)
    options.add_model(parser, many=True)

    group = parser.add_argument_group("reference")
    group.add_argument(
        "--reference",
        required=True,
        metavar="REPO_OR_FOLDER",
        help="the original safetensors, on Hugging Face or in a folder; or a GGUF",
    )
    group.add_argument("--reference-setup", default="f32", metavar="SETUP", help="default: f32")

    group = parser.add_argument_group("text")
    group.add_argument("-f", "--file", type=Path, required=True, help="the text to score")
    group.add_argument(
        "-c",
        "--ctx-size",
        dest="context",
        type=options.positive,
        default=CONTEXT,
        metavar="N",
        help=f"tokens in a chunk, whose second half is scored (default: {CONTEXT})",
    )
    group.add_argument("--chunks", type=options.positive, metavar="N", help="default: all")
    group.add_argument(
        "--prompts", type=Path, metavar="FILE", help="one a line: see where greedy text forks"
    )
    group.add_argument("--raw", action="store_true", help="give them no chat template")
    options.add_length(parser, MAX_TOKENS)

    options.add_machine(parser, context=False)
    parser.add_argument("--ray", metavar="ADDRESS", help="spread the job over this Ray cluster")
    parser.add_argument("--restart", action="store_true", help="do not resume an interrupted job")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with plots")


def main(args: Namespace) -> int:
    text, prompts = read_text(args.file), _read_prompts(args.prompts) if args.prompts else []
    files = options.models_of(args)
    # Ollama names its files by their hashes, so there the user's own word is the better label.
    typed = dict(enumerate(args.model))
    models = [
        file if file.path.suffix == ".gguf" else typed.get(index, file)
        for index, file in enumerate(files)
    ]
    try:
        # Ray prints its news to stdout.
        with progress_bars() as progress, redirect_stdout(sys.stderr):
            quality = measure_quality(
                models,
                args.setups or "exact",
                reference=args.reference,
                text=text,
                context=args.context,
                chunks=args.chunks,
                prompts=prompts,
                raw=args.raw,
                max_tokens=args.max_tokens,
                reference_setup=args.reference_setup,
                threads=args.threads,
                ray=args.ray,
                resume=not args.restart,
                progress=progress,
            )
    except KeyboardInterrupt:
        note("Interrupted. The same command goes on from here.")
        raise

    if args.json:
        print_json(as_json(quality))
    else:
        from qdiff.reports.terminal.quality import quality_report

        show(*quality_report(quality))
    if args.html:
        from qdiff.reports.html.page import write_page
        from qdiff.reports.html.quality import quality_page

        write_page(args.html, quality_page(quality))
    return 0


def _read_prompts(path: Path) -> list[str]:
    if prompts := [line for line in read_text(path).split("\n") if line.strip()]:
        return prompts
    raise QdiffError(f"{path} has no prompts. Write one on each line.")
