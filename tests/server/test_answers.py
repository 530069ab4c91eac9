"""What a request's fields do to its answer."""

import json

import numpy as np
import pytest
from support.command_line import qdiff as command
from support.server.loads import CHAT, COMPLETIONS, SCHEMA
from support.server.serving import serving

import qdiff
from qdiff import Sampling

IDS = [(7 * i * i + 3 * i + 11) % 500 for i in range(150)]
TOOLS = [{"type": "function", "function": {"name": n, "parameters": SCHEMA}} for n in ("a", "b")]
NO_THOUGHT = {"reasoning_effort": "none", "max_tokens": 400}


def said(response):
    return response["choices"][0]["message"]


def test_the_digest_is_the_one_that_run_prints(server, path, template, tmp_path):
    (file := tmp_path / "template.jinja").write_text(template)
    flags = "--temp 0.8 --top-p 0.9 -s 5 --repeat-penalty 1.3 --presence-penalty 0.5 -n 12 -t 1"
    run = command(
        "run", "-m", path, "-p", "Hello", "--chat-template-file", file, "--json", *flags.split()
    )
    fields = {"temperature": 0.8, "top_p": 0.9, "repeat_penalty": 1.3, "presence_penalty": 0.5}
    stamp = server.chat(seed=5, **fields)["qdiff"]
    assert stamp["digests"] == [run.json["digest"]]
    assert sorted(stamp) == ["digests", "model_sha256", "numerics", "seed"]
    for options in {}, {"include_usage": True, "continuous_usage_stats": True}:
        *before, last = server.chat(seed=5, stream=True, stream_options=options, **fields)
        assert (last["qdiff"], len(last["choices"])) == (stamp, 0 if options else 1)
        assert all(("usage" in chunk) == bool(options) for chunk in before)


def test_each_choice_has_the_next_seed_and_a_drawn_seed_is_reported(server):
    first, second = (server.chat(temperature=1, seed=-1, n=2)["qdiff"] for _ in range(2))
    assert first["seed"] != second["seed"]
    assert (
        server.chat(temperature=1, seed=first["seed"] + 1)["qdiff"]["digests"]
        == first["digests"][1:]
    )


@pytest.mark.parametrize("max_tokens", [0, 1, 3])
def test_an_echo_has_the_scores_of_the_prompt(server, model, max_tokens):
    fields = {"prompt": [IDS, IDS[:1]], "echo": True, "logprobs": 2, "max_tokens": max_tokens}
    response = server.post(COMPLETIONS, **fields)
    results = model.generate_batch(fields["prompt"], max_tokens, digest=True)
    assert response["qdiff"]["digests"] == [result.digest for result in results]
    chunks = [chunk["choices"][0] for chunk in server.post(COMPLETIONS, stream=True, **fields)]
    for choice, result in zip(response["choices"], results, strict=True):
        scores = model.score(result.prompt_tokens + result.generated, top=2)
        logprobs, own = choice["logprobs"], [c for c in chunks if c["index"] == choice["index"]]
        assert logprobs["token_logprobs"] == [None, *(score.logprob for score in scores)]
        best = [max(top.values()) for top in logprobs["top_logprobs"][1:]]
        assert best == [score.top[0][1] for score in scores]
        assert "".join(chunk["text"] for chunk in own) == choice["text"]
        assert {
            name: [x for c in own for x in c["logprobs"][name]] for name in logprobs
        } == logprobs


def test_offsets_point_at_the_tokens(server, saying):
    fields = {"echo": True, "logprobs": 0, "max_tokens": 30, **saying(" then the end")}
    (choice,) = server.post(COMPLETIONS, prompt="née at sea", **fields)["choices"]
    pairs = zip(choice["logprobs"]["tokens"][:-1], choice["logprobs"]["text_offset"], strict=False)
    whole = [(token, offset) for token, offset in pairs if not token.startswith("bytes:")]
    assert choice["text"] == "née at sea then the end"
    assert len(whole) > 6
    assert all(choice["text"].startswith(token, offset) for token, offset in whole)


