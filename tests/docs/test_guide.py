"""Runs the examples of the guide and of capture.md, on a tiny model."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import checkpoints, peers
from support.skips import needs_posix
from support.texts import prose

import qdiff
from qdiff.cli import main

DOCS = Path(__file__).parents[2] / "docs"
JOBS = re.split(r"^## ", (DOCS / "guide.md").read_text("utf-8"), flags=re.MULTILINE)[1:]


def blocks(text):
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


@pytest.fixture
def folder(seeded, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(peers.program("llama-server")).parent), os.pathsep)
    for name, quantization in ("", "Q8_0"), ("-Q4_K_M", "Q4_K_M"), ("-BF16", "BF16"):
        (tmp_path / f"model{name}.gguf").symlink_to(seeded("llama", quantization))
    (tmp_path / "text.txt").write_text(prose(2500))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("QDIFF_CACHE", str(tmp_path / "cache"))
    return tmp_path


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.partition("\n")[0])
def test_the_guides_examples_do_what_it_says(job, folder, capsys):
    if "@webgpu" in job:
        peers.package("wgpu")
    assert blocks(job)
    for language, code in blocks(job):
        if language == "python":
            (folder / code.partition("\n")[0].removeprefix("# ")).write_text(code)
            continue
        for line in code.splitlines():
            program, *arguments = shlex.split(line, comments=True)
            if program == "pytest":
                command = [sys.executable, "-m", "pytest", "-p", "qdiff.pytest_plugin", *arguments]
                subprocess.run(command, check=True)
                continue
            said = re.search(r"# status (\d): (.*)", line)
            assert main(arguments) == (int(said[1]) if said else 0), line
            assert (said[2] if said else "") in capsys.readouterr().out


def snippet(marker):
    return next(
        code for _, code in blocks((DOCS / "capture.md").read_text("utf-8")) if marker in code
    )


def test_the_lines_for_pytorch_write_a_run_file(tmp_path, monkeypatch):
    torch = peers.package("torch")
    model, ids = checkpoints.build("llama").bfloat16(), torch.tensor([[5, 6, 7]])
    monkeypatch.chdir(tmp_path)
    exec(snippet("safetensors.torch"), {"torch": torch, "model": model, "ids": ids})
    run = qdiff.load_run("run.safetensors")
    assert (run.tokens.tolist(), run.calls) == ([5, 6, 7], [3])
    assert np.array_equal(run.logits, model(ids).logits[0].float().detach())


@needs_posix
def test_the_lines_for_c_write_a_run_file(tmp_path):
    call = "save_run(stdout, (int32_t[]){5, 6, 7}, 3, (float[]){1, 2, 3, -4.5}, 2, 2)"
    (tmp_path / "main.c").write_text(f"{snippet('save_run')}int main(void) {{ {call}; }}")
    subprocess.run("cc -Wall -Werror main.c && ./a.out > run", shell=True, cwd=tmp_path, check=True)
    run = qdiff.load_run(tmp_path / "run")
    assert (run.tokens.tolist(), run.logits.tolist()) == ([5, 6, 7], [[1, 2], [3, -4.5]])
