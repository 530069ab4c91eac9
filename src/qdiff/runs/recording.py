"""Makes runs with qdiff's own engine, and repeats those of others."""

import platform
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from qdiff.arrays import Floats, Integers
from qdiff.engine.choosing import Chooser
from qdiff.engine.generation import Step
from qdiff.engine.model import GREEDY, MAX_TOKENS, Model
from qdiff.engine.session import checked_ids
from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.numerics.digest import run_digest, step_hash
from qdiff.numerics.sampling import Sampling
from qdiff.runs.rows import RowStore, gathered
from qdiff.runs.run import Run
from qdiff.runs.sizes import vocabulary_and_context
from qdiff.text.prompt import Prompt, build_prompt
from qdiff.text.tokenizer import Tokenizer
from qdiff.version import __version__

PromptLike = str | Prompt | Iterable[int] | Run


def as_prompt(
    source: PromptLike, file: ModelFile, tokenizer: Tokenizer, context: int | None = None
) -> Prompt:
    """Text goes through the chat template, ids stay as they are, and a run gives its own."""
    vocabulary, trained_context = vocabulary_and_context(file)
    limits = vocabulary, context or trained_context
    if isinstance(source, str):
        source = build_prompt(file, tokenizer, text=source)
    if isinstance(source, Prompt):
        checked_ids(source.ids, *limits)
        return source
    return Prompt(
        "", tuple(checked_ids(source.prompt if isinstance(source, Run) else source, *limits))
    )


def record(
    model: Model,
    prompt: PromptLike,
    max_tokens: int = MAX_TOKENS,
    *,
    sampling: Sampling = GREEDY,
    ignore_eos: bool = False,
    logits: bool = True,
    hash_model: bool = True,
    on_step: Callable[[Step], None] | None = None,
) -> Run:
    """Generate from a text or from ids, and keep the run. Given a `Run`, follow its tokens.

    Without `logits` the run is a receipt, and only one row is ever in memory.
    """
    given = as_prompt(prompt, model.file, model.tokenizer, model.context)
    if isinstance(prompt, Run):
        steps = _follow(model, prompt, sampling)
    elif max_tokens < 1:
        raise QdiffError(f"cannot record {max_tokens} tokens. Ask for 1 or more.")
    else:
        steps = model.stream(given.ids, max_tokens, sampling=sampling, ignore_eos=ignore_eos)

    generated, texts, hashes, rows = [], [], [], RowStore()
    for step in steps:
        if on_step:
            on_step(step)
        generated.append(step.token)
        texts.append(step.text)
        hashes.append(step_hash(step.logits))
        if logits:
            rows.append(step.logits)

    spelled = given.text and model.tokenizer.encode(given.text) == list(given.ids)
    return Run(
        np.array([*given.ids, *generated[:-1]]),
        rows.finish(np.float32, len(generated), -1) if logits else None,
        prompt_length=len(given.ids),
        batch_sizes=prompt.batch_sizes if isinstance(prompt, Run) else None,
        next_token=generated[-1],
        prompt_text=given.text if spelled else None,
        text="".join(texts),
        sampling=sampling,
        followed=isinstance(prompt, Run),
        step_hashes=tuple(hashes),
        digest=run_digest(given.ids, generated, hashes),
        **provenance(model, hash_model),
    )


def provenance(model: Model, hash_model: bool = True) -> dict[str, Any]:
    """The fields of a `Run` that say what made it."""
    setup = str(model.setup)
    if version := model.setup.numerics.version:  # Plain `exact` will come to mean a later one.
        setup = setup.replace(model.setup.numerics.name, f"exact:{version}")
    return {
        "engine": f"qdiff {__version__}",
        "model_sha256": model.file.sha256() if hash_model else None,
        "setup": setup,
        "machine": f"{model.runner.backend.description}; {platform.system()} {platform.machine()}",
    }


def _follow(model: Model, run: Run, sampling: Sampling) -> Iterator[Step]:
    """The steps of `run`. Where it does not say what came last, the model chooses."""
    positions, given = step_positions(run), run.generated
    stream = model.tokenizer.stream()
    choose = Chooser(sampling, model.tokenizer, model.vocabulary_size, len(run.prompt))
    for index, row in enumerate(replay_stream(model, run, positions)):
        token = given[index] if index < len(given) else choose(row, run.tokens.tolist())
        last = index == len(positions) - 1
        text = "" if last and token in model.tokenizer.stop_ids else stream.push(token)
        yield Step(token, text + stream.finish() if last else text, row)


def step_positions(run: Run) -> Integers:
    """The positions whose logits choose a token: the prompt's last, and all after it."""
    return np.arange(len(run.prompt) - 1, len(run.tokens))


def replay(model: Model, run: Run, positions: Integers | None = None) -> Floats:
    """The model's logits on the run's tokens, fed in the run's calls: a row for each of the run's.

    For a run with no rows, there is one for each step. `positions`, which must rise, picks others.
    """
    positions = _wanted(run, positions)
    rows = replay_stream(model, run, positions)
    return gathered(rows, np.float32, len(positions), model.vocabulary_size)


def replay_stream(model: Model, run: Run, positions: Integers | None = None) -> Iterator[Floats]:
    """As `replay`, a row at a time."""
    positions = _wanted(run, positions)
    tokens = checked_ids(run.tokens, model.vocabulary_size, model.context)
    # The size of a call changes nothing under `exact`, and next to nothing in float64.
    calls = run.calls if model.setup.numerics.arithmetic == "float32" else [len(tokens)]
    session, wanted, start = model.session(len(tokens)), set(positions.tolist()), 0
    for count in calls:
        if not len(positions) or start > positions[-1]:
            return
        end = start + count
        position = min(int(positions[np.searchsorted(positions, start)]), end)
        for block in session.feed_stream(tokens[start:end], last=end - position):
            for row in block:
                if position in wanted:
                    yield row
                position += 1
        start = end


def _wanted(run: Run, positions: Integers | None) -> Integers:
    if positions is not None:
        return np.asarray(positions)
    return run.row_positions if len(run.row_positions) else step_positions(run)
