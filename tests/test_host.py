"""The commands as real processes, with what differs by system. `.ci/variant windows` runs these."""

import datetime
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.server import serving

import qdiff
from qdiff import host
from qdiff.errors import QdiffError
from qdiff.storage import replacing
from qdiff.text.chat import render

PROMPT = "Grüße, 世界"
on_windows = pytest.mark.skipif(sys.platform != "win32", reason="only Windows behaves so")


@pytest.fixture(scope="module")
def model(seeded, tmp_path_factory):
    folder = tmp_path_factory.mktemp("host") / "Мои модели 模型"
    folder.mkdir()
    return Path(shutil.copy(seeded(), folder / "a modèl.gguf"))


def command(*arguments):
    words = [sys.executable, "-m", "qdiff", *map(str, arguments)]
    done = subprocess.run(words, input=b"", capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def test_the_machine_is_described():
    assert host.cpu_name()
    assert 1 <= host.default_threads() <= os.cpu_count()
    assert 2**28 < host.physical_memory() < 2**46


def test_a_run_in_any_script_is_saved_verified_compared_and_diagnosed(model):
    saved, page = model.with_name("квитанция.safetensors"), model.with_name("页.html")
    printed = command("run", "-m", model, "-p", PROMPT, "-n", 12, "-t", 1, "--save", saved)
    assert not printed.isascii()
    assert "\\u" not in printed  # A legacy code page would need escapes.
    assert PROMPT in qdiff.load(model, threads=1).tokenizer.decode(qdiff.load_run(saved).prompt)
    assert qdiff.verify(saved, model).verified
    assert qdiff.diagnose(saved, model).verdict in ("identical", "expected")
    found = command("compare", saved, "candle-cpu", "-m", model, "-t", 1, "--html", page, "--json")
    assert json.loads(found)["verdict"] == "expected"
    assert saved.name in page.read_text(encoding="utf-8")


def test_a_reader_that_leaves_early_causes_no_traceback(model):
    words = [sys.executable, "-m", "qdiff", "run", "-m", model, "--tokens", "1", "-n", "5"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(words, **pipes) as process:
        process.stdout.close()
        assert b"Error" not in process.stderr.read()
    assert process.returncode == 141


def test_the_server_gives_the_librarys_text(model):
    expected = qdiff.load(model, threads=1).generate([1, 2, 3], 4).text
    with serving.command("-m", model, "-t", 1) as server:
        answer = server.post("/v1/completions", prompt=[1, 2, 3], max_tokens=4, temperature=0)
        assert answer["choices"][0]["text"] == expected
        assert server.chat(PROMPT)["usage"]["completion_tokens"]


def test_a_template_writes_the_same_date_on_every_system():
    template = "{{ strftime_now('%-d %b %Y, 100%%-') }}"
    assert render(template, [], date=datetime.date(2025, 3, 4)) == "4 Mar 2025, 100%-"


def test_a_quoted_path_comes_back_whole(model):
    assert host.split_words(f"-m {host.quote(str(model))} -t 1") == ["-m", str(model), "-t", "1"]


@on_windows
def test_a_file_that_is_open_is_kept_and_the_error_says_why(tmp_path):
    path = tmp_path / "open"
    path.write_text("old")
    with path.open(), pytest.raises(QdiffError, match="has it open"), replacing(path) as scratch:
        scratch.write_text("new")
    assert [one.read_text() for one in tmp_path.iterdir()] == ["old"]
