"""Count the names that `diagnose` gives to reported bugs, from logits under 8-bit noise.

    PYTHONPATH=tests python benchmarks/diagnosis/reported.py tuning|held-out|correct Q4_0.gguf N

The bugs are in tests/support/engine/reported_bugs.py. Change no rule for what `held-out` shows.
"""

import argparse
import time
from collections import Counter

from support.engine import reported_bugs
from support.engine.numpy_engine import Engine, q8_0
from support.texts import paragraphs

import qdiff
from qdiff.runs import Run

CALLS = [24, 16] + [1] * 24
PARTS = {"tuning": 100, "correct": 140, "held-out": 180}  # Where each one's prompts start.


def rms(difference):
    return difference.var(1).mean() ** 0.5


def judged(judge, tokens, logits):
    start = time.process_time()
    found = judge.diagnose(Run(tokens, logits, batch_sizes=CALLS, followed=True))
    return found, f"{found.verdict} {found.causes} in {time.process_time() - start:.0f} s"


def bugs(engine, judge, tokens, chosen):
    right = engine.logits(tokens, CALLS)
    noise = rms(engine.logits(tokens, CALLS, operand=q8_0) - right)
    for bug in chosen:
        size = rms(engine.logits(tokens, CALLS, bug.change) - right) / noise
        found, words = judged(judge, tokens, engine.logits(tokens, CALLS, bug.change, operand=q8_0))
        outcome = found.verdict
        if found.verdict == "bug" and found.causes:
            outcome = "named" if found.causes == (bug.cause,) else "WRONG NAME"
        print(f"{outcome}: {bug.cause}, {bug.words}, {size:.2g} x noise: {words}", flush=True)
        yield "catalogue" if bug.cause else "other", "larger" if size > 1 else "smaller", outcome


def correct(engine, judge, tokens):
    for name, (cause, kernels) in reported_bugs.CORRECT.items():
        found, words = judged(judge, tokens, engine.logits(tokens, CALLS, **kernels))
        print(f"{name}: {words}. {found.summary}", flush=True)
        yield found.verdict, "right cause" if cause in found.causes else "another"


def main(part, path, prompts):
    engine, judge, counts = Engine(path), qdiff.Judge(path, threads=1), Counter()
    tokenizer = qdiff.load(path, threads=1).tokenizer
    chosen = reported_bugs.HELD_OUT if part == "held-out" else reported_bugs.FOR_TUNING
    for index in range(prompts):
        text = " ".join(paragraphs()[PARTS[part] + 3 * index :][:3])
        arguments = engine, judge, tokenizer.encode(text)[: sum(CALLS)]
        counts.update(correct(*arguments) if part == "correct" else bugs(*arguments, chosen))
    for outcome, count in sorted(counts.items()):
        print(*outcome, count, sep=" | ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("path")
    parser.add_argument("prompts", type=int)
    main(**vars(parser.parse_args()))
