import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import qdiff
from qdiff import QdiffError, Run, Sampling, verify
from qdiff.engine import runner
from qdiff.making.seeded import SHAPES, write_seeded
from qdiff.numerics.digest import run_digest


@pytest.fixture(scope="module")
def run(seeded):
    model = qdiff.load(seeded(), threads=1)
    return qdiff.record(model, "Hello", 8, sampling=Sampling(0.9, seed=3), ignore_eos=True)


@pytest.fixture(scope="module")
def receipt(run):
    return replace(run, logits=None)


def with_token(run, position, token=300):
    tokens = [*run.prompt, *run.generated]
    assert tokens[position] != token
    tokens[position] = token
    return replace(run, tokens=tokens[:-1], next_token=tokens[-1])


def test_an_untouched_run_verifies_with_or_without_its_logits(seeded, run, receipt):
    for one in run, receipt:
        result = verify(one, seeded(), threads=2)
        assert (result.verified, result.steps, result.digest) == (True, 8, run.digest)


def test_any_changed_token_is_named(seeded, receipt):
    for position in range(len(receipt.tokens) + 1):
        result = verify(with_token(receipt, position), seeded(), threads=1)
        assert (result.failure, result.position) == ("token", position)
        assert f"position {position}" in result.summary


def test_a_changed_prompt_without_its_text_fails_at_the_first_step(seeded, receipt):
    result = verify(with_token(replace(receipt, prompt_text=None), 2), seeded(), threads=1)
    assert (result.failure, result.position) == ("token", len(receipt.prompt) - 1)


def test_a_new_digest_does_not_hide_a_changed_last_token(seeded, receipt):
    changed = replace(with_token(receipt, -1), text=None)
    digest = run_digest(changed.prompt, changed.generated, changed.step_hashes)
    assert verify(replace(changed, digest=digest), seeded(), threads=1).failure == "token"


def test_one_flipped_bit_of_the_logits_is_found(seeded, run):
    logits = run.logits.copy()
    logits.view(np.uint32)[5, 100] ^= 1
    for claimed in replace(run, logits=logits), Run(run.tokens, logits):
        result = verify(claimed, seeded(), threads=1)
        assert (result.failure, result.position, result.steps) == ("logits", len(run.prompt) + 4, 5)


@pytest.mark.parametrize(
    ("change", "failure"),
    [
        ({"setup": "exact:7@cuda"}, "version"),
        ({"model_sha256": "1" * 64}, "model"),
        ({"digest": "0" * 32}, "digest"),
        ({"text": "Something else"}, "text"),
        ({"prompt_text": "Something else"}, "text"),
        ({"next_token": None}, "token"),
        ({"next_token": 9999}, "token"),
        ({"sampling": Sampling(0.9, seed=4)}, "token"),
    ],
)
def test_every_other_claim_is_checked(seeded, receipt, change, failure):
    assert verify(replace(receipt, **change), seeded(), threads=1).failure == failure


def test_bare_logits_from_another_implementation_verify(seeded, run):
    assert verify(Run(run.tokens, run.logits), seeded(), threads=1).verified


def test_only_exact_runs_can_be_verified(seeded, receipt):
    with pytest.raises(QdiffError, match="only exact"):
        verify(replace(receipt, setup="f32"), seeded())
    with pytest.raises(QdiffError, match="neither logits nor"):
        verify(Run(receipt.tokens), seeded())


def test_verifying_never_holds_every_row(tmp_path, monkeypatch):
    shape = replace(SHAPES["llama"], layers=1, vocabulary=8192)
    path = write_seeded(tmp_path / "wide.gguf", shape, "Q8_0")
    run = qdiff.record(qdiff.load(path, threads=1), [5], 600, ignore_eos=True)
    run.save(tmp_path / "run")
    monkeypatch.setattr(runner, "STEP_LOGITS", 16 * 8192)
    tracemalloc.start()
    try:
        assert verify(tmp_path / "run", path, threads=1).steps == 600
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < run.logits.nbytes / 4


@pytest.mark.parametrize("change", [{}, {"followed": False}, {"sampling": None}])
def test_a_receipt_for_an_invented_answer_fails(seeded, change):
    model, invented = qdiff.load(seeded(), threads=1), Run(range(1, 20), prompt_length=8)
    receipt = replace(qdiff.record(model, invented, logits=False), **change)
    result = verify(receipt, seeded(), threads=1)
    assert (result.failure, result.position) == ("token", 8)
    for result in (
        verify(receipt, seeded(), threads=1, allow_followed=True),
        verify(qdiff.record(model, invented), seeded(), threads=1),
    ):
        assert (result.verified, result.chosen) == (True, False)


def test_a_script_can_tell_a_cut_off_answer(seeded, receipt):
    result = verify(receipt, seeded(), threads=1)
    assert (result.chosen, result.finished) == (True, False)
    model = qdiff.load(seeded(), threads=1)
    ended = Run([1, 5, 6], prompt_length=2, next_token=min(model.tokenizer.stop_ids))
    assert verify(qdiff.record(model, ended), seeded(), threads=1).finished
