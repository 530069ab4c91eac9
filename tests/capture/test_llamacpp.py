import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from support import llama_cpp, peers

import qdiff
from qdiff.capture import LlamaCpp, local
from qdiff.capture.llamacpp import layout
from qdiff.capture.llamacpp.flags import read_flags
from qdiff.capture.llamacpp.library import find_library
from qdiff.cli import main
from qdiff.making.seeded import SHAPES, write_seeded
from qdiff.runs import load_run

FLOATS = "-fa off -ctk f32 -ctv f32"
IDS = list(range(100, 124))
each_build = pytest.mark.parametrize("build", llama_cpp.BUILDS)


def relative(got, wanted):
    return np.abs(got - wanted).max() / np.abs(wanted).max()


@each_build
@pytest.mark.parametrize("shape", ["llama3", "qwen2", "qwen3", "gemma3"])
def test_every_tap_is_the_value_of_that_name(seeded, shape, build):
    path = seeded(shape, "F32")
    with llama_cpp.engine(path, f"{FLOATS} -b 12 -ub 8", build) as engine:
        run = engine.run(IDS, 3, taps=True)
    assert run.calls == [8, 4, 8, 4, 1, 1]

    model = qdiff.load(path, "reference")
    nodes = [
        name for name in model.runner.graph().named if "~" not in name and "angles" not in name
    ]
    wanted = model.taps(run.tokens, nodes)
    got = {**run.taps, "logits": run.logits}
    assert got.keys() == wanted.keys()
    bound = 5e-3 if shape == "gemma3" else 1e-5  # Its GELU is a table of f16.
    assert max(relative(got[name], wanted[name]) for name in got) < bound
    assert run.generated == run.logits[-3:].argmax(1).tolist()


@each_build
@pytest.mark.parametrize(
    ("flags", "change"),
    [
        ("--rope-freq-base 500", {"rope_base": 500.0}),
        ("--override-kv llama.attention.layer_norm_rms_epsilon=float:0.01", {"epsilon": 0.01}),
        (
            "--rope-scale 4",
            {"metadata": {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0}},
        ),
    ],
)
def test_a_flag_does_what_the_same_value_in_the_file_does(seeded, tmp_path, flags, change, build):
    changed = write_seeded(tmp_path / "changed.gguf", replace(SHAPES["llama"], **change), "F32")
    with llama_cpp.engine(seeded("llama", "F32"), f"{FLOATS} {flags}", build) as engine:
        logits = engine.run(IDS, 0).logits
    assert relative(logits, qdiff.load(changed, "reference").logits(IDS)) < 1e-5
    assert relative(logits, qdiff.load(engine.file, "reference").logits(IDS)) > 1e-3


@pytest.mark.parametrize("flags", ["", "-fa off", "-fa on -ctk q8_0 -ctv q4_0 -ub 8"])
def test_logits_are_those_of_llama_results_with_the_same_flags(seeded, tmp_path, flags):
    # 16 tokens: llama-results aborts unless its arrays need no padding.
    path, output, text = seeded(), tmp_path / "results.gguf", "0123456789012345"
    peers.run(
        "llama-results", "-m", path, "-p", text, "-o", output, *f"-t 1 -dev none {flags}".split()
    )
    theirs = load_run(output, path)
    with llama_cpp.engine(path, flags) as engine:
        ours = engine.run(theirs.tokens, 0)
    assert theirs.tokens.tolist() == qdiff.load(path).tokenizer.encode(text)
    assert np.array_equal(ours.logits, theirs.logits)


def test_any_file_of_llama_debug_reads_as_the_last_position(seeded, tmp_path):
    path = seeded("llama", "F32")
    saving = "--save-logits", "--logits-output-dir", tmp_path, "-t", 1, "-dev", "none"
    peers.run("llama-debug", "-m", path, "-p", "Hello", *saving, *FLOATS.split())
    model = qdiff.load(path, "reference")
    files = list(tmp_path.iterdir())
    assert len(files) == 4
    for file in files:
        run = load_run(file, path)
        assert run.prompt == model.tokenizer.encode("Hello")
        assert relative(run.logits, model.logits(run.tokens, last=1)) < 1e-5

    (tmp_path / "llamacpp-model-tokens.bin").unlink()
    with pytest.raises(qdiff.QdiffError, match=r"-tokens\.bin beside it"):
        load_run(tmp_path / "llamacpp-model.bin", path)
    with pytest.raises(qdiff.QdiffError, match="not a whole output of llama-results"):
        load_run(path, path)


def test_landmarks_find_the_offsets_that_the_compiler_does(tmp_path):
    """Against llama.h itself, for each build that has one."""
    packaged = find_library(peers.program("llama-server"))
    builds = {packaged: [packaged.parents[1] / "include"]}
    if "native" in llama_cpp.BUILDS:
        source = peers.llama_cpp_source()
        builds[find_library(llama_cpp.NATIVE)] = [source / "include", source / "ggml/include"]
    for library, includes in builds.items():
        for name, find in ("model", layout.model_fields), ("context", layout.context_fields):
            defaults = f"struct llama_{name}_params p = llama_{name}_default_params();"
            program = f"{defaults} fwrite(&p, sizeof p, 1, stdout);"
            fields = find(compile_and_run(tmp_path, library, includes, program).ljust(512, b"\xa5"))
            program = "".join(
                f'printf("%zu ", offsetof(struct llama_{name}_params, {field}));'
                for field in fields
            )
            offsets = compile_and_run(tmp_path, library, includes, program).split()
            assert [offset for offset, _ in fields.values()] == list(map(int, offsets))