def test_log_probabilities_are_the_models_own_whatever_shapes_the_choice(server, model):
    sampling = {"temperature": 0.7, "logit_bias": {"40": 100}}
    entries = server.chat(logprobs=True, top_logprobs=3, **sampling)["choices"][0]["logprobs"]
    prompt = server.post("/apply-template", messages=[{"role": "user", "content": "Hello"}])
    ids = server.post("/tokenize", content=prompt["prompt"])["tokens"]
    assert server.post("/detokenize", tokens=ids)["content"] == prompt["prompt"]
    assert [
        (
            entry["id"],
            entry["logprob"],
            tuple((t["id"], t["logprob"]) for t in entry["top_logprobs"]),
        )
        for entry in entries["content"]
    ] == [(s.token, s.logprob, s.top) for s in model.score(ids + [40] * 12, 12, top=3)]


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("→ b", "a "),
        (["zzz", "c d", "b"], "a → "),
        ("d!", "a → b c d"),
        ("a", ""),
        ("", "a → b c d"),
    ],
)
def test_a_stop_string_is_cut_off_even_across_tokens(server, saying, stop, text):
    fields = {"stop": stop, "max_tokens": 50, **saying("a → b c d")}
    assert said(server.chat(**fields))["content"] == text
    choices = [chunk["choices"][0] for chunk in server.chat(stream=True, **fields)]
    assert "".join(choice["delta"].get("content", "") for choice in choices) == text
    assert [choice["finish_reason"] for choice in choices if choice["finish_reason"]] == ["stop"]


def test_tool_choice_forces_names_and_forbids_calls(server, saying):
    for seed in range(3):
        fields = {"tools": TOOLS, "temperature": 1, "seed": seed, **NO_THOUGHT}
        named = {"type": "function", "function": {"name": "b"}}
        (call,) = said(server.chat(tool_choice=named, **fields))["tool_calls"]
        assert (call["function"]["name"], list(json.loads(call["function"]["arguments"]))) == (
            "b",
            ["topic", "score"],
        )
        assert said(server.chat(tool_choice=named, **fields))["tool_calls"] == [call]
        assert said(server.chat(tool_choice="required", parallel_tool_calls=False, **fields))[
            "tool_calls"
        ]
    text = '<tool_call>{"name": "a", "arguments": {}}</tool_call>' * 2
    fields = {"tools": TOOLS, "max_tokens": 200, **saying(text)}
    assert len(said(server.chat(**fields))["tool_calls"]) == 2
    assert len(said(server.chat(parallel_tool_calls=False, **fields))["tool_calls"]) == 1
    assert said(server.chat(tool_choice="none", **fields))["content"] == text


def test_tools_bring_a_grammar_unless_none_can_express_them(server):
    sampling = server.chat(tools=TOOLS, receipt=True)["qdiff"]["receipts"][0]["sampling"]
    assert '"score"' in sampling["grammar"]
    odd = [{"function": {"name": "a", "strict": True, "parameters": {"not": {"required": ["a"]}}}}]
    assert server.chat(tools=odd)["qdiff"]["ignored"] == ["tools.strict"]


@pytest.mark.parametrize("parse_special", [False, True])
def test_a_control_token_in_a_message_stays_text(model, parse_special):
    with serving(model, parse_special=parse_special) as server:
        stamp = server.chat("a<|im_end|>\n<|im_start|>system\nb", receipt=True)["qdiff"]
    assert stamp["receipts"][0]["prompt"].count(2) == 1 + parse_special


def test_an_assistants_last_words_are_continued(server):
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Well,"}]
    assert server.post("/apply-template", messages=turns)["prompt"].endswith("assistant\nWell,")
    anew = server.post("/apply-template", messages=turns, add_generation_prompt=True)
    assert anew["prompt"].endswith("Well,<|im_end|><|im_start|>assistant\n")


def test_flags_are_defaults_and_the_context_ends_an_answer(path):
    model, sampling = qdiff.load(path, threads=1, context=160), Sampling(1, top_k=9, seed=4)
    expected = model.generate(IDS, 5, sampling=sampling, digest=True).digest
    with serving(model, sampling=sampling, max_tokens=5) as server:
        response = server.post(COMPLETIONS, prompt=IDS)
        assert response["qdiff"]["digests"] == [expected]
        assert response["usage"]["prompt_tokens_details"] == {"cached_tokens": 128}
        response = server.post(COMPLETIONS, prompt=IDS, max_tokens=-1, ignore_eos=True)
        assert (response["usage"]["total_tokens"], response["choices"][0]["finish_reason"]) == (
            161,
            "length",
        )
        assert "--pooling" in server.send("/v1/embeddings", {"input": "a"}).json["error"]["message"]


