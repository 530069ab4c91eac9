"""The peak resident memory of a run that fills its cache, beside the file's size and the cache's.

    python benchmarks/memory.py MODEL SETUP CONTEXT [TOKENS]

With TOKENS, only that many are fed, and the rest of the cache is added by calculation.
"""

import resource
import sys

import qdiff
from qdiff.graph import PAGE


def main():
    path, setup, context = sys.argv[1], sys.argv[2], int(sys.argv[3])
    tokens = int(sys.argv[4]) if len(sys.argv) > 4 else context
    model = qdiff.load(path, setup, context=context)
    model.generate(
        [7919 * i % model.vocabulary_size for i in range(tokens - 4)], 4, ignore_eos=True
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024

    per_token = sum(model.runner.graph().page_bytes.values()) / PAGE
    peak, cache = peak + (context - tokens) * per_token, context * per_token
    sizes = {"peak": peak, "file": model.file.size, "cache": cache}
    sizes["the rest"] = peak - model.file.size - cache
    print(path, setup, ", ".join(f"{name} {size / 1e6:,.0f} MB" for name, size in sizes.items()))


if __name__ == "__main__":
    main()
