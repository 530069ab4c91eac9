import os
import subprocess
import sys

import pytest
from support.command_line import qdiff

from qdiff.cli import COMMANDS
from qdiff.engine.model import Model


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, check=False, **options
    )


def imported(*arguments):
    lines = python("-X", "importtime", "-m", "qdiff", *arguments).stderr.decode().splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}


def test_help_imports_nothing_heavy():
    modules = imported("--help")
    assert "qdiff.cli" in modules
    assert not {"numpy", "rich"} & modules


def test_run_imports_only_what_it_needs(seeded):
    modules = imported("run", "-m", seeded(), "-p", "hi", "-n", 1, "-t", 1)
    assert "numpy" in modules
    assert not {"rich", "gguf", "huggingface_hub", "safetensors", "jinja2", "wgpu"} & modules


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_and_json(name):
    outcome = qdiff(name, "--help")
    assert outcome.status == 0
    assert "--json" in outcome.out
    assert name in qdiff("--help").out


@pytest.mark.parametrize("command", ["run", "compare", "check"])
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-m", "missing.gguf", "-p", "hi"], "missing.gguf"),
        (["-m", "CUT", "-p", "hi"], "cut"),
        (["-p", "hi"], "no model"),
        (["-m", "MODEL", "-m", "MODEL", "-p", "hi"], "more than one model"),
        (["-m", "MODEL", "-p", ""], "empty"),
        (["-m", "MODEL", "--tokens", ""], "empty"),
        (["-m", "MODEL", "--tokens", "1,517"], "517 is out of range"),
        (["-m", "MODEL", "--tokens", "-1,2"], "-1 is out of range"),
        (["-m", "MODEL", "--tokens", "1,x"], "list of ids"),
        (["-m", "MODEL", "--tokens", "1,2", "--system", "Be brief."], "whole prompt"),
        (["-m", "MODEL", "--tokens", "1,2,3", "-c", "2"], "past the context"),
        (["-m", "MODEL", "-f", "missing.txt"], "missing.txt"),
        (["-m", "MODEL", "-p", "hi", "-n", "0"], "above 0"),
        (["-m", "MODEL", "-p", "hi", "--frobnicate"], "--frobnicate"),
        (["candel-cpu", "-m", "MODEL", "-p", "hi"], "Did you mean candle-cpu?"),
        (["candle-cpu:0.9", "-m", "MODEL", "-p", "hi"], "Did you mean candle-cpu:0.10?"),
        (["exact@cdua", "-m", "MODEL", "-p", "hi"], "Did you mean cuda?"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(seeded, tmp_path, command, arguments, cause):
    (tmp_path / "half.gguf").write_bytes(seeded().read_bytes()[:100_000])
    paths = {"MODEL": seeded(), "CUT": tmp_path / "half.gguf"}
    outcome = qdiff(command, *(paths.get(argument, argument) for argument in arguments))
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert cause in outcome.err


def test_a_prompt_may_look_like_an_option(seeded):
    for text in "-fix this", "--help", "-p":
        found = qdiff("inspect", "--raw", "-p", text, seeded(), "--json").json
        assert found["prompt"]["text"] == text


def test_a_mistyped_command_gets_a_hint():
    outcome = qdiff("comapre")
    assert outcome.status == 2
    assert "Did you mean compare?" in outcome.err


def test_the_demo_without_a_network_says_so_and_leaves_nothing(tmp_path):
    places = {"QDIFF_CACHE": str(tmp_path / "cache"), "HF_HUB_CACHE": str(tmp_path / "hub")}
    done = python("-m", "qdiff", env={**os.environ, **places, "HF_HUB_OFFLINE": "1"})
    assert (done.returncode, done.stdout, done.stderr.count(b"\n")) == (2, b"", 1)
    assert b"cannot download" in done.stderr
    assert not list(tmp_path.rglob("*.gguf*"))


def test_an_interrupt_is_quiet_and_saves_nothing(seeded, tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(Model, "stream", interrupt)
    outcome = qdiff("run", "-m", seeded(), "-p", "hi", "--save", tmp_path / "run")
    assert (outcome.status, outcome.err.strip(), list(tmp_path.iterdir())) == (130, "", [])


def test_a_closed_pipe_is_quiet(seeded):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "qdiff", "inspect", seeded()]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_an_ascii_terminal_gets_ascii_tables(seeded):
    arguments = "compare", "-m", seeded(), "-p", "hello", "-t", 1
    done = python("-m", "qdiff", *arguments, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0
    assert b"-------" in done.stdout
    assert b"\\u25" not in done.stdout
