"""Time this qdiff beside another version of it, on one sequence. For docs/speed.md.

    pip install --no-deps --target /tmp/old PATH_TO_THE_OTHER_CHECKOUT
    python benchmarks/versions.py /tmp/old MODEL [--setup exact@cuda]

Each version keeps its model in a process of its own. They take turns, and a figure is the median.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time


def serve(arguments):
    """For each line that comes in, print the rates of one prefill and one decode."""
    import numpy as np

    import qdiff

    model = qdiff.load(arguments.model, arguments.setup, context=2048)
    if scheduler := getattr(model, "scheduler", None):  # Older versions have none.
        scheduler.speculator = None  # Random weights repeat themselves, which would flatter it.
    rng = np.random.default_rng(0)

    def seconds(prompt, generated):
        ids = rng.integers(model.vocabulary_size, size=prompt).tolist()  # No prefix is cached.
        start = time.perf_counter()
        model.generate(ids, generated, ignore_eos=True)
        return time.perf_counter() - start

    for _ in sys.stdin:
        prefill = arguments.prompt / seconds(arguments.prompt, 1)
        decode = arguments.generated / seconds(1, arguments.generated)
        print(json.dumps({"prefill": prefill, "decode": decode}), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", help="the folder that holds the other version's package")
    parser.add_argument("model")
    parser.add_argument("--setup", default="exact")
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--generated", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve(arguments)

    path = os.pathsep.join([arguments.other, os.environ.get("PYTHONPATH", "")])
    command, pipes = (
        [sys.executable, *sys.argv, "--serve"],
        dict.fromkeys(("stdin", "stdout"), subprocess.PIPE),
    )
    with (
        subprocess.Popen(command, **pipes) as this,
        subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, **pipes) as other,
    ):
        rates = {this: [], other: []}
        for _ in range(2 + arguments.rounds):
            for process in rates:
                process.stdin.write(b"\n")
                process.stdin.flush()
                rates[process].append(json.loads(process.stdout.readline()))
    for phase in "prefill", "decode":
        # The first two rounds compile kernels and record CUDA graphs.
        a, b = (statistics.median(x[phase] for x in found[2:]) for found in rates.values())
        print(f"{phase}: {a:,.1f} tokens a second, the other {b:,.1f}, ratio {a / b:.3f}")


if __name__ == "__main__":
    main()
