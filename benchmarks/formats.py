"""Decode in each format under `exact`, beside llama.cpp, by the CPU time of one thread.

    python benchmarks/formats.py LLAMA_BENCH [FORMAT ...] [--rounds N] [--layers N]

Other programs disturb CPU time less than they do the clock's. The model is the 1B shape with fewer
layers and a small vocabulary, and every matrix in the one format.
"""

import argparse
import resource
import statistics
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import qdiff
from qdiff.making.seeded import SHAPES, write_seeded
from qdiff.numerics.exact import OWN_INTEGERS

TOKENS = 32


def our_seconds(model):
    session = model.session(TOKENS + 1)
    session.feed([0])
    start = time.process_time()
    for token in range(TOKENS):
        session.feed([token])
    return time.process_time() - start


def their_seconds(program, path):
    """What `TOKENS` more steps add to a run, which leaves out its loading and warm-up."""

    def run(tokens):
        before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
        flags = ["-m", path, "-t", "1", "-r", "1", "-ngl", "0", "-p", "0", "-n", str(tokens)]
        subprocess.run([program, *flags], capture_output=True, check=True)
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before

    return run(TOKENS + 1) - run(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("llama_bench", help="a native build")
    parser.add_argument("formats", nargs="*", default=sorted(OWN_INTEGERS[2] - OWN_INTEGERS[1]))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--layers", type=int, default=4)
    args = parser.parse_args()
    shape = replace(SHAPES["1b"], layers=args.layers, vocabulary=4096)

    print("| format | qdiff, ms a token | llama.cpp | ratio | its range |\n|---|--:|--:|--:|--:|")
    for name in args.formats:
        with tempfile.TemporaryDirectory() as folder:
            path = write_seeded(Path(folder, "model.gguf"), shape, name)
            model = qdiff.load(path, "exact", threads=1)
            rounds = [
                (our_seconds(model), their_seconds(args.llama_bench, path))
                for _ in range(args.rounds)
            ]
        ours, theirs = (
            1e3 * statistics.median(side) / TOKENS for side in zip(*rounds, strict=True)
        )
        ratios = sorted(b / a for a, b in rounds)
        print(
            f"| {name} | {ours:.1f} | {theirs:.1f} | {statistics.median(ratios):.2f} "
            f"| {ratios[0]:.2f} to {ratios[-1]:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
