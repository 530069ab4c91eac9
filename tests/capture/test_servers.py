import json
import socket

import numpy as np
import pytest
from support import llama_cpp, ollama

import qdiff
from qdiff.capture import Server
from qdiff.capture.server import _base
from qdiff.cli import main
from qdiff.making.seeded import write_seeded
from qdiff.runs import load_run

QUESTION = "What is Rust?"
MESSAGES = [{"role": "user", "content": QUESTION}]
KEY = "a-test-key"


@pytest.fixture(scope="module")
def model(smol):
    return qdiff.load(smol("Q8_0"), "f32", threads=1)


@pytest.fixture(scope="module")
def llama_server(model):
    with llama_cpp.serving(model.file.path) as url:
        yield url


@pytest.fixture(scope="module")
def ollama_server(model, tmp_path_factory):
    with ollama.serving(tmp_path_factory.mktemp("ollama")) as server:
        server.create("smol", model.file.path, "PARAMETER num_thread 1", "PARAMETER num_ctx 512")
        yield server.url


def prompt_of(model, text=QUESTION, **settings):
    return qdiff.build_prompt(model.file, model.tokenizer, text=text, **settings)


def assert_rows_are_the_models(run, model, count):
    """A wrong id or position is off by several nats. 8-bit rounding is off by tenths."""
    assert len(run.row_positions) == count
    logits = qdiff.runs.replay(model, run).astype(np.float64)
    logprobs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    errors = (np.take_along_axis(logprobs, run.top_ids, 1) - run.top_logprobs)[run.top_ids >= 0]
    assert np.abs(errors).mean() < 0.3
    assert run.text.startswith(model.tokenizer.decode(run.generated, special=False))


def test_llama_server_gives_its_own_template_tokens_and_top_twenty(model, llama_server):
    run = Server(model.file, f"{llama_server}/v1/").run(QUESTION, 4)
    assert run.engine.startswith("llama-server")
    assert (run.prompt, run.prompt_text) == (list(prompt_of(model).ids), prompt_of(model).text)
    assert run.top_ids.shape == (4, 20)
    assert run.generated == run.top_ids[:, 0].tolist()
    assert_rows_are_the_models(run, model, 4)


def test_ollama_gives_its_own_template_and_is_greedy(model, ollama_server):
    server = Server(model.file, ollama_server)
    run = server.run(QUESTION, 4)
    assert (server.kind, server.name) == ("Ollama", "smol:latest")
    assert model.tokenizer.decode(run.prompt).startswith("<|im_start|>user\nWhat is Rust?")
    assert_rows_are_the_models(run, model, 4)

    repeats = prompt_of(model, "one two one two one two one two one", raw=True)
    run = server.run(repeats, 4)
    assert run.generated == run.top_ids[:, 0].tolist()
    with pytest.raises(qdiff.QdiffError, match="no token ids"):
        server.run([1, 2, 3])
    with pytest.raises(qdiff.QdiffError, match=r"404.*not found"):
        Server(model.file, ollama_server, name="another").run(QUESTION)


@pytest.mark.parametrize("raw", [False, True])
def test_any_other_server_is_asked_through_the_openai_api(model, llama_server, monkeypatch, raw):
    monkeypatch.setattr(Server, "_probe", lambda *_: None)
    run = Server(model.file, llama_server).run(
        prompt_of(model, "Rust is a", raw=True) if raw else QUESTION, 3, top=5
    )
    assert (run.engine, run.top_ids.shape) == ("OpenAI-compatible server", (3, 5))
    assert run.prompt == list(prompt_of(model, "Rust is a" if raw else QUESTION, raw=raw).ids)
    assert_rows_are_the_models(run, model, 3)


