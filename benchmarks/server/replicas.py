"""Two replicas behind HAProxy, with the configuration of docs/server.md. One is killed under load.

    python benchmarks/server/replicas.py MODEL [SETUP] [--requests 200] [--isa scalar]

The one that is killed runs on the CPU, with `--isa` and one thread more.
Broken requests are sent again.
"""

import random
import sys
from dataclasses import replace

from servers import arguments, loads, qdiff_server, replicas


def main():
    args = arguments(__doc__, requests=200, clients=16, tokens=48, isa="scalar", seed=0)
    rng = random.Random(args.seed)
    requests = [loads.sound(rng, tokens=args.tokens) for _ in range(args.requests)]
    requests = [replace(request, leaves_after=None) for request in requests]
    unlike = {"setup": args.setup.partition("@")[0], "environment": {"QDIFF_ISA": args.isa}}
    with (
        qdiff_server(args, "--alias", "victim", "-t", args.threads + 1, **unlike) as victim,
        qdiff_server(args) as other,
        replicas.haproxy(victim, other) as front,
    ):
        front.timeout = other.timeout
        made = replicas.perform_past_a_death(front, victim, requests, args.clients)
        alone = loads.perform_all(other, requests, 1)

    pairs = [(a, b) for a, tries in zip(alone, made, strict=True) for b in tries if b.status == 200]
    changed = sum(bool(loads.differences(*pair)) for pair in pairs)
    by_victim = sum(b.is_whole and "victim" in b.values("model") for _, b in pairs)
    print(
        f"{len(made)} requests were answered, {by_victim} by the replica that was killed. "
        f"{sum(len(tries) > 1 for tries in made)} were sent again, "
        f"{sum(not b.is_whole for _, b in pairs)} after a broken stream. {changed} differ."
    )
    sys.exit(bool(changed))


if __name__ == "__main__":
    main()
