from dataclasses import replace

import numpy as np
import pytest
from support import peers
from support.buggy_engine import Bug, BuggyEngine

import qdiff
from qdiff import QdiffError, Run
from qdiff.comparison import causes
from qdiff.files.tensor import Tensor
from qdiff.runs.distance import distance


@pytest.fixture(scope="module")
def path(seeded):
    return seeded("llama", "Q8_0")


@pytest.fixture(scope="module")
def compare(path):
    return lambda *sides, prompt="hello", **options: qdiff.compare(
        path, sides, prompt, threads=1, **options
    )


@pytest.fixture(scope="module")
def usual(compare):
    return compare("candle-cpu", "candle-metal", max_tokens=40)


@pytest.fixture(scope="module")
def floats(path):
    return qdiff.record(qdiff.load(path, "f32", threads=1), "hello", 12)


def test_the_fork_is_counted_from_one_with_each_sides_margin(usual):
    (pair,), (a, b) = usual.pairs, usual.runs
    at = pair.fork - 1
    assert a.generated[:at] == b.generated[:at]
    x, y = a.generated[at], b.generated[at]
    assert x != y
    assert [candidate.token for candidate in pair.candidates] == [x, y]
    margins = a.run.logits[at, x] - a.run.logits[at, y], b.run.logits[at, y] - b.run.logits[at, x]
    assert [candidate.margin for candidate in pair.candidates] == pytest.approx(margins, abs=1e-6)


def test_past_the_fork_both_read_the_same_tokens(path, usual):
    torch, (a, _), measured = peers.package("torch"), usual.runs, usual.pairs[0].distance
    x, y = a.run.logits, qdiff.replay(qdiff.load(path, "candle-metal", threads=1), a.run)
    assert measured.steps == len(a.generated) > usual.pairs[0].fork
    assert measured.first_step_max_abs_diff == pytest.approx(np.abs(x - y)[0].max())
    assert measured.max_abs_diff == pytest.approx(np.abs(x - y).max())
    p, q = (torch.tensor(rows).double().log_softmax(1) for rows in (x, y))
    divergence = torch.nn.functional.kl_div(q, p, reduction="batchmean", log_target=True)
    assert measured.mean_kl == pytest.approx(divergence.item())


def test_each_run_is_measured_from_reference(path, usual):
    truth = qdiff.load(path, "reference").logits(usual.prompt.ids, last=1)
    for side in usual.runs:
        expected = np.abs(side.run.logits[0] - truth).max()
        assert side.from_reference.first_step_max_abs_diff == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("a", "b", "cause"),
    [
        ("candle-cpu", "candle-metal", "activation-quantization"),
        ("llamacpp-cpu", "candle-cpu", "activation-quantization"),
        ("exact", "reference", "activation-quantization"),
        ("candle-metal", "f32", "half-precision"),
        ("f32+deq16", "f32", "half-precision"),
        ("llamacpp-cpu+deq", "f32", "half-precision"),
        ("candle-cpu+deq", "candle-metal+deq", "summation-order"),
        ("f32", "reference", "summation-order"),
    ],
)
def test_the_cause_is_the_rounding_that_moves_the_logits(compare, a, b, cause):
    found = compare(a, b, max_tokens=4, cures=False, reference=False)
    assert (found.verdict, found.causes) == ("expected", (cause,))


def test_each_cure_is_run_and_costed(usual):
    dequantize, floats, exact = usual.cures
    packed = usual.runs[0].cost.weight_bytes
    assert 0 < dequantize.pair.distance.max_abs_diff < 1e-4
    assert dequantize.sides[0].cost.weight_bytes == packed * 128 // 34
    assert 0 < floats.pair.distance.max_abs_diff < 1e-4
    assert exact.pair.identical
    assert exact.sides[0].run.logits is not exact.sides[1].run.logits
    assert floats.sides[0].cost.weight_bytes == exact.sides[0].cost.weight_bytes == packed


def test_f32_stands_in_where_dequantized_weights_would_not_fit(compare, monkeypatch):
    monkeypatch.setattr(causes, "weight_bytes", lambda *_: 1 << 60)
    found = compare("candle-cpu", "candle-metal", max_tokens=3)
    assert found.causes == ("activation-quantization",)
    assert [cure.name for cure in found.cures] == ["f32", "exact"]
    assert "memory" in found.notes[0]


