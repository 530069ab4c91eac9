import io
import pickle
from dataclasses import fields, replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import peers

import qdiff
from qdiff import QdiffError, Run, Sampling, load_run

VOCABULARY = 517
TOKENS = np.arange(10, 16)


@pytest.fixture
def logits(rng):
    return rng.normal(0, 3, (3, VOCABULARY)).astype(np.float32)


@pytest.fixture
def saved(tmp_path):
    def save(**arrays):
        np.savez(tmp_path / "run.npz", **arrays)
        return tmp_path / "run.npz"

    return save


@pytest.mark.parametrize("name", ["run.safetensors", "run.npz", "no extension, ещё"])
def test_every_field_survives_a_file(seeded, tmp_path, name):
    model = qdiff.load(seeded(), threads=1)
    run = qdiff.record(model, "Hello", 4, sampling=Sampling(0.7, top_k=9, seed=2**63 + 1))
    taps = {"blk.1.out": model.taps(run.tokens, ["blk.1.out"])["blk.1.out"]}
    run = replace(run, taps=taps, batch_sizes=run.calls, positions=run.row_positions, followed=True)
    run.save(tmp_path / name)
    read = load_run(tmp_path / name, seeded())
    for field in fields(Run):
        if field.name not in ("path", "taps"):
            np.testing.assert_equal(getattr(read, field.name), getattr(run, field.name))
    np.testing.assert_equal(dict(read.taps), taps)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_other_programs_read_our_files(tmp_path, logits):
    run = Run(TOKENS, logits[:, ::2], prompt_length=4)
    run.save(tmp_path / "a.safetensors")
    run.save(tmp_path / "a.npz")
    for arrays in load_file(tmp_path / "a.safetensors"), np.load(tmp_path / "a.npz"):
        assert (arrays["logits"] == logits[:, ::2]).all()
        assert arrays["prompt_length"] == 4
    assert (tmp_path / "a.safetensors").stat().st_mode == (tmp_path / "a.npz").stat().st_mode


def test_by_default_the_first_row_ends_the_prompt_and_the_rest_is_fed_singly(saved, logits):
    run = load_run(saved(tokens=TOKENS, logits=logits, unknown=np.ones(2)))
    assert run.row_positions.tolist() == [3, 4, 5]
    assert (run.prompt, run.generated, run.calls) == ([10, 11, 12, 13], [14, 15], [4, 1, 1])


@pytest.mark.parametrize("kind", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", ">i4"])
def test_ids_may_be_of_any_integer_type(saved, logits, kind):
    run = load_run(saved(tokens=TOKENS.astype(kind), logits=logits))
    assert run.tokens.tolist() == TOKENS.tolist()


@pytest.mark.parametrize("kind", ["float64", "float32", "float16", "bfloat16"])
def test_torch_tensors_with_a_batch_axis_are_read_in_any_float_type(tmp_path, logits, kind):
    torch = peers.package("torch")
    rows = torch.tensor(logits)[None].to(getattr(torch, kind))
    tensors = {"tokens": torch.tensor(TOKENS)[None], "logits": rows, "mask": rows > 0}
    peers.package("safetensors.torch").save_file(tensors, tmp_path / "run")
    run = load_run(tmp_path / "run")
    assert run.tokens.shape == (6,)
    assert np.array_equal(run.logits, rows[0].double().numpy())


def test_bfloat16_is_read_from_npz_as_mlx_and_jax_store_it(saved):
    bits = np.array([[0x3F80, 0xC040]], np.uint16)
    assert load_run(saved(tokens=[1], logits=bits.view("V2"))).logits.tolist() == [[1.0, -3.0]]


def test_one_row_and_stacked_steps_need_no_reshaping(saved, logits):
    assert load_run(saved(tokens=TOKENS, logits=logits[0])).logits.shape == (1, VOCABULARY)
    assert np.array_equal(load_run(saved(tokens=TOKENS, logits=logits[:, None])).logits, logits)


def test_log_probabilities_are_told_from_logits(logits):
    logprobs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    assert Run(TOKENS, logprobs.astype(np.float16)).holds_logprobs
    assert not Run(TOKENS, logits).holds_logprobs


def test_nan_is_read_since_it_is_a_finding(saved, seeded, logits):
    logits[0, 5] = np.nan
    assert np.isnan(load_run(saved(tokens=TOKENS, logits=logits), seeded()).logits[0, 5])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tokens": None}, "no array named tokens"),
        ({"tokens": np.zeros(0, int)}, "tokens is empty"),
        ({"tokens": TOKENS.astype(float)}, "as integers"),
        ({"tokens": np.stack([TOKENS, TOKENS])}, "one sequence"),
        ({"tokens": TOKENS[:2]}, "3 rows for 2 tokens"),
        ({"tokens": TOKENS + 510}, "token id 520"),
        ({"tokens": -TOKENS}, "token id -10"),
        ({"logits": np.zeros((3, 600))}, "600 logits a row.*vocabulary of 517"),
        ({"logits": np.zeros((VOCABULARY, 3))}, "517 rows for 6 tokens"),
        ({"logits": np.zeros((2, 3, VOCABULARY))}, "one sequence"),
        ({"logits": np.zeros((3, VOCABULARY), np.uint16)}, "uint16"),
        ({"logits": np.full((3, VOCABULARY), 1 / VOCABULARY)}, "probabilities"),
        ({"positions": [1, 2]}, "2 positions for 3 rows"),
        ({"positions": [2, 1, 3]}, "must rise"),
        ({"positions": [1, 2, 6]}, "at most 5"),
        ({"prompt_length": 7}, "1 to 6"),
        ({"batch_sizes": [4, 1]}, "add up to the 6"),
        ({"top_ids": np.zeros((3, 5), int)}, "Save both"),
        ({"blk.9.out": np.zeros((6, 256))}, "tap blk.9.out"),
        ({"blk.0.attn_k": np.zeros((6, 256))}, "256 wide, and 128"),
        ({"model_sha256": "0" * 64}, "another model"),
        ({"qdiff_version": "2"}, "unknown format version '2'"),
        ({"sampling": "hot"}, "must be JSON"),
    ],
)
def test_a_file_of_the_wrong_shape_or_model_is_refused_with_the_cause(
    saved, seeded, logits, change, cause
):
    arrays = {"tokens": TOKENS, "logits": logits, **change}
    path = saved(**{name: value for name, value in arrays.items() if value is not None})
    with pytest.raises(QdiffError, match=cause) as error:
        load_run(path, seeded())
    assert str(path) in str(error.value)


def test_no_file_is_ever_unpickled(tmp_path, saved):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    (tmp_path / "run.pkl").write_bytes(pickle.dumps(Marker()))
    peers.package("torch").save({"tokens": Marker()}, tmp_path / "run.pt")
    for path in tmp_path / "run.pkl", tmp_path / "run.pt", saved(tokens=np.array([Marker()])):
        with pytest.raises(QdiffError, match="pickle"):
            load_run(path)
    assert not (tmp_path / "unpickled").exists()


def test_files_that_are_cut_off_or_of_another_kind_are_refused(tmp_path, saved, logits):
    save_file({"tokens": TOKENS, "logits": logits}, tmp_path / "whole")
    single = io.BytesIO()
    np.save(single, logits)
    for content, cause in (
        ((tmp_path / "whole").read_bytes()[:-9], "cut off"),
        (saved(tokens=TOKENS, logits=logits).read_bytes()[:-99], "cut off"),
        (single.getvalue(), "needs its tokens"),
        (b"", "run file"),
    ):
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(QdiffError, match=cause):
            load_run(tmp_path / "bad")
