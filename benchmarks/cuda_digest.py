"""Print `exact`'s digest for the seeded 8B shape past 4,096 tokens, on each device named.

python benchmarks/cuda_digest.py FOLDER_FOR_MODELS cpu cuda
"""

import sys
import time
from pathlib import Path

import qdiff
from qdiff.making.seeded import SHAPES, write_seeded

PROMPT = [(7919 * i + 13) % SHAPES["8b"].vocabulary for i in range(4200)]


def main(folder, *devices):
    path = Path(folder) / "8b-Q4_K_M.gguf"
    if not path.exists():
        write_seeded(path, "8b", "Q4_K_M")
    for device in devices:
        start = time.perf_counter()
        run = qdiff.load(path, f"exact@{device}").generate(PROMPT, 8, ignore_eos=True, digest=True)
        print(f"{device}: {run.digest} ({time.perf_counter() - start:.0f} s with loading)")


if __name__ == "__main__":
    main(*sys.argv[1:])
