import json
from dataclasses import replace

import numpy as np
import pytest
from support.command_line import qdiff

from qdiff import Run, Sampling, load, load_run, record
from qdiff.comparison import demo, inputs

HOSTILE = "\x1b[31m[bold]red[/bold]:smile:\r\x07"


@pytest.fixture
def model(seeded):
    return "-m", seeded("llama", "Q8_0"), "-t", 1


def test_run_prints_the_text_and_its_json_has_the_generation(model):
    arguments = "run", *model, "--tokens", "5,6,7", "-n", 9, "--temp", 0.8, "-s", 4, "--top-k", 50
    sampling = Sampling(0.8, top_k=50, seed=4)
    expected = load(model[1], threads=1).generate([5, 6, 7], 9, sampling=sampling, digest=True)
    found = qdiff(*arguments, "--json").json
    assert (found["version"], found["prompt_tokens"]) == (1, [5, 6, 7])
    assert (found["generated"], found["text"]) == (expected.generated, expected.text)
    assert found["digest"] == expected.digest
    assert qdiff(*arguments, "--digest").out.endswith(f"\ndigest {expected.digest}\n")


def test_run_says_what_is_emulated_and_switched(model, monkeypatch):
    monkeypatch.setenv("CANDLE_DEQUANTIZE_ALL_F16", "yes")
    outcome = qdiff("run", "candle-cpu", *model, "-p", "hi", "-n", 1)
    assert "emulation" in outcome.err
    assert "CANDLE_DEQUANTIZE_ALL_F16 is set, so candle-cpu runs as candle-cpu+deq16" in outcome.err


def test_run_says_when_the_context_is_full(model):
    outcome = qdiff("run", *model, "--tokens", "5,6,7", "-c", 5, "--ignore-eos", "--json")
    assert len(outcome.json["generated"]) == 3
    assert "context of 5 tokens is full" in outcome.err


def test_run_follows_a_run_of_another_quantization(model, seeded, tmp_path):
    first = qdiff("run", "-m", seeded(), "-p", "hi", "-n", 6, "--save", tmp_path / "a", "--json")
    second = qdiff("run", *model, "--follow", tmp_path / "a", "--json")
    assert second.json["generated"] == first.json["generated"]
    assert second.json["digest"] != first.json["digest"]


def test_run_refuses_a_place_that_it_cannot_save_to_before_it_starts(model, tmp_path):
    for place in tmp_path, model[1], model[1] / "run":
        outcome = qdiff("run", *model, "-p", "hi", "--save", place)
        assert (outcome.status, outcome.out) == (2, "")


def test_a_receipt_is_small_and_verify_says_what_was_changed(model, seeded, tmp_path):
    path = tmp_path / "receipt"
    qdiff("run", *model, "-p", "hi", "-n", 128, "--ignore-eos", "--save", path, "--no-logits")
    assert path.stat().st_size < 4000
    assert qdiff("verify", path, *model).status == 0

    receipt = load_run(path)
    tokens = receipt.tokens.copy()
    tokens[40] += 1
    replace(receipt, tokens=tokens).save(tmp_path / "changed")
    version = b'"qdiff_version":"%d"'
    (tmp_path / "newer").write_bytes(path.read_bytes().replace(version % 1, version % 9))
    for arguments, failure, cause in (
        ((tmp_path / "changed", *model), "token", "token at position 40"),
        ((path, "-m", seeded()), "model", "another model"),
        ((tmp_path / "newer", *model), "version", "version '9'"),
    ):
        outcome = qdiff("verify", *arguments)
        assert outcome.status == 1
        assert cause in outcome.words
        assert qdiff("verify", *arguments, "--json").json["failure"] == failure


def test_compare_has_the_promised_json(model):
    found = qdiff("compare", "candle-cpu", *model, "f32", "-p", "hello", "--json").json
    a, b = found["runs"]
    assert [(run["name"], run["emulated"]) for run in (a, b)] == [
        ("candle-cpu", True),
        ("f32", False),
    ]
    (pair,) = found["pairs"]
    assert (pair["a"], pair["b"]) == ("candle-cpu", "f32")
    assert pair["first_step_max_abs_diff"] > 0.01
    assert pair["fork"] == 1 + np.flatnonzero(np.subtract(a["generated"], b["generated"]))[0]
    assert a["text"] != b["text"]
    assert (found["verdict"], found["causes"]) == ("expected", ["activation-quantization"])


