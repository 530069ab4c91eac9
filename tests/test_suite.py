"""What the test command itself promises."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = """
import shutil, pytest
from support import peers

def test_width(): assert shutil.get_terminal_size().columns == 100
def test_source(): peers.llama_cpp_source()
def test_program(): peers.missing("ollama")
def test_package(): peers.package("no_such_package")
def test_gpu(): pytest.skip("needs a real GPU: there is no driver")
"""


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_run_ignores_the_terminal_and_ends_with_what_it_skipped(workers, tmp_path):
    tests = Path(__file__).parent
    shutil.copy(tests / "conftest.py", tmp_path)
    (tmp_path / "test_example.py").write_text(EXAMPLE)
    command = [sys.executable, "-m", "pytest", "-p", "xdist.plugin", "-n", workers]
    changes = {
        "CI": "",
        "COLUMNS": "43",
        "QDIFF_PEERS": str(tmp_path),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": os.pathsep.join([str(tests), *filter(None, [os.getenv("PYTHONPATH")])]),
    }
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | changes, capture_output=True, text=True, check=True
    )
    *_, counts, last = done.stdout.splitlines()
    assert "1 passed, 4 skipped" in counts
    assert last == (
        "Skipped: 2 need llama.cpp or Ollama (run .ci/peers); "
        '1 need a package (pip install ".[test]"); 1 need an NVIDIA GPU.'
    )
