"""The peak resident memory of `qdiff compare` on two safetensors runs, by their number of rows.

    python benchmarks/long_runs.py [ROWS ...]

The model is seeded, with one small layer and SmolLM2's vocabulary, so that nearly all of the memory
is that of the logits: 197 MB for each 1,000 rows of each run. The runs are `f32` and `candle-cpu`.
"""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import qdiff
from qdiff.making.seeded import SHAPES, write_seeded

VOCABULARY = 49152


def peak_of(*arguments):
    command = [sys.executable, "-m", "qdiff", *map(str, arguments), "-t", "1", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        printed = json.load(child.stdout)
        usage = os.wait4(child.pid, 0)[2]
    return printed["verdict"], usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main():
    counts = [int(word) for word in sys.argv[1:]] or [1000, 10000]
    shape = replace(SHAPES["llama"], layers=1, vocabulary=VOCABULARY, context=max(counts))
    with tempfile.TemporaryDirectory() as scratch:
        model = write_seeded(Path(scratch, "model.gguf"), shape, "Q8_0")
        for count in counts:
            tokens = np.random.default_rng(0).integers(3, VOCABULARY, count)
            fed = qdiff.Run(tokens, prompt_length=1, batch_sizes=[count], followed=True)
            paths = [Path(scratch, f"{setup}.safetensors") for setup in ("f32", "candle-cpu")]
            for path in paths:
                logits = qdiff.replay(qdiff.load(model, path.stem, threads=1), fed)
                replace(fed, logits=logits).save(path)
            verdict, peak = peak_of("compare", *paths, "-m", model)
            size = paths[0].stat().st_size
            print(f"{count:,} rows, {size / 1e6:,.0f} MB each: {verdict}, {peak / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
