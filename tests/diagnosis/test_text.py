from dataclasses import replace

import numpy as np
import pytest
from support.diagnosis import TOKENS, judge_for, top_of

import qdiff
from qdiff.making.seeded import SHAPES
from qdiff.runs import Run, record
from qdiff.text.prompt import build_prompt
from qdiff.text.tokenizer import Tokenizer

MESSAGE = "tell me the tale of the eastern sea"


def outcome(diagnosis):
    return diagnosis.verdict, diagnosis.causes


@pytest.fixture(scope="module")
def model(path):
    return qdiff.load(path, "candle-cpu", threads=1)


@pytest.fixture(scope="module")
def prompt(model):
    return list(build_prompt(model.file, model.tokenizer, text=MESSAGE).ids)


def written(model, prompt, temperature=0.0, penalty=1.0, count=48):
    """A run of an engine with llama.cpp's sampler."""
    random, session, tokens, rows = np.random.default_rng(1), model.session(), list(prompt), []
    for _ in range(count):
        rows.append(session.feed(tokens[len(session) :], last=1)[0])
        row, seen = rows[-1].copy(), tokens[-64:]
        row[seen] = np.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
        top = np.argsort(-row)[:40]
        tokens.append(int(top[np.argmax(row[top] + temperature * random.gumbel(size=40))]))
    return Run(tokens[:-1], np.array(rows), prompt_length=len(prompt), next_token=tokens[-1])


def tokens_only(run):
    return replace(run, logits=None)


def test_the_right_prompt_and_greedy_tokens_are_confirmed(judge, model, prompt):
    found = judge.diagnose(written(model, prompt), prompt=MESSAGE)
    assert found.verdict == "expected"
    assert "are the right ones" in found.evidence[0]
    assert "best of the run's own" in found.evidence[1]


@pytest.mark.parametrize("view", [lambda run: run, top_of, tokens_only])
@pytest.mark.parametrize(
    ("settings", "words"), [({"temperature": 0.8}, "temperature"), ({"penalty": 1.3}, "penalty")]
)
def test_a_sampler_that_was_left_on_is_named(judge, model, prompt, view, settings, words):
    found = judge.diagnose(view(written(model, prompt, **settings)))
    assert outcome(found) == ("bug", ("sampling",))
    assert words in found.summary


@pytest.mark.parametrize("view", [lambda run: run, tokens_only])
def test_sampling_on_purpose_is_no_bug(judge, model, prompt, view):
    run = view(written(model, prompt, temperature=0.8))
    assert judge.diagnose(run, greedy=False).verdict == "expected"
    assert judge.diagnose(replace(run, sampling=qdiff.Sampling(0.8))).verdict == "expected"


def test_tokens_that_were_given_are_not_taken_for_sampled(judge, model):
    run = Run(TOKENS, model.logits(TOKENS, last=30), prompt_length=35)
    assert judge.diagnose(run).verdict == "expected"
    assert outcome(judge.diagnose(run, greedy=True)) == ("bug", ("sampling",))


def test_logits_saved_after_a_temperature_are_named(judge, model):
    found = judge.diagnose(Run(TOKENS, model.logits(TOKENS) / 0.7))
    assert outcome(found) == ("bug", ("sampling",))


def test_a_fork_at_a_near_tie_is_expected(judge, model, prompt):
    found = judge.diagnose(tokens_only(written(model, prompt, count=128)))
    assert (found.verdict, found.causes[0]) == ("expected", "activation-quantization")
    assert all(choice.margin > -4 * choice.noise for choice in found.choices)
    assert any(choice.margin < 0 for choice in found.choices)


def test_a_wrong_base_shows_in_the_tokens_alone(seeded, judge, prompt):
    shape = replace(
        SHAPES["llama3"], layers=4, epsilon=1e-4, metadata={"llama.rope.freq_base": 1e4}
    )
    wrong = qdiff.load(seeded(shape, "Q4_0"), "candle-cpu", threads=1)
    assert outcome(judge.diagnose(tokens_only(written(wrong, prompt)))) == ("bug", ("rope-base",))


