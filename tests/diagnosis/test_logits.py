from dataclasses import replace

import numpy as np
import pytest
from support.buggy_engine import Bug
from support.diagnosis import TOKENS, engine_for, judge_for, log_softmax, run_of, top_of

import qdiff
from qdiff.diagnosis.catalogue.faults import FAULTS
from qdiff.diagnosis.logits.observation import Observation
from qdiff.diagnosis.thresholds import OUTLIER
from qdiff.making.seeded import SHAPES
from qdiff.numerics.presets import NUMERICS
from qdiff.numerics.rounding import to_bfloat, to_half
from qdiff.runs import Run, record

GROSS = [
    ("rope-pairing", Bug(wrong_pairs=True)),
    ("rope-pairing", Bug(unpermuted=True)),
    ("rope-base", Bug(base=0.5)),
    ("rope-base", Bug(base=10)),
    ("rope-base", Bug(base=0.37)),
    ("rope-scaling", Bug(ignores_divisors=True)),
    ("rope-scaling", Bug(stretch=2)),
    ("norm-epsilon", Bug(epsilon=10)),
    ("block-decoding", Bug(nibbles="interleaved")),
    ("block-decoding", Bug(nibbles="swapped")),
    ("attention-mask", Bug(sees_ahead=1)),
    ("attention-mask", Bug(sees_ahead=-1)),
    ("attention-mask", Bug(window=23)),
    ("head-mapping", Bug(tiled_heads=True)),
    ("activation-function", Bug(gelu=True)),
]
FAINT = [
    ("norm-epsilon", Bug(epsilon=0.1)),
    ("softmax-precision", Bug(softmax="bfloat16")),
    ("attention-scale", Bug(score_scale=1.01)),
]
PRESET_CAUSES = {
    "f32": "summation-order",
    "candle-metal": "half-precision",
    "llamacpp-metal": "half-precision",
    "llamacpp-vulkan": "half-precision",
    "candle-cpu+deq": "summation-order",
    "candle-cpu+deq16": "half-precision",
}


def outcome(diagnosis):
    return diagnosis.verdict, diagnosis.causes


@pytest.mark.parametrize(("cause", "bug"), GROSS + FAINT)
def test_a_bug_in_a_float_engine_is_named(path, judge, cause, bug):
    assert outcome(judge.diagnose(run_of(path, bug))) == ("bug", (cause,))


@pytest.mark.parametrize(("cause", "bug"), GROSS)
def test_a_bug_under_8_bit_noise_is_named(path, judge, cause, bug):
    assert outcome(judge.diagnose(run_of(path, bug, eight_bit=True))) == ("bug", (cause,))


@pytest.mark.parametrize(
    ("epsilon", "verdict", "status"), [(1, "expected", "ruled-out"), (0.1, "bug", "found")]
)
def test_position_0_settles_an_epsilon_that_8_bit_noise_hides(seeded, epsilon, verdict, status):
    path = seeded(replace(SHAPES["llama3"], layers=4, epsilon=1e-5), "Q4_0")
    run = run_of(path, Bug(epsilon=epsilon), eight_bit=True)

    def judged(run):
        found = judge_for(path).diagnose(run)
        (small,) = (h for h in found.hypotheses if "epsilon of 1e-06" in h.description)
        return found.verdict, small.status

    assert judged(run) == (verdict, status)
    assert judged(Run(TOKENS, log_softmax(run.logits))) == (verdict, status)
    assert judged(Run(TOKENS, run.logits[1:])) == ("expected", "open")


@pytest.mark.parametrize(("cause", "bug"), dict(GROSS + FAINT).items())
def test_a_bug_left_out_of_the_catalogue_is_still_a_bug(path, judge, monkeypatch, cause, bug):
    monkeypatch.setattr(judge, "catalogue", FAULTS.keys() - {cause})
    assert outcome(judge.diagnose(run_of(path, bug))) == ("bug", ())


def test_an_unknown_error_as_small_as_f16_is_no_alarm(path, judge, monkeypatch):
    run = run_of(path, Bug(softmax="float16"))
    assert outcome(judge.diagnose(run)) == ("bug", ("softmax-precision",))
    monkeypatch.setattr(judge, "catalogue", FAULTS.keys() - {"softmax-precision"})
    assert outcome(judge.diagnose(run)) == ("inconclusive", ())


def test_a_bug_in_one_layer_is_named_with_its_layer(path, judge):
    found = judge.diagnose(run_of(path, Bug(base=2, layer=3)))
    assert outcome(found) == ("bug", ("rope-base",))
    assert "1,000,000 for the file's 500,000, in layer 3." in found.summary


def test_the_fix_is_in_the_terms_of_the_runs_engine(path, judge):
    run = run_of(path, Bug(base=0.5))
    steps = [
        judge.diagnose(replace(run, engine=x)).next_step for x in ("llama-server", "MLX", None)
    ]
    assert ["--rope-freq-base" in step for step in steps] == [True, False, True]
    assert ["rope_theta" in step for step in steps] == [False, True, True]


