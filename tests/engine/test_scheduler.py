"""Whatever else is under way, a request has the digest that it has alone."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support.backends import DEVICES, backend_for, model_on
from support.guessing import Oracle
from support.recurrent import recurrent_model

import qdiff
from qdiff import QdiffError, Sampling
from qdiff.engine.model import Model
from qdiff.engine.requests import Job
from qdiff.files.tensor import Tensor
from qdiff.making.seeded import SHAPES
from qdiff.numerics.digest import run_digest, step_hash
from qdiff.sources import open_model

IDS = [(7 * i * i + 3 * i + 11) % 500 for i in range(200)]
SMALL = replace(SHAPES["llama"], layers=1)
POISON = 516


def sized(model, tokens):
    return Model(model.runner, cache_tokens=tokens)


def job(prompt, count, seed=0):
    sampling = Sampling(temperature=1.0, seed=seed)
    return Job(prompt, count, lambda logits, tokens: sampling.choose(logits, len(tokens)))


def alone(model, prompt, count, seed=0):
    """The hash of each step, from a loop that uses no scheduler and no shared page."""
    session, ids, hashes = model.session(), prompt, []
    for _ in range(count):
        (row,) = session.feed(ids, last=1)
        ids = [Sampling(temperature=1.0, seed=seed).choose(row, len(session))]
        hashes.append((ids[0], step_hash(row)))
    return hashes


def drain(request):
    return [(choice.token, step_hash(choice.logits)) for choice in request.take()]


def assert_nothing_is_held(model):
    assert not model.scheduler.step()
    cache = model.scheduler.cache
    assert not any(cache.pages.holders)
    assert sorted([*cache.pages.free, *cache.pages.cached]) == list(range(len(cache.pages.holders)))
    assert cache.states.held == len(cache._snapshots)


def run_a_random_load(model, seed, count, speculates):
    rng, busy = np.random.default_rng(seed), sized(model, 6 * 64)
    scheduler, stems = busy.scheduler, [IDS, IDS[::-1]]
    plans = []
    for index in range(count):
        stem = stems[rng.integers(2)][: rng.choice([0, 60, 64, 127, 128, 150])]
        prompt = stem + rng.integers(500, size=rng.integers(1, 6)).tolist()
        cancel_at = rng.integers(1, 12) if rng.random() < 0.25 else None
        plans.append((rng.integers(2 * count), prompt, int(rng.integers(1, 12)), index, cancel_at))

    expected = {index: alone(model, prompt, length, index) for _, prompt, length, index, _ in plans}

    def text(request):
        (index,) = (index for index, other in live.items() if other is request)
        return request.job.prompt + [token for token, _ in expected[index]]

    oracle = Oracle(busy, rng, text) if speculates else None
    live, found, now = {}, {plan[3]: [] for plan in plans}, 0
    while now < 2 * count or not all(r.done and not r.choices for r in live.values()):
        scheduler.step_tokens = int(rng.choice([3, 17, 64, 200]))
        for arrival, prompt, length, index, cancel_at in plans:
            if arrival == now:
                (live[index],) = scheduler.submit([job(prompt, length, index)], ahead=2)
            if cancel_at and now == arrival + cancel_at:
                live[index].cancel()
            if index in live and rng.random() < 0.7:  # Slow readers pause their requests.
                found[index] += drain(live[index])
        scheduler.step()
        assert len(scheduler.cache.pages.holders) <= 6
        now += 1

    for _, _, length, index, _ in plans:
        request = live[index]
        assert request.error is None
        assert len(found[index]) == length or request.cancelled
        assert found[index] == expected[index][: len(found[index])]
    assert_nothing_is_held(busy)
    reused = sum(r.computed < len(r.tokens) - 1 and not r.cancelled for r in live.values())
    guesses = (oracle.accepted, oracle.guessed - oracle.accepted) if oracle else ()
    return scheduler.preemptions, reused, *guesses


@pytest.mark.parametrize("speculates", [False, True])
@pytest.mark.parametrize("target", DEVICES)
def test_no_load_changes_a_request(target, speculates, seeded):
    model = model_on(backend_for(target, 1), seeded(SMALL))
    seeds = range(1 if target == "webgpu" else 8)
    counts = [run_a_random_load(model, seed, 14, speculates) for seed in seeds]
    assert np.sum(counts, axis=0).all()  # Each thing that could go wrong did happen.


def test_no_load_changes_a_recurrent_request(seeded):
    assert all(run_a_random_load(recurrent_model(seeded(SMALL)), 0, 14, speculates=False))


def test_no_load_and_no_guess_changes_a_hybrid(seeded):
    model = qdiff.load(seeded("lfm2"), threads=1)
    counts = [run_a_random_load(model, seed, 14, speculates=True) for seed in range(8)]
    assert np.sum(counts, axis=0).all()


def test_a_recurrent_session_goes_back_to_a_snapshot(seeded):
    model = recurrent_model(seeded(SMALL))
    session, other = model.session(), [*IDS[:135], 1, 2]
    model.generate(IDS[:140], 3, session=session, ignore_eos=True)
    assert session.keep_prefix(session.tokens) == 142
    assert session.keep_prefix(other) == 128
    np.testing.assert_array_equal(session.feed(other[128:]), model.logits(other, last=9))
    next(session.feed_stream(IDS[:5]))  # Abandoned, after it changed the state.
    np.testing.assert_array_equal(session.feed([3]), model.logits([*other, 3], last=1))
    assert session.keep_prefix(IDS[:100]) == 0


@pytest.fixture
def model(seeded):
    return qdiff.load(seeded(SMALL), threads=1)


def test_generate_gives_the_digest_of_a_plain_loop(model):
    tokens, hashes = zip(*alone(model, IDS, 5), strict=True)
    for _ in range(2):  # The second finds its pages in the cache.
        found = model.generate(IDS, 5, sampling=Sampling(1.0), ignore_eos=True, digest=True)
        assert found.digest == run_digest(IDS, tokens, hashes)


def test_sequences_that_start_alike_share_their_full_pages(model):
    requests = model.scheduler.submit([job([*IDS[:192], i], 9) for i in range(8)], ahead=9)
    while not all(request.choices for request in requests):
        model.scheduler.step()
    assert model.scheduler.cache.pages.held == 3 + 8
    assert sum(request.computed for request in requests) < 2 * 192


def test_a_long_prompt_does_not_hold_up_a_decode(model):
    scheduler = model.scheduler
    scheduler.step_tokens = 16
    (first,) = scheduler.submit([job(IDS[:3], 20)], ahead=20)
    scheduler.step()
    (second,) = scheduler.submit([job(IDS, 1)])
    for _ in range(5):
        scheduler.step()
    assert (len(first.choices), second.computed) == (6, 5 * 15)


def poisoned(path):
    file = open_model(path)
    table = file.tensors["token_embd.weight"]
    values = table.floats().copy()
    values[POISON] = np.inf
    changed = {table.name: Tensor.from_floats(table.name, values), "output.weight": table}
    return replace(file, tensors={**file.tensors, **changed})


@pytest.mark.parametrize("setup", ["exact", "f32"])
@pytest.mark.parametrize("target", DEVICES)
def test_an_infinity_fails_only_its_own_sequence(target, setup, seeded):
    model = model_on(backend_for(target, 1), poisoned(seeded(SMALL)), setup)
    prompts = [IDS[:5], [*IDS[:4], POISON, 3], IDS[5:9]]
    first, failed, last = model.generate_batch(prompts, 3, ignore_eos=True, return_errors=True)
    assert isinstance(failed, QdiffError)
    assert [first, last] == model.generate_batch(prompts[::2], 3, ignore_eos=True)
    with pytest.raises(QdiffError, match=r"prompt 1: .*(infinity|not finite)"):
        model.generate_batch(prompts, 3)
    assert_nothing_is_held(model)


def test_an_infinity_leaves_its_neighbours_recurrent_state_right(seeded):
    model = recurrent_model(poisoned(seeded(SMALL)))
    (request,) = model.scheduler.submit([job(IDS[:70], 4)], ahead=9)
    while len(request.choices) < 2:
        model.scheduler.step()
    (bad,) = model.scheduler.submit([job([POISON], 1)])
    while model.scheduler.step():
        pass
    assert isinstance(bad.error, QdiffError)
    assert drain(request) == alone(model, IDS[:70], 4)


def test_an_error_in_choosing_fails_only_its_own_request(model):
    good, bad = model.scheduler.submit([job(IDS[:9], 3), Job(IDS[:9], 3, lambda *_: 1 // 0)], 3)
    while model.scheduler.step():
        pass
    assert isinstance(bad.error, ZeroDivisionError)
    assert drain(good) == alone(model, IDS[:9], 3)


def test_a_sequence_that_can_never_fit_is_told_what_would(model):
    small = sized(model, 128)
    with pytest.raises(QdiffError, match=r"200 tokens does not fit .* room for 128"):
        small.generate(IDS, 1)
    with pytest.raises(QdiffError, match=r"129 tokens does not fit .* room for 128"):
        small.generate(IDS[:120], 20, ignore_eos=True)
    assert len(small.generate(IDS[:128], 1).generated) == 1

    session = small.session()
    session.feed(IDS[:10])
    with pytest.raises(QdiffError, match="room for 64"):
        small.logits(IDS[:65])
    del session
    gc.collect()
    assert small.logits(IDS[:65], last=1).shape == (1, 517)


def test_a_paused_stream_makes_way_and_a_dropped_one_frees_its_pages(model):
    small, settings = sized(model, 128), {"sampling": Sampling(1.0), "ignore_eos": True}
    paused, dropped = (small.stream(ids, 4, **settings) for ids in (IDS[:100], IDS[:9]))
    steps = [next(paused)]
    next(dropped)
    small.logits(IDS[50:170])
    del dropped
    steps += paused
    assert [(s.token, step_hash(s.logits)) for s in steps] == alone(model, IDS[:100], 4)
    assert small.scheduler.preemptions
    assert_nothing_is_held(small)


@pytest.mark.parametrize("setup", ["exact", "llamacpp-cpu"])
def test_a_newcomer_waits_for_the_pages_of_an_older_request(model, setup):
    scheduler = sized(model.under(setup), 3 * 64).scheduler
    (older,) = scheduler.submit([job(IDS[:70], 5)], ahead=9)
    scheduler.step()
    (newer,) = scheduler.submit([job(IDS[1:71], 5)], ahead=9)
    while scheduler.step():
        pass
    assert [(x.error, len(x.tokens)) for x in (older, newer)] == [(None, 75)] * 2


@pytest.mark.parametrize("setup", ["exact", "llamacpp-cpu"])
def test_threads_share_a_model(model, setup):
    shared = sized(model.under(setup), 16 * 64)

    def use(index):
        prompt, sampling = IDS[: 60 + 7 * index], Sampling(1.0, seed=index)
        if index % 3 == 0:
            return step_hash(shared.logits(prompt))
        if index % 3 == 1:
            return [step_hash(step.logits) for step in shared.stream(prompt, 9, sampling=sampling)]
        return shared.generate_batch([prompt, prompt[::-1]], 9, sampling=sampling, digest=True)

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(use, range(12)))
    assert together == list(map(use, range(12)))
    assert_nothing_is_held(shared)


def test_a_batch_takes_a_sampling_for_each_prompt(model):
    samplings = [Sampling(), Sampling(2.0, seed=3)]
    expected = [model.generate(IDS[:9], 6, sampling=sampling) for sampling in samplings]
    assert model.generate_batch([IDS[:9]] * 2, 6, sampling=samplings) == expected
    with pytest.raises(QdiffError, match="2 samplings for 3 prompts"):
        model.generate_batch([IDS[:9]] * 3, sampling=samplings)
