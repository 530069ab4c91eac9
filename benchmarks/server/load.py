"""How many answers change under load: on `qdiff serve`, or with --llama on llama-server.

    python benchmarks/server/load.py MODEL [SETUP] [--alone SETUP | --llama COMMAND]

Each request goes alone to one server, and among all the others to a second. They are
greedy and sampled, with shared prefixes, schemas, penalties and clients that leave, over four APIs.
`--alone` is the first server's setup, if it differs, and `--seconds` the time that it gets.
"""

import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import takewhile

from servers import HOUR, arguments, llama_server, loads, qdiff_server

CONTEXT = 768  # The longest request fits, even at a token for each character.


def compare(name, alone, loaded):
    pairs = [pair for pair in zip(alone, loaded, strict=False) if not pair[0].is_failure]
    changed = [loads.differences(*pair) for pair in pairs]
    counts = Counter(kind for kinds in changed for kind in kinds)
    left, scored = sum(not b.is_whole for _, b in pairs), sum(bool(a.logprobs) for a, _ in pairs)
    print(
        f"{name}: {len(pairs)} of {len(loaded)} answered alone, {scored} with log-probabilities. "
        f"Under load {left} were left early, and {sum(map(bool, changed))} changed: "
        + ", ".join(
            f"{counts[kind]} in {kind}" for kind in ("status", "text", "logprobs", "digests")
        ),
        flush=True,
    )
    return len(pairs) == len(loaded) and not counts


def perform_alone(starting, requests, seconds):
    """Those that are answered in that time."""
    end = time.monotonic() + seconds
    with starting as server:
        timely = takewhile(lambda _: time.monotonic() < end, requests)
        return [loads.perform(server, replace(one, leaves_after=None)) for one in timely]


def main():
    sizes = {"requests": 1000, "clients": 64, "tokens": 48, "cache_tokens": 2048, "seed": 0}
    args = arguments(__doc__, peer=True, **sizes, slots=16, alone="", seconds=HOUR)
    rng = random.Random(args.seed)
    requests = [loads.sound(rng, tokens=args.tokens) for _ in range(args.requests)]
    with ThreadPoolExecutor() as pool:
        for command in args.llama:
            quiet, crowded = (llama_server(args, command, args.slots, CONTEXT) for _ in range(2))
            alone = pool.submit(perform_alone, quiet, requests, args.seconds)
            with crowded as server:
                loaded = loads.perform_all(server, requests, args.clients)
            compare(command, alone.result(), loaded)
        if args.llama:
            return

        quiet = qdiff_server(args, "-c", CONTEXT, setup=args.alone)
        alone = pool.submit(perform_alone, quiet, requests, args.seconds)
        with qdiff_server(args, "-c", CONTEXT, "--cache-tokens", args.cache_tokens) as server:
            loaded = loads.perform_all(server, requests, args.clients)
            preemptions = server.metric("qdiff_preemptions_total")
            cached = server.metric('qdiff_tokens_total{kind="cached"}')
        holds = compare(args.setup, alone.result(), loaded)
    print(f"  {preemptions:.0f} preemptions, {cached:.0f} tokens from the prefix cache", flush=True)
    if not holds or not preemptions:
        sys.exit("answers changed or failed" if preemptions else "lower --cache-tokens")


if __name__ == "__main__":
    main()
