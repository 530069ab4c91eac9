"""Where a step's time goes on the GPU, kernel by kernel. It borrows PyTorch's profiler.

    python benchmarks/cuda_profile.py MODEL [--steps 1x1 32x1 1x512]

A step is sequences x tokens. Kernels that overlap are charged from the end of the one before.
"""

import argparse
from collections import defaultdict

import numpy as np
from torch.profiler import ProfilerActivity, profile

import qdiff
from qdiff.engine.session import feed_together

SHOWN, DEPTH = 10, 128
SHAPE = "FIRST", "COLUMNS", "WARPS", "N"


def profile_step(model, sequences, tokens):
    rng, sessions = np.random.default_rng(0), [model.session() for _ in range(sequences)]

    def step(count):
        feed_together(sessions, rng.integers(model.vocabulary_size, size=(sequences, count)), 1)

    for count in DEPTH, tokens, tokens:
        step(count)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        step(tokens)
    events = (x for x in trace.events() if x.device_type.name == "CUDA" and "Mem" not in x.name)
    spans = sorted((x.time_range.end, x.time_range.start) for x in events)
    launches = next(reversed(model.runner.backend._plans.values())).launches
    times, last = defaultdict(list), spans[0][1]
    for launch, (end, _) in zip(launches, spans, strict=True):
        macros = dict(launch.source.macros)
        shape = [macros[key] for key in SHAPE if key in macros]
        times[launch.kernel, launch.grid, *shape].append(end - last)
        last = end
    print(f"{sequences}x{tokens}: {last - spans[0][1]:,.0f} microseconds")
    for key, found in sorted(times.items(), key=lambda item: -sum(item[1]))[:SHOWN]:
        print(f"{sum(found):8,.0f} = {len(found):3} x {np.mean(found):6.1f}", *key)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--steps", nargs="+", default=["1x1", "1x512"])
    arguments = parser.parse_args()
    model = qdiff.load(arguments.model, "exact@cuda")
    for step in arguments.steps:
        profile_step(model, *map(int, step.split("x")))


if __name__ == "__main__":
    main()
