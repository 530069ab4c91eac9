"""One suite for every back end. The NumPy back end is the definition that they must meet."""

import functools
from dataclasses import dataclass, replace

import numpy as np
import pytest
from support.backends import ISAS, TARGETS, backend_for, model_on, numpy_model

from qdiff import graph as ops
from qdiff.backends.cases import cases_of, graph_of, operations
from qdiff.backends.interface import Cache, Segment, new_cache, pages_for
from qdiff.backends.numpy import NumpyBackend
from qdiff.errors import QdiffError
from qdiff.files.formats import FORMATS
from qdiff.files.tensor import Tensor
from qdiff.graph.builder import Builder
from qdiff.making.random_weights import SCALES, seeded_tensor
from qdiff.making.seeded import SHAPES
from qdiff.numerics import exact, formula
from qdiff.numerics.presets import NUMERICS
from qdiff.numerics.setup import Setup

PACKED = [name for name in FORMATS if not FORMATS[name].is_float]
FAMILIES = ["llama3", "qwen2", "qwen3", "gemma3"]
IDS = [(7 * i * i + 3 * i + 11) % 517 for i in range(330)]
CASES = {
    f"{kind.__name__}-{index}": case
    for kind in operations()
    for index, case in enumerate(cases_of(kind))
}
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
    cache = new_cache(backend, graph, tokens) if graph.attentions else None
    if graph.arithmetic == "exact":
        inputs = {name: exact.flush(x) for name, x in inputs.items()}
    return backend.compile(graph).run(inputs, [Segment(cache, 0, tokens, tokens)])["y"]


def product(backend, tensor, x, setup="exact"):
    build = Builder(Setup.parse(setup))
    y = build.matmul("y", build.input("x", tensor.columns), tensor, None, len(x))
    return run(backend, build.graph(y), x=x)


