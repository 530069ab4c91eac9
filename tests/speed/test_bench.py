"""What `bench` does with timings, not how fast anything is."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support import peers
from support.skips import needs_posix

import qdiff
from qdiff.cli import main
from qdiff.engine.runner import Runner
from qdiff.reports.terminal.layout import render
from qdiff.reports.terminal.speed import speed_report
from qdiff.speed import measure

SMALL = {"prompt": 8, "generated": 2, "threads": 1}

# Stands in for llama-bench: flash attention is best for prefill, and worst for decode.
STAND_IN = """
import json, sys
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
if "--help" in sys.argv:
    print("--n-prompt --flash-attn <on|off> --repack <0|1>")
else:
    on, repack = flags["-fa"] == "on", flags["--repack"] == "1"
    rates = {"-p": 100 + 100 * on + 10 * repack, "-n": 30 - 20 * on - repack}
    rows = [{"n_gen": flag == "-n", "avg_ts": rate, "build_commit": "abc"}
            for flag, rate in rates.items() if flags[flag] != "0"]
    print(json.dumps(rows))
"""
LIKE_IK = """
import sys
if "--help" in sys.argv:
    print("-fa, --flash-attn (auto|on|off|0|1) -rtr, --run-time-repack")
    sys.exit(1)
rate = 10.5 + ("off" in sys.argv) + 2 * ("-rtr" in sys.argv)
print(f"| 1 | 2 | 2 | 6 | 0.1 | 99.0 | 0.1 | {rate} | 0.2 | 99.0 |", file=sys.stderr)
"""


@needs_posix
def test_a_peer_is_reported_at_its_best_settings_for_each_phase(seeded, tmp_path):
    peer = tmp_path / "llama-bench"
    peer.write_text(f"#!{sys.executable}{STAND_IN}")
    peer.chmod(0o755)
    speeds = qdiff.bench(seeded(), against=[peer], rounds=2, **SMALL)
    assert [(t.phase, t.samples, t.detail) for t in speeds.peers] == [
        ("prefill", (210, 210), "-fa on --repack 1"),
        ("decode", (30, 30), "-fa off --repack 0"),
    ]
    assert speeds.ratios(speeds.ours[1]) == {"llama-bench abc": speeds.ours[1].rate / 30}


@needs_posix
def test_a_setting_at_which_a_peer_fails_is_named_and_the_others_count(seeded, tmp_path):
    peer = tmp_path / "llama-bench"
    peer.write_text(f"#!{sys.executable}{STAND_IN}    sys.exit(on and repack)")
    peer.chmod(0o755)
    prefill, _ = qdiff.bench(seeded(), against=[peer], rounds=2, **SMALL).peers
    assert prefill.samples == (200, 200)
    assert prefill.detail == "-fa on --repack 0; failed with -fa on --repack 1"


@needs_posix
def test_a_peer_that_fails_at_every_setting_is_an_error(seeded, tmp_path):
    peer = tmp_path / "llama-bench"
    peer.write_text(f"#!{sys.executable}{STAND_IN}    sys.exit('no such model')")
    peer.chmod(0o755)
    with pytest.raises(qdiff.QdiffError, match=r"failed \(no such model\)"):
        qdiff.bench(seeded(), against=[peer], **SMALL)


def test_the_command_drives_real_llama_bench(seeded, capsys):
    peer = peers.program("llama-bench")
    flags = ["-m", str(seeded()), "-p", "8", "-n", "2", "-d", "4", "-r", "1", "-t", "1"]
    assert main(["bench", "exact", "f32", *flags, "--against", peer, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [len(row.get("ratios", ())) for row in rows] == [1, 1, 1, 1, 0, 0]
    assert all(row["rate"] > 0 for row in rows)


@needs_posix
def test_a_batched_bench_may_fail_after_its_help_and_log_its_table(seeded, tmp_path):
    script = tmp_path / "llama-batched-bench"
    script.write_text(f"#!{sys.executable}{LIKE_IK}")
    script.chmod(0o755)
    sizes = SMALL | {"prompt": 0}
    (peer,) = qdiff.bench(seeded(), against=[script], rounds=1, sequences=[2], **sizes).peers
    assert (peer.rate, peer.detail) == (13.5, "-fa off -rtr")


def test_batches_are_timed_beside_real_llama_batched_bench(seeded, capsys):
    flags = ["-m", str(seeded()), "-p", "0", "-n", "2", "-d", "4", "-r", "1", "-t", "1"]
    flags += ["-npl", "1,3", "--temp", "0.8", "--digest"]
    assert main(["bench", *flags, "--against", peers.program("llama-bench"), "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["sequences"] for row in rows] == [1, 3, 1, 3]
    for ours, theirs in zip(rows, rows[2:], strict=False):
        assert ours["ratios"] == {"llama-batched-bench": ours["rate"] / theirs["rate"]}


def test_a_batch_is_timed_with_digests_and_without_prompts_or_guesses(seeded, monkeypatch):
    draw, steps = Runner.draw, []

    def noted(runner, feeds, draws, hashed):
        steps.append(([len(feed.ids) for feed in feeds], hashed))
        return draw(runner, feeds, draws, hashed)

    monkeypatch.setattr(Runner, "draw", noted)
    monkeypatch.setattr(measure, "time", SimpleNamespace(perf_counter=lambda: len(steps)))
    repeating = qdiff.Sampling(0.5, logit_bias={9: 100})
    sizes = {"prompt": 0, "generated": 30, "depth": 5, "rounds": 1, "threads": 1}
    speeds = qdiff.bench(seeded(), sequences=[3], sampling=repeating, digest=True, **sizes)
    assert [(t.sequences, t.rate) for t in speeds.ours] == [(3, 3)]  # Three tokens a step.
    assert steps[-31:] == [([5] * 3, True), *[([1] * 3, True)] * 30]
    assert "3 sequences" in render(*speed_report([speeds]), width=100)


def test_the_report_labels_an_emulation(seeded, capsys):
    assert main(["bench", "candle-cpu", "-m", str(seeded()), "-p", "4", "-n", "1", "-r", "1"]) == 0
    assert "candle-cpu (emulated)" in capsys.readouterr().out


def test_the_label_survives_any_speed_and_a_narrow_terminal(seeded):
    speeds = qdiff.bench(seeded(), ["candle-cpu"], rounds=1, **SMALL)
    for rate in 0.1, 1e9:
        timed = replace(speeds, ours=tuple(replace(t, samples=(rate,)) for t in speeds.ours))
        pages = {width: render(*speed_report([timed]), width=width) for width in range(20, 101, 10)}
        for width, page in pages.items():
            assert "emulated  candle-cpu" in page
            assert width < 50 or page.count("candle-cpu (emulated)") == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"against": ["/no/such/program"]}, "cannot run"),
        ({"against": [sys.executable]}, "is not llama-bench"),
        ({"depth": 10**6}, "past the context"),
        ({"rounds": 0}, "nothing to time"),
        ({"sequences": [0]}, "number of sequences"),
        ({"sequences": [2], "against": ["/no/such/llama-batched-bench"]}, "cannot run"),
    ],
)
def test_bad_input_is_named(seeded, arguments, message):
    with pytest.raises(qdiff.QdiffError, match=message):
        qdiff.bench(seeded(), **SMALL, **arguments)


@needs_posix
def test_a_peer_that_aborts_is_quoted_without_its_stack(seeded, tmp_path):
    peer, logged = tmp_path / "llama-bench", "loading\nCUDA error\nlibggml.so(+0x1)[0x7f1]\nb[0x2]"
    peer.write_text(f"#!{sys.executable}\nraise SystemExit({logged!r})")
    peer.chmod(0o755)
    with pytest.raises(qdiff.QdiffError, match=r"failed \(CUDA error\)"):
        qdiff.bench(seeded(), against=[peer], **SMALL)
