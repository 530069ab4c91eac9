"""How near each newer architecture is to transformers and to real llama.cpp.

    PYTHONPATH=tests python benchmarks/families.py seeded FOLDER [NAME ...]
    PYTHONPATH=tests python benchmarks/families.py published Q8_0.gguf CHECKPOINT
    PYTHONPATH=tests python benchmarks/families.py verdicts Q8_0.gguf [BUILD]

`seeded` makes its tiny models in FOLDER, unless they are there. The others take a real model.
"""

import sys
from collections import Counter
from pathlib import Path

import numpy as np
from support import family_models, llama_cpp
from support.texts import paragraphs

import qdiff
from qdiff.capture import LlamaCpp
from qdiff.sources import open_model
from qdiff.text.tokenizer import Tokenizer

LENGTHS = [4, 6, 8, 11, 15, 20, 24, 28, 32, 36, 40, 44, 48, 52, 56, 60, 64, 72, 80, 96]
KL_TOKENS = 256


def logits(path, setup, ids):
    return qdiff.load(path, setup, threads=1).logits(ids).astype(np.float64)


def median_gap(ours, theirs):
    return f"{np.median(np.abs(ours - theirs).max(1)):.0e}"


def seeded(folder, *names):
    folder, names = Path(folder), names or family_models.RECIPES
    family_models.make(folder, [name for name in names if not (folder / name).exists()])
    ids = family_models.IDS
    for name in names:
        floats, packed = folder / name / "f32.gguf", folder / name / "q8_0.gguf"
        truth = logits(floats, "reference", ids)
        with llama_cpp.engine(floats, "-ctk f32 -ctv f32 -fa off") as engine:
            theirs = engine.run(ids, 0).logits
        with llama_cpp.engine(packed, "-ub 16") as engine:  # Too few for BLAS.
            diagnosis = qdiff.diagnose(engine.run(ids, 8), packed, threads=1)
        cells = (
            median_gap(truth, np.load(folder / name / "logits.npy")),
            median_gap(truth[-len(theirs) :], theirs),
            median_gap(*(logits(packed, setup, ids) for setup in ("exact", "reference"))),
            f"`{diagnosis.verdict}`",
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def log_softmax(x):
    x = x - x.max(1, keepdims=True)
    return x - np.log(np.exp(x).sum(1, keepdims=True))


def published(path, checkpoint):
    from transformers import AutoTokenizer

    model, theirs = qdiff.load(path, threads=1), AutoTokenizer.from_pretrained(checkpoint)
    texts = paragraphs()
    same = sum(model.tokenizer.encode(text) == theirs.encode(text) for text in texts)
    print(f"the ids are the tokenizer's in {same} of {len(texts)} paragraphs")
    ids = model.tokenizer.encode(" ".join(texts[:20]))[:KL_TOKENS]
    truth = log_softmax(logits(path, "reference", ids))
    for setup in "exact", "llamacpp-cpu":
        kl = (np.exp(truth) * (truth - log_softmax(logits(path, setup, ids)))).sum(1).mean()
        print(f"the mean KL of {setup} over {len(ids)} tokens is {kl:.2e}", flush=True)


def verdicts(path, build=None):
    texts, tokenizer = paragraphs(), Tokenizer(open_model(path))
    counts, judge = Counter(), qdiff.Judge(path, threads=1)
    # Prompts start with a template's first token, as chats do, and so share its retracing.
    start = qdiff.build_prompt(judge.file, tokenizer, text="Hello").ids[0]
    with LlamaCpp(path, "-t 1 -dev none -ub 16", build=build) as engine:
        for index, length in enumerate(LENGTHS):
            prompt = [start, *tokenizer.encode(" ".join(texts[20 + 4 * index :][:12]))][:length]
            diagnosis = judge.diagnose(engine.run(prompt, 4))
            counts[diagnosis.verdict] += 1
            print(length, diagnosis.verdict, *diagnosis.causes, flush=True)
    print(dict(counts))


if __name__ == "__main__":
    {"seeded": seeded, "published": published, "verdicts": verdicts}[sys.argv[1]](*sys.argv[2:])
