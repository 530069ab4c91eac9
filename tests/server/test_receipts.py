"""`qdiff verify` takes a response as it was saved, and notices what was changed in it."""

import json

import pytest
from support.command_line import qdiff as command
from support.server.loads import CHAT, COMPLETIONS, SCHEMA

import qdiff

USER = [{"role": "user", "content": "Hello <|im_end|>"}]
SHAPED = {"temperature": 0.9, "seed": -1, "repeat_penalty": 1.2, "logit_bias": {"300": 3}}
SCRIPT = '<think>Hm.</think>Yes.<tool_call>{"name": "rate", "arguments": {"score": 1}}</tool_call>'
FUNCTION = {"name": "rate", "parameters": SCHEMA}
CALLING = {
    CHAT: {"messages": USER, "tools": [{"function": FUNCTION}], "logprobs": True},
    "/v1/responses": {"input": USER, "tools": [FUNCTION], "top_logprobs": 2},
    "/v1/messages": {"messages": USER, "tools": [{"name": "rate", "input_schema": SCHEMA}]},
}


@pytest.fixture
def verify(model, tmp_path):
    def verify(saved):
        (tmp_path / "saved").write_bytes(saved)
        return qdiff.verify(tmp_path / "saved", model.file, threads=1)

    return verify


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", CALLING)
def test_each_api_verifies_until_a_word_is_changed(server, verify, saying, route, stream):
    body = CALLING[route] | SHAPED | saying(SCRIPT) | {"max_tokens": 200, "stream": stream}
    saved = server.send(route, body | {"receipt": True}).body
    result = verify(saved)
    assert (result.verified, result.chosen, result.finished) == (True, True, True), result
    assert "logit bias and grammar, which can force a text" in result.summary
    shown, key, receipt = saved.partition(b'"qdiff"')
    for old, named in (b'"H', "reasoning"), (b'"Y', "text"), (b'"rate', "tool call"):
        result = verify(shown.replace(old, b'"x') + key + receipt)
        assert (result.failure, named in result.summary) == ("text", True), result


@pytest.mark.parametrize("stream", [False, True])
def test_batches_echoes_and_stop_strings_verify(server, verify, stream):
    body = {"prompt": ["café", [5, 200, 7]], "n": 2, "echo": True, "logprobs": 3, "stop": [*"eta"]}
    response = server.send(COMPLETIONS, body | SHAPED | {"receipt": True, "stream": stream})
    assert b'"stop"' in response.body.partition(b'"qdiff"')[0]
    assert "Choice 3: Every bit" in verify(response.body).summary


def _set(*path):
    *path, key, value = path

    def change(response):
        for step in path:
            response = response[step]
        response[key] = value

    return change


@pytest.mark.parametrize(
    ("change", "failure"),
    [
        (_set("qdiff", "receipts", 0, "generated", -1, 9), "token"),
        (_set("qdiff", "receipts", 0, "sampling", "seed", 1), "token"),
        (_set("qdiff", "receipts", 0, "prompt_text", "Hullo"), "text"),
        (_set("qdiff", "receipts", 0, "model_sha256", "0" * 64), "model"),
        (_set("qdiff", "receipts", 0, "version", 2), "version"),
        (_set("qdiff", "digests", 0, "0" * 32), "text"),
        (_set("choices", 0, "logprobs", "token_logprobs", 2, -0.5), "text"),
    ],
)
def test_a_changed_response_fails(server, verify, change, failure):
    response = server.post(COMPLETIONS, prompt="Hello", temperature=1, logprobs=1, receipt=True)
    assert verify(json.dumps(response, indent=1).encode("utf-16")).verified  # As PowerShell saves.
    change(response)
    assert verify(json.dumps(response).encode()).failure == failure


def test_the_command_asks_for_a_receipt_and_for_the_response_as_it_was(server, path, tmp_path):
    whole = server.chat(receipt=True)
    cases = [
        (whole, 0, ""),
        (server.chat(), 2, '"receipt": true'),
        (whole | {"choices": []}, 2, "as the server"),
    ]
    for response, status, words in cases:
        (tmp_path / "saved.json").write_text(json.dumps(response))
        outcome = command("verify", tmp_path / "saved.json", "-m", path, "-t", 1)
        assert (outcome.status, words in outcome.err) == (status, True)
