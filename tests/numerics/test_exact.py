"""The claims that `exact`'s definition rests on."""

import numpy as np
import pytest
from support.texts import prose

import qdiff
from qdiff.files.tensor import Tensor
from qdiff.graph.weights import WIDE, Weights, integer_parts
from qdiff.numerics import activations, exact
from qdiff.numerics.formula import Formula
from qdiff.numerics.rounding import to_bfloat

PROMPT = [1, 4093, 198, 1780, 314, 36828, 47, 2, 198, 1, 520, 9531, 198]


def test_exp2_and_the_activations_are_float32_accurate():
    x = np.linspace(-40, 40, 100_001, dtype=np.float32)
    wide = x.astype(np.float64)
    np.testing.assert_allclose(exact.exp2(x), 2**wide, rtol=2e-7)
    np.testing.assert_allclose(
        Formula.trace(activations.silu, 1)(x), wide / (1 + np.exp(-wide)), rtol=5e-7, atol=1e-7
    )
    gelu = wide / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (wide + 0.044715 * wide**3)))
    np.testing.assert_allclose(Formula.trace(activations.gelu, 1)(x), gelu, rtol=5e-7, atol=2e-7)


@pytest.mark.parametrize("size", [32, 64, 256])
def test_no_score_of_rounded_heads_can_pass_32_bits(size, rng):
    filled = np.tri(size, dtype=np.float32)  # From one outlier to a flat head.
    heads = np.vstack([filled, filled * rng.uniform(0.9, 1, filled.shape).astype(np.float32)])
    codes = exact.round_heads(heads)[0].astype(np.int64)
    assert np.abs(codes).max() == exact.LIMIT
    assert 2**30 < np.square(codes).sum(1).max() < 2**31


def test_float_weights_split_into_two_signed_bytes(rng):
    values = to_bfloat(rng.standard_normal((64, 256), np.float32))
    values[0, :3] = 32639 / 2**15, -32640 / 2**15, 1e-42
    values[0, 3:32] = 0
    ((_, rows),) = Weights(Tensor.from_floats("w", values)).to(WIDE).slabs()
    high, low = integer_parts(rows, WIDE)
    restored = high.floats() + low.floats()
    assert (restored == values).mean() > 0.98
    np.testing.assert_allclose(restored, values, atol=2**-13)


@pytest.mark.parametrize("quantization", ["Q8_0", "Q4_K_M"])
def test_exact_is_closer_to_the_reference_than_metal(smol, quantization):
    reference, ours, metal = (
        qdiff.load(smol(quantization), setup).logits(PROMPT, last=1)
        for setup in ("reference", "exact", "candle-metal")
    )
    assert np.abs(ours - reference).max() < min(0.007, np.abs(metal - reference).max())


def test_exact_loses_a_ten_thousandth_of_what_eight_bits_lose(smol):
    def log_probabilities(setup):
        model = qdiff.load(smol("Q8_0"), setup)
        logits = model.logits(model.tokenizer.encode(prose())[:200]).astype(np.float64)
        return logits - np.log(np.exp(logits).sum(1, keepdims=True))

    truth = log_probabilities("reference")
    ours, eight = (
        (np.exp(truth) * (truth - log_probabilities(s))).sum() for s in ("exact", "llamacpp-cpu")
    )
    assert 0 < ours < eight / 10_000
