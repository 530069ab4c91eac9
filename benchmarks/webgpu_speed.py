"""Time WebGPU beside llama.cpp on the same GPU, on seeded models. For docs/speed.md.

    python benchmarks/webgpu_speed.py PATH_TO_LLAMA_BENCH FOLDER_FOR_MODELS [MODEL...]

The engines take turns on each model, and a figure is the median of its repetitions. Memory is
what `nvidia-smi` counts, where there is one, after the work. The GPU must be idle.
"""

import gc
import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from batches import SAMPLED

import qdiff
from qdiff.making.seeded import write_seeded

MODELS = ["1b-Q4_K_M", "1b-Q8_0", "8b-Q4_K_M", "8b-Q8_0"]
PROMPT, GENERATED, REPETITIONS = 512, 64, 3
SEQUENCES = 1, 4, 16, 64


def time_llama_cpp(bench, path):
    sizes = "-p", PROMPT, "-n", GENERATED, "-r", REPETITIONS
    command = [bench, "-m", path, "-ngl", 99, "-fa", "on", "-o", "json", *sizes]
    printed = subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout
    return [statistics.median(test["samples_ts"]) for test in json.loads(printed)]


def time_qdiff(session, shape, vocabulary):
    """As llama-bench does: random tokens, after a warm-up. Every call's logits reach the host."""
    rng, rates = np.random.default_rng(0), []
    for _ in range(1 + REPETITIONS):
        calls = rng.integers(vocabulary, size=shape).tolist()
        session.keep_prefix([])
        start = time.perf_counter()
        for ids in calls:
            session.feed(ids, last=1)
        rates.append(np.prod(shape) / (time.perf_counter() - start))
    return statistics.median(rates[1:])


def time_batch(model, sequences):
    """Sampled and digested, from prompts of one token."""
    for generated in 2, GENERATED:
        start = time.perf_counter()
        model.generate_batch([[i] for i in range(sequences)], generated, ignore_eos=True, **SAMPLED)
    return sequences * GENERATED / (time.perf_counter() - start)


def memory_in_use():
    if not shutil.which("nvidia-smi"):
        return float("nan")
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.run(query, capture_output=True, check=True).stdout.split()[0]) * 2**20


def measure(bench, path):
    model = qdiff.load(path, "exact@webgpu", speculate=False)
    session = model.session(PROMPT)
    ours = [time_qdiff(session, x, model.vocabulary_size) for x in ((1, PROMPT), (GENERATED, 1))]
    sizes = [f"{size / 1e9:.2f}" for size in (path.stat().st_size, memory_in_use())]
    pairs = zip(ours, time_llama_cpp(bench, path), strict=True)
    rates = [f"{a:,.0f} | {b:,.0f} | {a / b:.2f}" for a, b in pairs]
    return [path.stem, *rates, *sizes, *(f"{time_batch(model, n):,.0f}" for n in SEQUENCES)]


def main(bench, folder, *names):
    print(
        "| model | prefill | llama.cpp | ratio | decode | llama.cpp | ratio | file, GB | GPU, GB |",
        *(f"{count} sequences |" for count in SEQUENCES),
    )
    print("|---" + "|--:" * (8 + len(SEQUENCES)) + "|")
    for name in names or MODELS:
        path = Path(folder) / f"{name}.gguf"
        if not path.exists():
            write_seeded(path, *name.split("-"))
        print("|", " | ".join(measure(bench, path)), "|", flush=True)
        gc.collect()


if __name__ == "__main__":
    main(*sys.argv[1:])
