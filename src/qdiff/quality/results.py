"""What a quality job finds."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qdiff.arrays import Floats
from qdiff.numerics.setup import Setup
from qdiff.quality import statistics
from qdiff.quality.job import Job
from qdiff.quality.statistics import Estimate
from qdiff.quality.worker import Score

LEVELS = (0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99, 0.999)


@dataclass(frozen=True)
class Forks:
    """How greedy text leaves another's."""

    positions: tuple[int | None, ...]  # Each prompt's first different token, counted from 1.
    rate: Estimate
    median_position: float | None  # Among the prompts that fork.


@dataclass(frozen=True)
class QualityRow:
    """One file under one setup. Divergences are in nats per token."""

    model: str
    sha256: str
    size: int
    setup: str
    emulated: bool
    mean_kl: Estimate
    p99_kl: Estimate
    max_kl: float
    kl_quantiles: tuple[tuple[float, float], ...]  # Pairs of a level and its KL.
    top1_agreement: Estimate
    perplexity: Estimate
    perplexity_ratio: Estimate  # To the reference's. It is paired, so its interval is tight.
    weights_kl: Estimate  # From the reference to this file under the yardstick.
    arithmetic_kl: Estimate | None  # From there to this row. None for the yardstick itself.
    forks: Forks | None  # From the reference's text. None without prompts.
    arithmetic_forks: Forks | None  # From the yardstick's.


@dataclass(frozen=True)
class QualityPair:
    """Whether two rows, by their indices, differ in mean KL divergence by more than chance."""

    a: int
    b: int
    difference: Estimate  # b's less a's.
    p_value: float | None  # Adjusted for the number of pairs. None for a single chunk.
    differs: bool


@dataclass(frozen=True)
class Quality:
    reference: str
    reference_setup: str
    reference_perplexity: Estimate
    yardstick: str  # The setup that stands for each file's true answer.
    context: int
    chunks: int
    tokens: int  # Those scored.
    max_tokens: int  # Generated for each prompt.
    rows: tuple[QualityRow, ...]
    pairs: tuple[QualityPair, ...]


@dataclass(frozen=True)
class Subject:
    """Who a row is."""

    model: str
    sha256: str
    size: int
    setup: str
    index: int  # Its pass.


def summarize(
    job: Job,
    reference: str,
    subjects: Sequence[Subject],
    context: int,
    scores: Floats,
    forks: Floats,
) -> Quality:
    """`scores` are [chunks, passes, scores, positions], and `forks` [prompts, passes, 2]."""
    return Quality(
        reference=reference,
        reference_setup=job.reference_setup,
        reference_perplexity=statistics.mean(scores[:, 0, Score.LOSS], least=0).exp(),
        yardstick=job.setups[0],
        context=context,
        chunks=len(scores),
        tokens=scores[:, 0, 0].size,
        max_tokens=job.max_tokens,
        rows=tuple(_row(who, job.yardstick_of(who.index), scores, forks) for who in subjects),
        pairs=_pairs([scores[:, subject.index, Score.KL] for subject in subjects]),
    )


def _row(subject: Subject, yardstick: int, scores: Floats, forks: Floats) -> QualityRow:
    own, is_yardstick = scores[:, subject.index], subject.index == yardstick
    kl, loss = own[:, Score.KL], own[:, Score.LOSS]
    return QualityRow(
        model=subject.model,
        sha256=subject.sha256,
        size=subject.size,
        setup=subject.setup,
        emulated=Setup.parse(subject.setup).emulated,
        mean_kl=statistics.mean(kl, least=0.0),
        p99_kl=statistics.quantile(kl, 0.99),
        max_kl=float(kl.max()),
        kl_quantiles=tuple(zip(LEVELS, np.quantile(kl, LEVELS).tolist(), strict=True)),
        top1_agreement=statistics.share(own[:, Score.AGREES]),
        perplexity=statistics.mean(loss, least=0).exp(),
        perplexity_ratio=statistics.mean(loss - scores[:, 0, Score.LOSS]).exp(),
        weights_kl=statistics.mean(scores[:, yardstick, Score.KL], least=0.0),
        arithmetic_kl=None if is_yardstick else statistics.mean(own[:, Score.ARITHMETIC_KL], 0.0),
        forks=_forks(forks[:, subject.index, 0]),
        arithmetic_forks=None if is_yardstick else _forks(forks[:, subject.index, 1]),
    )


def _forks(positions: Floats) -> Forks | None:
    if not len(positions):
        return None
    forked = positions[positions > 0]
    return Forks(
        tuple(int(position) or None for position in positions),
        statistics.independent_share(len(forked), len(positions)),
        float(np.median(forked)) if len(forked) else None,
    )


def _pairs(divergences: Sequence[Floats]) -> tuple[QualityPair, ...]:
    """Rows saw the same tokens, so they are compared token by token."""
    indices = list(itertools.combinations(range(len(divergences)), 2))
    means, p_values = [], []
    for a, b in indices:
        difference = divergences[b] - divergences[a]
        means.append(statistics.mean(difference))
        if (p_value := statistics.p_value(difference)) is not None:
            p_values.append(p_value)
    return tuple(
        QualityPair(a, b, mean, p_value, p_value is not None and p_value < statistics.SIGNIFICANCE)
        for (a, b), mean, p_value in itertools.zip_longest(
            indices, means, statistics.holm(p_values)
        )
    )
