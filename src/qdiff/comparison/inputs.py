"""From what a user asked to compare to what must be run."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from qdiff.comparison.setups import SetupRunner
from qdiff.engine.model import GREEDY
from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.numerics.sampling import Sampling
from qdiff.numerics.setup import Setup
from qdiff.runs.distance import is_greedy
from qdiff.runs.reading import check_run, load_run
from qdiff.runs.recording import as_prompt
from qdiff.runs.run import Run
from qdiff.text.intended import IntendedPrompt
from qdiff.text.prompt import Prompt
from qdiff.text.tokenizer import Tokenizer

Given = str | os.PathLike[str] | Setup | Run

MAX_TOKENS = 20


def intended(
    prompt: str | Prompt | IntendedPrompt | Iterable[int] | Run | None,
    file: ModelFile,
    tokenizer: Tokenizer,
) -> IntendedPrompt | None:
    if prompt is None or isinstance(prompt, Run):
        return None
    if not isinstance(prompt, str | Prompt | IntendedPrompt):
        prompt = as_prompt(prompt, file, tokenizer, sys.maxsize)  # Its length is checked later.
    return IntendedPrompt.of(prompt, file, tokenizer)


def name_sides(
    sides: Sequence[Given], file: ModelFile, meant: IntendedPrompt | None
) -> dict[str, Setup | Run]:
    """Parse the setups and read the files. A name that comes again gets a number."""
    named: dict[str, Setup | Run] = {}
    seen: Counter[str] = Counter()
    for side in sides:
        resolved = _resolve(side, file, meant)
        name = resolved.name if isinstance(resolved, Run) else str(side)
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name} ({seen[name]})"] = resolved
    return named


def _resolve(side: Given, file: ModelFile, meant: IntendedPrompt | None) -> Setup | Run:
    if isinstance(side, Run):
        check_run(side, file)
        return side
    if isinstance(side, Setup):
        return side
    if isinstance(side, str):
        try:
            return Setup.parse(side)
        except QdiffError:
            if not _is_path(side):
                raise
    return load_run(side, file, prompt=meant)


def _is_path(text: str) -> bool:
    """Whether a word that is no setup was meant as a file, and not as a setup."""
    with suppress(OSError):
        return os.sep in text or Path(text).suffix[1:2].isalpha() or Path(text).is_file()
    return True


def plan_runs(
    file: ModelFile,
    tokenizer: Tokenizer,
    given: list[Run],
    prompt: Prompt | Run | None,
    max_tokens: int | None,
    sampling: Sampling,
    context: int | None,
) -> SetupRunner:
    """Settle the prompt, the length and the shared tokens, which a given run may bring."""
    anchor, follows = None, False
    if isinstance(prompt, Run):
        check_run(prompt, file)
        anchor, follows = prompt, True
    elif given:
        anchor = given[0]
    elif prompt is None:
        raise QdiffError("no prompt was given. Use -p TEXT, -f FILE, --tokens or a run file.")
    start = as_prompt(
        prompt or max((run.prompt for run in given), key=len), file, tokenizer, context
    )

    if anchor and not follows:
        anchor = with_prompt(anchor, start)
        # A setup that chose for itself would fork at once from tokens that were forced or drawn.
        drawn = not is_greedy(anchor) or (anchor.sampling or GREEDY).temperature > 0
        follows = anchor.followed or (drawn and (sampling == GREEDY or anchor.sampling != sampling))
    if max_tokens is None:
        max_tokens = len(anchor.tokens) - len(anchor.prompt) + 1 if anchor else MAX_TOKENS
    if anchor and anchor.prompt != list(start.ids):
        anchor, follows = None, False
    return SetupRunner(
        file,
        tokenizer,
        start,
        max_tokens,
        sampling,
        context=context,
        anchor=anchor,
        follows=follows,
    )


def with_prompt(run: Run, prompt: Prompt) -> Run:
    """A run that does not say where its prompt ends takes the comparison's, if it starts so."""
    count = len(prompt.ids)
    if run.prompt_length is None and tuple(run.tokens[:count]) == prompt.ids:
        return run if len(run.prompt) == count else replace(run, prompt_length=count)
    return run
