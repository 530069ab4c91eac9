"""Mixtures and hybrids: real llama.cpp, and qdiff's presets on a file or a kernel made wrong."""

from dataclasses import replace

import numpy as np
import pytest
from support import llama_cpp
from support.diagnosis import TOKENS, judge_for

import qdiff
from qdiff.backends.numpy import NumpyProgram
from qdiff.files.tensor import Tensor
from qdiff.graph import Route, Scan
from qdiff.runs import Run, record

PROMPT, WRITTEN = TOKENS[:28], 20


def outcome(diagnosis):
    return diagnosis.verdict, diagnosis.causes


@pytest.mark.parametrize("shape", ["qwen35moe", "gpt-oss", "granitehybrid", "deepseek2", "gemma4"])
def test_real_llama_cpp_is_expected(seeded, shape):
    path = seeded(shape, "Q8_0")
    with llama_cpp.engine(path) as engine:
        runs = [engine.run(PROMPT, WRITTEN, taps=taps) for taps in (False, True)]
    for found in map(judge_for(path).diagnose, runs):
        assert (found.verdict, found.causes[0]) == ("expected", "activation-quantization")


def test_routers_that_flip_under_f16_are_no_bug(seeded):
    path = seeded("qwen3moe", "Q8_0")
    metal, floats = (qdiff.load(path, setup, threads=1) for setup in ("llamacpp-metal", "f32"))
    prompts = np.random.default_rng(0).integers(3, 500, (40, 48)).tolist()
    flipped = [ids for ids in prompts if np.abs(metal.logits(ids) - floats.logits(ids)).max() > 0.3]
    assert len(flipped) >= 3
    for ids in flipped[:3]:
        assert judge_for(path).diagnose(Run(ids, metal.logits(ids))).verdict != "bug"


def filled(file, ending, value):
    names = [name for name in file.tensors if name.endswith(ending)]
    assert names
    new = {
        name: Tensor.from_floats(name, np.full(file.tensors[name].shape, value)) for name in names
    }
    return replace(file, tensors={**file.tensors, **new})


def keyed(file, key, value):
    key = f"{file.metadata['general.architecture']}.{key}"
    return replace(file, metadata={**file.metadata, key: value})


@pytest.mark.parametrize(
    ("shape", "cause", "alter", "what", "value"),
    [
        ("glm4moe", "router-normalization", keyed, "expert_weights_norm", False),
        ("glm4moe", "router-bias", filled, "exp_probs_b.bias", 0),
        ("qwen35moe", "shared-expert", filled, "ffn_down_shexp.weight", 0),
        ("gpt-oss", "attention-sinks", filled, "attn_sinks.weight", -1e4),
        ("gemma2", "soft-cap", keyed, "attn_logit_softcapping", 1e3),
    ],
)
def test_a_fault_of_these_families_is_named_under_8_bit_noise(
    seeded, shape, cause, alter, what, value
):
    judge = judge_for(seeded(shape, "Q8_0"))
    wrong = qdiff.load(alter(judge.file, what, value), "llamacpp-cpu", threads=1)
    assert outcome(judge.diagnose(Run(TOKENS, wrong.logits(TOKENS)))) == ("bug", (cause,))


def test_a_sigmoid_for_the_routers_softmax_is_named(seeded, monkeypatch):
    path, right = seeded("qwen3moe", "Q8_0"), Route.ideal
    with monkeypatch.context() as patch:
        patch.setattr(Route, "ideal", lambda op, x: right(replace(op, scoring="sigmoid"), x))
        run = Run(TOKENS, qdiff.load(path, "reference").logits(TOKENS))
    assert outcome(judge_for(path).diagnose(run)) == ("bug", ("router-function",))


@pytest.mark.parametrize("cause", ["head-mapping", "recurrent-state"])
def test_a_wrong_recurrence_is_named(seeded, monkeypatch, cause):
    def wrong(self, op, segment, *inputs):
        if cause == "recurrent-state":
            return right(self, op, replace(segment, start=0), *inputs)
        op = replace(op, tiled=not op.tiled) if isinstance(op, Scan) else op
        return right(self, op, segment, *inputs)

    path, right = seeded("qwen35", "Q8_0"), NumpyProgram.recurrence
    with monkeypatch.context() as patch:
        patch.setattr(NumpyProgram, "recurrence", wrong)
        run = record(qdiff.load(path, "reference"), PROMPT, WRITTEN)
    assert outcome(judge_for(path).diagnose(run)) == ("bug", (cause,))
