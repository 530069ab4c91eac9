"""Count false alarms: real llama.cpp, transformers and every preset, on prompts of 1 to 500 tokens.

    PYTHONPATH=tests python benchmarks/diagnosis/honest.py BUILD Q8_0.gguf Q4_0.gguf ...

BUILD is the folder of a build of llama.cpp for the CPU, without BLAS. Every other long prompt is
fed as a chat is: at once, then its last 20 tokens one by one.
"""

import argparse
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
from support.buggy_engine import BuggyEngine
from support.texts import paragraphs

import qdiff
from qdiff.capture import LlamaCpp
from qdiff.graph import Attention, MatMul, Quantize, Round
from qdiff.numerics.presets import NUMERICS
from qdiff.runs import Run

LENGTHS = [1, 2, 3, 4, 6, 8, 11, 15, 20, 26, 33, 42, 53, 64, 80, 100, 128, 170, 260, 500]
FLAGS = [
    "-t 1 -fa on",
    "-t 1 -fa off",
    "-t 2 -fa on -ub 7",
    "-t 1 -fa off -ub 32 -ctk f32 -ctv f32",
    "-t 1 -fa on -ctk q8_0 -ctv q8_0",
    "-t 1 -fa on -ctk q4_0 -ctv q4_0",
]
PRESETS = [name for name, numerics in NUMERICS.items() if numerics.emulates] + ["f32"]
WRITTEN = 20


def prompt(tokenizer, index):
    ids = tokenizer.encode(" ".join(paragraphs()[20 + 4 * index :][:12]))[: LENGTHS[index]]
    is_chat = index % 2 and len(ids) > WRITTEN
    if is_chat:
        return Run(ids, prompt_length=len(ids) - WRITTEN, followed=True)
    return Run(ids, batch_sizes=[len(ids)], followed=True)


def preset_cause(model, script):
    """The largest rounding in the graphs that run."""
    ops = [node.op for size in set(script.calls) for node in model.runner.graph(size, size).nodes]
    if any(isinstance(op, Quantize) for op in ops):
        return {"activation-quantization"}
    halves = (
        isinstance(op, Round)
        or (isinstance(op, Attention) and op.cache == "f16")
        or (isinstance(op, MatMul) and op.weight_rounding != "none")
        for op in ops
    )
    return {"half-precision" if any(halves) else "summation-order"}


def llama_causes(flags, is_float):
    """With a cache that is about as noisy as the activations, either may come first."""
    activations = "half-precision" if is_float else "activation-quantization"
    if "q4_0" in flags:
        return {"cache-quantization"}
    return {activations, "cache-quantization"} if "q8_0" in flags else {activations}


def runs(path, build, engine, script):
    """Each engine's name, its run, and the causes that are right."""
    first = 0 if script.prompt_length is None else script.prompt_length - 1

    def with_rows(logits, calls=script.calls):
        return replace(script, logits=logits[first - len(script.tokens) :], batch_sizes=calls)

    for setup in PRESETS:
        model = qdiff.load(path, setup, threads=1)
        logits = qdiff.replay(model, script, np.arange(first, len(script.tokens)))
        yield "presets", setup, with_rows(logits), preset_cause(model, script)
    is_float = model.file.tensors["blk.0.attn_q.weight"].format.is_float
    for flags in FLAGS:
        with LlamaCpp(path, flags, build=build) as llama:
            run = llama.run(script)
        yield "llama.cpp", flags, with_rows(run.logits, run.calls), llama_causes(flags, is_float)
    for dtype, cause in (("float32", "summation-order"), ("bfloat16", "half-precision")):
        logits = engine.stock(script.tokens.tolist(), dtype)
        yield f"transformers, {dtype}", "", with_rows(logits, [len(script.tokens)]), {cause}


def main(build, paths):
    counts = defaultdict(Counter)
    for path in paths:
        judge, engine = qdiff.Judge(path, threads=1), BuggyEngine(path)
        tokenizer = qdiff.load(path, threads=1).tokenizer
        for index in range(len(LENGTHS)):
            for group, name, run, causes in runs(path, build, engine, prompt(tokenizer, index)):
                found = judge.diagnose(run)
                is_right = found.verdict == "expected" and found.causes[0] in causes
                outcome = "right cause" if is_right else found.verdict
                counts[group][outcome] += 1
                if not is_right:
                    print(
                        LENGTHS[index], "tokens:", group, name, "->", found.verdict, *found.causes
                    )
            print(path, LENGTHS[index], "tokens done", flush=True)
    for group, outcomes in counts.items():
        print(group, dict(outcomes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build")
    parser.add_argument("models", nargs="+")
    args = parser.parse_args()
    main(args.build, args.models)
