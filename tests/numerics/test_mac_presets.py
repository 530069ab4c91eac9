"""No Mac has run these presets, so they are set against what ggml's sources say."""

import numpy as np
import pytest
from support.matmuls import relative_error

from qdiff import QMatMul
from qdiff.making.random_weights import seeded_tensor


def product(tensor, x, setup):
    return QMatMul(tensor.data, tensor.format.name, tensor.shape, setup, threads=1)(x)


@pytest.mark.parametrize(("tokens", "lanes"), [(7, 32), (8, 8)])
def test_f16_weights_on_arm_err_as_much_as_lanes_of_f16_sums(rng, tokens, lanes):
    tensor = seeded_tensor("w", "F16", (200, 1024))
    x = rng.standard_normal((tokens, 1024)).astype(np.float16).astype(np.float32)
    terms = x[:, None].astype(np.float64) * tensor.floats()
    sums = np.zeros((tokens, 200, lanes), np.float16)
    for first in range(0, 1024, lanes):
        sums = (sums + terms[..., first : first + lanes]).astype(np.float16)
    expected = relative_error(sums.sum(-1, np.float64), terms.sum(-1))
    found = relative_error(product(tensor, x, "llamacpp-cpu:neon"), terms.sum(-1))
    assert found == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize(
    ("name", "tokens", "same", "other"),
    [
        ("Q5_0", 31, "llamacpp-cpu:neon", "llamacpp-metal"),
        ("Q5_0", 32, "llamacpp-metal", "llamacpp-cpu:neon"),
        ("Q4_K", 32, "llamacpp-cpu:neon", "llamacpp-metal"),  # The CPU has repacked it.
    ],
)
def test_a_mac_sends_large_batches_to_metal(rng, name, tokens, same, other):
    tensor, x = seeded_tensor("w", name, (32, 256)), rng.standard_normal((tokens, 256), np.float32)
    found = product(tensor, x, "llamacpp-cpu:mac")
    assert np.array_equal(found, product(tensor, x, same))
    assert not np.array_equal(found, product(tensor, x, other))
