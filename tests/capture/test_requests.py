"""Whole requests and pasted command lines, against llama.cpp itself."""

import json

import numpy as np
import pytest
from support import gguf_files, llama_cpp, peers
from support.command_line import qdiff as command

import qdiff
from qdiff.capture import Server
from qdiff.capture.llamacpp.flags import split_flags
from qdiff.capture.llamacpp.pasted import sort_flags

ASK = {"role": "user", "content": "Time?"}
TOOL = {"name": "now", "description": "The time", "parameters": {"type": "object"}}
CALL = {"id": "1", "type": "function", "function": {"name": "now", "arguments": '{"tz": "UTC"}'}}
REQUESTS = {
    "arguments": {"messages": [ASK], "chat_template_kwargs": {"enable_thinking": False}},
    "a tool's result": {
        "tools": [{"type": "function", "function": TOOL}],
        "messages": [
            ASK,
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "noon"},
        ],
    },
}


@pytest.fixture(scope="module")
def path(seeded, tmp_path_factory):
    template = (peers.llama_cpp_source() / "models/templates/Qwen-Qwen3-0.6B.jinja").read_text()
    copy = tmp_path_factory.mktemp("templated") / "model.gguf"
    return gguf_files.rewritten(
        seeded("llama", "Q8_0"), copy, **{"tokenizer.chat_template": template}
    )


@pytest.fixture(scope="module")
def url(path):
    """A server that would leave the greedy path in several ways, if it were let."""
    samplers = "--dry-multiplier 5 --dry-allowed-length 1 --repeat-penalty 3 -l 300+50 --mirostat 2"
    with llama_cpp.serving(path, "--jinja", "-c", 2048, *samplers.split()) as url:
        yield url


@pytest.mark.parametrize("name", REQUESTS)
def test_a_whole_request_makes_the_servers_own_prompt(path, url, tmp_path, name):
    (sent := tmp_path / "request.json").write_text(json.dumps(REQUESTS[name]))
    wanted = json.loads(llama_cpp.fetch(f"{url}/apply-template", sent.read_bytes()))["prompt"]
    made = command("inspect", path, "--messages", sent, "--json").json["prompt"]["text"]
    assert made == wanted
    capture = "capture", "server", "--url", url, "-m", path, "-n", 1, "-o", tmp_path / "run"
    assert command(*capture, "--messages", sent).status == 0
    assert qdiff.load_run(tmp_path / "run").prompt_text == made


@pytest.mark.parametrize(
    ("saved", "end"),
    [
        ({"prompt": "Time?", "n_predict": 4}, "Time?"),
        ({"prompt": ["Time?"]}, "Time?"),
        ({"prompt": "Time?", "think": False}, "</think>\n\n"),
        ({"messages": [ASK], "reasoning_effort": "none"}, "</think>\n\n"),
        (
            {"input": "Time?", "instructions": "Be brief."},
            "Time?<|im_end|>\n<|im_start|>assistant\n",
        ),
        ({"messages": [ASK, {"role": "assistant", "content": "It is"}]}, "It is"),
        ({"messages": [ASK], "add_generation_prompt": False}, "Time?<|im_end|>\n"),
    ],
)
def test_other_kinds_of_request_are_read(path, tmp_path, saved, end):
    (tmp_path / "request").write_text(json.dumps(saved))
    done = command("inspect", path, "--messages", tmp_path / "request", "--json")
    assert done.json["prompt"]["text"].endswith(end)


def test_no_field_of_a_request_is_dropped_in_silence(path, tmp_path):
    for saved, status, name in (
        ({"messages": [ASK | {"images": ["AA=="]}]}, 2, "images"),
        ({"messages": [ASK], "response_format": {"type": "json_object"}}, 0, "response_format"),
    ):
        (tmp_path / "request").write_text(json.dumps(saved))
        done = command("inspect", path, "--messages", tmp_path / "request")
        assert (done.status, name in done.err) == (status, True)


def test_capture_turns_every_sampler_off(path, url):
    run = Server(path, url).run([1, *range(260, 500), *range(260, 500)], 3)
    assert run.generated == run.top_ids[:, 0].tolist()


def test_two_saved_responses_are_compared_on_the_given_prompt(path, url, tmp_path):
    body = {"messages": [ASK], "temperature": 0, "max_tokens": 3, "top_logprobs": 20}
    body |= {"logprobs": True, "cache_prompt": False, "logit_bias": [[300, 50]]}
    for name in "ab":
        saved = llama_cpp.fetch(f"{url}/v1/chat/completions", json.dumps(body).encode())
        (tmp_path / name).write_bytes(saved)
    done = command("compare", tmp_path / "a", tmp_path / "b", "-m", path, "-p", "Time?", "--json")
    assert (done.json["verdict"], done.json["pairs"][0]["steps"]) == ("identical", 3)


