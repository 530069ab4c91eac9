"""Real llama.cpp, llama-server and Ollama, honest and made wrong by their own flags."""

import pytest
from support import llama_cpp, ollama
from support.diagnosis import TOKENS, judge_for
from support.texts import paragraphs

import qdiff
from qdiff.capture import Server

QUESTION = "What is Rust?"


def outcome(diagnosis):
    return diagnosis.verdict, diagnosis.causes[:1]


def captured(path, flags):
    with llama_cpp.engine(path, flags) as engine:
        return engine.run(TOKENS, 0)


def from_logits_and_taps(path, flags):
    """One start of llama.cpp serves both, since that is most of the time."""
    with llama_cpp.engine(path, flags) as engine:
        runs = [engine.run(TOKENS, 0, taps=taps) for taps in (False, True)]
    return [judge_for(path).diagnose(run) for run in runs]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-fa on -ub 16", "activation-quantization"),
        ("-fa off -ub 1 -t 2", "activation-quantization"),
        ("-fa on -ub 16 -ctk q4_0 -ctv q4_0", "cache-quantization"),
        ("-fa on -ub 16 -ctk q5_1 -ctv q5_1", "cache-quantization"),
    ],
)
def test_honest_llama_cpp_is_expected(path, flags, cause):
    found = from_logits_and_taps(path, flags)
    assert list(map(outcome, found)) == [("expected", (cause,))] * 2


@pytest.mark.parametrize("flags", ["-fa on -ub 16", "-fa off -ub 16"])
@pytest.mark.parametrize(("shape", "quantization"), [("qwen3", "F16"), ("gemma3", "BF16")])
def test_float_files_of_other_families_are_expected(seeded, shape, quantization, flags):
    found = from_logits_and_taps(seeded(shape, quantization), flags)
    assert list(map(outcome, found)) == [("expected", ("half-precision",))] * 2


@pytest.mark.parametrize(
    ("cache", "cause"), [("q8_0", "cache-quantization"), ("bf16", "half-precision")]
)
def test_bf16_activations_beside_another_cache_are_expected(seeded, cache, cause):
    path = seeded("llama", "BF16")
    found = judge_for(path).diagnose(captured(path, f"-fa on -ub 16 -ctk {cache} -ctv {cache}"))
    assert outcome(found) == ("expected", (cause,))


def test_a_q8_0_cache_beside_a_prompt_in_floats_is_expected(path, judge):
    """From 32 tokens on, a build with BLAS rounds no activations."""
    with llama_cpp.engine(path, "-fa on -ctk q8_0 -ctv q8_0") as engine:
        found = judge.diagnose(engine.run(TOKENS[:40], 24))
    assert found.verdict == "expected"


def test_the_noise_of_three_tokens_is_no_bug(smol):
    """Here a third of it lies along the direction of a wrong rotation base."""
    with llama_cpp.engine(smol("BF16"), "-fa on -ctk q8_0 -ctv q8_0") as engine:
        run = engine.run([68, 101, 1332], 0)
    assert judge_for(smol("BF16")).diagnose(run).verdict == "expected"


def test_the_f16_sums_of_real_vulkan_are_expected(path, judge, monkeypatch):
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")  # Or llama.cpp passes over lavapipe.
    found = judge.diagnose(captured(path, "-dev Vulkan0 -ngl 99"))
    assert outcome(found) == ("expected", ("half-precision",))
    assert any(s.fits and s.rounding.startswith("f16 sums") for s in found.spreads)


@pytest.mark.parametrize(("epsilon", "verdict"), [(1e-5, "expected"), (1e-6, "bug")])
def test_llama_cpp_with_the_epsilon_of_another_model_is_a_bug(smol, epsilon, verdict):
    """It moves SmolLM2's logits by a hundredth of llama.cpp's own noise."""
    flags = f"-ub 16 --override-kv llama.attention.layer_norm_rms_epsilon=float:{epsilon}"
    with llama_cpp.engine(smol("Q8_0"), flags) as engine:
        run = engine.run([1, 4093, 198, 1780], 0)
    found = judge_for(smol("Q8_0")).diagnose(run)
    assert (found.verdict, "norm-epsilon" in found.causes) == (verdict, verdict == "bug")
    assert any("it is reproduced" in fact for fact in found.evidence)


