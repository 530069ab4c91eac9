"""Put each bug into patched transformers, and count how often `diagnose` names it.

    PYTHONPATH=tests python benchmarks/diagnosis/bugs.py logits SMOLLM2_Q4_0.gguf
    PYTHONPATH=tests python benchmarks/diagnosis/bugs.py taps SMOLLM2_Q4_0.gguf
    PYTHONPATH=tests python benchmarks/diagnosis/bugs.py seeded

`seeded` has the bugs that SmolLM2 cannot show, and those that need an engine to write text.
"""

import argparse
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from support.buggy_engine import Bug, BuggyEngine
from support.texts import paragraphs

import qdiff
from qdiff.diagnosis.catalogue.faults import FAULTS
from qdiff.making.seeded import SHAPES, write_seeded
from qdiff.runs import Run
from qdiff.sources import open_model
from qdiff.text.tokenizer import Tokenizer

PROMPTS, TOKENS = 20, 64
COLUMNS = "in float", "under 8-bit noise", "left out, in float"


@dataclass(frozen=True)
class Case:
    cause: str
    words: str
    bug: Bug


ON_THE_MODEL = [
    Case("rope-pairing", "halves for neighbours", Bug(wrong_pairs=True)),
    Case("rope-base", "halved", Bug(base=0.5)),
    Case("rope-base", "ten times too small", Bug(base=0.1)),
    Case("rope-base", "ten times too large", Bug(base=10)),
    Case("rope-scaling", "positions halved", Bug(stretch=2)),
    Case("norm-epsilon", "ten times too large", Bug(epsilon=10)),
    Case("norm-epsilon", "ten times too small", Bug(epsilon=0.1)),
    Case("softmax-precision", "in BF16", Bug(softmax="bfloat16")),
    Case("softmax-precision", "in f16", Bug(softmax="float16")),
    Case("overflow", "norm squares in f16", Bug(half_squares=True)),
    Case("block-decoding", "nibbles as neighbours", Bug(nibbles="interleaved")),
    Case("attention-mask", "one token ahead", Bug(sees_ahead=1)),
    Case("attention-mask", "a window of 48", Bug(window=48)),
    Case("head-mapping", "tiled", Bug(tiled_heads=True)),
]


class Tally:
    def __init__(self):
        self.counts = defaultdict(Counter)

    def judge(self, judge, cause, words, run, eight_bit, **arguments):
        trials = [(COLUMNS[eight_bit], set(FAULTS), (cause,))]
        trials += [] if eight_bit else [(COLUMNS[2], FAULTS.keys() - {cause}, ())]
        for column, judge.catalogue, causes in trials:
            found = judge.diagnose(run, **arguments)
            is_right = (found.verdict, found.causes) == ("bug", causes)
            self.counts[cause, words][column] += is_right
            if not is_right:
                print("miss:", cause, words, column, found.verdict, *found.causes, flush=True)

    def show(self, prompts):
        print(f"| cause | bug | {' | '.join(COLUMNS)} |\n|---|---|---|---|---|")
        for (cause, words), counts in self.counts.items():
            print(f"| `{cause}` | {words} | {' | '.join(str(counts[c]) for c in COLUMNS)} |")
        totals = (sum(counts[column] for counts in self.counts.values()) for column in COLUMNS)
        print(f"| of {prompts * len(self.counts)} | | {' | '.join(map(str, totals))} |", flush=True)


def prompts(path):
    """The thresholds were chosen on paragraphs 100 to 160."""
    later = [text for first in (200, 201, 202) for text in paragraphs()[first::3]]
    encoded = map(Tokenizer(open_model(path)).encode, [*later, *paragraphs()[161:200]])
    found = [ids[:TOKENS] for ids in encoded if len(ids) >= TOKENS][:PROMPTS]
    assert len(found) == PROMPTS
    return found


def kept(path, compute, *arguments):
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, compute(*arguments))
    return np.load(path)


def from_logits(path, scratch):
    engine, judge, tally = BuggyEngine(path), qdiff.Judge(path, threads=1), Tally()
    batch = prompts(path)
    for index, tokens in enumerate(batch):
        for case in ON_THE_MODEL:
            for eight_bit in (False, True):
                name = f"{index} {case.cause} {case.words} {eight_bit}.npy"
                # The head's inputs are far smaller than the logits.
                (hidden,) = kept(scratch / name, engine.hidden, [tokens], case.bug, eight_bit)
                run = Run(tokens, engine.head(hidden, eight_bit))
                tally.judge(judge, case.cause, case.words, run, eight_bit)
        print(f"{index + 1} prompts done", flush=True)
    tally.show(len(batch))