def test_compare_shows_the_fork_the_cause_and_the_cures(model):
    outcome = qdiff("compare", "candle-cpu", "candle-metal", *model, "-p", "hello")
    assert outcome.out.count("▸") == 2
    for part in "Fork at token", "vs reference", "8-bit integers", "CANDLE_DEQUANTIZE_ALL=1":
        assert part in outcome.words
    assert "exact 0 0 same" in outcome.words


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["compare", "exact", "exact:1", "--require", "identical"], 0),
        (["compare", "exact", "f32"], 0),
        (["compare", "exact", "f32", "--require", "identical"], 1),
        (["compare", "exact", "missing.npz"], 2),
        (["check", "--require", "identical"], 0),
        (["check", "candle-metal"], 0),
        (["check", "candle-metal", "--require", "identical"], 1),
    ],
)
def test_the_status_follows_the_verdict_and_what_is_required(model, arguments, status):
    assert qdiff(*arguments, *model, "-p", "hi", "-n", 2).status == status


def test_nan_gives_status_1_and_strict_json(model, tmp_path):
    run = record(load(model[1], threads=1), "hi", 3)
    Run(run.tokens, run.logits * np.nan).save(tmp_path / "nan.npz")
    outcome = qdiff("compare", tmp_path / "nan.npz", *model, "--json")
    assert outcome.status == 1
    assert json.loads(outcome.out, parse_constant=pytest.fail)["verdict"] == "bug"
    assert "Bug" in qdiff("compare", tmp_path / "nan.npz", *model).out


def test_what_a_model_or_a_file_says_stays_text(model, tmp_path):
    loaded = load(model[1], threads=1)
    tokens = loaded.tokenizer.encode(f"a{HOSTILE}")
    path = tmp_path / f"{HOSTILE.replace('/', '')}.npz"
    record(loaded, Run(tokens, prompt_length=1)).save(path)
    for arguments in (
        ("run", "--follow", path, *model),
        ("compare", path, "exact", *model),
        ("inspect", model[1], "-p", HOSTILE),
        ("inspect", HOSTILE),
    ):
        outcome = qdiff(*arguments)
        printed = "".join((outcome.out + outcome.err).split())
        assert printed.isprintable()
        assert r"\x1b[31m[bold]red[/bold]:smile:\r\x07" in printed


def test_inspect_shows_the_file_or_the_final_prompt(seeded, tmp_path):
    words = qdiff("inspect", seeded()).words
    for part in "blk.*.ffn_down", "Q8_K activations", "+deq16":
        assert part in words
    assert "blk.1.ffn_down.weight" in qdiff("inspect", "-m", seeded(), "--tensors").out

    (tmp_path / "chat.json").write_text('[{"role": "user", "content": "One"}]')
    arguments = "--messages", tmp_path / "chat.json", "--system", "Zero", "-p", "Two", "--json"
    text = qdiff("inspect", seeded(), *arguments).json["prompt"]["text"]
    assert text.index("Zero") < text.index("One") < text.index("Two")
    assert qdiff("inspect", seeded(), "-p", "hi", "--raw", "--json").json["prompt"]["text"] == "hi"


def test_the_demo_names_another_prompt_when_the_first_does_not_fork(seeded, monkeypatch):
    path = seeded("llama", "Q4_K_M")
    models = [load(path, setup, threads=1) for setup in (demo.CPU, demo.METAL)]
    monkeypatch.setattr(demo, "demo_file", lambda *_: path)
    monkeypatch.setattr(inputs, "MAX_TOKENS", 2)
    by_outcome = {}
    for question in map(str, range(60)):
        ids = models[0].tokenizer.encode(demo.TEMPLATE.format(question))
        a, b = (model.generate(ids, 2).generated for model in models)
        by_outcome[a == b] = question
    agreeing, forking = by_outcome[True], by_outcome[False]
    monkeypatch.setattr(demo, "QUESTIONS", (agreeing, forking, "never asked"))

    first, second = qdiff("--json", "-t", 1).json["experiments"]
    assert (first["question"], second["question"]) == (agreeing, forking)
    assert [one["question"] for one in second["without_fork"]] == [agreeing]
    assert second["pairs"][0]["fork"]
    assert f'another prompt, "{forking}": they fork' in qdiff("-t", 1).words