def mistakes(tokenizer, prompt):
    text = tokenizer.decode(prompt)
    at = next(i for i, token in enumerate(prompt) if tokenizer.piece(token) == " t")
    return {
        "twice": [1, *prompt],
        "split as text": tokenizer.encode(text, special=False),
        "split as [' ', 't'": [
            *prompt[:at],
            *(tokenizer.encode(letter)[0] for letter in " t"),
            *prompt[at + 1 :],
        ],
        "another text": tokenizer.encode(text.replace("eastern", "Eastern")),
    }


@pytest.mark.parametrize("words", ["twice", "split as text", "split as [' ', 't'", "another text"])
def test_wrong_tokens_for_the_prompt_are_named(judge, model, prompt, words):
    run = record(model, mistakes(model.tokenizer, prompt)[words], 2)
    found = judge.diagnose(run, prompt=MESSAGE)
    assert outcome(found) == ("bug", ("tokenization",))
    assert words in found.summary
    assert found.at_fault == (None if words == "another text" else "engine")


def test_a_file_is_blamed_where_its_header_splits_a_marker(model, prompt):
    kinds = np.ones(len(model.tokenizer), np.int32)
    file = replace(model.file, metadata={**model.file.metadata, "tokenizer.ggml.token_type": kinds})
    judge, right = qdiff.Judge(file, threads=1), record(model, prompt, 2)
    found = judge.diagnose(right, prompt=MESSAGE)
    assert (found.verdict, found.at_fault) == ("expected", "file")
    assert "Convert the model again" in found.next_step

    split = record(model, build_prompt(file, Tokenizer(file), text=MESSAGE).ids, 2)
    assert "The file is at fault" in judge.compare(split, right).summary


@pytest.mark.parametrize("words", ["twice", "split as text"])
def test_plain_mistakes_in_tokens_show_without_the_prompt(judge, model, prompt, words):
    run = record(model, mistakes(model.tokenizer, prompt)[words], 2)
    assert outcome(judge.diagnose(run)) == ("bug", ("tokenization",))


def test_another_template_is_pointed_out_but_is_no_bug(judge, model):
    found = judge.diagnose(record(model, model.tokenizer.encode(MESSAGE), 2), prompt=MESSAGE)
    assert (found.verdict, found.at_fault) == ("expected", "template")
    assert "did not use the file's chat template" in found.evidence[0]


def test_another_prompt_is_refused(judge, model):
    with pytest.raises(qdiff.QdiffError, match="not the run's prompt"):
        judge.diagnose(record(model, TOKENS, 2), prompt=MESSAGE)


def test_a_run_with_nothing_to_judge_is_refused(judge):
    with pytest.raises(qdiff.QdiffError, match="nothing to judge"):
        judge.diagnose(Run(TOKENS))


class TestARealModelsText:
    QUESTION = "What is Rust?"

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, smol):
        return qdiff.load(smol("Q8_0"), "llamacpp-cpu", threads=1)

    def diagnose(self, model, ids):
        text = model.generate(ids, 24).text
        return judge_for(model.file.path).diagnose_text(self.QUESTION, text)

    def test_greedy_text_raises_no_alarm(self, model):
        prompt = build_prompt(model.file, model.tokenizer, text=self.QUESTION)
        assert self.diagnose(model, prompt.ids).verdict in ("identical", "expected")

    def test_a_dropped_system_message_is_recognised(self, model):
        text = f"<|im_start|>user\n{self.QUESTION}<|im_end|>\n<|im_start|>assistant\n"
        found = self.diagnose(model, model.tokenizer.encode(text))
        assert "without the template's own system message" in found.summary


def test_text_is_split_as_the_model_wrote_it(path, judge):
    model = qdiff.load(path, "f32", threads=1)
    generated = next(
        ids
        for message in (f"{MESSAGE} {n}" for n in range(500))
        if (ids := _resplit(model, message))
    )
    message, ids = generated
    found = judge.diagnose_text(message, model.tokenizer.decode(ids))
    assert found.verdict == "identical"
    assert [choice.token for choice in found.choices] == ids


def _resplit(model, message):
    """The start of an answer, if it is valid text that the tokenizer would split otherwise."""
    prompt = build_prompt(model.file, model.tokenizer, text=message).ids
    ids = list(model.generate(prompt, 3).generated)
    text = model.tokenizer.decode(ids)
    return (message, ids) if text.isascii() and model.tokenizer.encode(text) != ids else None
