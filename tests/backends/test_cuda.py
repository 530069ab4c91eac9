"""The paths of the CUDA kernels that the conformance suite's shapes do not reach. Needs a GPU."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

if sys.platform == "darwin":
    pytest.skip("there is no CUDA for macOS", allow_module_level=True)

from support.backends import backend_for, model_on, numpy_model

import qdiff
from qdiff import graph as ops
from qdiff.backends.cuda import products, tilings
from qdiff.backends.interface import Segment, new_cache
from qdiff.backends.numpy import NumpyBackend
from qdiff.errors import QdiffError
from qdiff.files.formats import FORMATS
from qdiff.graph.builder import Builder
from qdiff.making.seeded import SHAPES, seeded_tensor
from qdiff.numerics.setup import Setup

IDS = [(5 * i * i + i + 3) % 517 for i in range(80)]


@pytest.fixture
def cuda():
    return backend_for("cuda")


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))


def assert_same_product(cuda, tensor, x):
    build = Builder(Setup.parse("exact"))
    graph = build.graph(build.matmul("y", build.input("x", tensor.columns), tensor, None, len(x)))
    step = {"x": x}, [Segment(None, 0, len(x), len(x))]
    assert_same_bits(*(b.compile(graph).run(*step)["y"] for b in (cuda, NumpyBackend())))


def assert_same_logits(cuda, path, counts):
    session = model_on(cuda, path).session(sum(counts))
    rows = [session.feed(IDS[len(session) :][:count]) for count in counts]
    assert_same_bits(np.vstack(rows), numpy_model(path).logits(IDS[: sum(counts)]))


@pytest.mark.parametrize("name", FORMATS)
def test_every_tiling_gives_the_definitions_bits(cuda, name, rng, monkeypatch):
    tensor, x = seeded_tensor("w", name, (165, 512)), rng.standard_normal((133, 512), np.float32)
    held = tilings.WIDE if tensor.format.is_float else tensor.format
    for n, warps in (1, 16), (2, 2), (3, 6), (4, 4):
        shape = tilings.Skinny(warps, n, 1)
        monkeypatch.setattr(tilings, "choose_skinny", lambda *_, shape=shape: shape)
        assert_same_product(cuda, tensor, x[:41])
    monkeypatch.setattr(products, "SKINNY_TOKENS", 0)
    for tiling in tilings.TILINGS:
        if tiling.shared_bytes([held]) <= cuda.device.shared_bytes:
            monkeypatch.setattr(tilings, "choose_tiling", lambda *_, tiling=tiling: tiling)
            assert_same_product(cuda, tensor, x)


@pytest.mark.parametrize("tiling", tilings.TILINGS, ids=lambda x: f"{x.rows}x{x.tokens}")
def test_every_tiling_multiplies_experts(cuda, tiling, seeded, monkeypatch):
    monkeypatch.setattr(products, "SKINNY_TOKENS", 0)
    monkeypatch.setattr(tilings, "choose_expert_tiling", lambda *_: tiling)
    assert_same_logits(cuda, seeded("granitemoe"), (70, 9, 1))


@pytest.mark.parametrize("shape", [(40, 14_336), (8200, 256), (3, 96_000)])
def test_one_token_meets_wide_and_tall_matrices(cuda, shape, rng):
    x = rng.standard_normal((1, shape[1]), np.float32)
    assert_same_product(cuda, seeded_tensor("w", "Q6_K", shape), x)


@pytest.mark.parametrize("name", FORMATS)
def test_a_model_in_each_format_gives_the_definitions_bits(cuda, name, seeded):
    assert_same_logits(cuda, seeded(replace(SHAPES["llama"], layers=1), name), (9, 1, 1, 1))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window"),
    [(11, 1, 32, None), (2, 2, 96, 130), (6, 2, 160, None)],
)
def test_decode_attends_far_back_for_any_heads(cuda, heads, kv_heads, size, window, rng):
    cuda.device.processors = 1  # So that each thread block takes several tiles.
    widths = {"q": heads * size, "k": kv_heads * size, "v": kv_heads * size}
    build = Builder(Setup.parse("exact"))
    op = ops.Attention(0, heads, kv_heads, size, size**-0.5, window)
    graph = build.graph(build.node("y", op, *(build.input(*item) for item in widths.items())))
    backends = [(b.compile(graph), new_cache(b, graph, 1100)) for b in (cuda, NumpyBackend())]
    start = 0
    for tokens in (512, 511, 1, 1, 1):
        inputs = {name: rng.standard_normal((tokens, n), np.float32) for name, n in widths.items()}
        steps = (p.run(inputs, [Segment(cache, start, tokens, tokens)]) for p, cache in backends)
        assert_same_bits(*(step["y"] for step in steps))
        start += tokens


@pytest.mark.parametrize("sequences", [3, 9])
def test_sequences_decode_together(cuda, sequences, seeded):
    prompts = [IDS[i : 9 * i + 1] for i in range(sequences)]
    found, expected = (
        [run.digest for run in model.generate_batch(prompts, 4, ignore_eos=True, digest=True)]
        for model in (model_on(cuda, seeded()), numpy_model(seeded()))
    )
    assert found == expected


@pytest.mark.parametrize("quantization", ["Q4_K_M", "BF16"])
def test_the_instructions_of_capability_7_5_give_the_same_bits(cuda, quantization, seeded):
    cuda.device.target = replace(cuda.device.target, features=75)
    cuda.device.shared_bytes, cuda.device.overlaps = 64 << 10, False
    assert_same_logits(cuda, seeded("qwen3", quantization), (70, 1, 1, 1))


def test_the_probe_passes_and_any_thread_can_run(cuda, seeded):
    model = qdiff.load(seeded(), "exact@cuda")
    with ThreadPoolExecutor(1) as pool:
        logits = pool.submit(model.logits, IDS[:9]).result()
    assert_same_bits(logits, numpy_model(seeded()).logits(IDS[:9]))


def test_memory_follows_the_tokens_that_are_held(cuda, seeded):
    model = qdiff.load(seeded(), "exact@cuda", context=2**30)
    sessions = [model.session() for _ in range(100)]
    for session in sessions:
        session.feed(IDS[:2])
    pages = model.scheduler.cache.pool.pages
    assert len(pages.addresses) * pages.block_bytes <= 64 << 20


def test_too_little_memory_is_an_error_that_the_model_survives(cuda, seeded, monkeypatch):
    model = model_on(cuda, seeded())
    with monkeypatch.context() as patch:
        patch.setattr(
            cuda.device, "free_bytes", lambda: 2 * model.scheduler.cache.pool.pages.block_bytes
        )
        with pytest.raises(QdiffError, match=r"80 tokens does not fit .* room for 64"):
            model.logits(IDS)
    assert_same_bits(model.logits(IDS[:3]), numpy_model(seeded()).logits(IDS[:3]))
