"""Measures two runs against each other."""

from dataclasses import dataclass

import numpy as np

from qdiff.arrays import Floats, Integers, shared_length
from qdiff.numerics.digest import step_hash
from qdiff.runs.rows import blocks, row_of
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
    # Logits that are minus infinity in one run only. The figures above leave them out, since
    # banning a token says nothing about an engine's arithmetic.
    masked: int = 0
    same_bits: bool = False  # In every row, and every tap, that both runs hold.

    @property
    def is_zero(self) -> bool:
        """The same bits, of which none is NaN or plus infinity."""
        return self.same_bits and self.max_abs_diff == 0


def distance(a: Run, b: Run) -> Distance:
    shared = shared_length(a.tokens.tolist(), b.tokens.tolist())
    positions, in_a, in_b = np.intersect1d(a.row_positions, b.row_positions, return_indices=True)
    steps = int(np.searchsorted(positions, shared))
    if not steps:
        return _by_hashes(a, b, shared)

    figures = np.array([_step(a, in_a[step], b, in_b[step]) for step in range(steps)])
    largest, squares, divergences, agreements, masked, same = figures.T
    first = largest[positions[:steps] == len(a.prompt) - 1]
    return Distance(
        steps,
        first_step_max_abs_diff=float(first[0]) if len(first) else None,
        max_abs_diff=float(largest.max()),
        rms_diff=float(np.sqrt(squares.mean())),
        mean_kl=None if a.logits is None or b.logits is None else float(divergences.mean()),
        top1_agreement=float(agreements.mean()),
        masked=int(masked.sum()),
        same_bits=bool(same.all()) and not differing_taps(a, b),
    )


def _step(a: Run, in_a: int, b: Run, in_b: int) -> tuple[float, ...]:
    """One row's share of each field of `Distance`, from `max_abs_diff` on."""
    x: Floats
    y: Floats
    with np.errstate(all="ignore"):
        if a.logits is not None and b.logits is not None:
            x, y = (row_of(*at).astype(np.float64) for at in ((a.logits, in_a), (b.logits, in_b)))
            if (same := _same_bits(x, y)) and np.isfinite(x.max()):
                return 0, 0, 0, True, 0, True
            p, q = _log_softmax(x), _log_softmax(y)
            if a.holds_logprobs != b.holds_logprobs:
                x, y = p, q
            divergence = max(np.where(p == -np.inf, 0, np.exp(p) * (p - q)).sum(), 0.0)
            agree = x.argmax() == y.argmax()
        else:
            (ids_a, x), (ids_b, y) = _logprobs(a, in_a), _logprobs(b, in_b)
            agree = bool(len(x) and len(y)) and ids_a[x.argmax()] == ids_b[y.argmax()]
            both, of_a, of_b = np.intersect1d(ids_a, ids_b, return_indices=True)
            x, y, divergence = x[of_a], y[of_b], np.nan
            same = len(both) == len(ids_a) == len(ids_b) and _same_bits(x, y)
        masked = int(np.count_nonzero((x == -np.inf) != (y == -np.inf)))
        differences = (x - y)[(x != -np.inf) & (y != -np.inf)]
        if not len(differences):
            return np.inf, np.inf, divergence, agree, masked, same
        return np.abs(differences).max(), differences.var(), divergence, agree, masked, same


def _same_bits(x: Floats, y: Floats) -> bool:
    """Unlike `==`, this tells 0 from -0. Values that one side stored wider are still the same."""
    return np.asarray(x, np.float64).tobytes() == np.asarray(y, np.float64).tobytes()


def differing_taps(a: Run, b: Run) -> list[str]:
    """The taps of both runs that differ in any bit, where both had read the same tokens."""
    shared, found = shared_length(a.tokens.tolist(), b.tokens.tolist()), []
    for name in (name for name in a.taps if name in b.taps):
        # A tap has the rows of the last tokens.
        starts = [len(run.tokens) - len(run.taps[name]) for run in (a, b)]
        count = max(0, shared - max(starts))
        x, y = (
            r.taps[name][max(starts) - at :][:count] for r, at in zip((a, b), starts, strict=True)
        )
        if not all(_same_bits(row_of(x, i), row_of(y, i)) for i in range(count)):
            found.append(name)
    return found


