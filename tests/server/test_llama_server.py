"""What a user of llama-server brings along: its flags, its variables and its own routes."""

import pytest
from support.server.loads import CHAT, NATIVE
from support.server.serving import command

import qdiff
from qdiff.cli import Parser, llama_flags, serve
from qdiff.numerics.setup import Setup


def parsed(line):
    serve.declare(parser := Parser())
    return parser.parse(serve.translated(line.split()))


def test_its_command_line_starts_a_server(path, template, tmp_path):
    (tmp_path / "keys").write_text("# Ours\none\n\n")
    (tmp_path / "template").write_text(template)
    flags = "--jinja -fa -c 0 -t 1 -np -1 -ngl 0 -ub 256 --temperature 0.5 --reasoning-budget 0"
    files = "--api-key-file", tmp_path / "keys", "--chat-template-file", tmp_path / "template"
    with (
        (tmp_path / "log").open("w") as log,
        command(
            "-m", path, *flags.split(), *files, environment={"LLAMA_API_KEY": "two"}, stderr=log
        ) as server,
    ):
        keys = [{"x-api-key": key} for key in ("one", "two", "# Ours", "")]
        assert [server.send("/props", None, key).status for key in keys] == [200, 200, 401, 401]
        settings = server.send("/props", None, keys[0]).json["default_generation_settings"]
        assert (settings["n_ctx"], settings["params"]["temperature"]) == (8192, 0.5)
        body = {"messages": [{"role": "user", "content": "Hello"}]}
        assert server.send("/apply-template", body, keys[0]).json["prompt"].endswith("</think>")
    assert "tuning: -fa and -ub." in (tmp_path / "log").read_text()


def test_only_a_usual_value_is_dropped():
    args = parsed("-fa on exact -c 512 -n -1 --mirostat 0 --mlock -np 3 -ctk q8_0")
    assert (args.setup, args.context, args.max_tokens, args.parallel) == ("exact", 512, None, 3)


@pytest.mark.parametrize(
    ("line", "gpu", "setup", "layers"),
    [
        ("", "cuda", "exact", None),
        ("-ngl 20", "cuda", "exact@cuda", 20),
        ("-ngl auto", "cuda", "exact@cuda", None),
        ("--gpu-layers 99", None, "exact", None),
        ("-ngl 0", "cuda", "exact", 0),
        ("exact@webgpu -ngl -1", "cuda", "exact@webgpu", None),
    ],
)
def test_ngl_takes_a_gpu_unless_a_device_is_named(monkeypatch, line, gpu, setup, layers):
    monkeypatch.setattr(llama_flags, "real_gpu", lambda: (gpu, []))
    placed, split = llama_flags.placement_of(parsed(line))
    assert (placed, split["gpu_layers"]) == (Setup.parse(setup), layers)


@pytest.mark.parametrize("stream", [False, True])
def test_its_own_route_gives_the_same_answer_and_verifies(server, model, tmp_path, stream):
    expected = model.generate(ids := [5, 200, 7], 6, digest=True)
    body = {"prompt": ids, "n_predict": 6, "n_probs": 2, "return_tokens": True, "receipt": True}
    response = server.send(NATIVE, body | {"stream": stream})
    *_, last = pieces = response.events if stream else [response.json]
    assert [piece["stop"] for piece in pieces] == [False] * 6 * stream + [True]
    assert [token for piece in pieces for token in piece["tokens"]] == expected.generated
    assert (last["qdiff"]["digests"], last["stop_type"]) == ([expected.digest], "limit")
    assert (last["timings"]["prompt_n"], last["timings"]["predicted_n"]) == (3, 6)

    for old, new in (b"", b""), (b'"tokens":[', b'"tokens":[1,'), (b'"content":"', b'"content":"x'):
        (tmp_path / "saved").write_bytes(response.body.replace(old, new, 1))
        assert qdiff.verify(tmp_path / "saved", model.file, threads=1).verified == (not old)


def test_counts_of_tokens_are_those_of_the_answer(server):
    turns, count = [{"role": "user", "content": "Hello"}], server.chat()["usage"]["prompt_tokens"]
    assert server.post(f"{CHAT}/input_tokens", messages=turns)["input_tokens"] == count
    assert server.post("/v1/responses/input_tokens", input=turns)["input_tokens"] == count
