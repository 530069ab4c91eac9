import gguf
import numpy as np
import pytest

import qdiff
from qdiff import QdiffError, QMatMul


@pytest.fixture
def packed(rng):
    values = rng.standard_normal((70, 96), np.float32)
    return gguf.quants.quantize(values, gguf.GGMLQuantizationType.Q4_0)


@pytest.mark.parametrize(
    ("setup", "bytes_per_weight", "least", "most"),
    [
        ("exact", 18 / 32, 1e-6, 1e-4),
        ("candle-cpu", 18 / 32, 1e-3, 1e-2),
        ("candle-cpu+deq", 4, 0, 1e-6),
        ("candle-cpu+deq16", 2, 1e-4, 1e-3),
        ("reference", 18 / 32, 0, 1e-12),
    ],
)
def test_each_form_has_its_own_size_and_error(packed, rng, setup, bytes_per_weight, least, most):
    matmul, x = QMatMul(packed, "Q4_0", (70, 96), setup), rng.standard_normal((3, 100, 96))
    expected = x @ gguf.quants.dequantize(packed, gguf.GGMLQuantizationType.Q4_0).T
    assert least <= np.linalg.norm(matmul(x) - expected) / np.linalg.norm(expected) < most
    assert matmul.nbytes == 70 * 96 * bytes_per_weight


def test_a_vector_and_an_empty_batch_keep_their_shapes(packed):
    matmul = QMatMul(packed.tobytes(), "Q4_0", (70, 96))
    np.testing.assert_array_equal(matmul(np.ones(96)), matmul(np.ones((2, 96)))[1])
    assert matmul(np.ones((0, 96))).shape == (0, 70)


def test_a_files_matrix_gives_the_models_tap(seeded):
    taps = qdiff.load(seeded()).taps([5, 6], ["blk.1.ffn_act", "blk.1.ffn_down"])
    matmul = QMatMul.from_gguf(seeded(), "blk.1.ffn_down.weight")
    np.testing.assert_array_equal(matmul(taps["blk.1.ffn_act"]), taps["blk.1.ffn_down"])


def test_bad_input_is_named(packed, seeded):
    for call, message in [
        (lambda: QMatMul(packed, "Q4", (70, 96)), "unknown format"),
        (lambda: QMatMul(packed, "Q8_0", (70, 96)), "bytes, not"),
        (lambda: QMatMul(np.ones((2, 32), np.int32), "F32", (2, 32)), "which is not F32"),
        (lambda: QMatMul(packed, "Q4_0", (96, 70)), "whole blocks"),
        (lambda: QMatMul(packed, "Q4_0", (70, 96))(np.ones(95)), "last axis must be 96"),
        (lambda: QMatMul.from_gguf(seeded(), "output_norm.weight"), "no matrix"),
    ]:
        with pytest.raises(QdiffError, match=message):
            call()
