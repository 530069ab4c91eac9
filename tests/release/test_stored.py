"""Files that release 6eafcb2 wrote, and outputs that it gave. Never write them again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from release import stored
from support.command_line import qdiff as command

import qdiff

PINNED = json.loads(Path(__file__).with_name("outputs.json").read_text())
RUNS = "run.safetensors", "run.npz"


@pytest.mark.parametrize("name", RUNS)
def test_a_run_file_opens_with_all_that_it_holds(seeded, name):
    run = qdiff.load_run(stored.FOLDER / name, seeded())
    model = qdiff.load(seeded(), "exact:1", threads=1)
    assert list(run.prompt) == stored.IDS
    assert [list(run.generated), run.text, run.digest] == PINNED["run"]
    np.testing.assert_array_equal(run.logits, model.logits(run.tokens, last=3))
    tap = model.taps(run.tokens, [stored.TAP])[stored.TAP]
    np.testing.assert_array_equal(run.taps[stored.TAP], tap)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_file_is_compared_and_diagnosed(seeded, name):
    arguments = stored.FOLDER / name, "-m", seeded(), "-t", 1
    assert command("compare", "exact:1", *arguments, "--require", "identical").status == 0
    assert command("diagnose", *arguments).status == 0


@pytest.mark.parametrize("name", [*RUNS, "receipt.safetensors"])
def test_a_stored_run_verifies_against_its_model_only(seeded, name):
    arguments = "verify", stored.FOLDER / name, "-t", 1, "--json", "-m"
    found = command(*arguments, seeded())
    assert (found.status, found.json["verified"]) == (0, True)
    assert found.json["digest"] == PINNED["receipt" if "receipt" in name else "run"][2]
    assert command(*arguments, seeded("llama", "Q8_0")).json["failure"] == "model"


def test_a_receipt_opens_with_its_sampling(seeded):
    receipt = qdiff.load_run(stored.FOLDER / "receipt.safetensors", seeded())
    assert [list(receipt.generated), receipt.text, receipt.digest] == PINNED["receipt"]
    assert receipt.sampling == qdiff.Sampling(**stored.SAMPLING)
    assert receipt.logits is None


@pytest.mark.parametrize("kind", ["Text", "ids", "floats"])
def test_expected_outputs(seeded, expected_output, request, kind):
    """The fixture finds the release's files in `expected/`, under the names that it gave them."""
    if request.config.getoption("--qdiff-update"):
        pytest.skip("the release's files are never replaced")
    model = qdiff.load(seeded(), "exact:1", threads=1)
    generation = model.generate(stored.IDS, 6)
    output = {
        "Text": generation.text,
        "ids": generation.generated,
        "floats": model.logits(stored.IDS, last=1),
    }[kind]
    expected_output(output, device="any")
    expected_output(output, device="any")  # A second call has a file of its own.
    with pytest.raises(AssertionError, match="has changed"):
        expected_output(output + output, device="other")


def test_a_quality_journal_resumes_after_its_finished_tasks(seeded, tmp_path, monkeypatch):
    journals = shutil.copytree(stored.FOLDER / "quality", tmp_path / "quality")
    monkeypatch.setenv("QDIFF_CACHE", str(tmp_path))
    counts = []
    quality = qdiff.measure_quality(
        **stored.quality_job(seeded(), seeded("llama", "Q8_0")),
        progress=lambda label, done=0, total=0: counts.append((done, total)),
    )
    # Four of the five tasks are in the journal: every chunk, and one prompt.
    assert [done for done, total in counts if total == 5] == [4, 5]
    figures, forks = stored.figures(quality)
    assert figures == pytest.approx(PINNED["quality"][0], rel=1e-9)
    assert forks == PINNED["quality"][1]
    assert not list(journals.iterdir())


@pytest.mark.parametrize("case", PINNED["generations"])
def test_batches_sessions_and_streams_give_the_same_tokens(seeded, case):
    shape, how = case.split()
    found = stored.generations(seeded(shape), stored.SAMPLING if how == "sampled" else {})
    assert found == PINNED["generations"][case]
