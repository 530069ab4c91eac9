import json
import shutil

import pytest

from qdiff.cli import main


@pytest.fixture
def command(quality_job, tmp_path, journals):
    (tmp_path / "text").write_text(quality_job["text"], encoding="utf-16")
    (tmp_path / "prompts").write_text("One\r\n\r\nTwo\r\n")
    (tmp_path / "empty").touch()
    odd = shutil.copy(quality_job["models"][1], tmp_path / "<b>[red]\x1b.gguf")
    words = ["quality", "-m", quality_job["models"][0], "-m", odd, "-f", tmp_path / "text"]
    words += ["--reference", quality_job["reference"], "-c", 32, "--chunks", 8, "-t", 1]
    return lambda *more: main(list(map(str, [*words, *more])))


def test_json_has_a_row_for_each_file_and_setup(command, capsys):
    assert command("candle-cpu", "candle-metal", "--json") == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["version"], found["yardstick"], found["tokens"]) == (1, "exact", 8 * 15)
    assert [row["setup"] for row in found["rows"]] == ["candle-cpu", "candle-metal"] * 2
    for row in found["rows"]:
        for name in "mean_kl", "top1_agreement", "perplexity":
            low, high = row[f"{name}_interval"]
            assert low < row[name] <= high
    cpu, metal = found["rows"][:2]
    assert cpu["weights_kl"] == metal["weights_kl"]
    assert cpu["arithmetic_kl"] > 100 * metal["arithmetic_kl"]


def test_reports_label_emulation_and_keep_names_as_text(command, capsys, tmp_path):
    page = tmp_path / "new" / "page.html"
    flags = "--prompts", tmp_path / "prompts", "--raw", "-n", 3, "--html", page
    assert command("candle-metal", "exact", *flags) == 0
    printed, html = capsys.readouterr().out, page.read_text("utf-8")
    assert r"<b>[red]\x1b candle-metal*" in printed
    assert r"&lt;b&gt;[red]\x1b candle-metal*" in html
    for report in printed, html:
        assert "\x1b" not in report
        assert "emulated" in report
        assert "share of 2 prompts" in report
        assert "cannot tell apart Q8_0 candle-metal* and Q8_0 exact." in report
    assert html.count("<svg") == 3


def test_one_chunk_is_reported_without_intervals(command, capsys, tmp_path):
    assert command("--chunks", 1, "--html", tmp_path / "page.html") == 0
    printed = capsys.readouterr().out
    assert "too little text" in printed
    assert "±" not in printed


@pytest.mark.parametrize(
    ("flag", "name", "message"),
    [
        ("-f", "empty", "the text is empty"),
        ("-f", "absent", "cannot read"),
        ("--prompts", "empty", "has no prompts"),
        ("--html", "empty/page.html", "cannot write"),
        ("--reference", ".", "config.json"),
    ],
)
def test_bad_input_is_one_line(command, capsys, tmp_path, flag, name, message):
    assert command(flag, tmp_path / name) == 2
    printed = capsys.readouterr()
    assert not printed.out
    assert message in printed.err
    assert printed.err.count("\n") == 1
