"""Limits, keys, origins, and clients that leave, stall or are left."""

import functools
import json
import os
import signal
import socket
import sys
from contextlib import ExitStack

import pytest
from support.command_line import qdiff as qdiff_command
from support.server.loads import CHAT, COMPLETIONS, ROUTES
from support.server.serving import command, serving, wait_until
from support.skips import needs_posix

from qdiff.server import limits

ENDLESS = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True, "stream": True}
BRIEF = {"prompt": "a", "max_tokens": 1}


def raw(server, body):
    """A request from a client that reads nothing."""
    link, data = socket.socket(), json.dumps(body).encode()
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    link.connect(("127.0.0.1", server.port))
    headers = f"Host: localhost\r\nContent-Length: {len(data)}"
    link.sendall(f"POST {COMPLETIONS} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + data)
    return link


def test_the_key_guards_all_but_health_and_the_page(model):
    with serving(model, api_keys=("one", "two")) as server:
        for headers in {}, {"Authorization": "Bearer on"}, {"x-api-key": "é"}:
            assert {server.send(path, {}, headers).status for path in ROUTES} == {401}
            gets = "/metrics", "/v1/models", "/health/../metrics", "/nothing"
            assert {server.send(path, None, headers).status for path in gets} == {401}
        assert {server.send(path).status for path in ("/health", "/", "/page.js")} == {200}
        for headers in {"Authorization": "bearer two"}, {"X-Api-Key": "one"}:
            assert server.send(COMPLETIONS, BRIEF, headers).status == 200


def test_other_origins_and_host_names_are_refused_unless_allowed(server, model):
    strangers = {"Origin": "https://app.example"}, {"Host": "llm.example:80"}
    others = {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}, {"Host": "localhost.example"}
    for headers in (*strangers, *others):
        assert server.send(COMPLETIONS, BRIEF, headers).status == 403
    for headers in {"Origin": server.url}, {"Host": "LOCALHOST:1"}, {"Host": "[::1]:1"}:
        assert server.send(COMPLETIONS, BRIEF, headers).status == 200
    with serving(model, origins=("https://app.example",), hosts=("llm.example",)) as open_:
        responses = [open_.send(COMPLETIONS, BRIEF, headers) for headers in (*strangers, *others)]
    assert [response.status for response in responses] == [200, 200, 403, 403, 403]
    assert responses[0].headers["Access-Control-Allow-Origin"] == "https://app.example"


def test_a_client_that_offers_http_2_is_answered(server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    assert server.send(COMPLETIONS, BRIEF, offer).status == 200


def test_no_url_is_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/a.json"
        image = [{"type": "image_url", "image_url": {"url": url}}]
        assert server.send(CHAT, {"messages": [{"role": "user", "content": image}]}).status == 400
        assert server.send(COMPLETIONS, BRIEF | {"json_schema": {"$ref": url}}).status == 400
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def nested(depth):
    return functools.reduce(lambda inner, _: {"items": inner}, range(depth), {})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"json_schema": nested(limits.SCHEMA_DEPTH)}, "nested more than 32"),
        ({"json_schema": {"const": "a" * limits.SCHEMA_BYTES}}, "131,072 bytes"),
        (
            {"json_schema": {"type": "string", "pattern": "(" * 5000 + ")" * 5000}},
            "cannot be followed",
        ),
        ({"metadata": nested(limits.BODY_DEPTH)}, "nested more than 64"),
        ({"prompt": ["a"] * 9, "n": 32}, "over 256"),
        ({"prompt": [5] * 1025}, "1025 tokens > 1024"),
        ({"prompt": ["a"] * 200, "logprobs": 100, "max_tokens": 1000}, "4,194,304"),
        ({"prompt": "a" * 8_000_000}, "too long: at least"),
        ({"stop": ["a"] * 65}, "at most 64"),
    ],
)
def test_limits(server, fields, words):
    response = server.send(COMPLETIONS, BRIEF | fields)
    assert response.status == 400
    assert words in response.json["error"]["message"]


