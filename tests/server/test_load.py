"""Load changes no answer, and no request makes the server fail."""

import random
from dataclasses import replace

import pytest
from support import loads
from support.serving import serving, wait_until

import qdiff


def test_every_answer_is_the_one_that_its_request_has_alone(server, path, template):
    rng, routes = random.Random(0), (*loads.GENERATING, "/v1/embeddings")
    requests = [loads.sound(rng, routes, tokens=48, prefix=250, tools=True) for _ in range(80)]
    alone = [loads.perform(server, replace(request, leaves_after=None)) for request in requests]
    assert not any(outcome.is_failure for outcome in alone)
    tight = qdiff.load(path, threads=1, context=768, cache_tokens=768)
    with serving(tight, template=template, pooling="mean") as crowded:
        loaded = loads.perform_all(crowded, requests, 24)
        assert list(map(loads.differences, alone, loaded)) == [set()] * len(requests)
        assert not all(outcome.is_whole for outcome in loaded)
        assert crowded.metric("qdiff_preemptions_total")
        wait_until(lambda: crowded.metric("qdiff_pages_held") == crowded.metric("qdiff_queue") == 0)


@pytest.mark.parametrize("route", loads.ROUTES)
def test_a_spoilt_request_gets_an_answer_or_a_400(server, route):
    rng, statuses = random.Random(route), set()
    for _ in range(60):
        request = loads.spoilt(rng, loads.sound(rng, [route], tokens=3, prefix=0, tools=True))
        statuses.add(loads.perform(server, request).status)
        assert statuses <= {200, 400}, request
    assert statuses == {200, 400}
