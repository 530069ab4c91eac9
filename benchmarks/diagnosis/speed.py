"""The wall time and peak memory of `qdiff diagnose` on 64 tokens, start-up included.

    PYTHONPATH=tests python benchmarks/diagnosis/speed.py BUILD MODEL.gguf

BUILD is the folder of a build of llama.cpp.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from multiprocessing import Process
from pathlib import Path

from support.buggy_engine import Bug, BuggyEngine
from support.engine.numpy_engine import Engine, q8_0
from support.engine.reported_bugs import BUGS
from support.texts import paragraphs

import qdiff
from qdiff.capture import LlamaCpp
from qdiff.runs import Run

QDIFF = [sys.executable, "-c", "import sys, qdiff.cli; sys.exit(qdiff.cli.main())"]
EPSILON = "--override-kv llama.attention.layer_norm_rms_epsilon=float:1e-6"
CALLS = [24, 16] + [1] * 24
# All but the first have no name, so everything is tried: on a gross error, a middling one, one in
# decoding alone, and one of the noise's size.
UNDER_NOISE = (
    "tiled",
    "Gemma's scale on embeddings",
    "a KV cache that saturates at 8",
    "decode drops a product's last block",
    "a multiplier of 0.9 on residuals",
)


def runs(args):
    tokens = qdiff.load(args.model, "reference").tokenizer.encode(" ".join(paragraphs()[:2]))[:64]

    def llama(flags="", taps=False):
        with LlamaCpp(args.model, flags, build=args.build) as engine:
            return engine.run(tokens, 0, taps=taps)

    yield "llama.cpp", llama()
    yield "llama.cpp, with every tap", llama(taps=True)
    yield "llama.cpp, a Q4_0 cache", llama("-fa on -ctk q4_0 -ctv q4_0")
    yield "llama.cpp, a wrong epsilon", llama(EPSILON)
    yield "llama.cpp, a wrong rotation base", llama("--rope-freq-base 10000")
    yield "llama.cpp, a wrong rotation scale", llama("--rope-freq-scale 0.7")
    engine = BuggyEngine(args.model)
    yield "transformers", Run(tokens, engine.logits(tokens))
    yield "transformers, heads tiled", Run(tokens, engine.logits(tokens, Bug(tiled_heads=True)))
    yield "transformers, GELU", Run(tokens, engine.logits(tokens, Bug(gelu=True)))
    engine = Engine(args.model)
    for bug in (bug for bug in BUGS if bug.words in UNDER_NOISE):
        logits = engine.logits(tokens, CALLS, bug.change, operand=q8_0)
        yield f"8 bits, {bug.words}", Run(tokens, logits, batch_sizes=CALLS, followed=True)


def record(args, folder):
    for index, (name, run) in enumerate(runs(args)):
        run.save(folder / f"{index:02} {name}.safetensors")


def measure(path, model):
    start = time.perf_counter()
    command = [*QDIFF, "diagnose", str(path), "-m", model]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        verdict = process.stdout.read().strip().splitlines()[0]
        peak = os.wait4(process.pid, 0)[2].ru_maxrss * 1024 / 1e9
    seconds = time.perf_counter() - start
    print(f"{path.stem[3:]}: {seconds:.1f} s, {peak:.1f} GB; {verdict}", flush=True)


def main(args, folder):
    # A child's peak counts its parent's, so the engines run in a process of their own.
    recorder = Process(target=record, args=(args, folder))
    recorder.start()
    recorder.join()
    assert not recorder.exitcode
    for path in sorted(folder.iterdir()):
        measure(path, args.model)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build")
    parser.add_argument("model")
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
