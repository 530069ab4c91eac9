"""Load changes no answer, and no request makes the server fail."""

import random
from dataclasses import replace

import pytest
from support.server import loads
from support.server.replicas import haproxy, perform_past_a_death
from support.server.serving import command, serving, wait_until

import qdiff

CACHE_TOKENS = 768
# Whether short requests run out of pages is up to the threads. These two choices must: they start
# together on a page each, and each grows to two thirds of the cache.
GROWING = loads.Request(
    loads.COMPLETIONS,
    {"prompt": "Once", "n": 2, "max_tokens": CACHE_TOKENS * 2 // 3, "ignore_eos": True}
    | {"temperature": 5, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 0},
)


@pytest.mark.parametrize(("shape", "count"), [("llama", 50), ("qwen35moe", 30)])
def test_every_answer_is_the_one_that_its_request_has_alone(seeded, template, shape, count):
    rng, routes = random.Random(0), (*loads.GENERATING, "/v1/embeddings")
    requests = [loads.sound(rng, routes, tokens=48, prefix=250, tools=True) for _ in range(count)]
    requests.insert(0, GROWING)
    path = seeded(shape, "Q8_0")
    with serving(qdiff.load(path, threads=1), template=template, pooling="mean") as server:
        alone = [loads.perform(server, replace(one, leaves_after=None)) for one in requests]
    assert not any(outcome.is_failure for outcome in alone)
    tight = qdiff.load(path, threads=1, context=CACHE_TOKENS, cache_tokens=CACHE_TOKENS)
    with serving(tight, template=template, pooling="mean") as crowded:
        loaded = loads.perform_all(crowded, requests, 24)
        assert list(map(loads.differences, alone, loaded)) == [set()] * len(requests)
        assert not all(outcome.is_whole for outcome in loaded)
        assert crowded.metric("qdiff_preemptions_total")
        wait_until(lambda: crowded.metric("qdiff_pages_held") == crowded.metric("qdiff_queue") == 0)


def test_a_replica_behind_haproxy_dies_and_no_answer_changes(path):
    rng = random.Random(1)
    requests = [loads.sound(rng, [loads.CHAT], tokens=120, prefix=50) for _ in range(16)]
    requests = [loads.Request(one.path, one.body | {"stream": True}) for one in requests]
    scalar = {"QDIFF_ISA": "scalar"}
    with (
        command("-m", path, "-t", 1, "--alias", "victim", environment=scalar) as victim,
        serving(qdiff.load(path, threads=1)) as other,
        haproxy(victim, other) as front,
    ):
        made = perform_past_a_death(front, victim, requests, 6)
        alone = [loads.perform(other, request) for request in requests]
    assert any(not attempt.is_whole for attempts in made for attempt in attempts)
    for expected, attempts in zip(alone, made, strict=True):
        assert not any(loads.differences(expected, one) for one in attempts if one.status == 200)


@pytest.mark.parametrize("route", loads.ROUTES)
def test_a_spoilt_request_gets_an_answer_or_a_400(server, route):
    rng, statuses = random.Random(route), set()
    for _ in range(60):
        request = loads.spoilt(rng, loads.sound(rng, [route], tokens=3, prefix=0, tools=True))
        statuses.add(loads.perform(server, request).status)
        assert statuses <= {200, 400}, request
    assert statuses == {200, 400}
