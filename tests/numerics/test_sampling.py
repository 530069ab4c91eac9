import numpy as np
import pytest

from qdiff import QdiffError, Sampling

LOGITS = np.log(np.float32([0.05, 0.4, 0.15, 0.3, 0.1]))


def frequencies(logits=LOGITS, draws=3000, **settings):
    sampling = Sampling(**{"temperature": 1} | settings)
    tokens = [sampling.choose(logits, position) for position in range(draws)]
    return np.bincount(tokens, minlength=len(logits)) / draws


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.05, 0.4, 0.15, 0.3, 0.1]),
        ({"temperature": 0.5}, np.square([0.05, 0.4, 0.15, 0.3, 0.1])),
        ({"top_k": 2}, [0, 0.4, 0, 0.3, 0]),
        ({"top_p": 0.75}, [0, 0.4, 0.15, 0.3, 0]),
        ({"min_p": 0.2}, [0, 0.4, 0.15, 0.3, 0.1]),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e300}, [1, 1, 1, 1, 1]),
    ],
)
def test_draws_follow_the_filtered_softmax(settings, weights):
    seen, expected = frequencies(**settings), np.divide(weights, sum(weights))
    np.testing.assert_array_equal(seen > 0, expected > 0)
    np.testing.assert_allclose(seen, expected, atol=0.025)


def test_ties_go_to_the_lowest_id():
    tied = np.float32([0, 2, 2, 2, -np.inf])
    assert Sampling().choose(tied, 0) == 1
    assert np.flatnonzero(frequencies(tied, 100, top_k=2)).tolist() == [1, 2]


def test_a_draw_depends_on_the_seed_and_the_position_alone():
    flat = np.zeros(1000, np.float32)
    one, other = Sampling(1, seed=1), Sampling(1, seed=2)
    forwards = [one.choose(flat, position) for position in range(20)]
    assert forwards == [one.choose(flat, position) for position in range(19, -1, -1)][::-1]
    assert forwards != [other.choose(flat, position) for position in range(20)]


@pytest.mark.parametrize(
    "settings",
    [{"temperature": -1}, {"temperature": np.nan}, {"top_k": -1}, {"top_p": 0}, {"seed": -1}],
)
def test_settings_out_of_range_are_refused(settings):
    with pytest.raises(QdiffError, match="must be"):
        Sampling(**settings)


def test_a_nan_is_never_sampled():
    with pytest.raises(QdiffError, match="not finite"):
        Sampling().choose(np.float32([0, np.nan, 1]), 3)
