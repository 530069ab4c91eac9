"""Saved responses in forms that no server here writes."""

import json
from datetime import UTC, date, datetime

import pytest

import qdiff
from qdiff.runs import load_run
from qdiff.text.intended import IntendedPrompt


@pytest.fixture
def read(seeded, tmp_path):
    def run(response, encoding="utf-8"):
        text = response if isinstance(response, str) else json.dumps(response)
        (tmp_path / "saved").write_text(text, encoding)
        return load_run(tmp_path / "saved", seeded(), prompt="Hi")

    return run


@pytest.fixture
def ids(seeded):
    return qdiff.load(seeded()).tokenizer.encode


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_older_completions_form_is_read(read, ids, encoding):
    tops = [{"b": -2.0, "a": -1.0, "no such piece": -3.0}, {"d": -1.0, "e": -9999.0}]
    logprobs = {"tokens": ["a", "c"], "token_logprobs": [-1.0, -4.0], "top_logprobs": tops}
    run = read({"choices": [{"text": "ac", "logprobs": logprobs}]}, encoding)
    assert run.generated == ids("a") + ids("c")
    assert run.top_ids.tolist() == [ids("a") + ids("b"), ids("d") + ids("c")]
    assert run.top_logprobs.tolist() == [[-1, -2], [-1, -4]]


def test_ids_are_believed_where_a_response_has_them(read):
    top = [{"token": f"token_id:{token}", "logprob": -token / 8} for token in (8, 16)]
    choice = {
        "message": {"content": "x"},
        "logprobs": {"content": [top[0] | {"top_logprobs": top}]},
    }
    run = read({"choices": [choice], "prompt_token_ids": [5, 6]})
    assert (run.prompt, run.generated, run.top_ids.tolist()) == ([5, 6], [8], [[8, 16]])


def test_a_response_with_only_text_is_judged_by_its_text(read, smol, tmp_path):
    model = qdiff.load(smol("Q8_0"), "f32", threads=1)
    prompt = qdiff.build_prompt(model.file, model.tokenizer, text="Rust is a", raw=True)
    saved = tmp_path / "response.json"
    saved.write_text(
        json.dumps({"response": qdiff.record(model, prompt, 6, hash_model=False).text})
    )
    found = qdiff.diagnose(saved, model, prompt=prompt, threads=1)
    assert (found.verdict, found.basis, len(found.choices)) == ("identical", "text", 6)


@pytest.mark.parametrize(
    ("response", "complaint"),
    [
        ('{"choices": [', "not whole JSON"),
        ({"error": {"message": "model not loaded"}}, "model not loaded"),
        ({"something": "else"}, "not in the form"),
        ({"choices": [{"text": "a", "logprobs": {"content": [{"token": 7}]}}]}, "not in the form"),
        ({"response": ""}, "no tokens"),
        ({"content": "a", "tokens": [10**6]}, "has the token id"),
        ({"content": "a", "tokens": [10**30]}, "integers"),
        ("plain words", "not a run file"),
    ],
)
def test_a_bad_response_is_refused_with_the_cause(read, response, complaint):
    with pytest.raises(qdiff.QdiffError, match=complaint):
        read(response)


def mistral_step(ids, logprobs):
    top = [
        {"token": ids(piece)[0], "logprob": logprob, "bytes": piece}
        for piece, logprob in zip("ab", logprobs, strict=True)
    ]
    return {"token": "a", "logprob": logprobs[0], "bytes": [97], "top_logprobs": top}


def test_mistral_rs_has_ids_for_tokens_and_streams_bare_steps(read, ids):
    choice = {"index": 0, "delta": {"content": "a"}, "logprobs": mistral_step(ids, [-0.5, -2.0])}
    chunk = json.dumps({"choices": [choice], "created": 1767225600000, "usage": None})
    run = read(f": keep-alive\n\ndata: {chunk}\n\ndata: {chunk}\n\ndata: [DONE]\n")
    assert (run.generated, run.top_ids.tolist()) == (ids("a") * 2, [ids("a") + ids("b")] * 2)


def test_mistral_rs_logarithms_to_base_ten_are_left_out(read, ids):
    logprobs = {"content": [mistral_step(ids, [-0.2, -0.5])]}
    choice = {"message": {"content": "a"}, "logprobs": logprobs}
    run = read({"choices": [choice], "system_fingerprint": "local"})
    assert (run.generated, run.top_ids) == (ids("a"), None)
    assert "base 10" in run.remarks[0]


