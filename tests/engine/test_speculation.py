"""Guesses change no bit, and are made only where they pay. The clock here is not the real one."""

from dataclasses import replace

import numpy as np
import pytest
from support.backends import DEVICES, backend_for, model_on
from support.command_line import qdiff as command
from support.guessing import Clock, Oracle, early_starts, start_on_cpu
from support.server.serving import serving

import qdiff
from qdiff import QdiffError, Sampling
from qdiff.backends.cpu.backend import CpuProgram
from qdiff.engine.costs import Costs
from qdiff.engine.draft import Draft
from qdiff.engine.repeats import Repeats
from qdiff.engine.runner import Runner
from qdiff.engine.speculation import DRAFTED, MOST_SEQUENCES, Speculator
from qdiff.files.tensor import Tensor
from qdiff.making.seeded import SHAPES
from qdiff.sources import open_model

IDS = [(7 * i * i + 3 * i + 11) % 500 for i in range(55)]  # Generation crosses a page's end.
SMALL = replace(SHAPES["llama"], layers=1)
HOW = {"ignore_eos": True, "digest": True}
WARM = Sampling(1.0, top_p=0.9, seed=3)
FLAT = Sampling(50.0)  # Its text has no repeats.
ONE_TOKEN = Sampling(logit_bias={9: 100})  # Its text repeats, on any weights.
FOUR_TOKENS = Sampling(1.0, top_k=4)  # Of blank logits. Its repeats mislead.


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture(scope="module")
def plain(seeded):
    return qdiff.load(seeded(SMALL), threads=1, speculate=False)


@pytest.fixture(scope="module")
def blank(seeded):
    """All its logits are 0. A bias makes a text repeat too, but lets no step start early."""
    file = open_model(seeded(SMALL))
    zeros = Tensor.from_floats("output.weight", 0 * file.tensors["token_embd.weight"].floats())
    return replace(file, tensors={**file.tensors, zeros.name: zeros})


@pytest.fixture(params=["in turn", "started early"])
def stepping(request, monkeypatch):
    if request.param == "started early":
        monkeypatch.setattr(CpuProgram, "start", start_on_cpu, raising=False)


def priced(clock, path, row=0.05, draft=None, draft_step=0.1, planning=0):
    model = qdiff.load(path, threads=1, draft=draft)
    clock.charge(model.runner, 1, row, planning)
    if draft:
        model.scheduler.speculator.draft.share = draft_step
        clock.charge(model.scheduler.speculator.draft.runner, draft_step, draft_step * row)
    return model


def knowing(model, rng, *generations, wrong=0.2):
    texts = {tuple(g.prompt_tokens): g.prompt_tokens + g.generated for g in generations}
    return Oracle(model, rng, lambda request: texts[tuple(request.job.prompt)], wrong)


@pytest.mark.parametrize("shape", ["gemma3", "granitehybrid", "qwen35"])
@pytest.mark.parametrize("target", DEVICES)
def test_right_and_wrong_guesses_leave_the_digest(target, shape, seeded, rng):
    model = model_on(backend_for(target, 1), seeded(shape))
    prompts, samplings = [IDS, IDS[:3]], [WARM, Sampling()]
    expected = model.generate_batch(prompts, 20, sampling=samplings, **HOW)
    oracle = knowing(model, rng, *expected)
    assert model.generate_batch(prompts, 20, sampling=samplings, **HOW) == expected
    assert 0 < oracle.accepted < oracle.guessed


@pytest.mark.parametrize("shape", [SMALL, "lfm2"])
@pytest.mark.parametrize("target", DEVICES)
def test_a_model_that_drafts_for_itself_is_always_right(target, shape, seeded, clock, stepping):
    model = model_on(backend_for(target, 1), seeded(shape))
    prompts, samplings = [IDS, IDS[:3]], [WARM, Sampling(2.0)]
    expected = model.generate_batch(prompts, 24, sampling=samplings, **HOW)
    draft = Draft(Runner(model.file, model.setup, model.runner.backend), model.runner, None)
    speculator = model.scheduler.speculator = Speculator(model.scheduler.cache.is_recurrent, draft)
    draft.share = 0.05
    clock.charge(model.runner, 1, 0.05)
    clock.charge(draft.runner, 0.05, 0)
    assert model.generate_batch(prompts, 24, sampling=samplings, **HOW) == expected
    assert speculator.accepted == speculator.guessed > 20
    assert (draft.cache.pages.held, draft.cache.states.held) == (0, 0)


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(1.0, repeat_penalty=1.5, presence_penalty=0.5, frequency_penalty=0.3),
        Sampling(1.0, grammar="start: /([a-f]{2} ){40}/"),
    ],
)
def test_each_guess_meets_the_penalties_and_the_grammar_of_its_place(plain, sampling, rng):
    expected, model = plain.generate(IDS, 30, sampling=sampling, **HOW), plain.under("exact")
    oracle = knowing(model, rng, expected)
    assert model.generate(IDS, 30, sampling=sampling, **HOW) == expected
    assert 0 < oracle.accepted < oracle.guessed