def test_the_amount_of_a_wrong_number_is_found(path, judge):
    assert "185,000" in judge.diagnose(run_of(path, Bug(base=0.37))).summary


def test_two_bugs_are_named_largest_first(path, judge):
    found = judge.diagnose(run_of(path, Bug(base=0.5, epsilon=10, layer=None)))
    sizes = {h.cause: h.size for h in found.hypotheses if h.status == "found"}
    assert sizes.keys() == {"rope-base", "norm-epsilon"}
    assert list(found.causes) == sorted(sizes, key=sizes.get, reverse=True)


@pytest.mark.parametrize("window", [None, 39, 41])
def test_a_missing_or_wrong_sliding_window_is_named(seeded, window):
    wrong = seeded(replace(SHAPES["gemma3"], window=window or 4096), "Q8_0")
    run = Run(TOKENS, qdiff.load(wrong, "llamacpp-metal", threads=1).logits(TOKENS))
    found = judge_for(seeded("gemma3", "Q8_0")).diagnose(run)
    assert outcome(found) == ("bug", ("attention-mask",))


def test_a_bos_that_the_run_does_not_show_is_named(path, judge):
    logits = engine_for(path).logits([1, *TOKENS])[1:]
    assert outcome(judge.diagnose(Run(TOKENS, logits))) == ("bug", ("tokenization",))


@pytest.mark.parametrize(
    ("dtype", "cause"), [("float32", "summation-order"), ("bfloat16", "half-precision")]
)
def test_transformers_is_expected(path, judge, dtype, cause):
    found = judge.diagnose(Run(TOKENS, engine_for(path).stock(TOKENS, dtype)))
    assert outcome(found) == ("expected", (cause,))


@pytest.mark.parametrize(
    "setup", sorted({*NUMERICS, *PRESET_CAUSES} - {"reference", "exact", "exact:1", "exact:2"})
)
def test_every_preset_is_expected_with_its_cause(path, judge, setup):
    run = record(qdiff.load(path, setup, threads=1), TOKENS[:40], 12)
    cause = PRESET_CAUSES.get(setup, "activation-quantization")
    assert outcome(judge.diagnose(run)) == ("expected", (cause,))


def test_a_float_file_whose_prompt_went_through_blas_is_expected(seeded):
    path = seeded(replace(SHAPES["llama3"], layers=4), "BF16")
    run = record(qdiff.load(path, "llamacpp-cpu:blas", threads=1), TOKENS * 2, 20)
    found = judge_for(path).diagnose(run)
    assert outcome(found) == ("expected", ("half-precision",))
    assert next(s for s in found.spreads if s.fits).correlation > 0.99


def test_the_f16_sums_of_ggml_on_arm_are_expected(seeded):
    path = seeded(replace(SHAPES["llama3"], layers=4), "F16")
    run = record(qdiff.load(path, "llamacpp-cpu:neon", threads=1), TOKENS[:40], 12)
    found = judge_for(path).diagnose(run)
    assert outcome(found) == ("expected", ("half-precision",))
    assert "f16 sums as in ggml on Arm" in found.summary


@pytest.mark.parametrize("setup", ["exact", "reference"])
def test_the_logits_of_exact_and_reference_are_identical(path, judge, setup):
    logits = qdiff.load(path, setup, threads=1).logits(TOKENS)
    assert judge.diagnose(Run(TOKENS, logits)).verdict == "identical"


def test_a_single_token_raises_no_alarm(path, judge):
    found = judge.diagnose(run_of(path, eight_bit=True, tokens=[5]))
    assert outcome(found) == ("expected", ("activation-quantization",))


def test_a_verdict_says_which_bugs_the_noise_hides(path, judge):
    found = judge.diagnose(Run(TOKENS, run_of(path, eight_bit=True).logits[-2:]))
    assert found.verdict == "expected"
    assert any(doubt.startswith("softmax-precision") for doubt in found.not_ruled_out)
    assert not any(doubt.startswith("rope-base") for doubt in found.not_ruled_out)


def test_a_rounding_that_is_not_allowed_is_a_bug(path):
    found = qdiff.diagnose(run_of(path, eight_bit=True), path, allow=["half-precision"], threads=1)
    assert outcome(found) == ("bug", ("activation-quantization",))


def test_the_spreads_are_those_of_real_engines(path, judge):
    spreads = {spread.rounding: spread.error for spread in judge.spreads(TOKENS)}
    error = run_of(path, eight_bit=True).logits - run_of(path).logits
    assert spreads["8-bit activations"] == pytest.approx(error.std(), rel=0.2)