def _by_hashes(a: Run, b: Run, shared: int) -> Distance:
    """A receipt has no logits, but it shows when they are equal."""
    if not (a.step_hashes or b.step_hashes):
        return Distance()
    x, y = hashes_by_position(a), hashes_by_position(b)
    positions = [position for position in x if position in y and position < shared]
    if not positions or any(x[position] != y[position] for position in positions):
        return Distance()
    return Distance(len(positions), 0.0, 0.0, 0.0, 0.0, 1.0, same_bits=not differing_taps(a, b))


def hashes_by_position(run: Run) -> dict[int, bytes]:
    found = dict(enumerate(run.step_hashes, len(run.prompt) - 1))
    if run.logits is not None:
        for index, position in enumerate(run.row_positions.tolist()):
            found[position] = step_hash(row_of(run.logits, index))
    return found


def length_gap(a: Run, b: Run) -> str | None:
    """How one run covers less than the other, if it does. Such runs are never identical."""
    short, long = sorted(map(_length, (a, b)))
    if short != long:
        return f"One run stops after {short:,} tokens, and the other goes on to {long:,}."
    first = max(len(run.prompt) for run in (a, b)) - 1
    if apart := _known_steps(a, first) ^ _known_steps(b, first):
        return f"Only one run has the logits after position {min(apart):,}."
    return None


def _length(run: Run) -> int:
    """A row after the last token that was fed stands for the token that it chooses."""
    goes_on = run.next_token is not None or len(run.tokens) - 1 in run.row_positions[-1:]
    return len(run.tokens) + goes_on


def _known_steps(run: Run, first: int) -> set[int]:
    """The positions from `first` on, and the last of all, that have a row or a row's hash."""
    start = len(run.prompt) - 1
    known = sorted({*run.row_positions.tolist(), *range(start, start + len(run.step_hashes))})
    return {*known[-1:], *(position for position in known if position >= first)}


def _log_softmax(row: Floats) -> Floats:
    shifted = row - row.max()
    return shifted - np.log(np.exp(shifted).sum())


def scores_of(run: Run, index: int) -> tuple[Integers, Floats]:
    """The ids that a row knows, and their logits or log-probabilities, as the run has them."""
    if run.logits is not None:
        return np.arange(run.logits.shape[1]), row_of(run.logits, index)
    assert run.top_ids is not None
    assert run.top_logprobs is not None
    known = run.top_ids[index] >= 0
    return run.top_ids[index][known], run.top_logprobs[index][known]


def _logprobs(run: Run, index: int) -> tuple[Integers, Floats]:
    ids, scores = scores_of(run, index)
    return ids, scores if run.logits is None else _log_softmax(scores.astype(np.float64))


def _row_at(run: Run, step: int) -> int | None:
    """The index of the row that chose a generated token, if the run has that row."""
    rows = np.flatnonzero(run.row_positions == len(run.prompt) - 1 + step)
    return int(rows[0]) if len(rows) else None


def scores_at(run: Run, step: int) -> tuple[Integers, Floats] | None:
    """The ids that a step's row knows, and their log-probabilities. Steps count from 0."""
    with np.errstate(all="ignore"):
        return None if (index := _row_at(run, step)) is None else _logprobs(run, index)


def best_token(run: Run, step: int) -> int | None:
    """The greedy choice at a step. A row with NaN or plus infinity has none."""
    if (index := _row_at(run, step)) is None:
        return None
    ids, scores = scores_of(run, index)
    return int(ids[scores.argmax()]) if len(ids) and np.isfinite(scores.max()) else None


def margin(run: Run, step: int, token: int, rival: int) -> float | None:
    """How far `token` is above `rival` at a step, if the run knows both."""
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


def first_broken_position(run: Run) -> int | None:
    """That of the first row of logits with NaN or plus infinity, or with no finite value."""
    if run.logits is None:
        return None
    finite = np.concatenate([np.isfinite(block.max(1)) for block in blocks(run.logits)])
    return None if finite.all() else int(run.row_positions[finite.argmin()])