@pytest.mark.parametrize("shape", [SMALL, "lfm2"])
def test_a_session_ends_where_its_text_stops(shape, seeded, rng):
    file = open_model(seeded(shape))
    whole = qdiff.load(file, speculate=False).generate(IDS, 24, sampling=WARM, **HOW)
    for stop in whole.generated[10:16]:
        metadata = {**file.metadata, "tokenizer.ggml.eos_token_id": stop}
        model = qdiff.load(replace(file, metadata=metadata), threads=1)
        knowing(model, rng, whole, wrong=0)
        generated = model.generate(IDS, 24, sampling=WARM, session=(session := model.session()))
        assert generated.generated == whole.generated[: whole.generated.index(stop) + 1]
        held = IDS + generated.generated[:-1]
        assert (session.tokens, session.keep_prefix(held)) == (held, len(held))
        np.testing.assert_array_equal(session.feed([5]), model.logits([*held, 5], last=1))


def test_a_stream_leaves_in_its_session_only_what_it_has_given(seeded, clock):
    model = priced(clock, seeded(SMALL))
    stream = model.stream(IDS, 40, sampling=ONE_TOKEN, session=(session := model.session()))
    assert [len(session) for _ in stream] == list(range(len(IDS), len(IDS) + 40))


@pytest.mark.parametrize("shape", [SMALL, "lfm2"])
def test_a_guess_that_is_not_finite_fails_nothing(shape, seeded, rng):
    file = open_model(seeded(shape))
    table = file.tensors["token_embd.weight"]
    values = table.floats().copy()
    values[516] = np.inf
    changed = {table.name: Tensor.from_floats(table.name, values), "output.weight": table}
    model = qdiff.load(replace(file, tensors={**file.tensors, **changed}), speculate=False)
    expected = model.generate(IDS, 12, **HOW)
    Oracle(model, rng, lambda request: [516] * (len(IDS) + 12), wrong=0)
    assert model.generate(IDS, 12, **HOW) == expected
    assert model.scheduler.cache.states.held == 0


def test_repeats_are_guessed_from_the_longest_match():
    repeats, tokens = Repeats(), [1, 2, 3, 4, 5, 6, 9, 3, 4, 7, 8]
    assert repeats.follow(tokens) == 0
    short = repeats.follow(tokens := [*tokens, 3, 4])
    assert repeats.guesses(tokens, 6) == [7, 8, 3, 4, 7, 8]
    tokens = [*tokens, 1, 2, 3, 4]
    assert repeats.follow(tokens) > short
    assert repeats.guesses(tokens, 3) == [5, 6, 9]


@pytest.mark.parametrize(("device", "planning"), [("cpu", 0), ("cuda", 30)])
def test_a_text_that_repeats_takes_few_steps(blank, clock, stepping, device, planning):
    model = priced(clock, blank, planning=planning)
    model.scheduler.speculator = Speculator(False, device=device)
    expected = qdiff.load(blank, speculate=False).generate(IDS, 100, **HOW)
    assert model.generate(IDS, 100, **HOW) == expected
    assert model.scheduler.steps < 20


def test_it_backs_off_where_rows_are_dear(blank, clock, stepping):
    model = priced(clock, blank, row=1.2)
    model.generate(IDS[:1], 400, **HOW)
    assert model.scheduler.speculator.guessed
    assert clock.now < 400 * 1.05


def test_it_backs_off_where_repeats_mislead(blank, clock, stepping):
    model = priced(clock, blank, row=0.3)
    model.generate(IDS[:1], 400, sampling=FOUR_TOKENS, **HOW)
    assert model.scheduler.speculator.guessed
    assert clock.now < 400 * 1.05


def test_a_short_text_does_not_pay_to_learn_what_a_second_row_costs_on_cuda(blank, clock, stepping):
    model = qdiff.load(blank, threads=1)
    clock.charge(model.runner, 1, 0.04, leap=2)
    model.scheduler.speculator = Speculator(False, device="cuda")
    model.generate(IDS[:1], 100, sampling=FOUR_TOKENS, **HOW)
    assert clock.now < 100 * 1.05


def test_a_large_batch_is_left_alone(seeded, clock):
    model = priced(clock, seeded(SMALL), row=0)
    model.generate_batch([IDS[:2]] * (MOST_SEQUENCES + 1), 20, sampling=ONE_TOKEN)
    assert not model.scheduler.speculator.guessed


