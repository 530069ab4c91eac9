import numpy as np
import pytest
from support import llama_cpp, peers

import qdiff
from qdiff.testing import assert_greedy_text, assert_logits_close
from qdiff.testing.assertions import USUAL

IDS = list(range(100, 116))


@pytest.fixture(scope="module")
def path(seeded):
    return seeded("llama", "Q8_0")


def logits_of(path, setup):
    return qdiff.load(path, setup, threads=1).logits(IDS)


def test_only_the_allowed_roundings_pass(path):
    rounded = logits_of(path, "candle-cpu")
    assert assert_logits_close(rounded, IDS, path).causes[0] == "activation-quantization"
    assert_logits_close(logits_of(path, "f32"), IDS, path, allow=[])
    assert_logits_close(logits_of(path, "llamacpp-metal"), IDS, path, allow="half-precision")
    with pytest.raises(AssertionError, match="activation-quantization"):
        assert_logits_close(rounded, IDS, path, allow=["half-precision"])


def test_a_quantized_cache_must_be_asked_for(path):
    with llama_cpp.engine(path, "-fa on -ctk q4_0 -ctv q4_0") as engine:
        logits = engine.run(IDS, 0).logits
    assert_logits_close(logits, IDS, path, allow=["cache-quantization", *USUAL])
    with pytest.raises(AssertionError):
        assert_logits_close(logits, IDS, path)


def test_a_failure_prints_the_diagnosis(path):
    with llama_cpp.engine(path, "--rope-freq-base 5000") as engine:
        logits = engine.run(IDS, 0).logits
    with pytest.raises(AssertionError, match=r"(?s)bug \(rope-base\).*Next step"):
        assert_logits_close(logits, IDS, path)


@pytest.mark.parametrize("spoil", [np.nan, 0.5])
def test_logits_that_no_known_bug_explains_fail_too(path, rng, spoil):
    logits = logits_of(path, "f32")
    with pytest.raises(AssertionError):
        assert_logits_close(logits + spoil * rng.normal(size=logits.shape), IDS, path)


def test_torch_tensors_are_taken_as_they_come(path):
    torch = peers.package("torch")
    logits = torch.tensor(logits_of(path, "f32"), requires_grad=True)
    assert_logits_close(logits[None].bfloat16(), torch.tensor([IDS]), path)
    assert_logits_close(list(logits[-2:]), IDS, qdiff.Judge(path, threads=1))
    with pytest.raises(qdiff.QdiffError, match="logits a row"):
        assert_logits_close(logits[:, :-1], IDS, path)


def test_a_fork_passes_only_at_a_near_tie(path):
    model = qdiff.load(path, "reference")
    greedy = list(model.generate(IDS, 40, ignore_eos=True).generated)
    rows = model.logits(IDS + greedy[:-1], last=40)
    margins = np.diff(np.sort(rows)[:, -2:])[:, 0]

    def forked(step):
        return [*greedy[:step], int(np.argsort(rows[step])[-2])]

    assert assert_greedy_text(np.array(greedy), IDS, path).verdict == "identical"
    assert assert_greedy_text(forked(margins.argmin()), IDS, path).verdict == "expected"
    with pytest.raises(AssertionError, match=f"forks at token {margins.argmax() + 1},"):
        assert_greedy_text(forked(margins.argmax()), IDS, path)
    with pytest.raises(AssertionError, match="no near tie"):  # It is none in float32.
        assert_greedy_text(forked(margins.argmin()), IDS, path, allow=[])
    with pytest.raises(qdiff.QdiffError, match="empty"):
        assert_greedy_text([], IDS, path)
