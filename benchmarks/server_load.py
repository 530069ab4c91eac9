"""How many answers change under load: on `qdiff serve`, and with --llama on llama-server.

    python benchmarks/server_load.py MODEL [SETUP] [--requests 1000] [--llama COMMAND]

Each request goes alone to one server, and then among all the others to a new one. They are
greedy and sampled, with shared prefixes, schemas, penalties and clients that leave, over four APIs.
"""

import random
import sys
from collections import Counter
from dataclasses import replace

from servers import arguments, llama_server, loads, qdiff_server

CONTEXT = 768  # The longest request fits, even at a token for each character.


def compare(name, alone, loaded):
    pairs = [pair for pair in zip(alone, loaded, strict=True) if not pair[0].is_failure]
    changed = [loads.differences(*pair) for pair in pairs]
    counts = Counter(kind for kinds in changed for kind in kinds)
    left, scored = sum(not b.is_whole for _, b in pairs), sum(bool(a.logprobs) for a, _ in pairs)
    print(
        f"{name}: {len(pairs)} of {len(alone)} answered alone, {scored} with log-probabilities. "
        f"Under load {left} were left early, and {sum(map(bool, changed))} changed: "
        + ", ".join(
            f"{counts[kind]} in {kind}" for kind in ("status", "text", "logprobs", "digests")
        ),
        flush=True,
    )
    return len(pairs) == len(alone) and not counts


def main():
    sizes = {"requests": 1000, "clients": 64, "tokens": 48, "cache_tokens": 2048, "seed": 0}
    args = arguments(__doc__, peer=True, **sizes, slots=16)
    rng = random.Random(args.seed)
    requests = [loads.sound(rng, tokens=args.tokens) for _ in range(args.requests)]
    whole = [replace(request, leaves_after=None) for request in requests]

    with qdiff_server(args, "-c", CONTEXT) as server:
        alone = loads.perform_all(server, whole, 1)
    with qdiff_server(args, "-c", CONTEXT, "--cache-tokens", args.cache_tokens) as server:
        holds = compare("qdiff", alone, loads.perform_all(server, requests, args.clients))
        preemptions = server.metric("qdiff_preemptions_total")
        cached = server.metric('qdiff_tokens_total{kind="cached"}')
    print(f"  {preemptions:.0f} preemptions, {cached:.0f} tokens from the prefix cache", flush=True)

    if args.llama:
        with llama_server(args, args.slots, CONTEXT) as server:
            alone = loads.perform_all(server, whole, 1)
        with llama_server(args, args.slots, CONTEXT) as server:
            compare("llama-server", alone, loads.perform_all(server, requests, args.clients))
    if not holds or not preemptions:
        sys.exit("answers changed or failed" if preemptions else "lower --cache-tokens")


if __name__ == "__main__":
    main()
