"""Count the names that `diagnose` gives to reported bugs, from logits under 8-bit noise.

    PYTHONPATH=tests python benchmarks/diagnosis/reported.py tuning|correct Q4_0.gguf [--prompts N]
    PYTHONPATH=tests python benchmarks/diagnosis/reported.py held-out Q4_0.gguf [--jobs N]

The bugs are in tests/support/engine/. Change no rule for what `held-out` shows. There each bug and
each correct rounding runs on one of four texts. Every run counts once:

- It is named if the verdict is `bug` and the causes are exactly the true ones. Some but not all of
  them are "partly named", which is neither a hit nor a wrong name. Candidates count for nothing.
- A wrong name is a `bug` with any cause that is not a true one, on a correct run too. For a bug
  outside the catalogue, every cause is wrong. Its rate is over all runs.
- A bug's size is the RMS change that it makes to float32 logits, each row less its mean. The noise
  is the change that Q8_0 activations make to the same text. A bug is larger if its size is over the
  noise at all, or is not finite.
- The rate of names is over all runs of the catalogue's bugs, the ones under the noise included.
- A diagnosis that raises is a miss.
"""

import argparse
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache, partial

import numpy as np
from support.engine import held_out_bugs, rarer_bugs, reported_bugs
from support.engine.numpy_engine import Engine, q8_0
from support.texts import paragraphs

import qdiff
from qdiff.runs import Run

CALLS = (24, 16) + (1,) * 24
FIRST_PARAGRAPH = {"tuning": 100, "correct": 140}
TUNING = (*reported_bugs.BUGS, *rarer_bugs.BUGS)
WRONG = "WRONG NAME"


def cases(part, prompts):
    """For each run: a text, its calls, and a bug's index or a correct rounding's name."""
    if part == "held-out":
        subjects = [*range(len(held_out_bugs.BUGS)), *reported_bugs.CORRECT]
        for index, (text, calls) in enumerate(held_out_bugs.SCRIPTS):
            for subject in subjects[index :: len(held_out_bugs.SCRIPTS)]:
                yield text, tuple(calls), subject
        return
    for index in range(prompts):
        text = " ".join(paragraphs()[FIRST_PARAGRAPH[part] + 3 * index :][:3])
        for subject in reported_bugs.CORRECT if part == "correct" else range(len(TUNING)):
            yield text, CALLS, subject


def rms(difference):
    return np.nan_to_num(difference.var(1).mean() ** 0.5, nan=np.inf)


def judged(judge, run, true):
    start = time.process_time()
    try:
        found = judge.diagnose(run)
    except Exception as error:
        return "raised", repr(error)
    outcome, causes = found.verdict, set(found.causes)
    if outcome == "bug" and causes:
        outcome = "named" if causes == true else "partly named" if causes < true else WRONG
    seconds = time.process_time() - start
    return outcome, f"{found.causes}, candidates {found.candidates}, in {seconds:.0f} s"


@lru_cache(1)
def prepared(path, text, calls):
    tokens = qdiff.load(path, threads=1).tokenizer.encode(text)[: sum(calls)]
    logits, judge = partial(Engine(path).logits, tokens, calls), qdiff.Judge(path, threads=1)
    run, right = partial(Run, tokens, batch_sizes=list(calls), followed=True), logits()
    return logits, judge, run, right, rms(logits(operand=q8_0) - right)


def counted(part, path, case):
    text, calls, subject = case
    logits, judge, run, right, noise = prepared(path, text, calls)
    if subject in reported_bugs.CORRECT:
        outcome, words = judged(judge, run(logits(**reported_bugs.CORRECT[subject][1])), set())
        print(f"{outcome}: correct, {subject}: {words}", flush=True)
        return "correct", "", outcome
    bug = (held_out_bugs.BUGS if part == "held-out" else TUNING)[subject]
    size, true = rms(logits(bug.change) - right) / noise, set((bug.cause or "").split())
    outcome, words = judged(judge, run(logits(bug.change, operand=q8_0)), true)
    print(f"{outcome}: {bug.cause}, {bug.words}, {size:.3g} x noise: {words}", flush=True)
    return "catalogue" if true else "other", "larger" if size > 1 else "smaller", outcome


def main(part, path, prompts, jobs):
    with ProcessPoolExecutor(jobs) as pool:
        counts = Counter(pool.map(partial(counted, part, path), cases(part, prompts)))
    for outcome, count in sorted(counts.items()):
        print(*outcome, count, sep=" | ")

    def total(*words):
        return sum(count for key, count in counts.items() if set(words) <= set(key))

    print(f"named: {total('catalogue', 'named')} of {total('catalogue')}")
    print(f"wrong names: {total(WRONG)} of {total()}")
    print(f"larger than the noise, and expected: {total('larger', 'expected')}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=[*FIRST_PARAGRAPH, "held-out"])
    parser.add_argument("path")
    parser.add_argument("--prompts", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=1)
    main(**vars(parser.parse_args()))
