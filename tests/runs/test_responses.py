"""Saved responses in forms that no server here writes."""

import json

import pytest

import qdiff
from qdiff.runs import load_run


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