def from_taps(path, scratch):
    """Each bug in one layer, in float and under 8-bit noise. The prompts and layers rotate."""
    engine, judge, batch = BuggyEngine(path), qdiff.Judge(path, threads=1), prompts(path)
    layers = np.random.default_rng(0).permutation(len(engine.model.model.layers)).tolist()
    trials = [(case, eight_bit) for case in ON_THE_MODEL for eight_bit in (False, True)]
    for index, (case, eight_bit) in enumerate(trials):
        tokens, layer = batch[index % len(batch)], layers[index % len(layers)]
        taps = engine.taps(tokens, replace(case.bug, layer=layer), eight_bit)
        del taps["logits"]
        found = judge.diagnose(Run(tokens, taps=taps))
        right = engine.taps(tokens, eight_bit=eight_bit)
        tap = next((name for name in taps if not np.array_equal(taps[name], right[name])), None)
        change = tap and np.mean((taps[tap] - right[tap]).var(1) / right[tap].var(1)) ** 0.5
        print(case.cause, case.words, f"8-bit={eight_bit}: {tap} changed by {change or 0:.1e}")
        print("   ", found.verdict, found.layer, found.op, *found.causes, flush=True)


def written(engine, prompt, eight_bit, random, temperature=0.0, penalty=1.0):
    """A run that fills up to `TOKENS` with llama.cpp's sampler."""
    tokens = list(prompt)
    while len(tokens) < TOKENS:
        row = engine.logits(tokens, eight_bit=eight_bit)[-1]
        row[tokens] = np.minimum(row[tokens] / penalty, row[tokens] * penalty)
        top = np.argsort(-row)[:40]
        tokens.append(int(top[np.argmax(row[top] + temperature * random.gumbel(size=40))]))
    logits = engine.logits(tokens, eight_bit=eight_bit)[len(prompt) - 1 :]
    return Run(tokens, logits, prompt_length=len(prompt))


def on_seeded_models(_, scratch):
    path = write_seeded(scratch / "llama3.gguf", SHAPES["llama3"], "Q8_0")
    gemma = write_seeded(scratch / "gemma3.gguf", SHAPES["gemma3"], "Q8_0")
    # This one bug is put into qdiff's own engine, by a file that has no window.
    unwindowed = write_seeded(scratch / "wide.gguf", replace(SHAPES["gemma3"], window=999), "Q8_0")
    engine, tally, random = BuggyEngine(path), Tally(), np.random.default_rng(0)
    judge, gemma_judge = qdiff.Judge(path, threads=1), qdiff.Judge(gemma, threads=1)
    tokenizer = Tokenizer(judge.file)
    for tokens in prompts(path):
        message = tokenizer.decode(tokens[:24])
        prompt = qdiff.build_prompt(judge.file, tokenizer, text=message)
        mistakes = {
            "BOS twice": [tokenizer.bos, *prompt.ids],
            "special tokens as text": tokenizer.encode(prompt.text, special=False),
            "another pre-tokenizer": [
                token
                for word in prompt.text.replace(" ", "\0 \0").split("\0")
                for token in tokenizer.encode(word)
            ],
        }
        for eight_bit in (False, True):
            run = Run(tokens, engine.logits(tokens, Bug(ignores_divisors=True), eight_bit))
            tally.judge(judge, "rope-scaling", "`rope_freqs.weight` ignored", run, eight_bit)
            wide = qdiff.load(unwindowed, "candle-cpu" if eight_bit else "f32", threads=1)
            run = Run(tokens, wide.logits(tokens))
            tally.judge(gemma_judge, "attention-mask", "the window ignored", run, eight_bit)
            for words, ids in mistakes.items():
                run = Run(ids, engine.logits(ids, eight_bit=eight_bit)[-1:])
                tally.judge(judge, "tokenization", words, run, eight_bit, prompt=message)
            samplers = {"a temperature of 0.8": (0.8, 1.0), "a repeat penalty of 1.1": (0.0, 1.1)}
            for words, settings in samplers.items():
                run = written(engine, tokens[:32], eight_bit, random, *settings)
                tally.judge(judge, "sampling", words, run, eight_bit)
    tally.show(PROMPTS)


if __name__ == "__main__":
    parts = {"logits": from_logits, "taps": from_taps, "seeded": on_seeded_models}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("model", nargs="?", help="a Llama in Q4_0")
    parser.add_argument("--scratch", type=Path, help="keeps the engine's outputs between runs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parts[args.part](args.model, args.scratch or Path(folder))