def compile_and_run(folder, library, includes, body):
    (folder / "main.c").write_text(f'#include "llama.h"\nint main(void) {{ {body} }}')
    linking = [library, f"-Wl,-rpath,{library.parent}", "-Wl,--allow-shlib-undefined"]
    command = ["cc", "main.c", *(f"-I{path}" for path in includes), *linking, "-o", "main"]
    subprocess.run(command, cwd=folder, check=True)
    return subprocess.run([folder / "main"], capture_output=True, check=True).stdout


@pytest.mark.parametrize("find", [layout.model_fields, layout.context_fields])
@pytest.mark.parametrize("byte", [b"\0", b"\xff"])
def test_an_unknown_layout_is_refused(find, byte):
    with pytest.raises(qdiff.QdiffError, match="capture server"):
        find(byte * 512)


def test_following_feeds_a_runs_tokens_in_its_calls(seeded):
    model = qdiff.load(seeded("llama", "F32"), "f32")
    first = qdiff.record(model, "Hi", 5, sampling=qdiff.Sampling(2.0))
    with llama_cpp.engine(model.file, FLOATS) as engine:
        run = engine.run(first)
    assert (run.followed, run.generated, run.calls) == (True, first.generated, first.calls)
    assert relative(run.logits[-5:], first.logits) < 1e-5


def test_a_long_prompt_keeps_its_last_rows_and_stops_at_the_context(seeded, monkeypatch):
    monkeypatch.setattr(local, "PROMPT_ROWS", 6)
    with llama_cpp.engine(seeded("llama", "F32"), f"{FLOATS} -ub 5 -c 26") as engine:
        run = engine.run(IDS, 100)
        with pytest.raises(qdiff.QdiffError, match="context"):
            engine.run(IDS * 2)
    assert run.row_positions.tolist() == list(range(18, 26))
    assert relative(run.logits, qdiff.load(engine.file, "f32").logits(run.tokens, last=8)) < 1e-5


def test_a_refusal_and_a_crash_are_each_one_line(seeded):
    with pytest.raises(qdiff.QdiffError, match=r"could not make a context: .*flash_attn"):
        llama_cpp.engine(seeded(), "-fa off -ctv q8_0").run(IDS)
    with pytest.raises(qdiff.QdiffError, match=r"no device CUDA7, only .*CPU"):
        llama_cpp.engine(seeded(), "-dev CUDA7")
    engine = llama_cpp.engine(seeded())
    engine._child.kill()
    with pytest.raises(qdiff.QdiffError, match=r"llama\.cpp crashed"):
        engine.run(IDS)
    with pytest.raises(qdiff.QdiffError, match="closed"):
        engine.run(IDS)


def test_a_missing_or_broken_library_is_named(seeded, tmp_path):
    with pytest.raises(qdiff.QdiffError, match="found no libllama"):
        LlamaCpp(seeded(), build=tmp_path)
    (tmp_path / "libllama.so").write_text("not a library")
    with pytest.raises(qdiff.QdiffError, match="cannot load"):
        LlamaCpp(seeded(), build=tmp_path)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("-ts 1,1", "cannot pass -ts"),
        ("-ctk q3_k", "not one of"),
        ("-ub 0", "out of range"),
        ("--override-kv a=float:x", "not KEY="),
        ("--rope-scale 0", "cannot be 0"),
        ("-fa", "expected one"),
    ],
)
def test_bad_flags_are_refused(flags, complaint):
    with pytest.raises(qdiff.QdiffError, match=complaint):
        read_flags(flags.split())


def test_the_command_records_a_run_that_diagnose_judges(seeded, tmp_path, capsys):
    model, output = ["-m", str(seeded("llama", "Q8_0"))], str(tmp_path / "run.safetensors")
    command = ["capture", "llama.cpp", *model, "-p", "What is Rust?", "-o", output, "-n", "8"]
    command += ["--build", peers.program("llama-server"), "-t", "1", "--json"]

    assert main([*command, "--", "-dev", "none", "-fa", "off"]) == 0
    assert json.loads(capsys.readouterr().out)["generated"] == load_run(output).generated
    assert main(["diagnose", output, *model, "-t", "1"]) == 0

    assert main([*command, "--taps", "--", "-dev", "none", "--rope-freq-base", "1000"]) == 0
    capsys.readouterr()
    assert main(["diagnose", output, *model, "-t", "1", "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert (found["causes"], found["layer"], found["op"]) == (["rope-base"], 0, "rope_q")

    assert main([*command, "--url", "localhost"]) == 2
    assert "--url is for server" in capsys.readouterr().err


def test_a_machine_without_llama_cpp_is_told_to_install_it(seeded, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    with pytest.raises(qdiff.QdiffError, match="Install it"):
        LlamaCpp(seeded())
