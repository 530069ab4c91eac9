"""No false alarm and no wrong name, on an engine that shares no code with the catalogue."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from support.diagnosis import TOKENS, judge_for
from support.engine.numpy_engine import Change, Engine, f32, q8_0
from support.engine.reported_bugs import BUGS, CORRECT, IN_CI
from support.texts import paragraphs

import qdiff
from qdiff.runs import Run

CALLS = [24, 16] + [1] * 24
# Each is so gross in its one layer that it resembles nothing in all of them. Taps name both.
UNNAMED = "none in one layer", "nibbles swapped in one layer"

engine_for = cache(Engine)


def run_of(path, *change, **kernels):
    logits = engine_for(path).logits(TOKENS, CALLS, *change, **kernels)
    return Run(TOKENS, logits, batch_sizes=CALLS, followed=True)


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_engine_is_expected(path, judge, name):
    cause, kernels = CORRECT[name]
    found = judge.diagnose(run_of(path, **kernels))
    assert (found.verdict, found.causes[0]) == ("expected", cause)


@pytest.mark.parametrize("bug", IN_CI, ids=lambda bug: f"{bug.cause}: {bug.words}")
def test_a_bug_under_8_bit_noise_gets_its_own_name_or_none(path, judge, bug):
    found = judge.diagnose(run_of(path, bug.change, operand=q8_0))
    if bug.cause and bug.words not in UNNAMED:
        assert (found.verdict, found.causes) == ("bug", (bug.cause,))
    elif found.verdict == "expected":
        runs = run_of(path), run_of(path, bug.change), run_of(path, operand=q8_0)
        right, wrong, noisy = (run.logits for run in runs)
        assert (wrong - right).std() < (noisy - right).std()
    else:
        assert found.causes in ((), (bug.cause,))


@pytest.mark.parametrize(
    ("words", "cause"), [("tiled", "head-mapping"), ("none", "attention-scale")]
)
def test_a_bug_that_magnifies_the_noise_is_named(smol, words, cause):
    """8-bit noise is then half of SmolLM2's error, or nearly all. No seeded model is so chaotic."""
    path, (bug,) = smol("Q4_0"), (x for x in BUGS if (x.words, x.cause) == (words, cause))
    tokens = qdiff.load(path).tokenizer.encode(" ".join(paragraphs()[100:103]))[:24]
    logits = engine_for(path).logits(tokens, [24], bug.change, operand=q8_0)
    found = judge_for(path).diagnose(Run(tokens, logits, batch_sizes=[24], followed=True))
    assert (found.verdict, found.causes) == ("bug", (cause,))


@pytest.mark.parametrize(
    "kernels",
    [
        {"residual": lambda x, y: x + f32(0.99) * y},  # As a scale on the norms would.
        {"store": lambda x: x * (1 + f32(0.01) * (np.arange(x.shape[-1]) % 2 - f32(0.5)))},
    ],
)
def test_an_unknown_bug_as_large_as_the_noise_is_neither_expected_nor_named(path, judge, kernels):
    right = run_of(path).logits
    noise = run_of(path, operand=q8_0).logits - right
    unknown = run_of(path, Change(kernels)).logits - right
    logits = right + noise + unknown * (0.9 * noise.std() / unknown.std())
    found = judge.diagnose(replace(run_of(path), logits=logits))
    assert found.verdict != "expected"
    assert not found.causes


def test_a_layer_that_is_left_out_is_found_and_gets_no_name(path, judge):
    change = Change({"residual": lambda x, y: x}, layers=lambda layer, depth: layer == 2)
    found = judge.diagnose(run_of(path, change, operand=q8_0))
    assert (found.verdict, found.causes) == ("bug", ())
    assert "adds nothing, in layer 2" in " ".join(found.evidence)


def test_two_roundings_at_once_are_expected(path, judge):
    kernels = CORRECT["f16 cache, unread at first"][1] | CORRECT["f16 frequencies"][1]
    found = judge.diagnose(run_of(path, **kernels))
    assert found.verdict == "expected"
    assert "does not read" in found.summary
    assert "frequencies" in found.summary


def test_a_coarse_cache_gets_its_cure(path, judge):
    found = judge.diagnose(replace(run_of(path, **CORRECT["FP8 cache"][1]), engine="Ollama 0.13"))
    assert found.verdict == "expected"
    assert found.next_step.endswith("`OLLAMA_KV_CACHE_TYPE=f16`.")


def test_an_unknown_bug_is_told_by_where_it_starts(path, judge):
    change = Change({"residual": lambda x, y: x + f32(0.7) * y}, calls=lambda call: call.decodes)
    found = judge.diagnose(run_of(path, change, operand=q8_0))
    assert (found.verdict, found.causes) == ("bug", ())
    assert "jumps at position 40, the first decoded token" in " ".join(found.evidence)


def test_a_near_miss_is_a_candidate_and_no_cause(path, judge):
    change = Change({"scale": lambda size, _: 0.6 * size**-0.5, "embed": lambda x: x * f32(1.5)})
    found = judge.diagnose(run_of(path, change, operand=q8_0))
    assert (found.verdict, found.causes, found.candidates[0]) == ("bug", (), "attention-scale")
