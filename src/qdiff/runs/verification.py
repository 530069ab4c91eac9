"""`qdiff verify`: computes an `exact` run again, in one pass, and compares every bit."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from qdiff.arrays import Integers
from qdiff.engine.choosing import Chooser
from qdiff.engine.model import GREEDY, Model, load
from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.numerics import exact
from qdiff.numerics.digest import run_digest, step_hash
from qdiff.numerics.presets import NUMERICS
from qdiff.numerics.sampling import DRAW, Sampling
from qdiff.numerics.setup import Setup
from qdiff.progress import Progress
from qdiff.runs.excerpts import misalignment
from qdiff.runs.reading import UnknownVersion, check_run, load_run, model_mismatch
from qdiff.runs.recording import replay, replay_stream, step_positions
from qdiff.runs.rows import row_of
from qdiff.runs.run import Run
from qdiff.runs.served.receipts import Served, read_served
from qdiff.sources import open_model
from qdiff.wording import listed

Failure = Literal["version", "model", "token", "logits", "digest", "text"]


@dataclass(frozen=True)
class Verification:
    summary: str
    failure: Failure | None = None
    position: int | None = None  # In the run's tokens, counted from 0: the first that differs.
    steps: int = 0  # The rows of logits that matched.
    digest: str | None = None  # As computed here, if all matched.
    machine: str | None = None  # The one that made the run.
    # Whether the model chooses every token after the prompt, under the recorded sampling or else
    # greedily. False for tokens that were given to it.
    chosen: bool = False
    finished: bool = False  # Whether the last token ends the text. False for a cut-off answer.

    @property
    def verified(self) -> bool:
        return self.failure is None


def verify(
    run: str | os.PathLike[str] | Run,
    model: str | os.PathLike[str] | ModelFile,
    *,
    device: str = "cpu",
    threads: int | None = None,
    allow_followed: bool = False,
    progress: Progress | None = None,
) -> Verification:
    """Check a receipt, a run with logits or a response of `qdiff serve`, made under `exact`.

    A receipt also claims that the model chose its tokens, unless `allow_followed`.
    """
    file = open_model(model)
    try:
        served = [] if isinstance(run, Run) else read_served(Path(run))
        runs = [each.receipt.run for each in served]
        runs = runs or [run if isinstance(run, Run) else load_run(run)]
        setup = _setup(runs[0], device)
    except UnknownVersion as error:
        return Verification(str(error), "version")
    if misfit := next(filter(None, (_misfit(each, file) for each in runs)), None):
        return misfit
    loaded = load(file, setup, threads=threads, context=max(len(each.tokens) for each in runs))
    results = [_recompute(each, loaded, allow_followed, progress) for each in runs]
    result = _of_response(served, results, loaded) if served else results[0]
    return replace(result, machine=runs[0].machine)


def _misfit(run: Run, file: ModelFile) -> Verification | None:
    if mismatch := model_mismatch(run, file):
        return Verification(mismatch, "model", machine=run.machine)
    if not run.step_hashes and run.logits is None:
        raise QdiffError(
            f"{run.name} has neither logits nor step hashes. Judge it with `qdiff diagnose`."
        )
    try:
        check_run(run, file)
    except QdiffError as error:
        return Verification(str(error), "token" if run.model_sha256 else "model")
    return None


def _of_response(served: list[Served], results: list[Verification], model: Model) -> Verification:
    """A response holds if each choice's receipt does, and it shows just what those come to."""
    for index, (choice, result) in enumerate(zip(served, results, strict=True)):
        if result.verified and (changed := choice.changed(model)):
            summary = f"The logits match, but the response's {changed} is not that of its receipt."
            result = Verification(summary, "text", steps=result.steps)
        if not result.verified:
            return replace(result, summary=f"Choice {index}: " * bool(served[1:]) + result.summary)
    if len(results) == 1:
        return results[0]
    return Verification(
        " ".join(f"Choice {index}: {result.summary}" for index, result in enumerate(results)),
        steps=sum(result.steps for result in results),
        chosen=all(result.chosen for result in results),
        finished=all(result.finished for result in results),
    )


def _setup(run: Run, device: str) -> Setup:
    """A run that names no version may be another implementation's, and is held to the first."""
    written = re.sub(r"^exact(?=\+|$)", "exact:1", (run.setup or "exact").partition("@")[0])
    name = written.partition("+")[0]
    if name.partition(":")[0] != "exact":
        raise QdiffError(
            f"{run.name} was made under {name:.40}, and only exact promises its bits. "
            "Judge it with `qdiff diagnose`."
        )
    if name not in NUMERICS:
        raise UnknownVersion(
            f"{run.name} was made under the unknown version {name:.40}, and this qdiff has "
            f"exact:{exact.VERSION}. Upgrade qdiff."
        )
    return Setup.parse(f"{written}@{device}")


