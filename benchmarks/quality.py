"""The figures of `qdiff quality` in docs/accuracy.md and docs/speed.md, on SmolLM2-135M-Instruct.

python benchmarks/quality.py table              the demo's files under three setups
python benchmarks/quality.py scaling            time and memory on ten times the text
python benchmarks/quality.py llama --bin DIR    figures and speed beside llama-perplexity
python benchmarks/quality.py files --bin DIR    the demo's files beside llama-quantize's
"""

import argparse
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from qdiff.making.demo import REPO, demo_file

QUANTIZATIONS = ("Q8_0", "Q4_K_M", "Q4_0")
QDIFF = [sys.executable, "-c", "import sys, qdiff.cli; sys.exit(qdiff.cli.main())"]
TEXTS = Path(__file__).parents[1] / "tests" / "support" / "texts.py"
PROMPTS = [
    form.format(topic)
    for form in ("What is {}?", "Explain {} to a child.", "Write a short poem about {}.")
    for topic in ("Rust", "gravity", "the moon", "music", "inflation", "rain", "chess", "bread")
]


@dataclass(frozen=True)
class Finished:
    output: str
    wall: float
    cpu: float
    peak_mb: float

    def __str__(self):
        return f"{self.wall:.1f} s, {self.cpu:.1f} CPU s, peak {self.peak_mb:.0f} MB"

    def number(self, label):
        return float(re.search(rf"{label} *[:=] +([-\d.]+)", self.output)[1])


def run(*command, stderr=None):
    start = time.perf_counter()
    words = list(map(str, command))
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=stderr) as process:
        output = process.stdout.read().decode(errors="replace")
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(output[-2000:])
    peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return Finished(output, time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak)


def quality(args, *more, chunks=None):
    shared = "--reference", REPO, "-f", args.text, "-t", args.threads, "--restart"
    return run(*QDIFF, "quality", *more, *shared, "--chunks", chunks or args.chunks)


def perplexity(args, model, *more):
    shared = "-f", args.text, "--no-escape", "-t", args.threads, "-c", 512, "--chunks", args.chunks
    return run(args.bin / "llama-perplexity", "-m", model, *shared, *more, stderr=subprocess.STDOUT)


def table(args, scratch):
    (scratch / "prompts").write_text("\n".join(PROMPTS))
    models = [word for name in QUANTIZATIONS for word in ("-m", f"demo:{name}")]
    setups = "candle-cpu", "candle-metal", "exact"
    print(quality(args, *setups, *models, "--prompts", scratch / "prompts").output)


def scaling(args, scratch):
    short = max(args.chunks // 10, 1)
    runs = [quality(args, "-m", "demo:Q8_0", chunks=chunks) for chunks in (short, 10 * short)]
    print(f"{short} chunks: {runs[0]}\n{10 * short} chunks: {runs[1]}")
    print(f"ratios: {runs[1].wall / runs[0].wall:.2f} wall, {runs[1].cpu / runs[0].cpu:.2f} CPU")


def llama(args, scratch):
    """Both sides start from the same BF16 weights."""
    base = "--kl-divergence-base", scratch / "logits", "--flash-attn", args.flash_attn
    first = perplexity(args, demo_file("BF16"), *base)
    print(
        f"llama.cpp, first pass: {first}, {(scratch / 'logits').stat().st_size / 1e6:.0f} MB file"
    )
    for name in args.files:
        second = perplexity(args, demo_file(name), *base, "--kl-divergence")
        theirs = second.number(r"Mean PPL\(Q\)"), second.number("Mean +KLD")
        print(f"{name} llama.cpp, second pass: {second}; perplexity, KL {theirs}")
        for setup in "exact", "llamacpp-cpu":
            ours = quality(args, setup, "-m", demo_file(name), "--json")
            (row,) = json.loads(ours.output)["rows"]
            print(
                f"{name} {setup}: {ours}; "
                f"speed {(first.wall + second.wall) / ours.wall:.2f} by wall, "
                f"{(first.cpu + second.cpu) / ours.cpu:.2f} by CPU; "
                f"perplexity {row['perplexity']:.4f} ({row['perplexity'] / theirs[0] - 1:+.2%}), "
                f"KL {row['mean_kl']:.6f} ({row['mean_kl'] / theirs[1] - 1:+.1%})"
            )


def files(args, scratch):
    for name in args.files:
        made = scratch / "theirs.gguf"
        command = args.bin / "llama-quantize", demo_file("BF16"), made, name, args.threads
        run(*command, stderr=subprocess.STDOUT)
        ours, theirs = (perplexity(args, path).number("PPL") for path in (demo_file(name), made))
        print(f"{name}: perplexity {ours}, llama-quantize's {theirs} ({ours / theirs - 1:+.2%})")


def main():
    parts = {part.__name__: part for part in (table, scaling, llama, files)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--bin", type=Path, default=Path(), help="llama.cpp's programs")
    parser.add_argument("--text", type=Path, help="default: the Python Language Reference")
    parser.add_argument("--chunks", type=int, default=20)
    parser.add_argument("--files", nargs="+", default=QUANTIZATIONS, choices=QUANTIZATIONS)
    parser.add_argument("--flash-attn", default="auto", choices=("on", "off", "auto"))
    parser.add_argument("-t", "--threads", type=int, default=2)
    args = parser.parse_args()
    args.bin = args.bin.resolve()
    for name in ("BF16", *QUANTIZATIONS):
        demo_file(name)
    with tempfile.TemporaryDirectory() as folder:
        if not args.text:
            args.text = Path(folder, "text")
            text = "\n\n".join(runpy.run_path(str(TEXTS))["paragraphs"]())
            args.text.write_text(text, encoding="utf-8")
        parts[args.part](args, Path(folder))


if __name__ == "__main__":
    main()
