"""Sides that have no logits, and a model that qdiff cannot run."""

import shlex
from dataclasses import replace

import numpy as np
import pytest
from support import gguf_files, peers
from support.command_line import qdiff as command

import qdiff
from qdiff.text.intended import IntendedPrompt


@pytest.fixture(scope="module")
def model(smol):
    return qdiff.load(smol("Q4_K_M"), "candle-cpu", threads=1)


def test_two_texts_show_their_fork_its_margin_and_their_presets(model, tmp_path):
    """The demo's own fork."""
    prompt = "<|im_start|>user\nWhat is Rust?<|im_end|>\n<|im_start|>assistant\n"
    ids, names = model.tokenizer.encode(prompt), [tmp_path / "cpu.txt", tmp_path / "gpu.txt"]
    a, b = (model.under(s).generate(ids, 20).generated for s in ("candle-cpu", "candle-metal"))
    at = next(at for at, (x, y) in enumerate(zip(a, b, strict=True)) if x != y)
    for name, tokens in zip(names, (a, b), strict=True):
        name.write_text(model.tokenizer.decode(tokens[: at + 2]) + "\n")
    given = "-m", model.file.path, "--raw", "-p", prompt, "-t", 1, "--html", tmp_path / "page"
    found = command("compare", *names, *given, "--json").json

    (pair,), row = found["pairs"], model.under("f32").logits([*ids, *a[:at]], last=1)[0]
    assert (found["verdict"], pair["fork"]) == ("expected", at + 1)
    margins = [one["margin"] for one in pair["candidates"]]
    assert margins == pytest.approx([row[a[at]] - row[b[at]], row[b[at]] - row[a[at]]], abs=1e-4)
    cpu, gpu = (run["presets"] for run in found["runs"])
    assert ("candle-cpu" in cpu, "candle-metal" in gpu, set(cpu) & set(gpu)) == (True, True, set())
    assert found["causes"][0] == "activation-quantization"
    assert "CANDLE_DEQUANTIZE_ALL=1" in found["next_step"]
    assert "under f32" in (tmp_path / "page").read_text("utf-8")


ANSWER = 'You ask "Hi there"?\n\n  {"a": 1}'
PRINTED = {
    "plain": "{answer}\n\n",
    "Windows": "\ufeff{answer}\r\n",
    "candle": "avx: true, neon: false\nloaded 291 tensors\nmodel built\n{prompt}{answer}\n\n"
    "  13 prompt tokens processed: 9.1 token/s\n  19 tokens generated: 8.2 token/s\n",
    "llama-completion": "\x1b[33m{bare}\x1b[0m{answer} [end of text]\n\n\n",
    "llama-cli": "build : b9222\n\n> Hi there\n\n{answer}\n\n[ Prompt: 9.1 t/s ]\n",
    "mlx_lm": "==========\n{answer}\n==========\nPrompt: 13 tokens, 9.1 tokens-per-sec\n",
    "Ollama": "{answer}\n\ntotal duration:       1.2s\nload duration:        3ms\n",
}


@pytest.mark.parametrize("program", PRINTED)
def test_a_text_is_read_without_what_its_program_printed_around_it(model, tmp_path, program):
    meant = IntendedPrompt.of("Hi there", model.file, model.tokenizer)
    bare = model.tokenizer.decode(meant.prompt.ids, special=False)
    printed = PRINTED[program].format(answer=ANSWER, prompt=meant.prompt.text, bare=bare)
    (tmp_path / "llamacpp-cpu.txt").write_text(printed)
    run = qdiff.load_run(tmp_path / "llamacpp-cpu.txt", model.file, prompt=meant)
    assert (run.text, bool(run.remarks)) == (ANSWER, program not in ("plain", "Windows"))


def test_a_text_may_be_json_and_needs_its_prompt(seeded, tmp_path):
    (tmp_path / "a.txt").write_text('{"name": "Rust"}')
    assert qdiff.load_run(tmp_path / "a.txt", seeded(), prompt="Hi").text == '{"name": "Rust"}'
    (tmp_path / "a.txt").write_text("Rust\xa0is", "utf-8")
    assert (
        "copied from a page" in qdiff.load_run(tmp_path / "a.txt", seeded(), prompt="Hi").remarks[0]
    )
    assert "Give its prompt with -p" in command("compare", tmp_path / "a.txt", "-m", seeded()).err


def test_the_next_step_has_the_engines_own_words(seeded):
    path = seeded("llama", "Q8_0")
    found = qdiff.compare(path, ["llamacpp-cpu", "f32"], "Hi", 4, cures=False, threads=1)
    quantize = shlex.split(found.diagnosis.next_step.split("`")[1])
    assert quantize[:3] == ["llama-quantize", "--allow-requantize", str(path)]


def test_a_family_that_qdiff_cannot_run_is_captured_and_measured(seeded, tmp_path):
    known = seeded("llama", "Q8_0")
    path = gguf_files.rewritten(known, tmp_path / "other.gguf", "internlm2")
    capture = "capture", "llama.cpp", "-m", path, "--build", peers.program("llama-server")
    a, b, broken = (tmp_path / name for name in ("a", "b", "broken"))
    flags = "--", "-t", 1, "-dev", "none"
    assert command(*capture, "-p", "Hello", "-n", 4, "-o", a, *flags).status == 0
    assert command(*capture, "--follow", a, "-o", b, *flags, "-ctk", "q8_0").status == 0
    assert "without --taps" in command(*capture, "--follow", a, "-o", b, "--taps", *flags).err

    x, y = qdiff.load_run(a), qdiff.load_run(b)
    done = command("compare", a, b, "-m", path, "--json", "--html", tmp_path / "page")
    assert (done.status, done.json["verdict"]) == (3, "inconclusive")
    largest = np.abs(x.logits - y.logits).max()
    assert done.json["pairs"][0]["max_abs_diff"] == pytest.approx(largest)
    assert command("compare", a, a, "-m", path, "--require", "identical").status == 0
    replace(x, logits=x.logits * np.nan).save(broken)
    assert command("compare", a, broken, "-m", path, "--json").json["off"] == [str(broken)]
    assert "Only two run files" in command("compare", a, "f32", "-m", path).err


@pytest.mark.parametrize("end", [b"\xe2\x82", b"\xf0\n\n", "\ufffd".encode()])
def test_a_last_character_that_was_cut_short_is_left_out(seeded, tmp_path, end):
    (path := tmp_path / "a.txt").write_bytes(b"It costs" + end)
    assert qdiff.load_run(path, seeded(), prompt="Hi").text == "It costs"
    path.write_bytes(b"It c\xf4sts" + end)
    with pytest.raises(qdiff.QdiffError, match="not UTF-8"):
        qdiff.load_run(path, seeded(), prompt="Hi")