CHAT = {"messages": MESSAGES, "logprobs": True, "top_logprobs": 5, "max_tokens": 3}
OLLAMA = {"logprobs": True, "top_logprobs": 5, "options": {"num_predict": 3, "temperature": 0}}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.mark.parametrize(
    ("server", "path", "body", "prompt"),
    [
        ("llama_server", "completion", {"prompt": "Rust is", "n_predict": 3, "n_probs": 5}, None),
        ("llama_server", "v1/chat/completions", CHAT | STREAM, QUESTION),
        ("ollama_server", "api/generate", OLLAMA | {"prompt": QUESTION}, None),
        # Ollama's template lacks the file's system message, as its count of tokens shows.
        ("ollama_server", "api/chat", OLLAMA | {"messages": MESSAGES, "stream": False}, QUESTION),
        ("ollama_server", "v1/chat/completions", CHAT, QUESTION),
    ],
)
def test_a_saved_response_reads_as_a_run(request, model, tmp_path, server, path, body, prompt):
    sent = json.dumps({"model": "smol", "temperature": 0} | body).encode()
    saved = tmp_path / "response.json"
    saved.write_bytes(llama_cpp.fetch(f"{request.getfixturevalue(server)}/{path}", sent))
    assert_rows_are_the_models(load_run(saved, model.file, prompt=prompt), model, 3)
    if prompt:
        with pytest.raises(qdiff.QdiffError, match="Give it with -p"):
            load_run(saved, model.file)
        with pytest.raises(qdiff.QdiffError, match=r"the server read \d+ tokens"):
            load_run(saved, model.file, prompt=prompt * 3)


def test_a_prompt_that_ollama_cuts_is_reported(model, ollama_server, tmp_path):
    prompt = " ".join(f"Fact {i} is short." for i in range(14))
    body = {"model": "smol", "prompt": prompt, "options": {"num_predict": 2, "num_ctx": 48}}
    saved = tmp_path / "response.json"
    saved.write_bytes(llama_cpp.fetch(f"{ollama_server}/api/generate", json.dumps(body).encode()))
    found = qdiff.diagnose(saved, model, threads=1)
    assert (found.verdict, '"num_ctx": 128' in found.next_step) == ("bug", True)


def test_tokens_that_split_a_character_keep_their_positions(model, llama_server, ollama_server):
    faces = prompt_of(model, "😀😁😂😀😁😂😀😁😂😀😁", raw=True)
    run = Server(model.file, llama_server).run(faces, 6)
    assert run.generated == list(model.generate(faces.ids, 6).generated)
    assert_rows_are_the_models(run, model, 2)  # Each face takes three tokens.
    # Ollama names no ids, and JSON has no place for part of a character.
    run = Server(model.file, ollama_server).run(faces, 6)
    assert (run.generated, run.text) == (
        [],
        model.tokenizer.decode(model.generate(faces.ids, 6).generated),
    )


def test_the_command_passes_messages_and_a_key(model, tmp_path, capsys, monkeypatch):
    path, output = model.file.path, tmp_path / "run.npz"
    with llama_cpp.serving(path, "--api-key", KEY, "--dry-multiplier", 3) as url:
        command = ["capture", "server", "--url", url, "-m", str(path), "-o", str(output)]
        command += ["-p", "Hi", "--system", "Be brief.", "-n", "4"]
        assert main(command) == 2
        assert "Give --api-key" in capsys.readouterr().err
        monkeypatch.setenv("QDIFF_API_KEY", KEY)
        assert main(command) == 0
        repeats = prompt_of(model, "one two three one two three one two three one", raw=True)
        assert Server(path, url, api_key=KEY).run(repeats, 2).text == " two three"
    assert load_run(output, path).prompt_text.startswith("<|im_start|>system\nBe brief.")


def test_a_server_of_another_model_is_refused(llama_server, tmp_path):
    with pytest.raises(qdiff.QdiffError, match="has the token id"):
        Server(write_seeded(tmp_path / "other.gguf", "llama", "Q8_0"), llama_server).run("Hi", 1)


def test_a_server_that_is_not_there_is_one_line(seeded):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        with pytest.raises(qdiff.QdiffError, match="cannot reach"):
            Server(seeded(), f"127.0.0.1:{unlistening.getsockname()[1]}")


def test_a_pasted_endpoint_gives_the_servers_root():
    for url in ("host:1", "http://host:1/v1/chat/completions", "http://host:1/api/generate/"):
        assert _base(url) == "http://host:1"
    for url in ("ftp://host", "http://", "http://host:port"):
        with pytest.raises(qdiff.QdiffError, match="not an HTTP address"):
            _base(url)