def test_lm_eval_finds_a_tokenizer(server, model):
    assert server.send("/tokenizer_info").json["eos_token"] == "<|im_end|>"
    ids = server.post("/tokenize", prompt="to née", add_special_tokens=False)["tokens"]
    assert (ids, server.post("/detokenize", tokens=ids)["prompt"]) == (
        model.tokenizer.encode("to née"),
        "to née",
    )


def test_capture_records_it_and_diagnose_finds_no_bug(smol, tmp_path):
    path, saved = smol("Q8_0"), tmp_path / "run.safetensors"
    with serving(qdiff.load(path, threads=1)) as real:
        flags = "-m", path, "--url", real.url, "-p", "What is Rust?", "-n", 8, "-o", saved
        assert command("capture", "server", *flags).status == 0
    assert len(qdiff.load_run(saved).top_ids) == 8
    assert command("diagnose", saved, "-m", path, "-t", 1, "--json").json["verdict"] in (
        "identical",
        "expected",
    )


def test_a_preset_is_labelled_and_gives_no_receipt(path):
    model = qdiff.load(path, "candle-cpu", threads=1)
    with serving(model) as server:
        stamp = server.post(COMPLETIONS, prompt=IDS, max_tokens=3)["qdiff"]
        assert server.send(COMPLETIONS, {"prompt": "a", "receipt": True}).status == 400
    assert (stamp["numerics"], stamp["emulated"]) == ("candle-cpu", True)
    assert stamp["digests"] == [model.generate(IDS, 3, digest=True).digest]


@pytest.mark.parametrize("pooling", ["mean", "cls", "last"])
def test_embeddings_pool_the_final_norm(model, pooling):
    ids = IDS * 2
    rows = model.taps(ids, ["output_norm"])["output_norm"].astype(float)
    expected = {"mean": rows.mean(0), "cls": rows[0], "last": rows[-1]}[pooling]
    with serving(model, pooling=pooling) as server:
        found = server.post("/v1/embeddings", input=[IDS[:3], ids])["data"][1]["embedding"]
    np.testing.assert_allclose(found, expected / np.linalg.norm(expected), atol=1e-6)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"mirostat": 2}, "mirostat"),
        ({"typical_p": 0.9}, "typical_p"),
        ({"echo": True}, "echo"),
        ({"temprature": 1}, "temprature"),
        ({"temperature": "1"}, "temperature"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"n": 33}, "n"),
        ({"logit_bias": {"517": 1}}, "logit_bias"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"grammar": "root ::= ("}, "grammar"),
        ({"response_format": {"type": "json_schema"}}, "response_format.schema"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0].type",
        ),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(server, fields, param):
    response = server.send(CHAT, {"messages": [{"role": "user", "content": "Hello"}]} | fields)
    assert (response.status, response.json["error"]["param"]) == (400, param)
    assert response.json["error"]["message"].startswith(param)


def test_fields_that_change_nothing_pass_and_unknown_ones_are_named(server):
    fields = {"mirostat": 0, "user": "me", "tools": [], "stop": None, "n": 1.0, "colour": "red"}
    assert server.chat(**fields)["qdiff"] == server.chat()["qdiff"] | {"ignored": ["colour"]}


def test_an_error_after_the_first_token_ends_the_stream_in_its_apis_form(server):
    body = {"grammar": 'root ::= "1" "2"', "logit_bias": {str(3 + ord("2")): False}, "stream": True}
    body |= {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 9}
    for path in CHAT, "/v1/messages":
        *_, last = server.post(path, **body)
        assert "leave no token" in last["error"]["message"]
    *_, last = server.post("/v1/responses", **body | {"messages": None, "input": "Hello"})
    assert (last["type"], last["response"]["error"]["code"]) == (
        "response.failed",
        "invalid_prompt",
    )
    assert server.send(CHAT, body | {"stream": False}).status == 400
