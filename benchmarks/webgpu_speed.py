"""Time WebGPU beside qdiff's own CUDA on the same GPU, on seeded models. For docs/speed.md.

    python benchmarks/webgpu_speed.py FOLDER_FOR_MODELS [MODEL...]

The devices take turns, and a figure is the median. Memory is what `nvidia-smi` counts for WebGPU,
after its first turn. The GPU must be idle.
"""

import gc
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from sampling import SAMPLED, step_seconds

import qdiff
from qdiff.making.seeded import write_seeded

MODELS = ["1b-Q4_K_M", "1b-Q8_0", "8b-Q4_K_M", "8b-Q8_0"]
PROMPT, GENERATED, ROUNDS = 512, 64, 3
SEQUENCES, BATCH_STEPS = (2, 4, 8, 16, 32, 64, 128), 16


def rates(model):
    """Of prefill and decode through `feed`, whose logits reach the host, and of generation."""
    rng, found = np.random.default_rng(0), []
    for shape in (1, PROMPT), (GENERATED, 1):
        session, calls = model.session(), rng.integers(model.vocabulary_size, size=shape).tolist()
        start = time.perf_counter()
        for ids in calls:
            session.feed(ids, last=1)
        found.append(np.prod(shape) / (time.perf_counter() - start))
    return [*found, batch_rate(model, 1, GENERATED)]


def batch_rate(model, sequences, steps=BATCH_STEPS):
    """Sampled and digested, from prompts of one token."""
    prompts = [[token] for token in range(sequences)]
    step_seconds(model, prompts, 1, SAMPLED)
    return sequences / step_seconds(model, prompts, steps, SAMPLED)


def memory_in_use():
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.run(query, capture_output=True, check=True).stdout.split()[0]) * 2**20


def measure(path):
    before = memory_in_use()
    webgpu = qdiff.load(path, "exact@webgpu", speculate=False)
    rates(webgpu)
    sizes = [f"{size / 1e9:.2f}" for size in (path.stat().st_size, memory_in_use() - before)]
    cuda = qdiff.load(path, "exact@cuda", speculate=False)
    rates(cuda), rates(cuda)  # The second turn records its graphs.
    turns = [rates(webgpu) + rates(cuda) for _ in range(ROUNDS)]
    medians = list(map(statistics.median, zip(*turns, strict=True)))
    pairs = [f"{a:,.0f} | {a / b:.2f}" for a, b in zip(medians[:3], medians[3:], strict=True)]
    return [path.stem, *pairs, *sizes, *(f"{batch_rate(webgpu, n):,.0f}" for n in SEQUENCES)]


def main(folder, *names):
    print(
        "| model | prefill | of CUDA | decode | of CUDA | generation | of CUDA |",
        "file, GB | GPU, GB |",
        *(f"{count} sequences |" for count in SEQUENCES),
    )
    for name in names or MODELS:
        path = Path(folder) / f"{name}.gguf"
        if not path.exists():
            write_seeded(path, *name.split("-"))
        print("|", " | ".join(measure(path)), "|", flush=True)
        gc.collect()


if __name__ == "__main__":
    main(*sys.argv[1:])
