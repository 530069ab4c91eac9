import numpy as np
import pytest

from qdiff.quality import statistics


def correlated(rng):
    """32 chunks of 50 standard normal values, in topics that last about a chunk."""
    topics = np.convolve(rng.standard_normal(1659), np.ones(60) / 60**0.5, "valid")
    return ((topics + rng.standard_normal(1600)) / 2**0.5).reshape(32, 50)


@pytest.mark.parametrize(
    ("chunks", "published"), [(2, 12.706), (3, 4.303), (4, 3.182), (11, 2.228), (16, 2.131)]
)
def test_the_interval_is_students(chunks, published):
    values = np.arange(chunks, dtype=float)[:, None]
    estimate = statistics.mean(values)
    error = values.std(ddof=1) / chunks**0.5
    assert (estimate.interval[1] - estimate.value) / error == pytest.approx(published, abs=1e-3)
    assert statistics.p_value(values - estimate.interval[1]) == pytest.approx(0.05)


def test_intervals_cover_correlated_text_where_the_usual_one_does_not():
    rng, covered = np.random.default_rng(0), []
    for values in (correlated(rng) for _ in range(400)):
        truths = [
            (statistics.mean(values), 0),
            (statistics.share(values < 0), 0.5),
            (statistics.quantile(values, 0.9), 1.2816),
        ]
        usual = abs(values.mean()) < 1.96 * values.std() / values.size**0.5
        covered.append([usual, *(e.interval[0] <= truth <= e.interval[1] for e, truth in truths)])
    usual, *ours = np.mean(covered, axis=0)
    assert usual < 0.5
    assert all(0.88 < share < 0.99 for share in ours), ours


def test_total_agreement_still_has_an_interval():
    assert statistics.share(np.ones((4, 25))).interval == pytest.approx((0.963, 1), abs=1e-3)
    assert statistics.independent_share(0, 20).interval == pytest.approx((0, 0.161), abs=1e-3)


def test_one_chunk_has_no_interval():
    values = np.arange(10.0)[None]
    assert statistics.mean(values).interval is None
    assert statistics.quantile(values, 0.5).interval is None
    assert statistics.p_value(values) is None


def test_holm_steps_down():
    assert statistics.holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])
