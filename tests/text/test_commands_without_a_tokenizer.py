"""Ids need no tokenizer, in any command."""

import gguf
import pytest
from support.command_line import qdiff
from support.gguf_files import write_gguf

IDS = "--tokens", "1,300,301"


@pytest.fixture(scope="module")
def model(seeded, tmp_path_factory):
    source = gguf.GGUFReader(seeded("llama", "Q8_0"))
    metadata = {
        key: (field.contents(), field.types[-1])
        for key, field in source.fields.items()
        if key.startswith("llama.")
    }
    tensors = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in source.tensors}
    path = tmp_path_factory.mktemp("no-tokenizer") / "model.gguf"
    return write_gguf(path, metadata | {"tokenizer.ggml.model": "none"}, tensors)


def test_every_command_takes_ids(model, seeded, tmp_path):
    run, page, given = tmp_path / "run", tmp_path / "page.html", ("-m", model, "-t", 1)
    steps = *IDS, "-n", 3
    made = qdiff("run", *given, *steps, "--ignore-eos", "--save", run, "--json").json
    usual = qdiff("run", "-m", seeded("llama", "Q8_0"), "-t", 1, *steps, "--ignore-eos", "--json")
    assert made["digest"] == usual.json["digest"]
    for command in [
        ("verify", run, *given),
        ("diagnose", run, *given, "--html", page),
        ("diagnose", run, *given, *IDS),
        ("compare", "f32", "llamacpp-cpu", *given, *steps, "--html", page),
        ("compare", run, "f32", *given),
        ("check", *given, *steps, "--device", "cpu"),
        ("inspect", model, *IDS),
    ]:
        outcome = qdiff(*command)
        assert outcome.status == 0, (command, outcome.err)


def test_text_is_refused_with_the_cure(model):
    outcome = qdiff("run", "-m", model, "-p", "Hello")
    assert outcome.status == 2
    assert "--tokens" in outcome.err
