"""One suite for every back end. The NumPy back end is the definition that they must meet."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from support.backends import ISAS, TARGETS, backend_for, model_on, numpy_model

from qdiff import graph as ops
from qdiff.backends.interface import Segment
from qdiff.backends.numpy import NumpyBackend
from qdiff.errors import QdiffError
from qdiff.files.formats import FORMATS
from qdiff.files.tensor import Tensor
from qdiff.graph.builder import Builder
from qdiff.making.random_weights import SCALES, seeded_tensor
from qdiff.making.seeded import SHAPES
from qdiff.numerics import exact
from qdiff.numerics.presets import NUMERICS
from qdiff.numerics.setup import Setup

TUNED = [name for name, format in FORMATS.items() if format.is_tuned]
PACKED = [name for name in TUNED if not FORMATS[name].is_float]
FAMILIES = ["llama3", "qwen2", "qwen3", "gemma3"]
IDS = [(7 * i * i + 3 * i + 11) % 517 for i in range(330)]
ORACLE = NumpyBackend()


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


def run(backend, graph, **inputs):
    tokens = len(next(iter(inputs.values())))
    cache = backend.new_cache(graph, tokens) if graph.attentions else None
    if graph.arithmetic == "exact":
        inputs = {name: exact.flush(x) for name, x in inputs.items()}
    return backend.compile(graph).run(inputs, [Segment(cache, 0, tokens, tokens)])["y"]


def product(backend, tensor, x, setup="exact"):
    build = Builder(Setup.parse(setup))
    y = build.matmul("y", build.input("x", tensor.columns), tensor, None, len(x))
    return run(backend, build.graph(y), x=x)


def one_node(backend, op, **inputs):
    build = Builder(Setup.parse("exact"))
    nodes = [build.input(name, x.shape[1]) for name, x in inputs.items()]
    return run(backend, build.graph(build.node("y", op, *nodes)), **inputs)


def awkward(rng, tokens, width):
    """Activations with outliers, zero blocks, and blocks on both sides of the floor."""
    x = rng.standard_normal((tokens, width // 32, 32), np.float32)
    x *= rng.choice(np.float32([1, 1, 1, 0, 2**-33, 2**-20, 1e-42, 1e4]), (*x.shape[:2], 1))
    x *= np.where(rng.random(x.shape) < 0.01, np.float32(300), np.float32(1))
    return x.reshape(tokens, width)


def with_scales(tensor, choose):
    """`tensor` with the f16 scale of each block replaced by choose(count) as bits."""
    blocks = tensor.data.reshape(-1, tensor.format.block_bytes).copy()
    at = SCALES[tensor.format.name].offset
    blocks[:, at : at + 2] = choose(len(blocks)).astype("<u2")[:, None].view(np.uint8)
    return replace(tensor, data=blocks.reshape(tensor.data.shape))


def columns_for(name):
    return 768 if FORMATS[name].block == 256 else 576  # The latter ends in part of a chunk.


@pytest.mark.parametrize("name", [*TUNED, "IQ2_XS", "MXFP4"])
def test_exact_products_have_the_definitions_bits(backend, name, rng):
    tensor = seeded_tensor("w", name, (75, columns_for(name)))
    if name in PACKED:  # Zero, subnormal, negative and huge scales among ordinary ones.
        scales = [0, 1, 0x3FF, 0x8001, 0x400, 0x2345, 0xA345, 0x1FFF, 0x7BFF]
        tensor = with_scales(tensor, lambda count: rng.choice(scales, count))
    x = awkward(rng, 23, tensor.columns)
    expected = product(ORACLE, tensor, x)
    for tokens in (1, 3, 23):
        assert_same_bits(product(backend, tensor, x[:tokens]), expected[:tokens])


@pytest.mark.parametrize("name", [*PACKED, "F16"])
def test_the_largest_integer_sums_do_not_overflow(backend, name):
    format = FORMATS[name]
    fills = np.uint8([0x00, 0x7F, 0x80, 0xFF, 0xF0, 0x0F] if name in PACKED else [0x3B, 0xBB, 0x37])
    data = np.repeat(fills[:, None], format.row_bytes(256), axis=1)
    tensor = Tensor("w", format, (len(fills), 256), data)
    if name in PACKED:
        blocks = data.reshape(-1, format.block_bytes)
        if SCALES[name].minimum:
            blocks[:, SCALES[name].offset + 2 : SCALES[name].offset + 4] = [0, 0x3C]
        tensor = with_scales(tensor, lambda count: np.full(count, 0x3C00))
    # Codes of 32639, -32639 and 32384: each byte at each of its ends.
    x = np.repeat(np.float32([1, -1, 32384 / 32639] * 6)[:, None], 256, axis=1)
    x[:, ::32] = np.sign(x[:, ::32])
    expected = product(ORACLE, tensor, x)
    assert relative_error(expected, x @ tensor.floats().T) < 1e-4
    assert_same_bits(product(backend, tensor, x), expected)
    for token in range(3):
        assert_same_bits(
            product(backend, tensor, x[token : token + 1]), expected[token : token + 1]
        )


@pytest.mark.parametrize(
    "op",
    [
        ops.Norm(Tensor.from_floats("w", np.linspace(-2, 2, 576)), 1e-6),
        ops.Norm(Tensor.from_floats("w", np.linspace(0, 1e-9, 96)), 1e-5),
        ops.Gate("silu"),
        ops.Gate("gelu"),
        ops.Add(),
        ops.Rope(96, "neighbours"),
        ops.Rope(96, "halves"),
    ],
    ids=lambda op: type(op).__name__,
)
def test_exact_row_operations_have_the_definitions_bits(backend, op, rng):
    inputs = {"x": awkward(rng, 9, 576)}
    if not isinstance(op, ops.Norm):
        inputs["other"] = awkward(rng, 9, 96 if isinstance(op, ops.Rope) else 576)
    assert_same_bits(one_node(backend, op, **inputs), one_node(ORACLE, op, **inputs))


@pytest.mark.parametrize("kind", ["ordinary", "awkward", "flat"])
@pytest.mark.parametrize(("size", "window"), [(64, None), (96, 70), (256, None)])
def test_exact_attention_has_the_definitions_bits(backend, size, window, kind, rng):
    op = ops.Attention(0, heads=3, kv_heads=1, head_size=size, scale=size**-0.5, window=window)
    make = {
        "ordinary": lambda width: 2 * rng.standard_normal((150, width), np.float32),
        "awkward": lambda width: awkward(rng, 150, width),
        "flat": lambda width: np.ones((150, width), np.float32),  # The largest sums.
    }[kind]
    inputs = {"q": make(3 * size), "k": make(size), "v": make(size)}
    expected = one_node(ORACLE, op, **inputs)
    assert kind != "flat" or np.allclose(expected, 1, atol=1e-3)
    assert_same_bits(one_node(backend, op, **inputs), expected)


@functools.cache
def oracle_logits(path, setup="exact"):
    return numpy_model(path, setup).logits(IDS)


@pytest.mark.parametrize("family", FAMILIES)
def test_exact_logits_do_not_depend_on_how_tokens_are_fed(backend, family, seeded):
    path = seeded(family)
    session, rows = model_on(backend, path).session(len(IDS)), []
    for count in (1, 2, 59, 1, 1, 1, 5, 257, 1, 1, 1):  # Across the ends of tiles and of steps.
        rows.append(session.feed(IDS[len(session) :][:count]))
    assert_same_bits(np.vstack(rows), oracle_logits(path))


def test_exact_logits_do_not_depend_on_the_batch_or_an_old_cache(backend, seeded):
    model, expected = model_on(backend, seeded("llama3")), oracle_logits(seeded("llama3"))
    other = IDS[::-1][:70]
    _, first, _, second = model.logits_batch([other, IDS[:67], other[:1], IDS[:5]], last=2)
    assert_same_bits(np.vstack([first, second]), expected[[65, 66, 3, 4]])

    session = model.session(128)
    session.feed(IDS[:31] + other, last=0)
    assert session.keep_prefix(IDS) == 31
    assert_same_bits(session.feed(IDS[31:32]), expected[31:32])
    assert_same_bits(session.feed(IDS[32:70]), expected[32:70])


def test_taps_are_the_definitions_and_change_no_logit(backend, seeded):
    oracle = numpy_model(seeded("qwen3"))
    names = [name for name in oracle.runner.graph().named if "~" not in name]
    expected = oracle.taps(IDS[:9], names)
    for name, value in model_on(backend, seeded("qwen3")).taps(IDS[:9], names).items():
        assert_same_bits(value, expected[name])


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_exact_refuses_what_is_not_finite_and_recovers(backend, bad, rng):
    tensor, x = seeded_tensor("w", "Q8_0", (32, 64)), rng.standard_normal((1, 64), np.float32)
    with pytest.raises(QdiffError, match="infinity or a NaN"):
        product(backend, tensor, np.where(np.arange(64) == 40, np.float32(bad), x))
    assert_same_bits(product(backend, tensor, x), product(ORACLE, tensor, x))


@pytest.mark.parametrize("name", TUNED)
def test_f32_products_are_float32_accurate(backend, name, rng):
    tensor = seeded_tensor("w", name, (75, columns_for(name)))
    x = rng.standard_normal((23, tensor.columns), np.float32)
    expected = x.astype(np.float64) @ tensor.floats().T
    for tokens in (1, 23):
        assert relative_error(product(backend, tensor, x[:tokens], "f32"), expected[:tokens]) < 1e-6


@pytest.mark.parametrize(
    ("family", "setup", "bound"),
    [("gemma3", "f32", 2e-5), ("qwen2", "f32+deq", 2e-5), ("llama3", "f32+deq16", 1e-2)],
)
def test_float_logits_are_close_to_the_reference(backend, family, setup, bound, seeded):
    session = model_on(backend, seeded(family), setup).session(len(IDS))
    logits = np.vstack([session.feed(IDS[:70]), session.feed(IDS[70:71])])
    assert relative_error(logits, oracle_logits(seeded(family), "reference")[:71]) < bound


@pytest.mark.parametrize("preset", [name for name, n in NUMERICS.items() if n.emulates])
def test_each_presets_products_round_as_defined(cpu, preset, rng):
    for name in TUNED:
        tensor = seeded_tensor("w", name, (40, 512))
        x = rng.standard_normal((11, 512), np.float32)
        x[:, :256] = np.clip(np.rint(x[:, :256] * 100) / 2, -127, 127)  # Full of ties.
        x[:, :256:32] = 127
        for tokens in (1, 11):
            error = relative_error(*(product(b, tensor, x[:tokens], preset) for b in (cpu, ORACLE)))
            half_total = NUMERICS[preset].matmul(FORMATS[name], tokens).half_total
            assert error < (3e-4 if half_total else 1e-5), (name, tokens)


def test_the_f16_cache_rounds_as_defined(cpu, rng):
    build = Builder(Setup.parse("f32"))
    inputs = {name: rng.standard_normal((100, 128), np.float32) for name in "qkv"}
    op = ops.Attention(0, heads=2, kv_heads=2, head_size=64, scale=0.125, cache="f16")
    graph = build.graph(build.node("y", op, *(build.input(name, 128) for name in inputs)))
    assert relative_error(run(cpu, graph, **inputs), run(ORACLE, graph, **inputs)) < 2e-6


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_exact_logits_do_not_depend_on_threads(cpu, threads, seeded):
    path = seeded(replace(SHAPES["llama"], heads=9, kv_heads=3), "Q8_0")
    session = model_on(backend_for(cpu.isa, threads), path).session()
    rows = [session.feed(IDS[:327], last=1), *(session.feed([token]) for token in IDS[327:])]
    assert_same_bits(np.vstack(rows), oracle_logits(path)[326:])
