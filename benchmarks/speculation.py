"""Time generation with and without speculation, on published weights. For docs/speed.md.

    python benchmarks/speculation.py MODEL [--draft MODEL] [--setup exact@cuda]

A time is that of a whole `generate`, with its prompt and its digest, on a model that has learned
nothing yet and has nothing cached. The two take turns, and a figure is the median. A first round is
not timed: in it a GPU compiles and plans each size of step.
"""

import argparse
import statistics
import time

import qdiff
from qdiff.engine.draft import Draft
from qdiff.engine.model import Model
from qdiff.engine.speculation import Speculator

CODE = """def read_scores(path):
    scores = {}
    with open(path) as lines:
        for line in lines:
            name, _, value = line.partition(",")
            if name and value.strip():
                scores[name] = float(value)
    return scores


def best_players(scores, count=3):
    ranked = sorted(scores.items(), key=lambda item: item[1], reverse=True)
    return [name for name, score in ranked[:count]]


def report(path):
    scores = read_scores(path)
    average = sum(scores.values()) / len(scores)
    print(f"{len(scores)} players, with an average of {average:.1f}")
    for place, name in enumerate(best_players(scores), 1):
        print(f"{place}. {name}: {scores[name]:.1f}")
"""
EDIT = f"```python\n{CODE}```\n\nRename best_players to winners, and print the whole file again."
GREEDY, SAMPLED = qdiff.Sampling(), qdiff.Sampling(0.8, top_p=0.95)
TASKS = {
    "edit a file": (EDIT, GREEDY),
    "edit a file, sampled": (EDIT, SAMPLED),
    "explain": ("Explain how a bicycle's gears work.", GREEDY),
    "write a story, sampled": ("Write a story about a lighthouse keeper.", SAMPLED),
}


def generate(loaded, speculates, ids, sampling, count):
    model = Model(loaded.runner)
    if speculates:
        draft = loaded.scheduler.speculator.draft
        draft = draft and Draft(draft.runner, model.runner, None)
        is_recurrent = model.scheduler.cache.is_recurrent
        model.scheduler.speculator = Speculator(is_recurrent, draft, model.setup.device)
    start = time.perf_counter()
    result = model.generate(ids, count, sampling=sampling, digest=True)
    return time.perf_counter() - start, result, model.scheduler.speculator


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--draft")
    parser.add_argument("--setup", default="exact")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    loaded = qdiff.load(args.model, args.setup, threads=args.threads, draft=args.draft)
    print("| task | prompt | tokens | right guesses | seconds | speculating | ratio |")
    for name, (text, sampling) in TASKS.items():
        ids = qdiff.build_prompt(loaded.file, loaded.tokenizer, text=text).ids
        seconds, results = {False: [], True: []}, []
        for turn in range(1 + args.rounds):
            for speculates, taken in seconds.items():
                took, result, speculator = generate(loaded, speculates, ids, sampling, args.tokens)
                taken += [took] if turn else []
                results.append(result)
        if any(other != result for other in results):
            raise SystemExit(f"{name}: the digests differ")
        plain, fast = map(statistics.median, seconds.values())
        ratio = statistics.median(a / b for a, b in zip(*seconds.values(), strict=True))
        print(
            f"| {name} | {len(ids)} | {len(result.generated)} "
            f"| {speculator.accepted} of {speculator.guessed} "
            f"| {plain:.2f} | {fast:.2f} | {ratio:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