@pytest.mark.parametrize(("epsilon", "verdict"), [(1e-5, "expected"), (5e-6, "bug")])
def test_an_epsilon_is_settled_where_the_prompt_may_run_in_floats(smol, epsilon, verdict):
    """From 32 tokens on, a build with BLAS has only the roundings of its f16 cache to retrace."""
    flags = f"--override-kv llama.attention.layer_norm_rms_epsilon=float:{epsilon}"
    with llama_cpp.engine(smol("Q8_0"), flags) as engine:
        run = engine.run(QUESTION, 24)
    found = judge_for(smol("Q8_0")).diagnose(run)
    assert (found.verdict, "norm-epsilon" in found.causes) == (verdict, verdict == "bug")


def test_an_epsilon_is_named_where_every_token_may_run_in_floats(smol):
    flags = "--override-kv llama.attention.layer_norm_rms_epsilon=float:1e-6"
    tokens = qdiff.load(smol("Q4_0")).tokenizer.encode(" ".join(paragraphs()[:2]))[:64]
    with llama_cpp.engine(smol("Q4_0"), flags) as engine:
        run = engine.run(tokens, 0)
    assert outcome(judge_for(smol("Q4_0")).diagnose(run)) == ("bug", ("norm-epsilon",))


@pytest.mark.parametrize(
    ("flags", "cause", "op"),
    [
        ("--rope-freq-base 10000", "rope-base", "rope_q"),
        ("--rope-freq-base 700", "rope-base", "rope_q"),
        ("--rope-freq-base 3e7", "rope-base", "rope_q"),
        ("--rope-freq-scale 0.5", "rope-scaling", "rope_q"),
        ("--rope-freq-scale 0.93", "rope-scaling", "rope_q"),
        ("--rope-freq-scale 0.6", "rope-scaling", "rope_q"),
        (
            "--override-kv llama.attention.layer_norm_rms_epsilon=float:3e-3",
            "norm-epsilon",
            "attn_norm",
        ),
    ],
)
def test_llama_cpp_with_a_wrong_flag_is_a_bug(path, flags, cause, op):
    found = from_logits_and_taps(path, f"-ub 16 {flags}")
    assert [(x.verdict, x.causes) for x in found] == [("bug", (cause,))] * 2
    assert [(x.layer, x.op) for x in found] == [(None, None), (0, op)]


@pytest.mark.parametrize(
    ("flags", "verdict", "cause"),
    [
        ([], "expected", "activation-quantization"),
        (["--rope-freq-base", "1e4"], "bug", "rope-base"),
    ],
)
def test_the_top_20_of_llama_server_are_enough(smol, flags, verdict, cause):
    with llama_cpp.serving(smol("Q8_0"), "-ub", "16", *flags) as url:
        run = Server(smol("Q8_0"), url).run(QUESTION, 24)
    found = qdiff.diagnose(run, smol("Q8_0"), prompt=QUESTION, threads=1)
    assert (*outcome(found), found.basis) == (verdict, (cause,), "top-logprobs")


def test_the_top_20_of_ollama_raise_no_alarm(smol, tmp_path):
    with ollama.serving(tmp_path) as server:
        server.create("smol", smol("Q8_0"), "PARAMETER num_thread 1", "PARAMETER num_ctx 512")
        run = Server(smol("Q8_0"), server.url).run(QUESTION, 24)
    found = qdiff.diagnose(run, smol("Q8_0"), prompt=QUESTION, threads=1)
    assert (found.verdict, found.basis) == ("expected", "top-logprobs")
