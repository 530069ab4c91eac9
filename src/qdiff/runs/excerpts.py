"""Looks over a run's rows before they are judged: are they where it says, and which will do."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from qdiff.arrays import Floats, Integers
from qdiff.engine.model import Model, load
from qdiff.files.model_file import ModelFile
from qdiff.runs.distance import scores_of
from qdiff.runs.recording import replay_stream
from qdiff.runs.rows import row_of
from qdiff.runs.run import Run
from qdiff.runs.sizes import vocabulary_and_context, why_not_runnable

# A diagnosis holds about 16 copies of the logits that it judges, so these come to 1 GB.
JUDGED_LOGITS, LEAST_JUDGED_ROWS = 1 << 24, 128
WORST_ROWS = 4  # Few, since rows picked for their error make the whole run look worse.
ALIGNED_ROWS = 8
# On SmolLM2, neighbouring rows are 2 to 3 RMS apart, and a 4-bit cache moves a row by about 0.5.
NEARER = 3


def misalignment(run: Run, true_rows: Callable[[Integers], Floats]) -> str | None:
    """Say so if the rows are those of the positions before or after the ones that the run gives.

    `true_rows` gives the model's logits at some positions of the run's tokens.
    """
    indices = _spread(len(run.row_positions), ALIGNED_ROWS)
    at = run.row_positions[indices]
    near = np.intersect1d([at - 1, at, at + 1], np.arange(len(run.tokens)))
    if len(near) < 2:
        return None
    truth = dict(zip(near.tolist(), true_rows(near), strict=True))
    errors = [
        {p: _error(run, index, row) for p, row in truth.items()} for index in indices.tolist()
    ]
    for shift, which in (-1, "earlier"), (1, "later"):
        nearer = [
            NEARER * row[position + shift] < min(row[position], _typical(row, position + shift))
            for row, position in zip(errors, at.tolist(), strict=True)
            if position + shift in truth
        ]
        if 2 * sum(nearer) > len(nearer):
            cure = {
                -1: "Leave the last chosen token out of tokens, since it was never fed",
                1: "Save in tokens every id that was fed, the last one too",
            }[shift]
            if run.positions is not None:
                cure = "Count positions from 0, and give each row that of the token it comes after"
            return (
                f"the rows of {run.name} are off by one: each is the model's row for one position "
                f"{which}. The mistake is in the file, not in the engine. {cure}."
            )
    return None


def _typical(errors: dict[int, float], apart: int) -> float:
    """A very wrong row can be further from its own position's than from any other."""
    return float(np.median([error for position, error in errors.items() if position != apart]))


def nearest(runs: Sequence[Run], file: ModelFile) -> Run:
    """Of runs that give the same rows for different prompts, the one whose rows fit best."""
    if len(runs) == 1 or runs[0].top_ids is None or why_not_runnable(file):
        return runs[0]
    if max(runs[0].top_ids.max(), *runs[0].tokens) >= vocabulary_and_context(file)[0]:
        return runs[0]  # It is another model's, which `check_run` will say.
    model = load(file, "f32", context=max(len(run.tokens) for run in runs))
    return min(runs, key=lambda run: _errors(run, model).mean())


def _errors(run: Run, model: Model) -> Floats:
    truth = replay_stream(model, replace(run, batch_sizes=np.array([len(run.tokens)])))
    return np.array([_error(run, index, row) for index, row in enumerate(truth)])


def _without_idle_token(run: Run) -> Run:
    """Where only tokens are known, the last counts as chosen and not fed: nothing came of it."""
    if len(run.row_positions) or run.taps or run.next_token is not None or not run.generated:
        return run
    calls = np.array([*run.calls[:-1], run.calls[-1] - 1])
    last, sizes = int(run.tokens[-1]), calls[calls > 0]
    return replace(run, tokens=run.tokens[:-1], next_token=last, batch_sizes=sizes)


def excerpt(run: Run, file: ModelFile, threads: int | None = None) -> Run:
    """The run itself if it is short. Else its first rows, an even spread, and its worst ones."""
    count = len(run.row_positions)
    most = max(LEAST_JUDGED_ROWS, JUDGED_LOGITS // vocabulary_and_context(file)[0])
    if count <= most:
        return _without_idle_token(run)
    errors = _errors(run, load(file, "f32", threads=threads, context=len(run.tokens)))
    # Where several rows are broken, and so tie at infinity, the first ones say the most.
    worst = np.argsort(-errors, kind="stable")[:WORST_ROWS]
    kept = np.unique([*range(most // 2), *_spread(count, most // 2 - WORST_ROWS), *worst])
    arrays = {"logits": run.logits, "top_ids": run.top_ids, "top_logprobs": run.top_logprobs}
    remark = (
        f"Each of the {count:,} rows was set against f32, and {len(kept):,} were judged in full: "
        f"the first {most // 2}, an even spread of the rest, and the {WORST_ROWS} furthest off."
    )
    return replace(
        run,
        **{  # type: ignore[arg-type]
            name: np.stack([row_of(rows, index) for index in kept.tolist()])
            for name, rows in arrays.items()
            if rows is not None
        },
        positions=run.row_positions[kept],
        remarks=(*run.remarks, remark),
    )


def _spread(count: int, wanted: int) -> Integers:
    return np.unique(np.linspace(0, count - 1, min(count, wanted)).round().astype(np.int64))


def _error(run: Run, index: int, truth: Floats) -> float:
    """The largest error of a row after its mean error is taken away, so that one logit shows."""
    ids, values = scores_of(run, index)
    with np.errstate(all="ignore"):
        errors = (values - (truth if run.logits is not None else truth[ids]))[values != -np.inf]
        largest = float(np.abs(errors - errors.mean()).max()) if len(errors) else np.inf
    return largest if np.isfinite(largest) else np.inf
