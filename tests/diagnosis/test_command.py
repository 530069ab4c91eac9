"""`qdiff diagnose`."""

import pickle

import numpy as np
import pytest
from support import peers
from support.buggy_engine import Bug
from support.command_line import qdiff
from support.diagnosis import TOKENS, run_of, tapped_run_of

from qdiff.runs import Run


@pytest.fixture
def diagnose(path, tmp_path):
    def run(recorded, *options):
        if isinstance(recorded, Run):
            recorded.save(tmp_path / "run.npz")
            recorded = tmp_path / "run.npz"
        return qdiff("diagnose", recorded, "-m", path, "-t", 1, *options)

    return run


def test_an_honest_run_exits_0_with_its_evidence(path, diagnose):
    done = diagnose(run_of(path, eight_bit=True))
    assert done.status == 0
    assert done.out.startswith("expected (activation-quantization): ")
    for heading in ("Evidence", "Roundings", "Bugs tried", "Not ruled out", "Next step"):
        assert heading in done.out


def test_a_bug_exits_1_and_its_reproducer_replays(path, diagnose, tmp_path):
    saved = tmp_path / "failure.safetensors"
    done = diagnose(tapped_run_of(path, Bug(base=0.1, layer=3)), "--json", "--reproducer", saved)
    wanted = {"version": 1, "verdict": "bug", "causes": ["rope-base"], "layer": 3, "op": "rope_q"}
    assert (done.status, {key: done.json[key] for key in wanted}) == (1, wanted)
    assert "first bad operation is blk.3.rope_q" in diagnose(saved).words


def test_too_little_data_exits_3(path, diagnose):
    done = diagnose(Run(TOKENS, run_of(path, Bug(gelu=True), eight_bit=True).logits[-1:]))
    assert (done.status, done.out.split(":")[0]) == (3, "inconclusive")


def test_bf16_log_probabilities_with_a_batch_axis_are_read(path, diagnose, tmp_path):
    torch = peers.package("torch")
    logprobs = torch.tensor(run_of(path, Bug(stretch=2)).logits).log_softmax(-1).bfloat16()
    arrays = {"tokens": torch.tensor([TOKENS], dtype=torch.int16), "logits": logprobs[None]}
    peers.package("safetensors.torch").save_file(arrays, tmp_path / "run.safetensors")
    assert diagnose(tmp_path / "run.safetensors", "--json").json["causes"] == ["rope-scaling"]


def test_a_prompt_and_a_text_are_enough_and_stay_text(path):
    text = "zq\x1b[2J[bold]xj kv" * 3
    done = qdiff("diagnose", "-m", path, "-t", 1, "-p", "hello", "--text", text)
    assert done.status == 1
    assert "far from anything that this model writes" in done.words
    assert "\x1b" not in done.out


def test_a_pickle_is_never_loaded(diagnose, tmp_path):
    (tmp_path / "run.pkl").write_bytes(pickle.dumps({"tokens": TOKENS}))
    done = diagnose(tmp_path / "run.pkl")
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert "pickle" in done.err


def test_a_run_of_the_wrong_shape_is_refused(diagnose):
    done = diagnose(Run(TOKENS, np.ones((64, 99))))
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert "99 logits a row" in done.err


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ([], "nothing to diagnose"),
        (["--text", "hello"], "no prompt was given"),
        (["-p", "hello", "--text", " "], "the text is empty"),
        (["run.npz", "--text", "hello"], "not both"),
    ],
)
def test_missing_input_gets_one_line(path, options, complaint):
    done = qdiff("diagnose", "-m", path, *options)
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert complaint in done.err