@pytest.mark.parametrize(
    "store",
    [
        log_softmax,
        to_half,
        to_bfloat,
        lambda x: to_half(log_softmax(x)),
        lambda x: log_softmax(to_bfloat(x)),
    ],
)
def test_log_probabilities_and_narrow_floats_are_read_rightly(path, judge, store):
    assert judge.diagnose(Run(TOKENS, store(run_of(path).logits))).verdict == "expected"
    wrong = Run(TOKENS, store(run_of(path, Bug(base=0.5)).logits))
    assert outcome(judge.diagnose(wrong)) == ("bug", ("rope-base",))


def test_a_bug_in_the_last_rows_of_otherwise_exact_logits_is_a_bug(path, judge):
    logits = qdiff.load(path, "f32", threads=1).logits(TOKENS)
    logits[50:] = run_of(path, Bug(gelu=True)).logits[50:]
    found = judge.diagnose(Run(TOKENS, logits))
    assert found.verdict == "bug"
    assert "jumps at position 50" in " ".join(found.evidence)


def test_some_positions_are_enough(path, judge):
    positions = np.arange(5, 64, 7)
    run = Run(TOKENS, run_of(path, Bug(base=10), True).logits[positions], positions=positions)
    assert outcome(judge.diagnose(run)) == ("bug", ("rope-base",))


def test_the_top_20_are_enough(path, judge):
    honest = judge.diagnose(top_of(run_of(path, eight_bit=True)))
    assert (*outcome(honest), honest.basis) == (
        "expected",
        ("activation-quantization",),
        "top-logprobs",
    )
    wrong = judge.diagnose(top_of(run_of(path, Bug(base=0.1), eight_bit=True)))
    assert outcome(wrong) == ("bug", ("rope-base",))


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e37])
def test_nan_or_infinity_is_a_finding(path, judge, value):
    logits = run_of(path).logits
    logits[40:, 7] = value
    found = judge.diagnose(Run(TOKENS, logits))
    assert outcome(found) == ("bug", ("overflow",))
    assert "position 40" in found.evidence[0]


def test_forbidden_tokens_are_no_finding(path, judge):
    logits = run_of(path).logits
    logits[:, [0, 2]] = -np.inf
    assert judge.diagnose(Run(TOKENS, logits)).verdict == "expected"
    logits[logits < np.sort(logits)[:, [-40]]] = -np.inf
    assert judge.diagnose(Run(TOKENS, logits)).verdict == "expected"


@pytest.mark.parametrize("eight_bit", [False, True])
def test_one_wrong_logit_is_a_bug(path, judge, eight_bit):
    logits = run_of(path, eight_bit=eight_bit).logits
    logits[30, 516] += 3
    found = judge.diagnose(Run(TOKENS, logits))
    assert outcome(found) == ("bug", ())
    assert "id 516 after position 30" in " ".join(found.evidence)


@pytest.mark.parametrize("eight_bit", [False, True])
def test_one_broken_row_is_a_bug(path, judge, eight_bit):
    logits = run_of(path, eight_bit=eight_bit).logits
    logits[30] = logits[30, ::-1].copy()
    assert outcome(judge.diagnose(Run(TOKENS, logits))) == ("bug", ())


def test_logits_that_move_with_the_heads_input_are_no_outliers(smol):
    """In real llama.cpp, 8-bit noise moved ten spellings of `.)` by 17 times the median error."""
    judge, tokens, closer = judge_for(smol("Q8_0")), [504, 1573], 2677
    right = qdiff.load(judge.file, "f32", threads=1).logits(tokens)
    head = judge.file.tensors["token_embd.weight"].floats()
    head = head - head.mean(0)
    cluster = head @ np.linalg.solve(head.T @ head, head[closer])
    noise = head @ np.random.default_rng(0).standard_normal(head.shape[1], np.float32)
    change = noise + cluster / cluster[closer] * 20 * np.median(np.abs(noise))
    assert change[closer] > OUTLIER * np.median(np.abs(change))

    def outliers(change):
        run = Run(tokens, right + change / np.float32(change[closer]))
        return Observation(judge._subject(run, None, None)).outliers(np.zeros(2))

    assert not outliers(change)
    assert (1, closer) in outliers(np.arange(len(head)) == closer)


@pytest.mark.parametrize("fill", [np.zeros_like, lambda x: np.roll(x, 5, 0), lambda x: x * 1e30])
def test_nonsense_is_a_bug(path, judge, fill):
    assert judge.diagnose(Run(TOKENS, fill(run_of(path).logits))).verdict == "bug"


def test_another_models_run_is_refused(judge):
    with pytest.raises(qdiff.QdiffError, match="vocabulary of 517"):
        judge.diagnose(Run(TOKENS, np.ones((64, 600))))


def test_an_unknown_cause_is_refused(path):
    with pytest.raises(qdiff.QdiffError, match="unknown cause 'f16'"):
        qdiff.Judge(path, allow=["f16"])
