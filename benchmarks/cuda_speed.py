"""Time exact@cuda beside llama.cpp's CUDA build, on seeded models. For docs/speed.md.

    python benchmarks/cuda_speed.py PATH_TO_LLAMA_BENCH FOLDER_FOR_MODELS

The engines take turns, and each figure is the median of all their repetitions.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from cuda.bindings import driver

import qdiff
from qdiff.making.seeded import write_seeded

MODELS = ["1b-Q4_K_M", "1b-Q8_0", "8b-Q4_K_M", "8b-Q8_0"]
GENERATED, DEPTHS, REPETITIONS = 128, (0, 4096), 3


def time_llama_cpp(bench, path, prompt, depths, rates):
    sizes = "-p", prompt, "-n", GENERATED, "-d", ",".join(map(str, depths)), "-r", REPETITIONS
    command = [bench, "-m", path, "-ngl", 99, "-fa", "on", "-o", "json", *sizes]
    printed = subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout
    for test in json.loads(printed):
        rates["prefill" if test["n_prompt"] else "decode", test["n_depth"]] += test["samples_ts"]


def time_qdiff(model, session, prompt, depths, rates):
    """As llama-bench does: random tokens, after a warm-up. Every call's logits reach the host."""
    rng = np.random.default_rng(0)
    for depth in depths:
        context = rng.integers(model.vocabulary_size, size=depth).tolist()
        session.keep_prefix([])
        if context:  # A hybrid keeps a snapshot at the last page end of a prompt that it continues.
            model.generate([*context, 0], 1, session=session)
        phases = {"prefill": (1, prompt)} if prompt else {}
        for phase, shape in (phases | {"decode": (GENERATED, 1)}).items():
            for repetition in range(1 + REPETITIONS):
                calls = rng.integers(model.vocabulary_size, size=shape).tolist()
                assert session.keep_prefix(context) == depth
                start = time.perf_counter()
                for ids in calls:
                    session.feed(ids, last=1)
                if repetition:
                    rates[phase, depth].append(np.prod(shape) / (time.perf_counter() - start))


def measure(name, arguments):
    path = arguments.folder / f"{name}.gguf"
    if not path.exists():
        write_seeded(path, *name.split("-"))
    model = qdiff.load(path, "exact@cuda")
    session = model.session(max(arguments.depths) + max(arguments.prompt, GENERATED))
    ours, theirs = defaultdict(list), defaultdict(list)
    for _ in range(arguments.rounds):
        time_qdiff(model, session, arguments.prompt, arguments.depths, ours)
        time_llama_cpp(arguments.llama_bench, path, arguments.prompt, arguments.depths, theirs)
    for (phase, depth), rates in ours.items():
        a, b = statistics.median(rates), statistics.median(theirs[phase, depth])
        print(f"| {name} | {phase} | {depth:,} | {a:,.0f} | {b:,.0f} | {a / b:.2f} |", flush=True)

    # Nothing is freed while a model runs, so what is in use now is the peak. The GPU must be idle.
    _, free, total = driver.cuMemGetInfo()
    pages = model.scheduler.cache.pool.pages
    sizes = path.stat().st_size, len(pages.addresses) * pages.block_bytes, total - free
    return f"| {name} | " + " | ".join(f"{size / 1e9:.2f}" for size in sizes) + " |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("llama_bench", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--depths", nargs="+", type=int, default=DEPTHS)
    parser.add_argument("--prompt", type=int, default=512, help="0 times only the decode")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    print("| model | phase | depth | qdiff | llama.cpp | ratio |\n|---|---|--:|--:|--:|--:|")
    memory = [measure(name, arguments) for name in arguments.models]
    print("\n| model | file, GB | cache | in use |\n|---|--:|--:|--:|", *memory, sep="\n")


if __name__ == "__main__":
    main()
