from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.buggy_engine import Bug
from support.diagnosis import TOKENS, judge_for, tapped_run_of

import qdiff
from qdiff.diagnosis.thresholds import STEP_TOLERANCE
from qdiff.making.seeded import SHAPES
from qdiff.numerics.rounding import to_bfloat, to_half
from qdiff.runs import Run

BUGS = [
    (("rope-pairing",), "rope_q", Bug(wrong_pairs=True)),
    (("rope-base",), "rope_q", Bug(base=0.5)),
    (("rope-scaling",), "rope_q", Bug(ignores_divisors=True)),
    (("norm-epsilon",), "attn_norm", Bug(epsilon=10)),
    (("norm-epsilon",), "attn_norm", Bug(epsilon=0.1)),
    (("softmax-precision",), "attn", Bug(softmax="bfloat16")),
    (("softmax-precision",), "attn", Bug(softmax="float16")),
    (("block-decoding",), "attn_q", Bug(nibbles="swapped")),
    (("attention-mask",), "attn", Bug(sees_ahead=1)),
    (("attention-mask",), "attn", Bug(window=23)),
    (("head-mapping",), "attn", Bug(tiled_heads=True)),
    (("activation-function",), "ffn_act", Bug(gelu=True)),
    (("attention-scale",), "attn", Bug(score_scale=1.01)),
]


def place(found):
    return found.verdict, found.layer, found.op


def roundings(found):
    return {operation.op: operation.rounding for operation in found.operations}


def own_run(path, setup):
    model = qdiff.load(path, setup, threads=1)
    names = [
        name for name in model.runner.graph().named if "~" not in name and "angles" not in name
    ]
    taps = model.taps(TOKENS, names)
    return Run(TOKENS, taps.pop("logits"), taps=taps)


@pytest.mark.parametrize("eight_bit", [False, True])
@pytest.mark.parametrize(("causes", "op", "bug"), BUGS)
def test_one_wrong_layer_is_found(path, judge, causes, op, bug, eight_bit):
    found = judge.diagnose(tapped_run_of(path, replace(bug, layer=2), eight_bit))
    assert (*place(found), found.causes) == ("bug", 2, op, causes)


@pytest.mark.parametrize("eight_bit", [False, True])
def test_the_residual_stream_alone_gives_the_layer(path, judge, eight_bit):
    def outs(bug):
        return tapped_run_of(path, bug, eight_bit, keep=lambda name: name.endswith(".out"))

    assert judge.diagnose(outs(Bug())).verdict == "expected"
    found = judge.diagnose(outs(Bug(base=0.5, layer=1)))
    assert (*place(found), found.causes) == ("bug", 1, "out", ("rope-base",))


def test_an_epsilon_that_moves_one_norm_by_a_few_last_bits_is_found(seeded):
    path = seeded(replace(SHAPES["llama3"], layers=4, epsilon=1e-7), "Q4_0")
    found = judge_for(path).diagnose(tapped_run_of(path, Bug(epsilon=10, layer=2)))
    assert (*place(found), found.causes) == ("bug", 2, "attn_norm", ("norm-epsilon",))
    assert next(o.own for o in found.operations if not o.healthy) < STEP_TOLERANCE


def test_taps_give_a_wrong_number_to_three_digits(path, judge):
    assert "5,200 for" in judge.diagnose(tapped_run_of(path, Bug(base=0.0104))).summary


def test_a_small_unknown_bug_in_every_layer_does_not_pass_for_f16(path, judge):
    assert place(judge.diagnose(tapped_run_of(path, Bug(score_scale=1.002)))) == ("bug", 0, "attn")


def test_inherited_error_stands_apart_from_an_operations_own(path, judge):
    found = judge.diagnose(tapped_run_of(path, Bug(gelu=True, layer=1)))
    later = next(o for o in found.operations if o.tap == "blk.3.ffn_down")
    assert [o.tap for o in found.operations if not o.healthy] == ["blk.1.ffn_act"]
    assert later.own < 1e-5 < 1e-2 < later.inherited


def test_each_healthy_operations_rounding_is_named(path, judge):
    found = judge.diagnose(tapped_run_of(path, eight_bit=True))
    assert (found.verdict, found.causes) == ("expected", ("activation-quantization",))
    assert roundings(found)["ffn_up"].endswith("Q8_0 activations")
    assert roundings(found)["attn"] == roundings(found)["ffn_norm"] == "float32"


