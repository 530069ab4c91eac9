"""Mixed load and malformed requests on every route, under a cap on memory. For Linux.

    python benchmarks/server/soak.py MODEL [SETUP] [--seconds 1800] [--cap-mb 2048]

It fails on any 500, on a /health that does not answer, on pages that are held at the end, or if
resident memory grows after the first third. The cap is on the process's data, not on a mapped file.
With `--period`, all clients send two requests together every so many seconds, and else never rest.
The chat template is one with tools and reasoning, whatever the model's own.
"""

import itertools
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from servers import FOLDER, arguments, loads, qdiff_server, serving

MOST_GROWTH = 1.03  # Of the medians of two thirds. The allocator's own drift stays under it.
HEALTH_SECONDS = 5


def client(server, args, number, end):
    statuses = Counter()
    for count in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count()):
        rng = random.Random(name := f"{args.seed} {number} {count}")
        request = loads.sound(rng, loads.ROUTES, args.tokens, tools=True)
        outcome = loads.perform(server, loads.spoilt(rng, request) if count % 2 else request)
        failed = "the server failed" in str(outcome.values("error"))  # In a stream.
        statuses[status := 500 if failed else outcome.status] += 1
        if status >= 500:
            print(f"{status} for the request {name!r}: {outcome.chunks[-1]}", flush=True)
        if args.period and count % 2:
            time.sleep(-time.monotonic() % args.period)
    return statuses


def main():
    sizes = {"seconds": 1800, "clients": 16, "tokens": 24, "cap_mb": 2048, "cache_tokens": 4096}
    args = arguments(__doc__, **sizes, seed=0, period=0.0)
    flags = ["-c", 2048, "--cache-tokens", args.cache_tokens, "--pooling", "mean"]
    (template := FOLDER / "template").write_text(loads.TEMPLATE)
    flags += ["--chat-template-file", template]
    cap, waits, memory = ["prlimit", f"--data={args.cap_mb << 20}"], [], []
    with qdiff_server(args, *flags, prefix=cap) as server, ThreadPoolExecutor(args.clients) as pool:
        end, watcher = (
            time.monotonic() + args.seconds,
            serving.Client(server.port, None, HEALTH_SECONDS),
        )
        clients = [pool.submit(client, server, args, n, end) for n in range(args.clients)]
        while (start := time.monotonic()) < end:
            assert watcher.send("/health").status == 200
            waits.append(time.monotonic() - start)
            memory.append(watcher.metric("process_resident_memory_bytes") / 1e6)
            time.sleep(0.5)
        statuses = sum((each.result() for each in clients), Counter())
        serving.wait_until(lambda: not server.metric(("qdiff_pages_held", "qdiff_queue")))

    thirds = [np.median(part) for part in np.array_split(memory, 3)]
    print(f"{statuses.total():,} requests in {args.seconds} s, by status: {dict(statuses)}")
    print(f"/health answered {len(waits):,} times, the slowest in {max(waits) * 1000:.0f} ms")
    print("resident MB in each third:", *(f"{x:.1f}" for x in thirds), f"(most: {max(memory):.1f})")
    sys.exit(500 in statuses or bool(thirds[2] > thirds[1] * MOST_GROWTH))


if __name__ == "__main__":
    main()
