"""Penalties, bias, masks and scores: against transformers and float64, and their pinned bits."""

import json

import numpy as np
import pytest
from support import peers

import qdiff
from qdiff import QdiffError, Sampling
from qdiff.numerics.digest import step_hash
from qdiff.numerics.scores import log_softmax, pool, score, unit
from qdiff.numerics.shaping import Shaper

ROW = np.float32([(i * i * 37 % 1009 - 504) / 31 for i in range(3000)])
TOKENS = [5, 9, 5, 700, 2, 700, 700, 41]
SHAPED = Sampling(
    1,
    repeat_penalty=1.3,
    presence_penalty=0.7,
    frequency_penalty=0.1,
    logit_bias={5: 0.3, 9: False},
)


@pytest.fixture(scope="module")
def model(seeded):
    return qdiff.load(seeded("llama", "Q8_0"), threads=1)


def shaped(**settings):
    return Shaper(Sampling(**settings), len(ROW), 3).shape(ROW, TOKENS)


def test_the_repeat_penalty_has_the_bits_of_transformers():
    torch, transformers = peers.package("torch"), peers.package("transformers")
    penalize = transformers.RepetitionPenaltyLogitsProcessor(1.3)
    for last in -1, 3:
        recent = torch.tensor([TOKENS[-last:] if last > 0 else TOKENS])
        expected = penalize(recent, torch.tensor(ROW[None]))[0]
        assert np.array_equal(shaped(repeat_penalty=1.3, repeat_last_n=last), expected)


def test_presence_and_frequency_count_only_what_was_generated():
    change = shaped(presence_penalty=1, frequency_penalty=0.25, logit_bias={0: 3, 1: False}) - ROW
    changed = {int(token): round(float(change[token]), 4) for token in np.flatnonzero(change)}
    assert changed == {0: 3, 1: -np.inf, 2: -1.25, 41: -1.25, 700: -1.75}


def test_a_file_can_ban_tokens():
    row = Shaper(Sampling(logit_bias={7: 100}), len(ROW), 3, banned=[7, 9999]).shape(ROW, TOKENS)
    assert np.flatnonzero(row != ROW).tolist() == np.flatnonzero(np.isinf(row)).tolist() == [7]


@pytest.mark.parametrize("scale", [0, 0.01, 1, 1e6])
def test_log_softmax_is_close_to_float64_and_ignores_the_order(scale, rng):
    row = (rng.standard_normal(150_000) * 4 * scale).astype(np.float32)
    wide, order = row.astype(float) - row.max(), rng.permutation(len(row))
    np.testing.assert_allclose(log_softmax(row), wide - np.log(np.exp(wide).sum()), 2e-7, 1e-6)
    assert np.array_equal(log_softmax(row[order]), log_softmax(row)[order])


def test_the_best_tokens_are_ranked_as_in_sampling():
    assert [token for token, _ in score(np.float32([1, 3, 2, 3, 2]), 0, 3).top] == [1, 3, 2]


def test_the_bits_never_change():
    rows = ROW.reshape(10, 300)
    results = Shaper(SHAPED, len(ROW), 3).shape(ROW, TOKENS), log_softmax(ROW)
    results += (unit(pool(pool(None, rows[:4], "mean"), rows[4:], "mean")),)
    assert [step_hash(result).hex() for result in results] == [
        "30cdd40c63726b82",
        "497cb2c6a5b3ae90",
        "57a7054888e91fe0",
    ]


def test_scores_are_those_of_the_logits(model):
    ids = [(7 * i * i + 11) % 500 for i in range(90)]
    expected = [
        score(row, token, 2) for row, token in zip(model.logits(ids[:-1]), ids[1:], strict=True)
    ]
    assert model.score(ids, top=2) == expected
    assert model.score(ids, last=3, top=2) == expected[-3:]
    assert model.score(ids[:1]) == model.score(ids, last=0) == []


def test_a_batch_shapes_each_sequence_as_it_is_shaped_alone(model):
    peers.package("llguidance")
    schema = {"type": "array", "items": {"enum": [1, "é"]}, "minItems": 3, "maxItems": 3}
    grammar = Sampling(1, grammar=f"start: %json {json.dumps(schema)}")
    samplings = [SHAPED, Sampling(), grammar]
    together = model.generate_batch([TOKENS[:3]] * 3, 200, sampling=samplings)
    assert together == [model.generate(TOKENS[:3], 200, sampling=one) for one in samplings]
    assert len(json.loads(together[2].text)) == 3


def test_a_shaped_run_is_saved_whole_and_verifies(model, tmp_path):
    qdiff.record(model, TOKENS[:3], 30, sampling=SHAPED, logits=False).save(
        path := tmp_path / "run"
    )
    assert qdiff.load_run(path).sampling == SHAPED
    assert qdiff.verify(path, model.file, threads=1).verified


@pytest.mark.parametrize(
    "settings",
    [
        {"repeat_penalty": 0},
        {"presence_penalty": np.nan},
        {"repeat_last_n": -2},
        {"logit_bias": {1: np.inf}},
        {"logit_bias": [(1, 1), (1, 2)]},
    ],
)
def test_settings_out_of_range_are_refused(settings):
    with pytest.raises(QdiffError, match="must be"):
        Sampling(**settings)
