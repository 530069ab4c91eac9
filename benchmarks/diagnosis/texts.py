"""From text alone: real llama-server's samples, and its greedy texts under a wrong flag.

    PYTHONPATH=tests python benchmarks/diagnosis/texts.py record MODEL.gguf TEXTS.json [--seed N]
    PYTHONPATH=tests python benchmarks/diagnosis/texts.py judge MODEL.gguf TEXTS.json

The samples take turns at four common settings, and at lengths of 12 to 64 tokens. Each wrong flag
gets a twentieth as many texts.
"""

import argparse
import json
from collections import Counter
from itertools import cycle, islice, product
from pathlib import Path

from support import llama_cpp

import qdiff

TOPICS = "Rust", "a tide", "inflation", "a sonnet", "yeast", "a comet", "chess", "a glacier", "DNA"
FORMS = "What is {}?", "Tell me about {}.", "Explain {} to a child."
SAMPLERS = (
    {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05},  # llama.cpp's defaults.
    {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0, "repeat_penalty": 1.1},  # Ollama's.
    {"temperature": 1.0, "top_k": 0, "top_p": 1, "min_p": 0},  # OpenAI's.
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0},
)
WRONG_FLAGS = "--rope-freq-base 1000", "--rope-freq-scale 0.25"
LENGTHS = 12, 24, 24, 32, 64


def texts(model, flags, requests, first_seed):
    with llama_cpp.serving(model, *flags.split()) as url:
        for seed, (question, sampler) in enumerate(requests, first_seed):
            body = {"messages": [{"role": "user", "content": question}], **sampler}
            length = LENGTHS[seed % len(LENGTHS)]
            body = json.dumps(body | {"max_tokens": length, "seed": seed}).encode()
            reply = json.loads(llama_cpp.fetch(f"{url}/v1/chat/completions", body))
            yield question, reply["choices"][0]["message"]["content"]


def record(args):
    questions = [form.format(topic) for form, topic in product(FORMS, TOPICS)]
    sampled = list(islice(zip(cycle(questions), cycle(SAMPLERS)), args.samples))
    greedy = [(question, {"temperature": 0}) for question in questions[: args.samples // 20]]
    found = [
        (flags, *text)
        for flags, requests in (("", sampled), *((flags, greedy) for flags in WRONG_FLAGS))
        for text in texts(args.model, flags, requests, args.seed)
    ]
    args.texts.write_text(json.dumps(found))


def judge(args):
    judge, counts = qdiff.Judge(args.model, threads=1), Counter()
    for flags, question, text in json.loads(args.texts.read_text()):
        found = judge.diagnose_text(question, text)
        counts[flags or "sampled", found.verdict, *found.causes] += 1
        print(flags, found.verdict, *found.causes, repr(question), repr(text), flush=True)
    for outcome, count in counts.items():
        print(*outcome, count, sep=" | ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for command in (record, judge):
        own = commands.add_parser(command.__name__)
        own.set_defaults(command=command)
        own.add_argument("model")
        own.add_argument("texts", type=Path)
        if command is record:
            own.add_argument("--samples", type=int, default=200)
            own.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    args.command(args)
