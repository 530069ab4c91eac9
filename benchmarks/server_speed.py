"""Tokens a second and the time to the first token, through HTTP, beside llama-server.

    python benchmarks/server_speed.py MODEL [SETUP] [--clients 1 8 32] [--llama COMMAND]

Each client streams `--rounds` completions in a row, at a temperature of 0.8 and a top-p of 0.95.
No two prompts are alike. qdiff always computes digests. Time only a native build of llama-server.
Neither speculates: random weights repeat themselves, which would flatter it.
"""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from servers import arguments, llama_server, loads, qdiff_server, texts


def stream(server, body):
    """The seconds to the first token, and the tokens. Little is parsed: the cores are shared."""
    start = time.perf_counter()
    with server.opened(loads.COMPLETIONS, body) as response:
        data = response.read1()
        first = time.perf_counter() - start
        data += response.read()
    assert b'"usage"' in data, data[-500:]
    last = next(line for line in reversed(data.splitlines()) if b'"usage"' in line)
    return first, json.loads(last[6:])["usage"]["completion_tokens"]


def measure(server, args, clients):
    ids, rng = (
        server.post("/tokenize", content=texts.prose().encode("ascii", "replace").decode())[
            "tokens"
        ],
        random.Random(clients),
    )
    fields = {"temperature": 0.8, "top_p": 0.95, "top_k": args.top_k, "min_p": 0, "stream": True}
    fields |= {"ignore_eos": True, "stream_options": {"include_usage": True}}

    def bodies(count, tokens):
        starts = rng.sample(range(len(ids) - args.prompt), count)
        prompts = (ids[start : start + args.prompt] for start in starts)
        return [
            fields | {"prompt": p, "seed": i, "max_tokens": tokens} for i, p in enumerate(prompts)
        ]

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(lambda body: stream(server, body), bodies(clients, 8)))  # To warm it up.
        timed, start = bodies(clients * args.rounds, args.tokens), time.perf_counter()
        firsts, counts = zip(*pool.map(lambda body: stream(server, body), timed), strict=True)
    return sum(counts) / (time.perf_counter() - start), *np.percentile(firsts, [50, 99]) * 1000


def main():
    sizes = {"clients": [1, 8, 32], "rounds": 4, "prompt": 128, "tokens": 128, "top_k": 0}
    args = arguments(__doc__, peer=True, **sizes)
    context = -(-(args.prompt + args.tokens + 1) // 256) * 256
    print("clients  server          tokens/s  first token, ms: median      p99")
    for clients in args.clients:
        with qdiff_server(args, "-c", context, "--no-speculation") as server:
            rows = {"qdiff": measure(server, args, clients)}
        if args.llama:
            with llama_server(args, clients, context) as server:
                rows["llama-server"] = measure(server, args, clients)
            rows["ratio"] = np.divide(rows["qdiff"], rows["llama-server"])
        for name, (speed, median, p99) in rows.items():
            print(f"{clients:7}  {name:<14}{speed:10.2f}{median:25.2f}{p99:9.2f}", flush=True)


if __name__ == "__main__":
    main()
