"""Every device's sampler and hash, held to the NumPy definition and to the `blake3` library."""

import math

import numpy as np
import pytest
from support.backends import TARGETS, backend_for

from qdiff import Sampling
from qdiff import graph as ops
from qdiff.backends.drawing import NO_TOKEN, draw_on_host, draw_shaped
from qdiff.backends.interface import Segment
from qdiff.graph.builder import Builder
from qdiff.numerics.digest import step_hash
from qdiff.numerics.setup import Setup

ROWS = {
    "ordinary": lambda rng, size: 3 * rng.standard_normal(size),
    "peaked": lambda rng, size: 4 * rng.exponential(size=size) - 9,
    "nearly flat": lambda rng, size: 5 + 1e-5 * rng.standard_normal(size),
    "flat": lambda rng, size: np.full(size, -2.5),
    "ties": lambda rng, size: rng.integers(-3, 2, size),
    "both zeros": lambda rng, size: rng.choice([0.0, -0.0, -1.0], size),
    "one-hot": lambda rng, size: 200.0 * (np.arange(size) == rng.integers(size)),
    "weights near 1": lambda rng, size: np.append(-22.5 - rng.random(size - 1), 0),
    "huge": lambda rng, size: 3e38 * rng.uniform(-1, 1, size),
}
SETTINGS = {
    "temperature": [0, 1e-300, 0.05, 0.8, 1, 1, 7, 1e30, 3e38],
    "top_k": [0, 0, 0, 1, 2, 40, 3000, 2**40],
    "top_p": [1, 1, 1e-300, 0.3, 0.95, 1 - 2**-50],
    "min_p": [0, 0, 0, 1e-9, 0.05, 1],
    "seed": range(1000),
}


def some_sampling(rng):
    return Sampling(
        **{name: values[rng.integers(len(values))] for name, values in SETTINGS.items()}
    )


@pytest.fixture(scope="module", params=TARGETS)
def draw(request):
    backend = backend_for(request.param)

    def on_device(rows, draws):
        build = Builder(Setup.parse("f32"))
        graph = build.graph(build.node("logits", ops.Last(), build.input("x", rows.shape[1])))
        step = [Segment(None, 0, len(rows), len(rows))]
        return backend.compile(graph).draw({"x": rows}, step, draws, True)

    if request.param in ("cuda", "webgpu"):
        return on_device
    return lambda rows, draws: draw_on_host(rows, draws, True, backend.machine, backend.threads)


@pytest.mark.parametrize("size", [1, 5, 256, 517, 4096, 32_769, 70_000])
def test_any_row_gives_the_definitions_token_and_hash(draw, size, rng):
    for count in 3, 90 if size < 10_000 else 27:
        rows = np.float32([make(rng, size) for make in ([*ROWS.values()] * 10)[:count]])
        samplings = [some_sampling(rng) for _ in rows]
        drawn = draw(rows, [sampling.draw(7) for sampling in samplings])
        assert drawn.tokens == [s.choose(row, 7) for s, row in zip(samplings, rows, strict=True)]
        assert drawn.hashes == list(map(step_hash, rows))
        np.testing.assert_array_equal(drawn.logits(2), rows[2])


def test_top_p_rounds_its_share_as_float64_does(draw):
    """A tenth of ten equal weights is one of them, though 0.1 is a little more than a tenth."""
    for size in 10, 30, 4100:
        shares = np.array([count / size for count in range(1, 10)])
        shares = np.concatenate([np.nextafter(shares, 0), shares, np.nextafter(shares, 1)])
        rows = np.zeros((len(shares), size), np.float32)
        last_kept = [Sampling(1, top_p=p).draw(0)._replace(random=2**64 - 1) for p in shares]
        kept = [-(-math.ceil(size * 2**32 * p) // 2**32) for p in shares]
        assert [token + 1 for token in draw(rows, last_kept).tokens] == kept


def test_a_row_that_is_not_finite_gets_no_token_and_spares_the_others(draw, rng):
    rows, sampling = rng.standard_normal((4, 5000), np.float32), Sampling(1, 9, 0.9)
    rows[0, 0], rows[1, 4999], rows[3, 77] = np.nan, np.inf, -np.inf
    tokens = draw(rows, [sampling.draw(0)] * 4).tokens
    assert tokens == [NO_TOKEN, NO_TOKEN, sampling.choose(rows[2], 0), NO_TOKEN]


def test_a_shaped_row_may_ban_tokens(rng):
    for _ in range(200):
        row, sampling = rng.standard_normal(301, np.float32), some_sampling(rng)
        row[rng.permutation(301)[: rng.choice([1, 150, 300])]] = -np.inf
        assert draw_shaped(row, sampling.draw(3)) == sampling.choose(row, 3)
    assert draw_shaped(np.full(9, -np.inf), Sampling().draw(0)) == NO_TOKEN
