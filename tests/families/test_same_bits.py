"""One digest for each architecture, on every back end. Users hold these: never change one."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.backends import TARGETS, backend_for, model_on

from qdiff import Sampling
from qdiff import graph as ops
from qdiff.backends.cases import graph_of
from qdiff.backends.interface import Segment, new_cache
from qdiff.backends.numpy import NumpyBackend
from qdiff.families.family import FAMILIES
from qdiff.files.tensor import Tensor
from qdiff.sources import open_model

PINNED = json.loads(Path(__file__).with_name("digests.json").read_text())
IDS = [(7 * i * i + 3 * i + 11) % 517 for i in range(72)]  # Past one page, and every window.
HOW = {"sampling": Sampling(temperature=1.3, top_k=100, seed=5), "ignore_eos": True, "digest": True}


@pytest.fixture(scope="module", params=TARGETS)
def backend(request):
    return backend_for(request.param)


def with_tied_routers(file):
    """Experts 0, 2, 4 and 6 get one logit and the others another, so the last two get no token."""
    tensors = {
        name: Tensor.from_floats(name, np.tile(tensor.floats()[:2], (4, 1)))
        for name, tensor in file.tensors.items()
        if name.endswith("ffn_gate_inp.weight")
    }
    return replace(file, tensors={**file.tensors, **tensors})


def model_of(backend, seeded, case):
    shape, quantization, *tied = case.split()
    file = open_model(seeded(shape, quantization))
    return model_on(backend, with_tied_routers(file) if tied else file, "exact:2")


def test_every_family_has_a_digest():
    older = {"llama", "qwen2", "qwen3", "gemma3"}  # See numerics/test_digests.py.
    assert {case.split()[0] for case in PINNED} | older >= set(FAMILIES)


@pytest.mark.parametrize("case", PINNED)
def test_the_definition_gives_the_digest(seeded, case):
    assert model_of(NumpyBackend(), seeded, case).generate(IDS, 3, **HOW).digest == PINNED[case]


@pytest.mark.parametrize("case", PINNED)
def test_one_digest_alone_in_a_batch_in_chunks_and_after_a_rewind(backend, seeded, case):
    model = model_of(backend, seeded, case)
    session = model.session(128)
    for count in 1, 2, 63:
        session.feed(IDS[len(session) :][:count], last=0)
    session.feed(IDS[:3], last=0)  # These have to go again.
    digests = [
        model.generate_batch([IDS[:5], IDS, IDS[9:10]], 3, **HOW)[1].digest,
        model.generate(IDS, 3, session=session, **HOW).digest,
    ]
    assert digests == [PINNED[case]] * 2


def test_tied_experts_are_taken_by_their_ids(seeded):
    model = model_of(NumpyBackend(), seeded, "granitemoe Q8_0 tied")
    chosen = model.taps(IDS, ["blk.0.ffn_routes"])["blk.0.ffn_routes"][:, :3]
    assert set(map(tuple, chosen.tolist())) == {(0, 2, 4), (1, 3, 5)}


def decayed(backend, cuts):
    """8,000 tokens, of which only the first ten write to the state."""
    graph = graph_of(ops.Case(ops.Scan(0, 2, 1, 32, 16, 1e-6), (96, 2, 2)))
    program, cache = backend.compile(graph), new_cache(backend, graph, 1)
    rows = np.random.default_rng(0).integers(-99, 99, (8000, 96)).astype(np.float32) / 32
    decays = np.tile(np.float32([0.5, 0.996]), (8000, 1))
    steps = np.float32(np.arange(8000)[:, None] < [10, 10])
    results = []
    for start in range(0, 8000, cuts):
        inputs = {f"y.{i}": x[start : start + cuts] for i, x in enumerate((rows, decays, steps))}
        results.append(program.run(inputs, [Segment(cache, start, cuts, cuts)])["y"])
    return np.vstack(results)


@pytest.fixture(scope="module")
def decayed_by_definition():
    return decayed(NumpyBackend(), 500)


def test_a_state_decays_to_nothing_with_the_same_bits(backend, decayed_by_definition):
    found = decayed(backend, 125)
    np.testing.assert_array_equal(found.view(np.uint32), decayed_by_definition.view(np.uint32))
    assert found[4000, 16:].any()
    assert not found[7000:].any()