def awkward(rng, tokens, width):
    """Activations with outliers, zero blocks, and blocks on both sides of the floor."""
    x = rng.standard_normal((tokens, -(-width // 32), 32), np.float32)
    x *= rng.choice(np.float32([1, 1, 1, 0, 2**-33, 2**-20, 1e-42, 1e4]), (*x.shape[:2], 1))
    x *= np.where(rng.random(x.shape) < 0.01, np.float32(300), np.float32(1))
    return x.reshape(tokens, -1)[:, :width]


def with_scales(tensor, choose):
    """`tensor` with the f16 scale of each block replaced by choose(count) as bits."""
    blocks = tensor.data.reshape(-1, tensor.format.block_bytes).copy()
    name, bits = tensor.format.name, choose(len(blocks)).astype("<u2")[:, None]
    at = SCALES[name].offset
    if name == "MXFP4":  # Only the exponent.
        blocks[:, :1] = (bits >> 10 & 31) + 112
    elif name == "NVFP4":  # Eight of the bits.
        blocks[:, :4] = bits >> 7 & 255
    elif name == "IQ1_M":  # In the top nibbles of four words.
        blocks[:, at + 1 :: 2] = blocks[:, at + 1 :: 2] & 15 | (bits >> [0, 4, 8, 12] & 15) << 4
    else:
        blocks[:, at : at + 2] = bits.view(np.uint8)
    return replace(tensor, data=blocks.reshape(tensor.data.shape))


def columns_for(name):
    return 768 if FORMATS[name].block == 256 else 576  # The latter ends in part of a chunk.


@pytest.mark.parametrize("name", FORMATS)
def test_exact_products_have_the_definitions_bits(backend, name, rng):
    tensor = seeded_tensor("w", name, (75, columns_for(name)))
    if name in PACKED:  # Zero, subnormal, negative and huge scales among ordinary ones.
        scales = [0, 1, 0x3FF, 0x8001, 0x400, 0x2345, 0xA345, 0x1FFF, 0x7BFF]
        tensor = with_scales(tensor, lambda count: rng.choice(scales, count))
    x = awkward(rng, 23, tensor.columns)
    expected = product(ORACLE, tensor, x)
    for tokens in (1, 2, 3, 6, 23):  # Each count of tokens that a kernel takes at once.
        assert_same_bits(product(backend, tensor, x[:tokens]), expected[:tokens])


@pytest.mark.parametrize("name", ["MXFP4", "NVFP4"])
def test_every_byte_of_a_scale_has_the_definitions_bits(backend, name, rng):
    tensor = seeded_tensor("w", name, (256, FORMATS[name].block))
    tensor.data[:, : 1 if name == "MXFP4" else 4] = np.arange(256)[:, None]
    # From the smallest activations to those that would overflow with the largest scale.
    x = np.ldexp(rng.uniform(-1, 1, (3, tensor.columns)), [[-31], [-20], [-10]]).astype(np.float32)
    assert_same_bits(product(backend, tensor, x), product(ORACLE, tensor, x))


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


DATA = {
    "ordinary": lambda rng, tokens, width: 2 * rng.standard_normal((tokens, width), np.float32),
    "awkward": awkward,
    "flat": lambda rng, tokens, width: np.ones((tokens, width), np.float32),  # Ties; large sums.
}
# Each step's tokens by sequence: prefills, decodes, and both at once, across the ends of pages.
MIXED = ({0: 61, 1: 1}, {0: 1}, {1: 1, 0: 1, 2: 1}, {2: 17, 0: 85, 1: 1}, {0: 1, 2: 2}, {0: 1})


def run_mixed(backend, graph, data, steps=MIXED):
    """Three sequences, whose pages interleave in a pool that grows as they do."""
    rng, pool, program = np.random.default_rng(0), backend.new_pool(graph), backend.compile(graph)
    caches, lengths, rows = [Cache(pool, state=2 - i) for i in range(3)], [0] * 3, []
    pool.states.reserve(3)
    for step in steps:
        segments = []
        for i, tokens in step.items():
            while len(caches[i].pages) < pages_for(lengths[i] + tokens):
                caches[i].pages.append(sum(len(cache.pages) for cache in caches))
                pool.pages.reserve(caches[i].pages[-1] + 1)
            segments.append(Segment(caches[i], lengths[i], tokens, min(tokens, i + 1) % 3))
            lengths[i] += tokens
        inputs = {
            node.name: exact.flush(DATA[data](rng, sum(step.values()), node.width))
            for node in graph.nodes
            if not node.inputs
        }
        rows.append(program.run(inputs, segments)["y"])
    return np.vstack(rows)


def run_case(backend, name, data, setup="exact"):
    graph = graph_of(CASES[name], setup)
    return run_mixed(backend, graph, data, MIXED if CASES[name].op.state else MIXED[:3])


oracle_case = functools.cache(functools.partial(run_case, ORACLE))


@pytest.mark.parametrize("name", CASES)
def test_each_operation_has_the_definitions_bits(backend, name):
    for data in DATA:
        assert_same_bits(run_case(backend, name, data), oracle_case(name, data))


@pytest.mark.parametrize("name", CASES)
def test_each_definition_is_close_to_its_ideal(name):
    found, ideal = (oracle_case(name, "ordinary", setup) for setup in ("exact", "reference"))
    assert relative_error(found, ideal) < 1e-3


def test_an_unknown_operation_is_refused_by_name(backend):
    @dataclass(frozen=True)
    class Sideways(ops.Rope):
        """It must not run as the operation that it extends."""

    graph = graph_of(ops.Case(Sideways(32, "halves"), (32, 32)))
    with pytest.raises(QdiffError, match=r"no kernel for this Sideways \(y\)"):
        backend.compile(graph)


def test_every_primitive_of_a_formula_has_the_definitions_bits(backend):
    weight = Tensor.from_floats("w", np.linspace(-1, 1, 200))

    @dataclass(frozen=True)
    class Everything(ops.Pointwise):
        inputs, vectors = 2, (weight,)

        def exact(self, x, y, w):
            bounded = formula.minimum(formula.maximum(x, -3), y)
            return formula.exp2(-bounded) / (formula.sqrt(abs(x)) + 1) - w * y

    graph = graph_of(ops.Case(Everything(), (200, 200)))
    used = {step.kind for step in Everything().formula.instructions}
    assert used >= set(formula.PRIMITIVES)
    assert_same_bits(*(run_mixed(b, graph, "awkward", MIXED[:1]) for b in (backend, ORACLE)))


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


@pytest.mark.parametrize("name", FORMATS)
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
    for name in FORMATS:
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
