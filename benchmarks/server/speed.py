"""Tokens a second and the time to the first token, through HTTP, beside llama-server.

    python benchmarks/server/speed.py MODEL [SETUP] [--clients 1 8 32] [--llama COMMAND]...

Each client streams `--rounds` completions in a row, with llama-server's default sampling. No two
prompts are alike. qdiff always computes digests. Each `--llama` is timed with a slot for each
client, and a ratio is to the best of them in its column. Time only a native build.
Before that, each client sends two requests of `--warm-tokens`.
All the servers start together, so there must be memory for them.
Neither speculates: random weights repeat themselves, which would flatter it.
"""

import asyncio
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
from servers import arguments, llama_server, loads, qdiff_server, texts

FIELDS = {"temperature": 0.8, "top_p": 0.95, "min_p": 0.05, "ignore_eos": True, "stream": True}
FIELDS |= {"stream_options": {"include_usage": True}}
LEAST_REQUESTS = 5


async def stream(port, body):
    """The seconds to the first token, and the tokens. Little is parsed: the cores are shared."""
    data = json.dumps(body)
    head = f"POST {loads.COMPLETIONS} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(data)}"
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 26)
    writer.write(f"{head}\r\nContent-Type: application/json\r\n\r\n{data}".encode())
    assert b" 200 " in await reader.readline(), await reader.read(2000)
    await reader.readuntil(b"data: ")
    first, events = time.perf_counter() - start, await reader.readuntil(b"\r\n0\r\n\r\n")
    writer.close()
    last = events.rpartition(b"data: {")[2].partition(b"\n")[0]
    assert b'"usage"' in last, last
    return first, json.loads(b"{" + last)["usage"]["completion_tokens"]


async def measure(server, args, ids, clients):
    count = max(clients * args.rounds, LEAST_REQUESTS)
    starts = random.Random(clients).sample(range(len(ids) - args.prompt), count + 2 * clients)

    async def client(lengths):
        results = []
        for tokens in lengths:
            # qdiff serves every count of clients, and must not know a prompt from the last.
            prompt = [ids[0] + clients, *ids[(start := starts.pop()) : start + args.prompt - 1]]
            own = {"prompt": prompt, "seed": start, "max_tokens": tokens, "top_k": args.top_k}
            results.append(await stream(server.port, FIELDS | own))
        return results

    async def perform(lengths):
        shared = iter(lengths)
        results = await asyncio.gather(*(client(shared) for _ in range(clients)))
        return [one for each in results for one in each]

    await perform([args.warm_tokens] * 2 * clients)
    start = time.perf_counter()
    firsts, counts = zip(*await perform([args.tokens] * count), strict=True)
    assert set(counts) == {args.tokens}
    return sum(counts) / (time.perf_counter() - start), *np.percentile(firsts, [50, 99]) * 1000


def show(clients, name, figures):
    print(f"{clients:7}", *(f"{x:10.2f}" for x in figures), "", name, flush=True)
    return figures


def main():
    sizes = {"clients": [1, 8, 32], "rounds": 4, "prompt": 128, "tokens": 128, "top_k": 40}
    args = arguments(__doc__, peer=True, **sizes, warm_tokens=4)
    context = -(-(args.prompt + args.tokens + 1) // 256) * 256
    starting = {"qdiff": qdiff_server(args, "-c", context, "--no-speculation")} | {
        (command, clients): llama_server(args, command, clients, context)
        for clients in args.clients
        for command in args.llama
    }
    with ExitStack() as stack:
        with ThreadPoolExecutor(len(starting)) as pool:
            started = {key: pool.submit(stack.enter_context, one) for key, one in starting.items()}
        servers = {"qdiff": started.pop("qdiff").result()}
        for key, peer in started.items():
            if peer.exception():
                print(f"Left out, since {peer.exception()}", flush=True)
            else:
                servers[key] = peer.result()
        text = texts.prose().encode("ascii", "replace").decode()
        ids = servers["qdiff"].post("/tokenize", content=text)["tokens"]

        def timed(name, server, clients):
            return show(clients, name, asyncio.run(measure(server, args, ids, clients)))

        print("clients   tokens/s  first token, ms: median, p99", flush=True)
        for clients in args.clients:
            ours = timed("qdiff", servers["qdiff"], clients)
            names = [name for name in args.llama if (name, clients) in servers]
            if theirs := [timed(name, servers[name, clients], clients) for name in names]:
                best = np.max(theirs, 0)[0], *np.min(theirs, 0)[1:]
                show(clients, "ratio", np.divide(ours, best))


if __name__ == "__main__":
    main()
