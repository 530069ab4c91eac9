"""pytest in a folder of its own, as the author of an engine would run it."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from support import peers

import qdiff
from qdiff.testing.expected import ExpectedOutput

PLUGIN = "qdiff.pytest_plugin"


def test_installing_qdiff_registers_the_plugin():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["entry-points"]["pytest11"] == {"qdiff": PLUGIN}


def run_pytest(folder, *arguments, **variables):
    # The plugin is named, so that this also works from a checkout that is not installed.
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **variables}
    command = [sys.executable, "-m", "pytest", "-q", "-p", PLUGIN, *arguments]
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, check=False
    ).stdout


ENGINE_TESTS = """
import os, random, pytest
from qdiff.capture import LlamaCpp
from qdiff.testing import assert_greedy_text, assert_logits_close

MODEL = os.environ["MODEL"]

@pytest.fixture(scope="module")
def engine():
    with LlamaCpp(MODEL, "-t 1 -dev none " + os.environ["FLAGS"], build=os.environ["BUILD"]) as it:
        yield it

@pytest.fixture(scope="module", params=range(int(os.environ["PROMPTS"])))
def run(request, engine):
    return engine.run(random.Random(request.param).sample(range(3, 517), 4 + request.param % 9), 8)

def test_logits(run):
    assert_logits_close(run.logits, run.tokens, MODEL, batch_sizes=run.batch_sizes)

def test_text(run):
    assert_greedy_text(run.generated, run.prompt, MODEL)
"""


def test_the_assertions_pass_real_llama_cpp_and_fail_a_wrong_base(seeded, tmp_path):
    """benchmarks/assertions.py does the same with more prompts, on any model."""
    (tmp_path / "test_engine.py").write_text(ENGINE_TESTS)
    setting = {"MODEL": str(seeded("llama", "Q8_0")), "BUILD": peers.program("llama-server")}
    assert "40 passed" in run_pytest(tmp_path, FLAGS="", PROMPTS="20", **setting)
    printed = run_pytest(
        tmp_path, "--tb=short", FLAGS="--rope-freq-base 1000", PROMPTS="3", **setting
    )
    assert "6 failed" in printed
    assert "bug (rope-base)" in printed


def test_the_fixture_keeps_an_output_for_each_device(tmp_path):
    (tmp_path / "test_text.py").write_text(
        "import os\n"
        "def test_it(expected_output):\n"
        "    expected_output(os.environ['TEXT'], os.environ['DEVICE'])\n"
    )
    assert "No output is stored for cuda" in run_pytest(tmp_path, TEXT="one", DEVICE="cuda")
    assert "1 passed" in run_pytest(tmp_path, "--qdiff-update", TEXT="one", DEVICE="cuda")
    assert "1 passed" in run_pytest(tmp_path, "--qdiff-update", TEXT="other", DEVICE="metal")
    assert "1 passed" in run_pytest(tmp_path, TEXT="one", DEVICE="cuda")
    printed = run_pytest(tmp_path, TEXT="one", DEVICE="metal")
    assert "from character 2 it is 'ne', and was 'ther'" in printed
    stored = json.loads((tmp_path / "expected/test_text/test_it.cuda.json").read_text())
    assert stored == {"version": 1, "output": "one"}


@pytest.fixture
def fixture_for(tmp_path):
    return lambda update=False, test="test_it": ExpectedOutput(tmp_path, test, update)


def test_floats_are_compared_within_atol_and_nan_never_passes(fixture_for):
    fixture_for(update=True)(np.array([[1.0, -np.inf]]))
    fixture_for()(np.array([[1.01, -np.inf]]), atol=0.1)
    for changed in [[1.01, -np.inf]], [[np.nan, -np.inf]], [1.0, -np.inf]:
        with pytest.raises(AssertionError, match="has changed"):
            fixture_for()(np.array(changed))


def test_calls_and_similar_names_do_not_share_a_file(fixture_for, tmp_path):
    for test in ("test[a/b]", "test[a-b]", "test[A-b]"):
        expected = fixture_for(True, test)
        expected([1, 2])
        expected([3])
    assert len({path.name.lower() for path in tmp_path.iterdir()}) == 6
    with pytest.raises(AssertionError, match=r"from token 3 it is \[3\], and was \[\]"):
        fixture_for(test="test[a/b]")([1, 2, 3])


def test_a_changed_output_is_diagnosed(fixture_for, seeded):
    path, ids = seeded("llama", "Q8_0"), [5, 6, 7]
    fixture_for(update=True)(qdiff.load(path, "f32").logits(ids))
    with pytest.raises(AssertionError, match=r"The new output: expected \(activation-quant"):
        fixture_for()(qdiff.load(path, "candle-cpu").logits(ids), model=path, prompt=ids)


@pytest.mark.parametrize(
    ("stored", "complaint"), [('{"version": 2}', "unknown format version 2"), ("<<<<", "damaged")]
)
def test_a_stored_output_that_cannot_be_read_says_why(fixture_for, tmp_path, stored, complaint):
    (tmp_path / "test_it.cuda.json").write_text(stored)
    with pytest.raises(qdiff.QdiffError, match=complaint):
        fixture_for()("text", "cuda")
