"""Measures two runs against each other."""

from dataclasses import dataclass

import numpy as np

from qdiff.arrays import Floats, first_difference
from qdiff.runs.run import Run


@dataclass(frozen=True)
class Distance:
    """How far apart two runs' logits are, wherever both had read the same tokens.

    A figure is None where the runs do not hold what it needs.
    """

    steps: int = 0
    first_step_max_abs_diff: float | None = None
    max_abs_diff: float | None = None
    rms_diff: float | None = None  # After each row's mean is taken away.
    mean_kl: float | None = None  # Of the second from the first, in nats.
    top1_agreement: float | None = None


def distance(a: Run, b: Run) -> Distance:
    parted = first_difference(a.tokens.tolist(), b.tokens.tolist())
    positions, in_a, in_b = np.intersect1d(a.row_positions, b.row_positions, return_indices=True)
    steps = len(positions) if parted is None else int(np.searchsorted(positions, parted))
    if not steps:
        return _by_hashes(a, b)

    figures = np.array([_step(a, in_a[step], b, in_b[step]) for step in range(steps)])
    largest, squares, divergences, agreements = figures.T
    first = largest[positions[:steps] == len(a.prompt) - 1]
    return Distance(
        steps,
        first_step_max_abs_diff=float(first[0]) if len(first) else None,
        max_abs_diff=float(largest.max()),
        rms_diff=float(np.sqrt(squares.mean())),
        mean_kl=None if a.logits is None or b.logits is None else float(divergences.mean()),
        top1_agreement=float(agreements.mean()),
    )


def _step(a: Run, in_a: int, b: Run, in_b: int) -> tuple[float, float, float, float]:
    """The largest and the mean squared difference, the divergence, and whether the tops agree."""
    with np.errstate(all="ignore"):
        if a.logits is not None and b.logits is not None:
            x, y = a.logits[in_a].astype(np.float64), b.logits[in_b].astype(np.float64)
            p, q = _log_softmax(x), _log_softmax(y)
            if a.holds_logprobs != b.holds_logprobs:
                x, y = p, q
            divergence = max(np.where(p == -np.inf, 0, np.exp(p) * (p - q)).sum(), 0.0)
            agree = x.argmax() == y.argmax()
        else:
            (ids_a, x), (ids_b, y) = _logprobs(a, in_a), _logprobs(b, in_b)
            agree = bool(len(x) and len(y)) and ids_a[x.argmax()] == ids_b[y.argmax()]
            _, of_a, of_b = np.intersect1d(ids_a, ids_b, return_indices=True)
            x, y, divergence = x[of_a], y[of_b], np.nan
        # Engines ban a token with minus infinity, which says nothing about their arithmetic.
        differences = (x - y)[(x != -np.inf) & (y != -np.inf)]
        if not len(differences):
            return np.inf, np.inf, divergence, agree
        return np.abs(differences).max(), differences.var(), divergence, agree


def _by_hashes(a: Run, b: Run) -> Distance:
    """A receipt has no logits, but it shows when they are equal."""
    steps = min(len(a.step_hashes), len(b.step_hashes))
    if not steps or a.prompt != b.prompt or a.step_hashes[:steps] != b.step_hashes[:steps]:
        return Distance()
    return Distance(steps, 0.0, 0.0, 0.0, 0.0, 1.0)


def _log_softmax(row: Floats) -> Floats:
    shifted = row - row.max()
    return shifted - np.log(np.exp(shifted).sum())


def _logprobs(run: Run, index: int) -> tuple[np.typing.NDArray[np.int64], Floats]:
    """The ids that a row knows, and their log-probabilities."""
    if run.logits is not None:
        return np.arange(run.logits.shape[1]), _log_softmax(run.logits[index].astype(np.float64))
    assert run.top_ids is not None
    assert run.top_logprobs is not None
    known = run.top_ids[index] >= 0
    return run.top_ids[index][known], run.top_logprobs[index][known]


def scores_at(run: Run, step: int) -> tuple[np.typing.NDArray[np.int64], Floats] | None:
    """`_logprobs` of the row that chose a generated token, if the run has that row."""
    rows = np.flatnonzero(run.row_positions == len(run.prompt) - 1 + step)
    with np.errstate(all="ignore"):
        return _logprobs(run, int(rows[0])) if len(rows) else None


def best_token(run: Run, step: int) -> int | None:
    """The greedy choice at a step, counted from 0."""
    scores = scores_at(run, step)
    return int(scores[0][scores[1].argmax()]) if scores and len(scores[0]) else None


def margin(run: Run, step: int, token: int, rival: int) -> float | None:
    if (scores := scores_at(run, step)) is None:
        return None
    own, other = (scores[1][scores[0] == one] for one in (token, rival))
    return float(own[0]) - float(other[0]) if len(own) and len(other) else None


def is_greedy(run: Run) -> bool:
    """Whether no row speaks against it."""
    for step, token in enumerate(run.generated):
        best = best_token(run, step)
        if best not in (None, token) and margin(run, step, token, best or 0) != 0:
            return False
    return True