def _recompute(
    run: Run, model: Model, allow_followed: bool, progress: Progress | None
) -> Verification:
    steps = step_positions(run)
    if run.step_hashes and len({len(run.step_hashes), len(steps), len(run.generated)}) > 1:
        summary = (
            f"It has {len(run.step_hashes)} step hashes for {len(run.generated)} generated "
            "tokens: a token was added or removed."
        )
        return Verification(summary, "token")

    # A few rows of logits beside its hashes do not make a receipt any less of one.
    is_receipt = run.logits is None or (
        run.step_hashes and not np.isin(steps, run.row_positions).all()
    )
    must_choose = not allow_followed and (is_receipt or (run.sampling and not run.followed))
    tokens, start, sampling = [*run.prompt, *run.generated], len(run.prompt), run.sampling or GREEDY
    positions = np.union1d(steps, run.row_positions)
    hashes, matched, chosen = list[bytes](), 0, len(tokens) > start
    choose, before = Chooser(sampling, model.tokenizer, model.vocabulary_size, start), run.prompt
    rows = zip(
        positions.tolist(),
        replay_stream(model, run, positions),
        _claims(run, positions),
        strict=True,
    )
    for done, (position, row, claims) in enumerate(rows, 1):
        hashed = step_hash(row)
        if claims - {hashed}:
            return _logits_differ(run, model, position, matched)
        matched += bool(claims)
        if position + 1 >= start:
            hashes.append(hashed)
        if chosen and start <= position + 1 < len(tokens):
            before.append(choice := choose(row, before))
            chosen = choice == tokens[position + 1]
            if must_choose and not chosen:
                summary = _not_chosen(run, model, position + 1, choice)
                return Verification(summary, "token", position + 1, matched)
        if progress:
            progress("Verifying", done, len(positions))

    digest = run_digest(run.prompt, run.generated, hashes) if run.step_hashes else None
    if run.digest not in (None, digest):
        summary = "Its digest is not that of its tokens and logits: one of them was changed."
        return Verification(summary, "digest", steps=matched)
    if changed := _changed_text(run, model):
        summary = f"The logits match, but its {changed} is not what its tokens spell."
        return Verification(summary, "text", steps=matched)
    finished = len(tokens) > start and tokens[-1] in model.tokenizer.stop_ids
    summary = f"Every bit of the logits is the same, at all {matched:,} steps."
    if chosen:
        summary += f" The model chooses each of its tokens, {_how(sampling)}."
    elif len(tokens) > start:
        summary += " Its tokens were given to the model, which would have chosen others."
    if len(tokens) > start and not finished:
        summary += " The answer is cut off before the model ended it."
    return Verification(summary, steps=matched, digest=digest, chosen=chosen, finished=finished)


def _claims(run: Run, positions: Integers) -> Iterator[set[bytes]]:
    """What the run says of each position, by its hash and by its logits. They too must agree."""
    hashes = dict(enumerate(run.step_hashes, len(run.prompt) - 1))
    rows = {position: row for row, position in enumerate(run.row_positions.tolist())}
    for position in positions.tolist():
        claims = {hashes[position]} if position in hashes else set()
        if run.logits is not None and position in rows:
            claims.add(step_hash(row_of(run.logits, rows[position])))
        yield claims


def _how(sampling: Sampling) -> str:
    """A high temperature and a well-picked seed can give any short answer, so both are shown."""
    how = "greedily"
    if sampling.temperature:
        how = f"at a temperature of {sampling.temperature:g} with the seed {sampling.seed}"
    if shaping := [name.replace("_", " ") for name in sampling.as_json() if name not in DRAW]:
        how += f", but under the run's own {listed(shaping)}, which can force a text"
    return how


def _not_chosen(run: Run, model: Model, position: int, choice: int) -> str:
    step = position - len(run.prompt)
    summary = (
        f"The token at position {position} (generated token {step + 1}) is "
        f"{_name(run.generated[step], model)}, and the model chooses {_name(choice, model)} there."
    )
    if run.followed:
        summary += " The run was fed its tokens: to check its logits alone, add --allow-followed."
    return summary


def _logits_differ(run: Run, model: Model, position: int, steps: int) -> Verification:
    """Say which token was changed, where the run shows that one was."""
    if not steps and run.prompt_text:
        written = model.tokenizer.encode(run.prompt_text)
        for at, (held, meant) in enumerate(zip(run.prompt, written, strict=False)):
            if held != meant:
                summary = (
                    f"The token at position {at}, in the prompt, is {_name(held, model)}, and the "
                    f"run's own text has {_name(meant, model)} there."
                )
                return Verification(summary, "token", at)
    if not run.step_hashes and (mistake := misalignment(run, partial(replay, model, run))):
        return Verification(mistake[0].upper() + mistake[1:], "logits", position, steps)
    summary = f"The logits after position {position} (step {steps + 1}) are not the model's."
    if run.digest not in (None, run_digest(run.prompt, run.generated, run.step_hashes)):
        summary += (
            " Nor is the digest that of its tokens: a token up to there, or a hash, was changed."
        )
        return Verification(summary, "token", position, steps)
    return Verification(summary, "logits", position, steps)


def _changed_text(run: Run, model: Model) -> str | None:
    tokenizer, generated = model.tokenizer, run.generated
    ended = bool(generated) and generated[-1] in tokenizer.stop_ids
    if run.text not in (
        None,
        tokenizer.decode(generated),
        tokenizer.decode(generated[: -ended or None]),
    ):
        return "text"
    if run.prompt_text is not None and tokenizer.encode(run.prompt_text) != run.prompt:
        return "prompt text"
    return None


def _name(token: int, model: Model) -> str:
    return f"{token} {model.tokenizer.piece(token)!r}"
