"""A version of `exact` lists its formats, so which formats have kernels changes no bit."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

import qdiff
from qdiff import graph as ops
from qdiff.backends.interface import Segment
from qdiff.backends.numpy import NumpyBackend
from qdiff.files.formats import FORMATS
from qdiff.graph.builder import Builder
from qdiff.graph.weights import Weights
from qdiff.inspection.roundings import setup_notes
from qdiff.making.random_weights import seeded_tensor
from qdiff.numerics import exact
from qdiff.numerics.rounding import INT16
from qdiff.numerics.setup import Setup
from qdiff.sources import open_model


def graph_of(tensor, setup):
    build = Builder(Setup.parse(setup))
    return build.graph(build.matmul("y", build.input("x", tensor.columns), tensor, None, 1))


def product(tensor, x, setup):
    program = NumpyBackend().compile(graph_of(tensor, setup))
    return program.run({"x": x}, [Segment(None, 0, len(x), len(x))])["y"]


def test_the_graph_and_its_parts_carry_the_version():
    tensor = seeded_tensor("w", "Q8_0", (8, 32))
    for setup, version in ("exact:1", 1), ("exact", exact.VERSION), ("f32", None):
        graph = graph_of(tensor, setup)
        assert graph.version == graph.part(["y"]).version == version


@pytest.mark.parametrize("version", exact.OWN_INTEGERS)
def test_a_format_with_integers_is_still_widened_unless_the_version_lists_it(version, rng):
    listed = seeded_tensor("w", "Q8_0", (128, 256))
    unlisted = replace(listed, format=replace(listed.format, name="Q8_NEW"))
    x, setup = rng.standard_normal((1, 256), np.float32), f"exact:{version}"
    widened = product(listed, x, f"{setup}+deq")
    np.testing.assert_array_equal(product(unlisted, x, setup), widened)
    assert (product(listed, x, setup) != widened).any()


def test_a_graph_that_reads_an_unlisted_format_as_it_is_does_not_compile():
    build = Builder(Setup.parse("exact:1"))
    x = build.round(build.input("x", 256), INT16, integers=True)
    y = build.node("y", ops.MatMul(Weights(seeded_tensor("w", "TQ2_0", (8, 256)))), x)
    with pytest.raises(ValueError, match="exact:1 widens TQ2_0"):
        NumpyBackend().compile(build.graph(y))


def test_each_listed_format_is_declared_with_its_integers():
    assert all(FORMATS[name].unpacker for names in exact.OWN_INTEGERS.values() for name in names)


def test_the_newest_version_widens_no_quantized_format():
    quantized = {name for name, format in FORMATS.items() if not format.is_float}
    assert exact.OWN_INTEGERS[exact.VERSION] == quantized


@pytest.mark.parametrize("name", sorted(exact.OWN_INTEGERS[2] - exact.OWN_INTEGERS[1]))
def test_the_second_version_multiplies_the_gguf_packages_weights(name, rng):
    tensor, x = seeded_tensor("w", name, (64, 512)), rng.standard_normal((4, 512), np.float32)
    weights = gguf.quants.dequantize(tensor.data, gguf.GGMLQuantizationType[name])
    # With the activations' rounding taken out, only float32's is left.
    expected = INT16.floats(x).astype(np.float64) @ weights.T
    assert np.abs(product(tensor, x, "exact:2") - expected).max() < 2e-6


def test_a_receipt_is_verified_under_its_own_version(seeded):
    path = seeded("llama", "IQ2_XS")
    first, second = (
        qdiff.record(qdiff.load(path, setup, threads=1), [5, 6], 2, ignore_eos=True)
        for setup in ("exact:1", "exact")
    )
    assert (first.setup, second.setup) == ("exact:1", "exact:2")
    for run in first, second, replace(first, setup=None), replace(first, setup="exact@cuda"):
        assert qdiff.verify(run, path, threads=1).verified
    assert qdiff.verify(replace(second, setup="exact:1"), path, threads=1).failure == "logits"


def test_a_user_is_told_when_the_first_version_widens_a_file(seeded):
    def notes(setup, name):
        return setup_notes(Setup.parse(setup), open_model(seeded("llama", name)))

    assert "exact:1 widens MXFP4" in notes("exact:1", "MXFP4")[0]
    assert notes("exact", "MXFP4") == notes("exact:1", "F16") == []
