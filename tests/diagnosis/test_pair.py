import pytest
from support.buggy_engine import Bug
from support.diagnosis import TOKENS, run_of, top_of

import qdiff
from qdiff.runs import Run, record


def preset(path, setup):
    return record(qdiff.load(path, setup, threads=1), TOKENS[:24], 20)


@pytest.mark.parametrize(
    ("a", "b", "cause"),
    [
        ("candle-cpu", "candle-metal", "activation-quantization"),
        ("candle-cpu+deq", "candle-metal", "half-precision"),
        ("candle-cpu+deq", "candle-metal+deq", "summation-order"),
        ("candle-cpu", "candle-cuda", "activation-quantization"),
    ],
)
def test_the_larger_rounding_is_the_first_cause(path, judge, a, b, cause):
    found = judge.compare(preset(path, a), preset(path, b))
    assert (found.verdict, found.causes[0], found.off) == ("expected", cause, ())


def test_a_rounding_that_both_use_only_amplifies_the_order(path, judge):
    other = Run(TOKENS, qdiff.load(path, "candle-cpu", threads=1).logits(TOKENS))
    found = judge.compare(run_of(path, eight_bit=True), other)
    assert found.causes == ("summation-order", "activation-quantization")


@pytest.mark.parametrize("rows", [1, 64])
def test_a_bf16_softmax_in_float_is_not_put_down_to_activations(path, judge, rows):
    runs = run_of(path, eight_bit=True), run_of(path, Bug(softmax="bfloat16"))
    found = judge.compare(*(Run(TOKENS, run.logits[-rows:]) for run in runs))
    assert (found.verdict, found.causes, found.off) == ("bug", ("softmax-precision",), (1,))


def test_logits_compare_with_top_log_probabilities(path, judge):
    found = judge.compare(top_of(run_of(path, Bug(base=0.1))), run_of(path))
    assert (found.causes, found.off) == (("rope-base",), (0,))


def test_equal_runs_are_identical(path, judge):
    assert judge.compare(run_of(path), run_of(path)).verdict == "identical"


def test_the_side_that_splits_the_prompt_wrongly_is_off(path, judge):
    model = qdiff.load(path, "f32", threads=1)
    right = model.tokenizer.encode("the sea")
    wrong = [token for letter in "the sea" for token in model.tokenizer.encode(letter)]
    found = judge.compare(record(model, right, 2), record(model, wrong, 2))
    assert (found.causes, found.off) == (("tokenization",), (1,))


def test_different_prompts_are_inconclusive(path, judge):
    model = qdiff.load(path, "f32", threads=1)
    found = judge.compare(record(model, TOKENS[:8], 2), record(model, TOKENS[1:9], 2))
    assert found.verdict == "inconclusive"
