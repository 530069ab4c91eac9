"""A step that starts before the last one's tokens are handed out changes none of them."""

from dataclasses import replace

import numpy as np
import pytest
from support.backends import DEVICES, backend_for, model_on
from support.guessing import Oracle, early_starts, start_on_cpu

from qdiff import QdiffError, Sampling
from qdiff.backends.cpu.backend import CpuProgram
from qdiff.engine.generation import collect
from qdiff.engine.model import Model
from qdiff.numerics.digest import step_hash

STEM = [(7 * i * i + 3 * i + 11) % 500 for i in range(140)]
STOPS = range(0, 517, 29)


@pytest.fixture(params=DEVICES)
def backend(request, monkeypatch):
    monkeypatch.setattr(CpuProgram, "start", start_on_cpu, raising=False)
    return backend_for(request.param, 1)


@pytest.fixture
def early(monkeypatch):
    return early_starts(monkeypatch)


def job(model, prompt, count, seed, session=None):
    made = model._job(prompt, count, Sampling(1.0, seed=seed), True, session, False, True)
    return replace(made, stop_ids=STOPS)


def alone(model, prompt, count, seed):
    session, ids, found = model.session(), prompt, []
    while len(found) < count and not (found and ids[0] in STOPS):
        (row,) = session.feed(ids, last=1)
        ids = [Sampling(1.0, seed=seed).choose(row, len(session))]
        found.append((ids[0], step_hash(row)))
    return found


def run_a_random_load(model, seed):
    rng, busy = np.random.default_rng(seed), Model(model.runner, cache_tokens=7 * 64)
    scheduler, arrivals, expected, found = busy.scheduler, {}, {}, {}
    for index in range(8):
        prompt = STEM[: rng.choice([0, 55, 120])] + rng.integers(500, size=3).tolist()
        arrivals.setdefault(int(rng.integers(60)), []).append((prompt, 5 + 4 * index, index))
    if seed % 2:
        oracle = Oracle(busy, rng, lambda r: r.job.prompt + [token for token, _ in expected[r]])
        oracle.would_guess = lambda requests, rows: rng.random() < 0.3

    now = 0
    while now < 60 or not all(request.done and not request.choices for request in found):
        for plan in arrivals.get(now, ()):
            (request,) = scheduler.submit([job(busy, *plan)], ahead=4)
            expected[request], found[request] = alone(model, *plan), []
        for request in found:
            if rng.random() < 0.01:
                request.cancel()
            if rng.random() < 0.8:
                found[request] += [(choice.token, choice.hash) for choice in request.take()]
        if rng.random() < 0.1:  # It takes the device, and perhaps a request's pages.
            busy.logits(STEM[: rng.choice([2, 140])], last=1)
        scheduler.step()
        now += 1

    for request, choices in found.items():
        assert request.error is None
        assert choices == expected[request][: len(choices) if request.cancelled else None]
    assert not scheduler.step()
    assert not any(scheduler.cache.pages.holders)
    stopped = sum(choices[-1][0] in STOPS for choices in found.values() if choices)
    return scheduler.preemptions, stopped, sum(request.cancelled for request in found)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_no_load_changes_a_request(backend, early, family, seeded):
    model = model_on(backend, seeded(family))
    assert np.sum([run_a_random_load(model, seed) for seed in range(4)], axis=0).all()
    assert min(early) == 1 < max(early)


def test_all_but_the_first_step_of_a_batch_start_early(backend, early, seeded):
    model = model_on(backend, seeded("llama"))
    model.generate_batch([STEM[:60], STEM[:3]], 10, ignore_eos=True)
    assert early == [2] * 9


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_session_keeps_nothing_from_beyond_its_stop(backend, family, seeded):
    model = model_on(backend, seeded(family))
    session = model.session()
    requests = model._submit(job(model, STEM[:5], 200, 1, session), session, 4)
    (result,) = collect(model.scheduler, requests, model.tokenizer, False)
    text = STEM[:5] + result.generated
    assert text[-1] in STOPS
    assert session.keep_prefix(text) == len(text) - 1
    np.testing.assert_array_equal(session.feed([1]), model.logits([*text[:-1], 1], last=1))


def test_a_step_that_fails_early_ends_only_the_request_at_fault(backend, seeded, monkeypatch):
    model = model_on(backend, seeded("llama"))
    prompts = [STEM[:5], STEM[5:9]]
    sampled = {"sampling": Sampling(1.0), "ignore_eos": True, "digest": True}
    good, bad = model.generate_batch(prompts, 8, **sampled)
    poison, embeddings = bad.generated[3], model.runner._embeddings
    assert poison not in [*good.generated, *bad.generated[:3], *STEM[:9], 0]

    def poisoned(ids, packed):
        inputs = embeddings(ids, packed)
        values = inputs["embed"].data if packed else inputs["embed"].view(np.uint8)
        values[np.equal(ids, poison)] = 0xFF
        return inputs

    monkeypatch.setattr(model.runner, "_embeddings", poisoned)
    first, second = model.generate_batch(prompts, 8, return_errors=True, **sampled)
    assert first == good
    assert isinstance(second, QdiffError)
    assert "NaN" in str(second)