def test_an_echoed_prompt_is_no_part_of_the_output(read, ids):
    logprobs = {"tokens": ["x", "y", "a"], "token_logprobs": [None, -3.0, -1.0]}
    choice = {"text": "xya", "logprobs": logprobs, "prompt_token_ids": [5, 6]}
    run = read({"choices": [choice]})
    assert (run.prompt, run.generated, run.text) == ([5, 6], ids("a"), "a")


def thoughtful(count):
    """As each server writes one reply."""
    usage = {"completion_tokens": count}
    parts = [{"type": "reasoning", "content": "Hm."}, {"type": "message", "content": "Yes."}]
    nested = [part | {"content": [{"type": "text", "text": part["content"]}]} for part in parts]
    items = {"output": nested, "usage": {"output_tokens": count}}
    blocks = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}]
    deltas = [{"type": "content_block_delta", "delta": block} for block in blocks]
    return {
        **{
            key: {"choices": [{"message": {key: "Hm.", "content": "Yes."}}], "usage": usage}
            for key in ("reasoning_content", "reasoning")
        },
        "Ollama": {"message": {"thinking": "Hm.", "content": "Yes."}, "eval_count": count},
        "Ollama's generate": {"thinking": "Hm.", "response": "Yes.", "eval_count": count},
        "LM Studio": {"output": parts, "stats": {"total_output_tokens": count}},
        "Responses": items,
        "Responses, streamed": 'event: a\ndata: {"type": "response.output_text.delta"}\n\ndata: '
        + json.dumps({"type": "response.completed", "response": items}),
        "Messages": {"type": "message", "content": blocks, "usage": items["usage"]},
        "Messages, streamed": [*deltas, {"type": "message_delta", "delta": {}, "usage": usage}],
    }


@pytest.mark.parametrize("api", thoughtful(0))
def test_reasoning_is_generated_text(read, ids, api):
    whole = "<think>\nHm.\n</think>\n\nYes."
    assert read(thoughtful(len(ids(whole)) + 1)[api]).text == whole
    run = read(thoughtful(99)[api])  # Then the spaces around the markers were others.
    assert run.text == "<think>\nHm."
    assert "Only the reasoning is judged" in run.remarks[0]


def test_steps_that_skip_a_marker_are_not_taken_for_the_tokens(read):
    step = {"token": "a", "logprob": -1.0, "top_logprobs": [{"token": "b", "logprob": -2.0}]}
    run = read({"message": {"thinking": "a"}, "logprobs": [step], "eval_count": 3})
    assert (run.generated, run.top_ids, run.text) == ([], None, "<think>\na")


def test_a_response_saved_with_its_headers_or_through_jq_is_read(read):
    chunks = "\n".join(json.dumps({"response": piece}, indent=2) for piece in "ab")
    assert read(f"HTTP/1.1 200 OK\nContent-Type: application/json\n\n{chunks}").text == "ab"
    assert read(f"```json\n{chunks}\n```\n").text == "ab"


def test_a_cut_prompt_is_a_finding_with_its_cure(seeded, tmp_path):
    response = {"message": {"content": "a"}, "done": True, "prompt_eval_count": 100}
    (tmp_path / "saved").write_text(json.dumps(response))
    found = qdiff.diagnose(tmp_path / "saved", seeded(), prompt="0123456789" * 20, threads=1)
    assert (found.verdict, found.causes) == ("bug", ("tokenization",))
    assert '"num_ctx": 256' in found.next_step


@pytest.mark.parametrize("day", [14, 15])
def test_the_templates_date_is_the_one_that_fits_the_responses_time(seeded, tmp_path, day):
    """At noon in UTC on the 14th, it is the 15th in New Zealand."""
    model, template = qdiff.load(seeded(), "f32", threads=1), "{{ strftime_now('%d %b') }}: Hi"
    parts = {"text": "Hi", "template": template}
    read = qdiff.build_prompt(model.file, model.tokenizer, **parts, date=date(2026, 3, day))
    row = model.logits(read.ids, last=1)[0]
    top = [{"id": i, "token": "", "logprob": float(row[i]) - 20} for i in range(300, 320)]
    choice = {"text": "a", "logprobs": {"content": [top[0] | {"top_logprobs": top}]}}
    noon = datetime(2026, 3, 14, 12, tzinfo=UTC).timestamp()
    (tmp_path / "saved").write_text(json.dumps({"choices": [choice], "created": noon}))
    meant = IntendedPrompt.build(model.file, model.tokenizer, **parts)
    run = load_run(tmp_path / "saved", model.file, prompt=meant)
    assert run.prompt == list(read.ids)
    assert f"taken as 2026-03-{day}" in run.remarks[0]
