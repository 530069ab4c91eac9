"""Finds the programs and packages that tests compare qdiff with."""

import importlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

# `.ci/peers` fills this folder: conda/ (llama.cpp, Ollama) and llama.cpp/ (its source).
PEERS = Path(os.environ.get("QDIFF_PEERS", Path(__file__).parents[2] / ".peers"))


def missing(what):
    """A missing peer fails in CI, and skips the test elsewhere."""
    message = f"{what} is missing: see DEVELOPERS.md"
    if os.environ.get("CI"):
        pytest.fail(message)
    pytest.skip(message)


def program(name):
    return shutil.which(name, path=PEERS / "conda" / "bin") or shutil.which(name) or missing(name)


def package(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        return missing(f"the package {name}")


def llama_cpp_source():
    folder = PEERS / "llama.cpp"
    return folder if folder.is_dir() else missing("llama.cpp's source")


def run(name, *arguments):
    """Run a peer's program and return what it printed."""
    command = [program(name), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    return done
