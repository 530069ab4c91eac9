"""Check the preset llamacpp-cuda against real llama.cpp on a GPU. For docs/accuracy.md.

    python benchmarks/cuda_preset.py PATH_TO_LLAMA_RESULTS

8-bit rounding is chaotic, so the two cannot agree logit by logit. Their distances from `reference`
should.
"""

import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np

import qdiff
from qdiff.making.seeded import SHAPES, write_seeded

SHAPE = replace(SHAPES["llama"], layers=4, width=1024, ffn_width=2048, heads=16)
# A token a byte. llama-results aborts unless the tokens come in fours.
TEXT = "Rust is a systems language, which checks at compile time who may touch which memory. " * 4


def real_logits(results, path, batch):
    output = path.with_suffix(".logits")
    flags = "-ngl", 99, "-c", 512, "-ub", batch, "--output", output
    command = [results, "-m", path, "-p", TEXT, *flags]
    subprocess.run(list(map(str, command)), capture_output=True, check=True)
    found = {tensor.name: tensor.data for tensor in gguf.GGUFReader(output).tensors}
    return found["tokens"].tolist(), np.array(found["logits"]).reshape(-1, SHAPE.vocabulary)


def main(results):
    print("| file | phase | llama.cpp | preset | ratio |\n|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for quantization in ("Q8_0", "Q4_0", "Q4_K_M"):
            path = write_seeded(Path(folder) / "model.gguf", SHAPE, quantization)
            for phase, batch in (("prefill", 512), ("decode", 1)):
                ids, real = real_logits(results, path, batch)
                reference = qdiff.load(path, "reference").logits(ids)
                session = qdiff.load(path, "llamacpp-cuda").session(len(ids))
                ours = np.vstack(
                    [session.feed(ids[i : i + batch]) for i in range(0, len(ids), batch)]
                )
                a, b = (np.sqrt(np.mean((x - reference) ** 2)) for x in (real, ours))
                print(f"| {quantization} | {phase} | {a:.4f} | {b:.4f} | {b / a:.2f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
