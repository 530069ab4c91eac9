"""A tiny model, an engine with bugs for it, and one judge, shared by the tests of diagnosis."""

from functools import cache

import numpy as np
from support.buggy_engine import NONE, BuggyEngine

from qdiff import Judge
from qdiff.runs import Run

TOKENS = np.random.default_rng(7).integers(3, 517, 64).tolist()

engine_for = cache(BuggyEngine)


@cache
def judge_for(path):
    return Judge(path, threads=1)


def run_of(path, bug=NONE, eight_bit=False, tokens=TOKENS):
    return Run(tokens, engine_for(path).logits(tokens, bug, eight_bit))


def tapped_run_of(path, bug=NONE, eight_bit=False, keep=lambda name: True):
    taps = engine_for(path).taps(TOKENS, bug, eight_bit)
    logits = taps.pop("logits")
    return Run(TOKENS, logits, taps={name: x for name, x in taps.items() if keep(name)})


def log_softmax(logits):
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def top_of(run, count=20):
    ids = np.argsort(-run.logits, axis=1)[:, :count]
    logprobs = np.take_along_axis(log_softmax(run.logits), ids, 1)
    return Run(run.tokens, top_ids=ids, top_logprobs=logprobs, prompt_length=run.prompt_length)
