"""How close `exact` is to `reference` on SmolLM2, and that it has one digest on every fast path.

python benchmarks/exactness.py [TOKENS]
"""

import sys
from pathlib import Path

import numpy as np
from blake3 import blake3

import qdiff
from qdiff.backends.cpu import instruction_sets
from qdiff.making.demo import demo_file

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.texts import prose


def log_softmax(logits):
    logits = logits.astype(np.float64)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def mean_divergences(path, ids, setups):
    sessions = [qdiff.load(path, setup).session(len(ids)) for setup in ("reference", *setups)]
    totals = np.zeros(len(setups))
    for first in range(0, len(ids), 256):
        truth, *others = (log_softmax(s.feed(ids[first : first + 256])) for s in sessions)
        totals += [(np.exp(truth) * (truth - other)).sum() for other in others]
    return totals / len(ids)


def digest(path, ids, isa, threads, chunk):
    """Of every row of logits: chunks of a prefill, then 32 steps of decoding."""
    session, hasher = qdiff.load(path, isa=isa, threads=threads).session(len(ids)), blake3()
    for part in np.split(
        ids, [*range(chunk, len(ids) - 32, chunk), *range(len(ids) - 32, len(ids))]
    ):
        for rows in session.feed_stream(part):
            hasher.update(rows.tobytes())
    return hasher.hexdigest(8)


def main():
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 2100
    for quantization in ("Q8_0", "Q4_K_M"):
        path = demo_file(quantization)
        ids = qdiff.load(path).tokenizer.encode(prose())[:count]
        ours, eight = mean_divergences(path, ids, ("exact", "llamacpp-cpu"))
        print(f"{quantization}: mean KL {ours:.2e}, 1/{eight / ours:,.0f} of {eight:.2e}")
        digests = set()
        for isa in instruction_sets()[1:]:
            for threads, chunk in (1, count), (2, 61), (3, 500), (7, 129):
                digests.add(found := digest(path, ids, isa, threads, chunk))
                print(f"  {isa}, {threads} threads, chunks of {chunk}: {found}")
        if len(digests) > 1:
            sys.exit("the digests differ")


if __name__ == "__main__":
    main()
