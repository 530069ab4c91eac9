from dataclasses import replace

import numpy as np

import qdiff

IDS = list(range(20, 32))


def test_a_record_is_the_generation_with_the_rows_that_chose_it(seeded):
    model = qdiff.load(seeded(), threads=1)
    run, generation = qdiff.record(model, IDS, 6), model.generate(IDS, 6, digest=True)
    assert (run.prompt, run.generated) == (IDS, generation.generated)
    assert (run.text, run.digest) == (generation.text, generation.digest)
    assert np.array_equal(run.logits, model.logits(run.tokens, last=6))
    assert run.setup == "exact:2"


def test_a_replay_makes_the_calls_that_the_run_made(seeded):
    model = qdiff.load(seeded(), "candle-metal", threads=1)  # It rounds only in batches.
    run = qdiff.record(model, IDS, 6)
    assert np.array_equal(qdiff.replay(model, run), run.logits)
    at_once = qdiff.replay(model, replace(run, batch_sizes=[len(run.tokens)]))
    assert np.array_equal(at_once, model.logits(run.tokens, last=6))
    assert not np.array_equal(at_once, run.logits)


def test_a_replay_gives_the_positions_asked_for(seeded):
    model = qdiff.load(seeded(), "f32", threads=1)
    run = qdiff.Run(IDS, batch_sizes=[3, 2, 4, 3])
    rows = qdiff.replay(model, run, [0, 2, 6, 7])
    np.testing.assert_allclose(rows, model.logits(IDS)[[0, 2, 6, 7]], atol=1e-4)


def test_following_keeps_the_tokens_and_brings_the_models_own_logits(seeded):
    drawn = qdiff.record(qdiff.load(seeded(), threads=1), IDS, 6, sampling=qdiff.Sampling(2.0))
    model = qdiff.load(seeded(), "f32", threads=1)
    run = qdiff.record(model, drawn)
    assert (run.generated, run.text, run.followed) == (drawn.generated, drawn.text, True)
    assert run.generated != model.generate(IDS, 6).generated
    np.testing.assert_allclose(run.logits, model.logits(run.tokens, last=6), atol=1e-4)
