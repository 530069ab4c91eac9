"""Time many sequences at once, beside llama-batched-bench. For docs/speed.md.

    python benchmarks/batches.py PATH_TO_LLAMA_BATCHED_BENCH MODEL [--setup exact@cuda]

qdiff goes through `generate_batch`, and samples and digests. llama.cpp does neither. A rate is
that of the generated tokens: qdiff's time for the prompts alone is taken off. The engines take
turns, and a figure is the median.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections import defaultdict

import numpy as np

import qdiff
from qdiff.host import default_threads

SAMPLED = {"sampling": qdiff.Sampling(0.8, top_p=0.95), "digest": True}


def time_qdiff(model, sequences, arguments, rng, how):
    def seconds(generated):
        # New prompts each time, so that none is found in the cache.
        prompts = rng.integers(model.vocabulary_size, size=(sequences, arguments.prompt)).tolist()
        start = time.perf_counter()
        model.generate_batch(prompts, generated, ignore_eos=True, **how)
        return time.perf_counter() - start

    return sequences * arguments.generated / (seconds(1 + arguments.generated) - seconds(1))


def time_llama_cpp(arguments, threads):
    context = max(arguments.sequences) * (arguments.prompt + arguments.generated)
    command = [arguments.peer, "-m", arguments.model, "-c", context, "-t", threads]
    command += ["-npp", arguments.prompt, "-ntg", arguments.generated, "--output-format", "jsonl"]
    command += ["-npl", ",".join(map(str, arguments.sequences)), *arguments.flags.split()]
    printed = subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout
    rows = (json.loads(line) for line in printed.splitlines() if line.startswith(b"{"))
    return {row["pl"]: row["speed_tg"] for row in rows}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("peer")
    parser.add_argument("model")
    parser.add_argument("--setup", default="exact")
    parser.add_argument("--sequences", nargs="+", type=int, default=[1, 4, 8, 16, 32, 64, 128])
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--generated", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--flags", default="-ngl 99 -fa on", help="llama.cpp's")
    parser.add_argument("--greedy", action="store_true", help="also with no sampling or digest")
    arguments = parser.parse_args()

    model = qdiff.load(arguments.model, arguments.setup, speculate=False)
    rng = np.random.default_rng(0)
    ways = {"qdiff": SAMPLED} | ({"qdiff, greedy": {}} if arguments.greedy else {})
    rates = defaultdict(lambda: defaultdict(list))
    for sequences in arguments.sequences:  # This compiles the kernels.
        time_qdiff(model, sequences, arguments, rng, SAMPLED)
    for _ in range(arguments.rounds):
        for name, how in ways.items():
            for sequences in arguments.sequences:
                rates[name][sequences].append(time_qdiff(model, sequences, arguments, rng, how))
        for sequences, rate in time_llama_cpp(arguments, default_threads()).items():
            rates["llama.cpp"][sequences].append(rate)

    medians = {name: list(map(statistics.median, x.values())) for name, x in rates.items()}
    print("| sequences |", *(f"{count} |" for count in arguments.sequences))
    for name, row in medians.items():
        print(f"| {name} |", *(f"{rate:,.{rate < 100:d}f} |" for rate in row))
    ratios = np.divide(medians["qdiff"], medians["llama.cpp"])
    print("| ratio |", *(f"{ratio:.2f} |" for ratio in ratios))


if __name__ == "__main__":
    main()
