"""What the operations' own cases leave out: floats, foreign routes, infinities and threads."""

import copy
from dataclasses import replace

import numpy as np
import pytest
from support.backends import ISAS, TARGETS, backend_for

from qdiff import graph as ops
from qdiff.backends.cases import cases_of, graph_of
from qdiff.backends.interface import Segment, new_cache
from qdiff.backends.numpy import NumpyBackend
from qdiff.backends.webgpu.tuning import HARDWARE
from qdiff.errors import QdiffError
from qdiff.files.tensor import Tensor
from qdiff.graph.builder import Builder
from qdiff.making.random_weights import seeded_tensor
from qdiff.numerics import exact
from qdiff.numerics.presets import NUMERICS
from qdiff.numerics.setup import Setup

ORACLE = NumpyBackend()
FLOAT_KINDS = ops.Route, ops.Combine, ops.Convolve, ops.Scan, ops.Rope, ops.Attention
EXPERTS, USED, ROWS, COLUMNS = 5, 3, 64, 256


@pytest.fixture(scope="module", params=TARGETS)
def backend(request):
    return backend_for(request.param)


@pytest.fixture(scope="module", params=[target for target in TARGETS if target in ISAS])
def cpu(request):
    return backend_for(request.param)


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def noise(graph, tokens):
    rng, inputs = np.random.default_rng(1), [node for node in graph.nodes if not node.inputs]
    return {x.name: rng.standard_normal((tokens, x.width), np.float32) for x in inputs}


def feed(backend, graph, inputs, steps):
    """One sequence, in steps of these lengths."""
    if not all(backend.has_kernel(graph, node) for node in graph.nodes if node.inputs):
        assert type(backend).__name__ != "CpuBackend"
        pytest.skip("the conformance suite lists this gap")
    program, cache = backend.compile(graph), new_cache(backend, graph, sum(steps))
    rows, start = [], 0
    for count in steps:
        own = {name: x[start : start + count] for name, x in inputs.items()}
        rows.append(program.run(own, [Segment(cache, start, count, count)])["y"])
        start += count
    return np.vstack(rows)


def mixture(setup, format, tokens, own_rows=False):
    """Two products with the same routes, which the caller gives."""
    build = Builder(Setup.parse(setup))
    x = build.input("x", COLUMNS * (USED if own_rows else 1))
    routes = build.input("routes", 2 * USED)
    bias = Tensor.from_floats("bias", np.linspace(-1, 1, EXPERTS * ROWS))
    a, b = (
        build.expert_matmul(
            name,
            x,
            routes,
            EXPERTS,
            seeded_tensor(name, format, (EXPERTS * ROWS, COLUMNS)),
            own,
            tokens,
        )
        for name, own in (("a", bias), ("b", None))
    )
    graph = build.graph(build.node("y", ops.Add(), a, b))
    inputs = noise(graph, tokens)
    inputs["routes"][:, :USED] = np.argsort(inputs["x"][:, :EXPERTS])[:, :USED]
    return graph, inputs


@pytest.mark.parametrize("kind", FLOAT_KINDS, ids=lambda kind: kind.__name__)
def test_f32_is_close_to_the_ideal(backend, kind):
    for case in list(cases_of(kind))[-4:]:  # Whole models cover the plainer ones.
        graph = graph_of(case, "f32")
        inputs = noise(graph, 70)
        wide = {name: x.astype(np.float64) for name, x in inputs.items()}
        ideal = feed(ORACLE, graph_of(case, "reference"), wide, [70])
        assert relative_error(feed(backend, graph, inputs, [69, 1]), ideal) < 2e-5


@pytest.mark.parametrize("own_rows", [False, True])
@pytest.mark.parametrize("setup", ["f32", "f32+deq16"])
def test_experts_multiply_floats(backend, setup, own_rows):
    graph, inputs = mixture(setup, "Q4_K", 21, own_rows)
    found, expected = (feed(b, graph, inputs, [20, 1]) for b in (backend, ORACLE))
    assert relative_error(found, expected) < (1e-6 if setup == "f32" else 1e-4)


@pytest.mark.parametrize("preset", [name for name, n in NUMERICS.items() if n.emulates])
def test_experts_round_as_each_preset_does(cpu, preset):
    for format, own_rows, tokens in ("Q8_0", False, 40), ("Q4_K", True, 1), ("F16", False, 40):
        graph, inputs = mixture(preset, format, tokens, own_rows)
        found, expected = (feed(b, graph, inputs, [tokens]) for b in (cpu, ORACLE))
        half_total = graph.named["a" if "a" in graph.named else "a~unrounded"].op.product.half_total
        assert relative_error(found, expected) < (3e-4 if half_total else 1e-5), format


def test_given_routes_may_repeat_an_expert_or_name_none(backend):
    graph, inputs = mixture("exact", "Q8_0", 200)
    inputs["routes"][:, :USED] = 4, 1e9, 4.7  # More slots for one expert than a step has tokens.
    inputs["routes"][::9, 0] = -3
    assert_same_bits(*(feed(b, graph, inputs, [199, 1]) for b in (backend, ORACLE)))


@pytest.mark.skipif("webgpu" not in TARGETS, reason="WebGPU is not a target")
def test_an_expert_may_span_two_of_webgpus_buffers_on_a_real_gpus_tiles():
    backend = backend_for("webgpu")
    backend.device, backend.tuning = copy.copy(backend.device), HARDWARE
    backend.device.buffer_limit = 40_000  # 144 rows.
    graph, inputs = mixture("exact", "Q8_0", 23)
    assert_same_bits(*(feed(b, graph, inputs, [20, 3]) for b in (backend, ORACLE)))
    assert {len(matrix.pieces) for matrix in backend._matrices.values()} == {3}


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("kind", [ops.Route, ops.Scan], ids=lambda kind: kind.__name__)
def test_exact_refuses_what_is_not_finite(backend, kind, bad):
    graph = graph_of(next(cases_of(kind)))
    inputs = noise(graph, 2)
    inputs["y.0"][1, 5] = bad
    with pytest.raises(QdiffError, match="infinity or a NaN"):
        feed(backend, graph, inputs, [2])


def test_threads_that_share_a_querys_tiles_keep_its_sink_and_cap(cpu):
    case = next(case for case in cases_of(ops.Attention) if case.op.sinks)
    graph = graph_of(replace(case, op=replace(case.op, window=None, cap=3.0)))
    inputs = {name: exact.flush(x) for name, x in noise(graph, 301).items()}
    found = feed(backend_for(cpu.isa, threads=3), graph, inputs, [150, 150, 1])
    assert_same_bits(found, feed(ORACLE, graph, inputs, [301]))