def test_a_large_body_and_endless_headers_are_refused(server):
    assert server.send(COMPLETIONS, b"", {"Content-Length": str(1 << 40)}).status == 413
    with socket.create_connection(("127.0.0.1", server.port)) as link:
        link.sendall(
            b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
        link.sendall((b"100000\r\n" + b" " * (1 << 20) + b"\r\n") * 9)
        assert link.recv(12) == b"HTTP/1.1 413"
    with socket.create_connection(("127.0.0.1", server.port)) as link:
        link.sendall(b"GET /health HTTP/1.1\r\nX: " + b"a" * limits.HEADER_BYTES)
        assert link.recv(12) == b"HTTP/1.1 400"


@pytest.mark.parametrize("streams", [False, True])
def test_a_full_queue_gives_503_and_a_client_that_leaves_frees_its_pages(model, streams):
    with serving(model, queue=2) as server:
        with raw(server, ENDLESS | {"n": 2, "stream": streams}):
            wait_until(lambda: server.metric("qdiff_pages_held"))
            response = server.send(COMPLETIONS, BRIEF)
            assert (response.status, response.headers["Retry-After"]) == (503, "1")
            assert server.send("/health").status == 200
        wait_until(lambda: server.metric("qdiff_pages_held") == server.metric("qdiff_queue") == 0)
        assert server.metric('qdiff_tokens_total{kind="generated"}') < 16000
        assert server.send(COMPLETIONS, BRIEF).status == 200


def test_clients_that_stall_are_dropped(model, monkeypatch):
    with serving(model, send_buffer=4096) as server:
        monkeypatch.setattr(limits, "STALL_SECONDS", 0.5)
        with raw(server, ENDLESS), socket.create_connection(("127.0.0.1", server.port)) as slow:
            slow.sendall(
                b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"
            )
            assert slow.recv(1) == b""
            monkeypatch.setattr(limits, "STALL_SECONDS", 2)
            left = f'qdiff_requests_total{{route="{COMPLETIONS}",status="499"}}'
            wait_until(lambda: server.metric(left) and not server.metric("qdiff_pages_held"))
            assert server.metric('qdiff_tokens_total{kind="generated"}') < 2000


@needs_posix
def test_sigterm_lets_an_answer_end_and_no_prompt_is_logged(path, tmp_path):
    body = ENDLESS | {"prompt": "my secret", "max_tokens": 1000}
    with (tmp_path / "log").open("w") as log, command("-m", path, "-t", 1, stderr=log) as server:
        assert server.send(COMPLETIONS, b"my secret").status == 400
        with server.opened(COMPLETIONS, body) as response:
            server.process.send_signal(signal.SIGTERM)
            *_, last, done = response.read().decode().split("data: ")
        assert (json.loads(last)["choices"][0]["finish_reason"], done) == ("length", "[DONE]\n\n")
        assert server.process.wait(60) == 0
    (line,) = (tmp_path / "log").read_text().splitlines()
    assert line.startswith("Serving model.gguf under exact:")


def test_the_command_says_what_is_wrong_before_it_loads(server, monkeypatch):
    for flags, words in [
        (["--port", server.port], "Choose another --host or --port"),
        (["--port", 70000], "Choose another --host or --port"),
        (["--api-key", ""], "API key is empty"),
        (["--api-key-file", os.devnull], "empty"),
        (["-ngl", "many"], "not a number of layers"),
        (["--mirostat", 2], "--mirostat"),
        (["--reasoning-budget", 100], "--reasoning-budget"),
        (["-c", 512, "--cache-tokens", 256], "less than the context"),
    ]:
        outcome = qdiff_command("serve", "-m", "missing.gguf", *flags)
        assert (outcome.status, words in outcome.err) == (2, True), outcome.err
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert 'pip install "gguf-qdiff[server]"' in qdiff_command("serve", "-m", "missing.gguf").err


def test_a_silent_stream_gets_comments(model, monkeypatch):
    monkeypatch.setattr(limits, "PING_SECONDS", 0.01)
    with serving(model) as server, ExitStack() as stack:
        with model.scheduler.lock:  # No step can run.
            response = stack.enter_context(server.opened(COMPLETIONS, BRIEF | {"stream": True}))
            assert (response.status, response.read(6)) == (200, b":\n\n:\n\n")
        assert response.read().endswith(b"data: [DONE]\n\n")
