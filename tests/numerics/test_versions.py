"""A version of `exact` lists its formats, so which formats have kernels changes no bit."""

from dataclasses import replace

import numpy as np
import pytest

from qdiff import graph as ops
from qdiff.backends.interface import Segment
from qdiff.backends.numpy import NumpyBackend
from qdiff.files.formats import FORMATS
from qdiff.graph.builder import Builder
from qdiff.graph.weights import Weights
from qdiff.making.random_weights import seeded_tensor
from qdiff.numerics import exact
from qdiff.numerics.rounding import INT16
from qdiff.numerics.setup import Setup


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
