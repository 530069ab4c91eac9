"""What a script relies on: `--require identical`, and that no input is ever lost or misread."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from support.command_line import qdiff as command
from support.skips import needs_posix

import qdiff
from qdiff import QdiffError, Run
from qdiff.runs import excerpts, rows


@pytest.fixture(scope="module")
def path(seeded):
    return seeded("llama", "Q8_0")


@pytest.fixture(scope="module")
def run(path):
    made = qdiff.record(qdiff.load(path, "f32", threads=1), "hello", 8, ignore_eos=True)
    return Run(made.tokens, made.logits)


def with_logit(run, value):
    logits = run.logits.copy()
    logits[3, logits[3].argmin()] = value
    return replace(run, logits=logits)


def with_tap(run, value):
    width = 256
    return replace(run, taps={"embed": np.full((1, width), value, np.float32)})


PAIRS = {
    "a banned token": lambda run: (run, with_logit(run, -np.inf)),
    "the sign of zero": lambda run: (with_logit(run, 0.0), with_logit(run, -0.0)),
    "NaN in both": lambda run: (with_logit(run, np.nan),) * 2,
    "a shift of each row": lambda run: (run, replace(run, logits=run.logits + np.float64(2))),
    "an early stop": lambda run: (run, Run(run.tokens[:-7], run.logits[:1])),
    "rows that end early": lambda run: (
        run,
        Run(run.tokens, run.logits[:-2], positions=run.row_positions[:-2]),
    ),
    "a tap": lambda run: (with_tap(run, 1), with_tap(run, 2)),
    "no logits": lambda run: (Run(run.tokens, prompt_length=len(run.prompt)),) * 2,
}


def compared(pair, path, folder):
    for name, side in zip("ab", pair, strict=True):
        side.save(folder / name)
    gate = "--require", "identical", "--no-reference", "--json"
    return command("compare", folder / "a", folder / "b", "-m", path, "-t", 1, *gate)


@pytest.mark.parametrize("difference", PAIRS)
def test_identical_means_the_same_tokens_length_and_bits(path, run, tmp_path, difference):
    done = compared(PAIRS[difference](run), path, tmp_path)
    assert (done.status, done.json["pairs"][0]["identical"]) == (1, False)
    assert done.json["verdict"] != "identical" or difference == "no logits"


def test_the_same_banned_token_on_both_sides_is_identical(path, run, tmp_path):
    assert compared([with_logit(run, -np.inf)] * 2, path, tmp_path).status == 0


def test_a_judge_does_not_call_a_shorter_run_identical(path, run):
    found = qdiff.Judge(path, threads=1).compare(*PAIRS["an early stop"](run))
    assert (found.verdict, found.causes) == ("expected", ())
    assert f"stops after {len(run.tokens) - 6} tokens" in found.summary


@pytest.mark.parametrize(
    "spelling",
    ["same", "relative", pytest.param("symlink", marks=needs_posix), "hard link", "new folder"],
)
def test_no_output_replaces_an_input(path, run, tmp_path, monkeypatch, spelling):
    monkeypatch.chdir(tmp_path)
    model, saved, text = (tmp_path / name for name in ("m.gguf", "run.npz", "text.txt"))
    model.write_bytes(path.read_bytes())
    run.save(saved)
    text.write_text("some words " * 20)
    before = [file.read_bytes() for file in (model, saved, text)]
    cases = [
        (saved, "compare", saved, "exact", "--html"),
        (saved, "diagnose", saved, "--reproducer"),
        (saved, "run", "--follow", saved, "--save"),
        (text, "run", "-f", text, "--save"),
        (text, "diagnose", "-p", "Hi", "--text-file", text, "--html"),
        (text, "capture", "llama.cpp", "-p", "Hi", "--chat-template-file", text, "-o"),
        (model, "quality", "--reference", path, "-f", text, "--html"),
    ]
    for index, (source, *words) in enumerate(cases):
        names = {"same": source, "relative": source.name, "new folder": f"no/../{source.name}"}
        output = names.get(spelling, tmp_path / f"link{index}")
        if spelling not in names:
            (output.symlink_to if spelling == "symlink" else output.hardlink_to)(source)
        done = command(*words, output, "-m", model)
        assert (done.status, done.out) == (2, ""), words
        assert "would be lost" in done.err
    assert [file.read_bytes() for file in (model, saved, text)] == before


@pytest.mark.parametrize("flag", ["-np", "-fa", "-ctk", "-ts", "-mg", "-sm", "-temp", "-hff"])
def test_an_unknown_flag_is_not_read_as_a_short_one_and_its_value(path, flag):
    done = command("compare", "-m", path, "-p", "Hi", flag, "1")
    assert done.status == 2
    assert f"there is no option {flag}" in done.err


def test_a_number_may_still_be_joined_to_its_flag(path):
    done = command("run", "-m", path, "-p", "-fa", "-n2", "-t1", "--ignore-eos", "--json")
    assert len(done.json["generated"]) == 2


def test_any_subset_of_the_optional_arrays_gives_a_result_or_one_line(path, run):
    best = np.argsort(-run.logits)[:, :5]
    logprobs = run.logits - np.logaddexp.reduce(run.logits, 1, keepdims=True)
    options = [
        {"logits": run.logits},
        {"top_ids": best, "top_logprobs": np.take_along_axis(logprobs, best, 1)},
        {"positions": run.row_positions},
        {"prompt_length": len(run.prompt)},
        {"batch_sizes": run.calls},
        {"next_token": best[-1, 0]},
    ]
    judge, judged = qdiff.Judge(path, threads=1), 0
    for chosen in itertools.product(*([{}, option] for option in options)):
        try:
            subset = Run(run.tokens, **{n: x for part in chosen for n, x in part.items()})
            found = judge.diagnose(subset), judge.compare(subset, run)
        except QdiffError:
            continue
        assert "bug" not in [each.verdict for each in found], chosen
        judged += 1
    assert judged >= 48


@pytest.mark.parametrize(("shift", "which"), [(-1, "earlier"), (1, "later")])
def test_rows_that_are_off_by_one_are_the_files_mistake(path, run, tmp_path, shift, which):
    tokens = np.append(run.tokens, run.logits[-1].argmax()) if shift < 0 else run.tokens[:-1]
    Run(tokens, run.logits).save(tmp_path / "run")
    for words in ["diagnose"], ["compare", "f32"]:
        done = command(*words, tmp_path / "run", "-m", path, "-t", 1)
        assert done.status == 2
        assert f"off by one: each is the model's row for one position {which}" in done.err


def test_rows_that_are_merely_very_wrong_are_not_off_by_one():
    truth = np.random.default_rng(0).normal(0, 1, (16, 512))
    truth[np.arange(16), np.arange(16)] = -50
    ids = np.arange(16)[:, None] + [0, 100, 200]
    run = Run(np.arange(16), top_ids=ids, top_logprobs=np.tile([-1.0, -2.0, -3.0], (16, 1)))
    assert excerpts.misalignment(run, truth.__getitem__) is None


@pytest.mark.parametrize("token", [None, 301])
def test_other_tokens_from_the_same_bits_are_no_rounding(path, run, token):
    sides = [replace(run, next_token=one, followed=True) for one in (token, 300)]
    found = qdiff.compare(path, sides, threads=1)
    assert (found.verdict, found.causes) == ("expected", ())


@pytest.mark.parametrize("name", ["run.npz", "run.safetensors"])
def test_a_run_that_is_too_long_for_memory_keeps_every_bit(path, run, tmp_path, monkeypatch, name):
    for place in "qdiff.runs.rows", "qdiff.runs.containers":
        monkeypatch.setattr(f"{place}.IN_MEMORY_BYTES", 1000)
        monkeypatch.setattr(f"{place}.BLOCK_BYTES", 3000)
    stored = rows.gathered(iter(run.logits), np.float32, *run.logits.shape)
    assert not isinstance(stored.base.base.obj, bytearray)
    replace(run, logits=stored).save(tmp_path / name)
    assert qdiff.load_run(tmp_path / name, path).logits.tobytes() == run.logits.tobytes()


def test_one_broken_row_of_a_long_run_is_judged(path, monkeypatch):
    monkeypatch.setattr(excerpts, "JUDGED_LOGITS", 0)
    monkeypatch.setattr(excerpts, "LEAST_JUDGED_ROWS", 16)
    tokens = np.random.default_rng(0).integers(3, 300, 100)
    logits = qdiff.load(path, "f32", threads=1).logits(tokens)
    judge = qdiff.Judge(path, threads=1)
    found = judge.diagnose(Run(tokens, logits, batch_sizes=[100], followed=True))
    assert found.verdict != "bug"
    assert "Each of the 100 rows" in found.evidence[-1]
    logits[77] = logits[77, ::-1].copy()
    assert judge.diagnose(Run(tokens, logits, batch_sizes=[100], followed=True)).verdict == "bug"