@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "meta-llama-Llama-3.1-8B-Instruct"])
def test_a_message_in_parts_and_a_date_are_read_as_the_server_read_them(path, tmp_path, name):
    template = "--chat-template-file", peers.llama_cpp_source() / f"models/templates/{name}.jinja"
    content = [{"type": "text", "text": text} for text in ("Time?", "Quick!")]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 4, "temperature": 0}
    body |= {"logprobs": True, "top_logprobs": 20, "logit_bias": [[300, 50]]}
    (sent := tmp_path / "request.json").write_text(json.dumps(body))
    with llama_cpp.serving(path, "--jinja", *template) as url:
        saved = llama_cpp.fetch(f"{url}/v1/chat/completions", sent.read_bytes())
    (tmp_path / "saved").write_bytes(saved)
    options = "-m", path, "--messages", sent, *template, "--no-greedy", "--json"
    assert command("diagnose", tmp_path / "saved", *options).json["verdict"] == "expected"


CALLED = {"name": "get_time", "arguments": '{"zone": "UTC"}', "call_id": "1"}
USED = {"type": "tool_use", "id": "1", "name": "get_time", "input": {"zone": "UTC"}}
SCHEMA = {"type": "object", "properties": {"zone": {"type": "string"}}}
OTHER_APIS = {
    "/v1/responses": {
        "input": [
            ASK,
            {"type": "function_call", **CALLED},
            {"type": "function_call_output", "call_id": "1", "output": "Noon"},
        ],
        "tools": [{"type": "function", "name": "get_time", "parameters": SCHEMA}],
        "max_output_tokens": 1,
    },
    "/v1/messages": {
        "messages": [
            ASK,
            {"role": "assistant", "content": [USED]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": "Noon"}],
            },
        ],
        "tools": [{"name": "get_time", "input_schema": SCHEMA}],
        "max_tokens": 1,
    },
}


@pytest.mark.parametrize("route", OTHER_APIS)
def test_the_calls_of_other_apis_come_to_the_servers_count(path, tmp_path, route):
    (sent := tmp_path / "request.json").write_text(json.dumps(OTHER_APIS[route]))
    with llama_cpp.serving(path, "--jinja", "-c", 2048, "--temp", 0, "-l", "300+50") as url:
        usage = json.loads(llama_cpp.fetch(url + route, sent.read_bytes()))["usage"]
    made = command("inspect", path, "--messages", sent, "--json").json["prompt"]
    assert len(made["tokens"]) == usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)


@pytest.mark.parametrize(("temperature", "cause"), [(0, "sampling"), (0.8, "summation-order")])
def test_a_requests_temperature_says_whether_it_was_to_sample(path, tmp_path, temperature, cause):
    model, sampling = (
        qdiff.load(path, "f32", threads=1),
        qdiff.Sampling(temperature=0.8, top_k=3, seed=1),
    )
    run = qdiff.record(model, "Time?", 24, sampling=sampling, ignore_eos=True)
    qdiff.Run(run.tokens, run.logits).save(tmp_path / "run")
    (sent := tmp_path / "sent").write_text(
        json.dumps({"messages": [ASK], "temperature": temperature})
    )
    done = command("diagnose", tmp_path / "run", "-m", path, "--messages", sent, "--json")
    assert done.json["causes"] == [cause]


PASTED = """./build/bin/llama-server -m "my model.gguf" --host 127.0.0.1 --port 8080 \\
    --ctx_size=512 -fa --temp 0.6 -s -1 -p "-ub 1" -ctk q8_0 --jinja -np 4 -mg 0 --api-key abc123"""


def test_a_pasted_command_keeps_the_flags_that_may_change_a_logit(path):
    pasted = sort_flags(split_flags(PASTED))
    assert " ".join(pasted.kept) == "--ctx-size 512 -fa on -ctk q8_0"
    with (
        llama_cpp.engine(path, PASTED) as engine,
        llama_cpp.engine(path, "-fa on -ctk q8_0") as bare,
    ):
        run = engine.run([1, 300, 301], 2)
        assert np.array_equal(run.logits, bare.run(run).logits)
    said = " ".join([run.engine, *run.remarks])
    assert "Passed over --temp -s: sampling changes no logit" in said
    assert "abc123" not in said


def test_speculation_and_a_server_s_own_settings_are_passed_over():
    flags = "-md d.gguf --draft-max 16 -ngld 99 -rea auto --cors-origins * -lm mmap -fa -ub 8"
    assert sort_flags(flags.split()).kept == ("-fa", "on", "-ub", "8")


@pytest.mark.parametrize("flags", ["-ot exps=CPU,token_embd.weight=CPU", "-cmoe", "-ncmoe 3"])
def test_tensors_put_on_the_cpu_are_passed_over_only_without_a_device(flags):
    assert sort_flags(f"{flags} -dev none".split()).kept == ("-dev", "none")
    assert " ".join(sort_flags(flags.split()).kept) == flags


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("-ot exps=CUDA0", "cannot pass -ot"),
        ("--lora a.gguf", "cannot pass --lora"),
        ("-mg 1", "cannot pass -mg"),
        ("GGML_VK_DISABLE_F16=1 llama-cli", "Set it before"),
        ("--chat-template-file t.jinja", "Give it before"),
        ("--reasoning off", "Give `enable_thinking` in"),
    ],
)
def test_a_flag_that_may_change_a_logit_is_never_dropped(path, flags, complaint):
    with pytest.raises(qdiff.QdiffError, match=complaint):
        llama_cpp.engine(path, flags)