@pytest.mark.parametrize(
    ("shape", "setup", "op", "rounding"),
    [
        ("llama", "llamacpp-cpu", "ffn_down", "Q8_K activations"),
        ("llama", "llamacpp-cuda", "attn_q", "Q8_1 activations"),
        ("qwen2", "candle-metal", "attn_k", "f16 weights"),
        ("qwen3", "llamacpp-vulkan", "ffn_up", "f16 weights, f16 sums, f16 activations"),
        ("gemma3", "llamacpp-metal", "attn", "an f16 cache, f16 activations"),
        ("llama", "exact", "attn_v", "int16 activations"),
    ],
)
def test_presets_taps_are_healthy_in_every_family(seeded, shape, setup, op, rounding):
    found = judge_for(seeded(shape)).diagnose(own_run(seeded(shape), setup))
    assert found.verdict in ("expected", "identical")
    assert roundings(found)[op] == rounding


@pytest.mark.parametrize("narrow", [to_half, to_bfloat])
@pytest.mark.parametrize("eight_bit", [False, True])
def test_taps_saved_in_16_bits_are_judged_at_that_precision(path, judge, narrow, eight_bit):
    def saved(bug):
        run = tapped_run_of(path, bug, eight_bit)
        return Run(TOKENS, taps={name: narrow(x) for name, x in run.taps.items()})

    assert judge.diagnose(saved(Bug())).verdict == "expected"
    assert place(judge.diagnose(saved(Bug(gelu=True, layer=2)))) == ("bug", 2, "ffn_act")


def test_taps_of_only_the_last_tokens_are_used(path, judge):
    run = tapped_run_of(path, Bug(base=0.1, layer=2))
    found = judge.diagnose(Run(TOKENS, taps={name: x[-1:] for name, x in run.taps.items()}))
    assert place(found) == ("bug", 2, "rope_q")


def test_a_bug_after_the_last_tap_is_left_to_the_logits(path, judge):
    run = tapped_run_of(path, Bug(gelu=True, layer=3), keep=lambda name: name.startswith("blk.0."))
    assert place(judge.diagnose(run)) == ("bug", None, None)


def test_a_wrong_head_is_found(path, judge):
    run = tapped_run_of(path)
    assert place(judge.diagnose(replace(run, logits=run.logits[:, ::-1]))) == (
        "bug",
        None,
        "logits",
    )


def test_the_first_nan_is_found(path, judge):
    run = tapped_run_of(path)
    taps, broken = dict(run.taps), np.full_like(run.logits, np.nan)
    for name in list(taps)[list(taps).index("blk.1.ffn_down") :]:
        taps[name] = np.where(np.arange(64)[:, None] >= 9, np.nan, taps[name])
    found = judge.diagnose(Run(TOKENS, broken, taps=taps))
    assert (*place(found), found.causes) == ("bug", 1, "ffn_down", ("overflow",))


@pytest.mark.parametrize(
    "bug", [Bug(nibbles="swapped"), Bug(window=23), Bug(base=0.5), Bug(gelu=True)]
)
def test_the_reproducer_is_small_and_reproduces(path, judge, tmp_path, bug):
    found = judge.diagnose(tapped_run_of(path, replace(bug, layer=2), eight_bit=True))
    qdiff.save_reproducer(found.reproducer, tmp_path / "failure.safetensors")
    again = judge.diagnose(tmp_path / "failure.safetensors")
    assert (*place(again), again.causes) == (*place(found), found.causes)
    assert (tmp_path / "failure.safetensors").stat().st_size < 300_000


def test_a_products_reproducer_needs_no_model(path, judge, tmp_path):
    found = judge.diagnose(tapped_run_of(path, Bug(nibbles="swapped", layer=1)))
    qdiff.save_reproducer(found.reproducer, tmp_path / "failure.safetensors")
    saved = load_file(tmp_path / "failure.safetensors")
    product = saved["blk.1.attn_norm"] @ saved["weight"].T
    np.testing.assert_allclose(product, saved["expected"][:, saved["rows"]], atol=1e-4)
    assert np.abs(product - saved["blk.1.attn_q"][:, saved["rows"]]).max() > 1
