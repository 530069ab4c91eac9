import functools
import json

import numpy as np
import pytest
from support import chats, peers
from support.chats import CALLS, QUESTION, TEMPLATES, TOOLS

from qdiff.errors import QdiffError
from qdiff.sources import open_model
from qdiff.text.replies import (
    free_reply_grammar,
    grammar_tokenizer,
    parse_reply,
    reply_format,
    reply_grammar,
)
from qdiff.text.tokenizer import Tokenizer

SCHEMA = {
    "type": "object",
    "properties": {"sure": {"type": "boolean"}, "days": {"type": "integer", "maximum": 9}},
    "required": ["sure", "days"],
    "additionalProperties": False,
}
# As Pydantic writes one, with a reference to itself, an optional value and bounds.
TREE = chats.tool(
    "grow",
    ["root", "code"],
    code={"type": "string", "pattern": "^[a-c/]{2}$"},
    note={"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
    root={"$ref": "#/$defs/node"},
)
TREE["function"]["parameters"]["$defs"] = {
    "node": {
        "type": "object",
        "properties": {"more": {"type": "array", "items": {"$ref": "#/$defs/node"}, "maxItems": 2}},
        "additionalProperties": False,
    }
}


@functools.cache
def vocabulary_of(tokenizer):
    return grammar_tokenizer(tokenizer, len(tokenizer))


def matcher_of(tokenizer, grammar):
    matchers = peers.package("llguidance").LLMatcher
    matcher = matchers(vocabulary_of(tokenizer), matchers.grammar_from_lark(grammar), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def accepts(tokenizer, grammar, text):
    matcher = matcher_of(tokenizer, grammar)
    return matcher.consume_tokens(tokenizer.encode(text)) and matcher.is_accepting()


def walks(tokenizer, form, grammar, count):
    """Random replies that the grammar allows. Closing signs are favoured, so that they end."""
    start, random = matcher_of(tokenizer, grammar), np.random.default_rng(0)
    closing = [tokenizer.encode(sign)[0] for sign in '"}])']
    ends = [m for m in [*form.markers, "</parameter>"] if "/" in m]
    for _ in range(count):
        matcher, ids, planned = start.deep_copy(), [], []
        while not ids or ids[-1] not in tokenizer.stop_ids:
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0
            if not planned and ends and allowed.sum() > 100 and random.random() < 0.3:
                planned = tokenizer.encode(random.choice(ends))
            odds = np.ones(len(allowed))
            odds[[*closing, *tokenizer.control_ids]] = 15
            odds *= allowed
            if not planned or not allowed[planned[0]]:
                planned = [int(random.choice(len(odds), p=odds / odds.sum()))]
            ids.append(planned.pop(0))
            assert matcher.consume_token(ids[-1]), matcher.get_error()
        stream = tokenizer.stream(special=False, keep=form.markers)
        yield "".join(map(stream.push, ids[:-1]))


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_grammar_allows_the_calls_that_the_template_writes_and_no_others(name):
    form, tokenizer = reply_format(chats.template(name)), chats.model(name)[1]

    def allows(calls, tools=TOOLS, **options):
        prompt, text = chats.published_reply(name, calls, reasoning_content="1 < 2")
        return accepts(tokenizer, reply_grammar(form, tokenizer, prompt, tools, **options), text)

    # These two print a list as Python does. Their grammars ask for JSON there.
    calls = CALLS[::2] if name in ("LFM2.5-8B-A1B", "ByteDance-Seed-OSS") else CALLS
    assert all(allows([call]) for call in calls)
    assert not allows(CALLS[:1], TOOLS[1:])
    for wrong in {}, {"city": "a", "days": "x"}, {"city": "a", "unit": "K"}, {"city": "a", "b": 1}:
        assert not allows([("get_weather", wrong)])
    if not form.calls.single:
        assert allows(calls)
        assert not allows(calls, parallel=False)


@pytest.mark.parametrize("name", [name for name in TEMPLATES if TEMPLATES[name][0] != "harmony"])
def test_a_free_grammar_allows_any_text_and_only_sound_calls(name):
    form, tokenizer = reply_format(chats.template(name)), chats.model(name)[1]
    calls = CALLS[:1] if form.calls.single else CALLS[::2]
    opening = form.calls.opens or form.calls.also_opens[0]
    thought = "1 < 2" + ("" if tokenizer.controls_in(opening) else f", so {opening}")
    prompt, text = chats.published_reply(name, calls, reasoning_content=thought)
    grammar = free_reply_grammar(form, tokenizer, prompt, TOOLS)
    assert accepts(tokenizer, grammar, text)
    assert all(accepts(tokenizer, grammar, plain) for plain in ("", "\nNo <tool> {[ 東\n"))
    _, wrong = chats.published_reply(name, [("get_weather", {"days": 1})])
    assert not accepts(tokenizer, grammar, wrong if form.calls.opens else opening + wrong)


@pytest.mark.parametrize("name", TEMPLATES)
def test_whatever_a_grammar_allows_is_read_as_valid_calls_or_valid_json(name):
    validate = peers.package("jsonschema").validate
    form, tokenizer = reply_format(chats.template(name)), chats.model(name)[1]
    prompt, tools = chats.prompt(name, QUESTION).text, [*TOOLS, TREE]
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    for text in walks(tokenizer, form, reply_grammar(form, tokenizer, prompt, tools), 6):
        reply = parse_reply(form, prompt, tools, text)
        assert (bool(reply.tool_calls), reply.content) == (True, ""), text
        for call in reply.tool_calls:
            validate(json.loads(call.arguments), schemas[call.name])
    for text in walks(tokenizer, form, reply_grammar(form, tokenizer, prompt, schema=SCHEMA), 2):
        validate(json.loads(parse_reply(form, prompt, None, text).content), SCHEMA)


def test_a_published_vocabulary_can_follow_a_grammar_in_its_usual_tokens():
    name = "google-gemma-4-31B-it"
    file = open_model(peers.llama_cpp_source() / "models" / "ggml-vocab-gemma-4.gguf")
    tokenizer, form = Tokenizer(file), reply_format(chats.template(name))
    prompt, text = chats.published_reply(name, CALLS, reasoning_content="Is <b> bold?")
    for make in reply_grammar, free_reply_grammar:
        matcher = matcher_of(tokenizer, make(form, tokenizer, prompt, TOOLS))
        for token in [*tokenizer.encode(text), tokenizer.eos]:
            assert matcher.compute_logit_bias()[token], tokenizer.piece(token)
            matcher.consume_token(token)


def test_reasoning_that_is_turned_off_cannot_come_before_json():
    name = "Qwen-Qwen3-0.6B"
    form, tokenizer = reply_format(chats.template(name)), chats.model(name)[1]
    answer = '{"sure": true, "days": 3}'
    for thinking in True, False:
        prompt = chats.prompt(name, QUESTION, thinking=thinking).text
        grammar = reply_grammar(form, tokenizer, prompt, schema=SCHEMA)
        assert accepts(tokenizer, grammar, answer)
        assert accepts(tokenizer, grammar, f"<think>Hm.</think>\n\n{answer}") == thinking
        assert not accepts(tokenizer, grammar, answer.replace("3", "10"))


def test_a_call_cannot_be_forced_in_an_unknown_format():
    with pytest.raises(QdiffError, match="does not know how"):
        reply_grammar(reply_format("{{ tools }}"), chats.model("GLM-4.6")[1], "", TOOLS)
