"""`qdiff verify`: computes an `exact` run again, in one pass, and compares every bit."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from qdiff.engine.model import Model, load
from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.numerics import exact
from qdiff.numerics.digest import run_digest, step_hash
from qdiff.numerics.presets import NUMERICS
from qdiff.numerics.setup import Setup
from qdiff.progress import Progress
from qdiff.runs.containers import release
from qdiff.runs.reading import UnknownVersion, check_run, load_run, model_mismatch
from qdiff.runs.recording import replay_stream, step_positions
from qdiff.runs.run import Run
from qdiff.sources import open_model

Failure = Literal["version", "model", "token", "logits", "digest", "text"]


@dataclass(frozen=True)
class Verification:
    summary: str
    failure: Failure | None = None
    position: int | None = None  # In the run's tokens, counted from 0: the first that differs.
    steps: int = 0  # The rows of logits that matched.
    digest: str | None = None  # As computed here, if all matched.
    machine: str | None = None  # The one that made the run.

    @property
    def verified(self) -> bool:
        return self.failure is None


def verify(
    run: str | os.PathLike[str] | Run,
    model: str | os.PathLike[str] | ModelFile,
    *,
    device: str = "cpu",
    threads: int | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Check a receipt, or a run with logits, that was made under `exact` on any machine."""
    file = open_model(model)
    try:
        run = run if isinstance(run, Run) else load_run(run)
        setup = _setup(run, device)
    except UnknownVersion as error:
        return Verification(str(error), "version")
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
    loaded = load(file, setup, threads=threads, context=len(run.tokens))
    return replace(_recompute(run, loaded, progress), machine=run.machine)


def _setup(run: Run, device: str) -> Setup:
    """A run that names no setup may be another implementation's."""
    written = (run.setup or "exact").partition("@")[0]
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


def _recompute(run: Run, model: Model, progress: Progress | None) -> Verification:
    positions = step_positions(run) if run.step_hashes else run.row_positions
    if run.step_hashes and len({len(run.step_hashes), len(positions), len(run.generated)}) > 1:
        summary = (
            f"It has {len(run.step_hashes)} step hashes for {len(run.generated)} generated "
            "tokens: a token was added or removed."
        )
        return Verification(summary, "token")

    tokens, start, hashes = [*run.prompt, *run.generated], len(run.prompt), list[bytes]()
    rows = replay_stream(model, run, positions)
    for position, row, claims in zip(positions.tolist(), rows, _claims(run), strict=True):
        if claims != {step_hash(row)}:
            return _logits_differ(run, model, position, len(hashes))
        hashes.append(step_hash(row))
        if run.sampling and not run.followed and start <= position + 1 < len(tokens):
            chosen, held = run.sampling.choose(row, position + 1), tokens[position + 1]
            if chosen != held:
                summary = (
                    f"The token at position {position + 1} (generated token "
                    f"{position + 2 - start}) is {_name(held, model)}, and the model chooses "
                    f"{_name(chosen, model)} there."
                )
                return Verification(summary, "token", position + 1, len(hashes))
        if progress:
            progress("Verifying", len(hashes), len(positions))

    digest = run_digest(run.prompt, run.generated, hashes) if run.step_hashes else None
    if run.digest not in (None, digest):
        summary = "Its digest is not that of its tokens and logits: one of them was changed."
        return Verification(summary, "digest", steps=len(hashes))
    if changed := _changed_text(run, model):
        summary = f"The logits match, but its {changed} is not what its tokens spell."
        return Verification(summary, "text", steps=len(hashes))
    chose = " The model chooses each of its tokens."
    if run.followed or not run.sampling:
        chose = " It does not claim that the model chose its tokens."
    summary = f"Every bit of the logits is the same, at all {len(hashes):,} steps.{chose}"
    return Verification(summary, steps=len(hashes), digest=digest)


def _claims(run: Run) -> Iterator[set[bytes]]:
    """What the run says of each step, by its hash and by its logits. They too must agree."""
    positions = step_positions(run) if run.step_hashes else run.row_positions
    rows = {position: row for row, position in enumerate(run.row_positions.tolist())}
    for step, position in enumerate(positions.tolist()):
        claims = set(run.step_hashes[step : step + 1])
        if run.logits is not None and position in rows:
            claims.add(step_hash(run.logits[rows[position]]))
            release(run.logits)
        yield claims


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
