"""Faults in some layers or calls, in pairs, under the noise, and beside their lookalikes."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from support.diagnosis import TOKENS, judge_for
from support.engine import rarer_bugs
from support.engine.numpy_engine import Change, Engine, f32, q8_0
from support.engine.reported_bugs import (
    BUGS,
    CORRECT,
    base,
    gelu,
    half_squares,
    halves,
    later_chunk,
    swapped,
    window,
)
from support.texts import paragraphs

import qdiff
from qdiff.diagnosis.emulation.scope import nearby_runs, usual_sets
from qdiff.making.seeded import SHAPES
from qdiff.reports.terminal.diagnosis import plain_text
from qdiff.runs import Run

CALLS = [24, 16] + [1] * 24
REPORTED = {bug.words: bug.change for bug in (*BUGS, *rarer_bugs.BUGS)}

engine_for = cache(Engine)


@pytest.fixture(scope="module")
def deep(seeded):
    return seeded(replace(SHAPES["llama3"], layers=12), "Q4_0")


def run_of(path, *change, **kernels):
    logits = engine_for(path).logits(TOKENS, CALLS, *change, **kernels)
    return Run(TOKENS, logits, batch_sizes=CALLS, followed=True)


def judged(path, change):
    return judge_for(path).diagnose(run_of(path, change, operand=q8_0))


def test_the_usual_sets_of_layers_come_with_their_complements():
    sets = usual_sets([layer % 5 != 4 for layer in range(12)])
    assert {(4, 9), (5, 11), (0, 4, 8), (9, 10, 11), (0,), tuple(range(12))} < set(sets)
    assert all(tuple(sorted(set(range(12)) - set(x))) in sets for x in sets if len(x) < 12)
    assert set(nearby_runs((1, 2), 1, 3)) == {(2,), (1, 2), (0, 1, 2), (1,)}
    assert not list(nearby_runs((0, 2), 1, 3))


@pytest.mark.parametrize(
    ("cause", "change", "where"),
    [
        ("rope-scaling", REPORTED["a linear factor of 8 in every sixth layer"], "layers 5, 11"),
        ("attention-mask", Change({"visible": window(32)}, lambda n, _: n % 3), "1, 2, 4, 5, 7"),
        ("block-decoding", Change({"matrix": swapped}, lambda n, _: n > 7), "layers 8 to 11"),
        ("rope-pairing", Change({"rotate": halves}, lambda n, _: n < 5), "layers 0 to 4"),
        ("block-decoding", REPORTED["the offset taken twice in the prompt"], "before position 40"),
        ("block-decoding", Change({"matrix": swapped}, calls=later_chunk), "24 on, before"),
    ],
)
def test_a_fault_in_some_layers_or_calls_is_named_with_its_place(deep, cause, change, where):
    found = judged(deep, change)
    assert found.causes == (cause,)
    assert where in found.summary


@pytest.mark.parametrize(
    ("causes", "kernels"),
    [
        (
            {"rope-base", "activation-function"},
            {"frequencies": base(lambda _: 1e4), "gate": lambda gate, up: gelu(gate) * up},
        ),
        (
            {"attention-scale", "attention-mask"},
            {"scale": lambda size, _: (2 * size) ** -0.5, "visible": window(24)},
        ),
        (
            {"rope-base", "rope-position"},
            {"frequencies": base(lambda _: 1e4), "positions": lambda x: x.span + x.decodes},
        ),
    ],
)
def test_two_faults_under_8_bit_noise_are_both_named(path, causes, kernels):
    assert set(judged(path, Change(kernels)).causes) == causes


def test_yarn_is_not_taken_for_its_gain(path):
    def stretched(true, size):
        pairs = np.arange(size // 2)
        fast, slow = (size * np.log(2048 / (x * 2 * np.pi)) / (2 * np.log(true)) for x in (32, 1))
        ramp = ((pairs - np.floor(fast)) / (np.ceil(slow) - np.floor(fast))).clip(0, 1)
        return true ** (-2 * pairs / size) * (1 - ramp * 3 / 4)

    gain = {"scale": lambda size, _: (1 + np.log(4) / 10) ** 2 * size**-0.5}
    assert judged(path, Change(gain)).causes == ("attention-scale",)
    assert judged(path, Change(gain | {"frequencies": stretched})).causes == ("rope-scaling",)


def test_rope_on_half_of_each_head_is_not_taken_for_a_squared_base(path):
    def frequencies(true, size):
        return np.pad(true ** -(np.arange(0, size, 4) / size), (0, size // 4))

    found = judged(path, Change({"frequencies": frequencies}))
    assert (found.verdict, found.causes) == ("bug", ())


def test_position_0_shows_a_norm_by_one_less_than_its_count(deep):
    def norm(x, weight, true):
        return x / np.sqrt(np.square(x).sum(-1, keepdims=True) / (x.shape[-1] - 1) + true) * weight

    found = judged(deep, Change({"norm": norm}))
    assert found.causes == ("norm-kind",)
    assert "it is reproduced to" in " ".join(found.evidence)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("decode stays at the cache's budget of 32", "rope-position"),
        ("times the layer's number", "attention-scale"),
        ("a later chunk overwrites a ring of 32", "attention-mask"),
        ("decode's four splits drop the remainder", "attention-mask"),
    ],
)
def test_a_rare_form_of_a_fault_is_named(path, words, cause):
    assert judged(path, REPORTED[words]).causes == (cause,)


@pytest.mark.parametrize(
    ("cause", "positions"),
    [
        ("rope-position", lambda call: call.span + 1),
        ("rope-position", lambda call: call.span + 5),
        ("rope-scaling", lambda call: call.span * 1.05),
        ("rope-scaling", lambda call: call.span * 1.1),
    ],
)
def test_an_offset_and_a_scale_in_decode_are_told_apart(smol, cause, positions):
    path, calls = smol("Q4_0"), [43] + [1] * 21
    tokens = qdiff.load(path).tokenizer.encode(" ".join(paragraphs()[:2]))[:64]
    change = Change({"positions": positions}, calls=lambda call: call.decodes)
    logits = engine_for(path).logits(tokens, calls, change, operand=q8_0)
    found = judge_for(path).diagnose(Run(tokens, logits, batch_sizes=calls, followed=True))
    assert found.causes == (cause,)


@pytest.mark.parametrize(
    ("change", "causes", "candidates"),
    [
        (Change({"norm": half_squares}), ("overflow",), ()),
        (REPORTED["a norm's sum of squares in f16"], (), ("overflow",)),
        (REPORTED["a tied head gives zeros"], (), ("overflow",)),
    ],
)
def test_an_overflow_is_named_only_if_it_leaves_some_logits(smol, change, causes, candidates):
    path = smol("Q4_0")
    tokens = qdiff.load(path).tokenizer.encode(" ".join(paragraphs()[:2]))[:24]
    found = judge_for(path).diagnose(Run(tokens, engine_for(path).logits(tokens, [24], change)))
    assert (found.verdict, found.causes, found.candidates) == ("bug", causes, candidates)


def test_flat_logits_are_not_named_after_any_fault_that_flattens_them(path, judge):
    found = judge.diagnose(Run(TOKENS, np.roll(run_of(path).logits, 5, 0) / f32(100)))
    assert (found.verdict, found.causes) == ("bug", ())


def likeness(path, judge, name):
    """The verdict on an unknown noise of a rounding's size, by the share of that rounding in it."""
    right, random = run_of(path), np.random.default_rng(0)
    known = run_of(path, **CORRECT[name][1]).logits - right.logits
    other = run_of(path, operand=lambda x: x * random.uniform(0.94, 1.06, x.shape).astype(f32))
    other = other.logits - right.logits
    other *= known.std(1, keepdims=True) / other.std(1, keepdims=True)

    def verdict(share):
        logits = right.logits + share * known + (1 - share**2) ** 0.5 * other
        return judge.diagnose(replace(right, logits=logits)).verdict

    return verdict


def test_a_faint_likeness_to_a_coarse_cache_is_not_expected(path, judge):
    assert likeness(path, judge, "FP8 cache")(0.3) == "inconclusive"


def test_a_faint_likeness_to_fp8_activations_is_no_alarm(path, judge):
    verdict, low, high = likeness(path, judge, "FP8 activations by 64"), 0, 0.32
    assert (verdict(low), verdict(high)) == ("bug", "expected")
    # The band of doubt is narrow, and its place moves with the last bits of NumPy's products.
    while (found := verdict(middle := (low + high) / 2)) != "inconclusive":
        low, high = (middle, high) if found == "bug" else (low, middle)
        assert high - low > 0.01


def test_a_report_lists_only_some_of_the_variants_that_a_large_error_hides(path, judge):
    found = judge.diagnose(Run(TOKENS, run_of(path).logits * f32(1e12)))
    assert len(found.not_ruled_out) < 20
    assert len(plain_text(found).splitlines()) < 90
