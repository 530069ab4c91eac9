"""What sampling and digests add to a greedy step of `generate_batch`. For docs/speed.md.

    python benchmarks/sampling.py MODEL [--setup exact@cuda] [--sequences 1 32]

The prompts' time is taken off. The two kinds of step take turns, and a figure is the median.
"""

import argparse
import statistics
import time

import qdiff

SAMPLED = {"sampling": qdiff.Sampling(0.8, top_p=0.95), "digest": True}


def step_seconds(model, prompts, steps, how):
    def seconds(generated):
        start = time.perf_counter()
        model.generate_batch(prompts, generated, ignore_eos=True, **how)
        return time.perf_counter() - start

    return (seconds(1 + steps) - seconds(1)) / steps


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--setup", default="exact")
    parser.add_argument("--sequences", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()

    model = qdiff.load(args.model, args.setup, speculate=False)
    print("| sequences | greedy step, ms | added, ms | share of the step |")
    for count in args.sequences:
        prompts = [model.tokenizer.encode(f"{index}. The") for index in range(count)]
        step_seconds(model, prompts, args.steps, SAMPLED)  # A GPU compiles and plans.
        pairs = [
            [step_seconds(model, prompts, args.steps, how) for how in ({}, SAMPLED)]
            for _ in range(args.rounds)
        ]
        greedy = statistics.median(plain for plain, _ in pairs)
        added = statistics.median(sampled - plain for plain, sampled in pairs)
        share = added / (greedy + added)
        print(f"| {count} | {greedy * 1e3:.3f} | {added * 1e3:.3f} | {share:.1%} |", flush=True)


if __name__ == "__main__":
    main()
