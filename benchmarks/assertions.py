"""How often qdiff.testing passes real llama.cpp, and fails it with a wrong rotation base.

python benchmarks/assertions.py MODEL --build path/to/build
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

import qdiff
from qdiff.capture import LlamaCpp
from qdiff.testing import assert_greedy_text, assert_logits_close
from qdiff.testing.assertions import USUAL

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.texts import paragraphs


def passes(assertion, *arguments, **named) -> bool:
    try:
        assertion(*arguments, **named)
    except AssertionError:
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--build")
    parser.add_argument("--honest", type=int, default=200, help="prompts with the right base")
    parser.add_argument("--wrong", type=int, default=20, help="prompts with a tenth of it")
    parser.add_argument("-n", type=int, default=8, help="tokens to generate")
    parser.add_argument("-t", type=int, default=1, help="threads")
    args = parser.parse_args()

    judge = qdiff.Judge(args.model, threads=args.t, allow=USUAL)
    encode = qdiff.load(judge.file, "reference").tokenizer.encode
    prompts = [encode(text)[: 4 + index % 9] for index, text in enumerate(paragraphs())]
    prompts = list(dict.fromkeys(map(tuple, prompts)))
    base = judge.file.number(f"{judge.file.text('general.architecture')}.rope.freq_base")
    for flags, count in ("", args.honest), (f"--rope-freq-base {base / 10:g}", args.wrong):
        passed: Counter[str] = Counter()
        with LlamaCpp(judge.file, f"-t {args.t} {flags}", build=args.build) as engine:
            for prompt in prompts[:count]:
                run = engine.run(prompt, args.n)
                passed["prompts"] += 1
                passed["logits pass"] += passes(
                    assert_logits_close, run.logits, run.tokens, judge, batch_sizes=run.batch_sizes
                )
                passed["texts pass"] += passes(assert_greedy_text, run.generated, prompt, judge)
        print(engine.description, dict(passed), flush=True)


if __name__ == "__main__":
    main()