def test_a_draft_that_is_always_wrong_costs_little(plain, seeded, clock, stepping):
    other = seeded(replace(SMALL, layers=2, width=512, vocabulary=500))
    model = priced(clock, seeded(SMALL), row=0.1, draft=other, draft_step=0.2)
    for seed in range(4):
        expected = plain.generate([510 + seed], 100, sampling=Sampling(9.0, top_k=9), **HOW)
        assert model.generate([510 + seed], 100, sampling=Sampling(9.0, top_k=9), **HOW) == expected
    assert model.scheduler.speculator.guessed
    assert clock.now < 400 * 1.05


def priced_as_cuda(clock, path, draft_path, draft_step, planning=0):
    """At about the costs of the 8B shape on an H100, where its draft of 1B takes 0.27 of a step."""
    model = qdiff.load(path, threads=1, draft=draft_path)
    draft = model.scheduler.speculator.draft
    model.scheduler.speculator = Speculator(False, draft, "cuda")
    draft.share, draft.costs = 0.6 * draft_step, Costs("cuda")
    clock.charge(model.runner, 1, 0.01, planning, leap=0.5)
    clock.charge(draft.runner, draft_step, 0, planning)
    return model


def test_a_draft_that_cannot_pay_keeps_no_step_from_starting_early(seeded, clock, monkeypatch):
    monkeypatch.setattr(CpuProgram, "start", start_on_cpu, raising=False)
    model = priced_as_cuda(clock, seeded(SMALL), seeded(SMALL), draft_step=1)
    early = early_starts(monkeypatch)
    model.generate(IDS[:1], 50, sampling=FLAT, **HOW)
    assert (len(early), model.scheduler.speculator.guessed) == (49, 0)


def test_a_draft_that_cannot_pay_is_seldom_weighed_between_quick_steps(seeded, clock, monkeypatch):
    model = qdiff.load(seeded(SMALL), threads=1, draft=seeded(SMALL))
    clock.charge(model.runner, 0.0005, 0.0001)
    weighed = set()
    monkeypatch.setattr(Draft, "chance", lambda *_: weighed.add(model.scheduler.steps) or 0)
    model.generate(IDS[:1], 200, sampling=FLAT, **HOW)
    assert 1 < len(weighed) <= 200 / 40


def test_a_good_draft_is_tried_on_cuda_and_outlasts_its_planning(seeded, clock, stepping):
    model = priced_as_cuda(clock, seeded(SMALL), seeded(SMALL), draft_step=0.27, planning=15)
    model.generate(IDS[:1], 200, sampling=FLAT, **HOW)
    assert model.scheduler.steps < 200 / 3


def test_a_wrong_draft_is_tried_on_cuda_and_again_after_a_rest(seeded, clock, stepping):
    other = seeded(replace(SMALL, layers=2, width=512, vocabulary=500))
    model = priced_as_cuda(clock, seeded(SMALL), other, draft_step=0.27)
    model.generate(IDS[:1], 400, sampling=Sampling(9.0, top_k=99), **HOW)
    assert model.scheduler.speculator.guessed > max(DRAFTED)
    assert clock.now < 400 * 1.05


def test_the_server_gives_the_same_log_probabilities_and_receipt(plain, seeded, clock):
    path = seeded(SMALL)
    model = priced(clock, path, draft=path)
    body = {"prompt": IDS, "max_tokens": 30, "temperature": 0.7, "seed": 1, "logprobs": 2}
    answers = []
    for served in plain, model:
        with serving(served) as client:
            answer = client.post("/v1/completions", **body, receipt=True, frequency_penalty=0.1)
        answers.append((answer["choices"], answer["usage"], answer["qdiff"]))
    assert answers[0] == answers[1]
    assert model.scheduler.speculator.accepted


def test_the_command_takes_a_draft_and_its_receipt_verifies(seeded, tmp_path):
    path, receipt = seeded(SMALL), tmp_path / "receipt.safetensors"
    run = "run", "-m", path, "--tokens", "1,2,3", "-n", 20, "-t", 1, "--json"
    drafted = command(*run, "-md", path, "--save", receipt, "--no-logits")
    assert "guessed tokens were right" in drafted.err
    assert drafted.json["digest"] == command(*run, "--no-speculation").json["digest"]
    assert qdiff.verify(receipt, path).verified


def test_a_draft_that_cannot_serve_is_refused(seeded):
    file = open_model(seeded(SMALL))
    tokens = list(file.strings("tokenizer.ggml.tokens"))[::-1]
    foreign = replace(file, metadata={**file.metadata, "tokenizer.ggml.tokens": tokens})
    for arguments, message in [
        ({"draft": foreign}, "another vocabulary"),
        ({"draft": file, "setup": "f32"}, "would change the results"),
        ({"draft": file, "speculate": False}, "which is off"),
    ]:
        with pytest.raises(QdiffError, match=message):
            qdiff.load(file, **arguments)
    assert qdiff.load(file, "candle-cpu").scheduler.speculator is None
