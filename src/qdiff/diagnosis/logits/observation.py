"""A run's rows of logits or top log-probabilities, set beside the right ones."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from qdiff.arrays import Array, Floats, Integers
from qdiff.diagnosis.results import Basis
from qdiff.diagnosis.statistics.precision import Precision, spacing
from qdiff.diagnosis.statistics.projection import sample_ids
from qdiff.diagnosis.subject import Subject
from qdiff.diagnosis.thresholds import (
    ABSURD,
    FORBIDDEN,
    LEAST_LOGPROB,
    OUTLIER,
    SAMPLED_IDS,
    TOP_IDS,
)
from qdiff.diagnosis.tokens import sampler
from qdiff.diagnosis.tokens.sampler import Picks
from qdiff.runs import Run


def has_rows(run: Run) -> bool:
    """One log-probability in a row says nothing, as the rest of the row may shift it."""
    if run.logits is not None:
        return True
    return run.top_ids is not None and bool((_usable(run).sum(1) > 1).any())


def broken_rows(run: Run) -> Integers:
    """The positions whose rows hold NaN or as good as plus infinity, or no finite value at all."""
    rows = run.top_logprobs if run.logits is None else run.logits
    if rows is None:
        return np.empty(0, np.int64)
    if run.logits is None and run.top_ids is not None:
        filled = (run.top_ids >= 0).any(1, keepdims=True)
        rows = np.where(run.top_ids >= 0, rows, np.where(filled, -np.inf, 0))
    return run.row_positions[~(np.abs(rows.max(1).astype(np.float64)) < ABSURD)]


def _usable(run: Run) -> Array:
    assert run.top_ids is not None
    assert run.top_logprobs is not None
    return (run.top_ids >= 0) & (run.top_logprobs > LEAST_LOGPROB)


class Observation:
    def __init__(self, subject: Subject) -> None:
        self.subject, run = subject, subject.run
        self.full: Floats | None = run.logits
        self.basis: Basis = "logits"
        positions = run.row_positions
        if run.logits is not None and (open_ids := run.logits.min(0) > FORBIDDEN).mean() > 0.5:
            self._open_ids = np.flatnonzero(open_ids)
            ids = sample_ids(self._open_ids)
            self.values = run.logits[:, ids[0]]
        else:
            ids, self.values = self._tops(run)
            kept = (ids >= 0).sum(1) > 1
            ids, self.values, positions = ids[kept], self.values[kept], positions[kept]
            self.full, self.basis = None, "top-logprobs"
        self.baseline = subject.cache.baseline(run.tokens.tolist(), positions)
        self.effects = subject.cache.effects(self.baseline, ids)
        self.projection = self.effects.projection
        self.error = self.projection.error(self.values - self.effects.true_values)
        self.precision = Precision.of(self.values, np.where(ids >= 0, self.effects.true_values, 0))

    @staticmethod
    def _tops(run: Run) -> tuple[Integers, Floats]:
        ids: Integers
        if run.logits is not None:  # A sampler has already cut off the tail.
            ids = np.broadcast_to(np.arange(run.logits.shape[1]), run.logits.shape)
            values, usable = run.logits, run.logits > FORBIDDEN
        else:
            assert run.top_ids is not None
            assert run.top_logprobs is not None
            ids, values, usable = run.top_ids, run.top_logprobs, _usable(run)
        order = np.argsort(np.where(usable, -values, np.inf), axis=1, kind="stable")[:, :TOP_IDS]
        ids, values = np.where(usable, ids, -1), np.where(usable, values, 0)
        return np.take_along_axis(ids, order, 1), np.take_along_axis(values, order, 1)

    def _row(self, index: int, baseline: Floats) -> tuple[Integers, Floats, Floats]:
        """A row's ids, their values, and their errors less the median error."""
        if self.full is None:
            known = self.projection.ids[index] >= 0
            ids, values = self.projection.ids[index][known], self.values[index][known]
            errors = values - baseline[index][ids]
        else:
            ids, values, errors = (
                self._open_ids,
                self.full[index],
                self.full[index] - baseline[index],
            )
            if len(ids) < len(values):
                values, errors = values[ids], errors[ids]
        return ids, values, errors - _median(errors)

    def distance(self, baseline: Floats) -> tuple[float, float]:
        """The RMS and the largest error, over every logit that the run has."""
        rows = (self._row(index, baseline)[2].astype(np.float64) for index in range(len(baseline)))
        pairs = [(row.var(ddof=1), np.abs(row - row.mean()).max()) for row in rows]
        return float(np.sqrt(np.mean([p[0] for p in pairs]))), float(max(p[1] for p in pairs))

    def changed_tops(self) -> int:
        """In how many rows the run's best token is not the right one."""
        own = self.projection.ids[:, 0] if self.full is None else self.full.argmax(1)
        return int((own != self.baseline.logits.argmax(1)).sum())

    def outliers(self, floors: Floats) -> list[tuple[int, int]]:
        """The position and id of each logit that is far more wrong than the rest of its row."""
        found = []
        for index, position in enumerate(self.projection.positions.tolist()):
            ids, values, errors = self._row(index, self.baseline.logits)
            limit = OUTLIER * max(_median(np.abs(errors)), floors[index])
            far = np.flatnonzero(np.abs(errors) > limit)
            largest = np.maximum(np.abs(values[far]), np.abs(self.baseline.logits[index][ids[far]]))
            far = far[np.abs(errors[far]) > limit + 4 * spacing(largest, self.precision.kind)]
            if self.full is not None and 0 < len(far) < SAMPLED_IDS:
                # Rounding can move a few related tokens this far, but then others move with them.
                sample = self.error.values[index]
                implied = self.projection.implied(
                    np.where(np.abs(sample) > limit, 0, sample), ids[far]
                )
                far = far[np.abs(errors[far] - implied) > limit]
            found += [(position, token) for token in ids[far].tolist()]
        return found

    @cached_property
    def _followed_rows(self) -> Array:
        """The rows that have a known token after them."""
        return self.projection.positions + 1 < len(self._history)

    @cached_property
    def _history(self) -> list[int]:
        return self.subject.run.prompt + self.subject.run.generated

    def true_picks(self) -> Picks:
        count = int(self._followed_rows.sum())
        return sampler.picks(
            self._history, self.projection.positions[:count], self.baseline.logits[:count]
        )

    def own_picks(self) -> tuple[Picks, slice]:
        """The generated tokens among the run's own logits, and the rows that they came from."""
        first = int(np.searchsorted(self.projection.positions, len(self.subject.run.prompt) - 1))
        rows = slice(first, int(self._followed_rows.sum()))
        positions = self.projection.positions[rows]
        if self.full is not None:
            picks = sampler.picks(self._history, positions, self.full[rows])
        else:
            ids = self.projection.ids[rows]
            picks = sampler.top_picks(self._history, positions, ids, self.values[rows])
        if (
            self.subject.run.holds_logprobs
        ):  # A penalty acts on logits, so put back each row's offset.
            offsets = self.effects.true_values[rows, :1] - self.values[rows, :1]
            offsets += self.error.values[rows, :1]
            picks = replace(picks, logits=picks.logits.astype(np.float64) + offsets)
        return picks, rows


def _median(values: Floats) -> float:
    return float(np.median(values[:: len(values) // 2048 + 1]))
