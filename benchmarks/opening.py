"""CPU time from a GGUF's path to a prompt's ids, with each run in a fresh process.

python benchmarks/opening.py MODEL.gguf... [--runs 5]
"""

import argparse
import multiprocessing
import resource
import statistics

from qdiff.sources import open_model
from qdiff.text.prompt import build_prompt
from qdiff.text.tokenizer import Tokenizer


def cpu_seconds() -> float:
    """Of this process and its children, as a template renders in one."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def measure(path: str) -> tuple[int, float, float, float]:
    start = cpu_seconds()
    file = open_model(path)
    opened = cpu_seconds()
    tokenizer = Tokenizer(file)
    tokenizer.decode(tokenizer.encode("Hello, world"))
    ready = cpu_seconds()
    build_prompt(file, tokenizer, text="Hello, world")
    return len(tokenizer), opened - start, ready - opened, cpu_seconds() - ready


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    print("| file | tokens | header | tokenizer | template |\n|---|---|---|---|---|")
    for path in arguments.models:
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            runs = pool.map(measure, [path] * arguments.runs, chunksize=1)
        tokens, *seconds = map(statistics.median_low, zip(*runs, strict=True))
        print(f"| {path} | {tokens:,} |", " | ".join(f"{part:.2f} s" for part in seconds), "|")


if __name__ == "__main__":
    main()