def test_candles_switch_is_obeyed_and_reported(compare, monkeypatch):
    monkeypatch.setenv("CANDLE_DEQUANTIZE_ALL", "1")
    found = compare("candle-cpu", "candle-metal", max_tokens=3)
    assert found.causes == ("summation-order",)
    assert "CANDLE_DEQUANTIZE_ALL is set" in found.notes[0]


def test_a_setup_that_is_named_twice_runs_twice(compare):
    found = compare("exact", "exact", max_tokens=3)
    assert [side.name for side in found.runs] == ["exact", "exact (2)"]
    assert found.runs[0].run is not found.runs[1].run
    assert (found.verdict, found.causes, found.cures) == ("identical", (), ())


def test_a_run_brings_the_prompt_and_the_length(compare, floats):
    found = compare(Run(floats.tokens, floats.logits), "f32", prompt=None)
    assert found.verdict == "identical"
    assert found.runs[0].generated == found.runs[1].generated == tuple(floats.generated)


def test_setups_follow_a_run_whose_tokens_were_not_its_best(path, compare):
    tokens = list(range(30, 50))
    forced = Run(tokens, qdiff.load(path, threads=1).logits(tokens, last=8))
    found = compare(forced, "exact", prompt=None)
    assert (found.verdict, found.pairs[0].distance.steps) == ("identical", 8)


def test_receipts_are_compared_by_their_hashes(path, compare):
    receipt = qdiff.record(qdiff.load(path, threads=1), "hello", 5, logits=False)
    assert compare(receipt, "exact").verdict == "identical"
    other = replace(receipt, step_hashes=(*receipt.step_hashes[:-1], bytes(8)))
    assert compare(other, "exact").verdict == "bug"


def test_logprobs_and_top_logprobs_are_set_against_logits(floats):
    logprobs = floats.logits - np.log(np.exp(floats.logits).sum(1, keepdims=True))
    best = np.argsort(-logprobs)[:, :5]
    tops = Run(floats.tokens, top_ids=best, top_logprobs=np.take_along_axis(logprobs, best, 1))
    for other in Run(floats.tokens, logprobs), tops:
        measured = distance(floats, other)
        assert measured.max_abs_diff < 1e-5
        assert (measured.steps, measured.top1_agreement) == (12, 1)
    assert distance(floats, tops).mean_kl is None


def test_a_second_bos_is_a_finding_and_another_prompt_is_bad_input(compare, floats):
    doubled = Run([1, *floats.tokens], floats.logits)
    found = compare(floats, doubled, prompt=None)
    assert (found.verdict, found.causes) == ("bug", ("tokenization",))
    with pytest.raises(QdiffError, match="another prompt"):
        compare(floats, "f32", prompt="goodbye")


def test_a_planted_bf16_softmax_is_not_blamed_on_activations(path, compare, floats):
    logits = BuggyEngine(path).logits(floats.tokens.tolist(), Bug(softmax="bfloat16"))
    planted = Run(floats.tokens, logits[-12:])
    for other in "f32", "candle-cpu", floats:
        found = compare(planted, other, prompt=None)
        assert "activation-quantization" not in found.causes
        assert (found.verdict, found.diagnosis.off) == ("bug", (0,))


def test_honest_run_files_are_expected(path, compare, floats):
    eight_bit = qdiff.record(qdiff.load(path, "candle-cpu", threads=1), "hello", 12)
    found = compare(Run(eight_bit.tokens, eight_bit.logits), floats, prompt=None)
    assert (found.verdict, found.causes[0]) == ("expected", "activation-quantization")


def test_nan_in_a_run_is_a_bug(compare, floats):
    logits = floats.logits.copy()
    logits[3:] = np.nan
    assert compare(Run(floats.tokens, logits), "f32", prompt=None).verdict == "bug"


def test_a_setup_that_overflows_is_a_finding(seeded):
    """Norms this large give activations that f16 cannot hold, and float32 can."""
    file = qdiff.load(seeded("llama", "F16"), "f32", threads=1).file
    norm = file.tensors["blk.0.ffn_norm.weight"]
    large = Tensor.from_floats(norm.name, norm.floats() * 1e6)
    file = replace(file, tensors={**file.tensors, norm.name: large})
    found = qdiff.compare(file, ["llamacpp-cpu", "f32"], [1, 300, 301], 4, threads=1)
    assert (found.verdict, found.causes, found.diagnosis.off) == ("bug", ("overflow",), (0,))
