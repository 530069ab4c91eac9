import itertools
import json
import random
import re

import pytest
from support import chats, llama_cpp_replies, peers
from support.chats import CALLS, TEMPLATES, TOOLS

from qdiff.errors import QdiffError
from qdiff.text.replies import Content, Reply, ReplyParser, parse_reply, reply_format
from qdiff.text.replies.formats import CALL_FORMATS

QWEN, CODER, GPT_OSS = "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "openai-gpt-oss-120b"
GEMMA, LLAMA = "google-gemma-4-31B-it", "meta-llama-Llama-3.1-8B-Instruct"
GRANITE, LFM = "ibm-granite-granite-3.3-2B-Instruct", "LFM2.5-8B-A1B"
TIME = '{"name": "get_time", "arguments": {}}'
OSLO = [("get_weather", {"city": "Oslo"})]


def form_of(name):
    return reply_format(chats.template(name))


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


def streamed(form, prompt, tools, pieces):
    parser = ReplyParser(form, prompt, tools)
    return Reply.of([event for piece in pieces for event in parser.push(piece)] + parser.finish())


@pytest.mark.parametrize("name", TEMPLATES)
def test_calls_and_reasoning_are_read_as_each_template_writes_them(name):
    form = form_of(name)
    assert form.calls.name == TEMPLATES[name][0]
    for calls in [[call] for call in CALLS] + [CALLS] * (not form.calls.single):
        prompt, text = chats.published_reply(name, calls, reasoning_content="Let me see.")
        # Through the tokens, as a server has it: control tokens are dropped unless they are kept.
        tokenizer = chats.model(name)[1]
        stream = tokenizer.stream(special=False, keep=form.markers)
        reply = streamed(form, prompt, TOOLS, map(stream.push, tokenizer.encode(text)))
        assert (calls_of(reply), reply.content) == (calls, "")
        assert reply.reasoning == "Let me see." * ("Let me see." in text)


def test_no_template_is_taken_for_a_format_that_it_does_not_write():
    read = set()
    for path in sorted((peers.llama_cpp_source() / "models/templates").glob("*.jinja")):
        form = reply_format(template := path.read_text())
        if not form.calls or form.calls.channels:
            continue
        try:
            turns = chats.QUESTION, *chats.calling(OSLO)
            text = chats.prompt(QWEN, *turns, tools=None, template=template).text
        except QdiffError:  # It renders only with tools.
            text = chats.prompt(QWEN, *turns, template=template).text
        text = text[text.rindex(form.calls.opens or '{"name"', 0, text.index("Oslo")) :]
        assert calls_of(parse_reply(form, "", TOOLS, text)) == OSLO, path.name
        read.add(form.calls.name)
    assert {form.name for form in CALL_FORMATS} - read == {"harmony", "phi4"}


@pytest.mark.parametrize(
    ("name", "family"), [(QWEN, "qwen3"), (CODER, "qwen3_5"), (GEMMA, "gemma4")]
)
def test_replies_are_split_as_transformers_splits_them(name, family):
    known = peers.package("transformers.cli.serving.utils")._RESPONSE_TEMPLATE_FALLBACKS
    rules = next(rules for families, rules in known.items() if family in families)
    parse = peers.package("transformers.utils.chat_parsing").parse_response
    # Its rule for Gemma takes no hyphen in a name.
    calls = [call for call in CALLS if name != GEMMA or "-" not in call[0]]
    words = {"reasoning_content": "One.\n\nTwo <b>.", "content": "Let me look:\n1 < 2"}
    prompt, text = chats.published_reply(name, calls, **words)
    theirs = parse(text, rules, prefix=prompt, tools=TOOLS)
    ours = parse_reply(form_of(name), prompt, TOOLS, text)
    assert ours.reasoning == theirs["reasoning_content"] == words["reasoning_content"]
    assert ours.content == theirs.get("content", "")
    functions = [call["function"] for call in theirs["tool_calls"]]
    assert calls_of(ours) == [(one["name"], one["arguments"]) for one in functions] == calls


def test_the_replies_in_llama_cpps_own_tests_are_split_as_it_expects():
    cases = [case for case in llama_cpp_replies.cases() if case.template in TEMPLATES]
    assert len(cases) > 80
    for case in cases:
        # It leaves Ministral's reasoning in one answer, and drops calls of gpt-oss's own tools.
        if "[THINK]" in case.content or re.search("to=(python|container)", case.text):
            continue
        tools = TOOLS * ("tool_use" in case.template)
        prompt = chats.prompt(case.template, chats.QUESTION, tools=tools, thinking=case.thinking)
        reply = streamed(form_of(case.template), prompt.text, case.tools, case.text)
        assert (reply.reasoning, reply.content.strip(), calls_of(reply)) == (
            case.reasoning.strip(),
            case.content.strip(),
            [(name, json.loads(arguments)) for name, arguments in case.calls],
        )


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_stream_cut_anywhere_gives_what_the_whole_does(name):
    form, choose = form_of(name), random.Random(name)
    prompt, text = chats.published_reply(name, CALLS[:2], reasoning_content="Hm.")
    parts = re.findall(r"(?s)<[^<>]*>|\[[A-Z_/]+\]|\w+|.", text)
    spare = [*parts, *form.markers, " ", "\n", "\\", '"', "<", "{", "["]
    found = set()
    for trial in range(60):
        damaged = parts[: choose.choice([None, choose.randrange(len(parts))])]
        for _ in range(trial % 4):
            at = choose.randrange(len(damaged) + 1)
            damaged[at : at + choose.randrange(2)] = choose.choices(spare, k=choose.randrange(3))
        whole, tools = "".join(damaged), TOOLS * (trial % 5 > 0)
        expected = parse_reply(form, prompt, tools, whole)
        cuts = sorted(choose.choices(range(len(whole) + 1), k=6))
        for pieces in whole, [whole[a:b] for a, b in itertools.pairwise([0, *cuts, None])]:
            assert streamed(form, prompt, tools, pieces) == expected, whole
        found.add(bool(expected.tool_calls))
    assert found == {False, True}


def xml(value, key="city", name="get_weather"):
    call = f"<function={name}>\n<parameter={key}>\n{value}\n</parameter>\n</function>"
    return f"</think><tool_call>\n{call}\n</tool_call>"


UNCLOSED = xml("Oslo").removeprefix("</think>")
TAGS = "</parameter></function></tool_call>"


@pytest.mark.parametrize(
    ("name", "text", "reasoning", "content", "calls"),
    [
        (QWEN, " Plain <b>text</b>.\n", "", " Plain <b>text</b>.\n", []),
        (QWEN, "<think>\nCut off", "Cut off", "", []),
        (QWEN, "A tag <think> later", "", "A tag <think> later", []),
        (QWEN, f"<tool_call>\n{TIME}", "", "", [("get_time", {})]),
        (QWEN, '<tool_call>\n{"name": "get', "", '<tool_call>\n{"name": "get', []),
        (QWEN, "<tool_call>no</tool_call>", "", "<tool_call>no</tool_call>", []),
        (
            QWEN, '<tool_call>{"name": "get_weather", "arguments": {"city": "</tool_call>"}}'
            "</tool_call>", "", "", [("get_weather", {"city": "</tool_call>"})],
        ),
        (CODER, "Hm.\n</think>\n\nYes.", "Hm.", "Yes.", []),
        (CODER, xml(" </parameter>a\n"), "", "", [("get_weather", {"city": " </parameter>a\n"})]),
        (CODER, f"Hm.{UNCLOSED}", "Hm.", "", OSLO),
        (CODER, f"{UNCLOSED} No.</think>Yes.", f"{UNCLOSED} No.", "Yes.", []),
        (CODER, f"{UNCLOSED} Or cut o", f"{UNCLOSED} Or cut o", "", []),
        (CODER, f"Use <tool_call>:{UNCLOSED}", "Use <tool_call>:", "", OSLO),
        (
            CODER, xml(json.dumps([TAGS]), "stops", "plan-trip"),
            "", "", [("plan-trip", {"stops": [TAGS]})],
        ),
        (GEMMA, "Yes.<|channel>thought\nHm.<channel|><channel|>", "Hm.", "Yes.", []),
        (CODER, xml("true"), "", "", [("get_weather", {"city": "true"})]),
        (CODER, xml("True", "hourly"), "", "", [("get_weather", {"hourly": True})]),
        (CODER, xml("two", "days"), "", "", [("get_weather", {"days": "two"})]),
        (LLAMA, '{"name": "Ann", "age": 3}', "", '{"name": "Ann", "age": 3}', []),
        (LLAMA, f"<|python_tag|>{TIME}; {TIME}", "", "", [("get_time", {})] * 2),
        (GRANITE, f"<tool_call>[{TIME}]", "", "", [("get_time", {})]),
        (GRANITE, "[1, 2]", "", "[1, 2]", []),
        (
            LFM, "<|tool_call_start|>[get_weather(city='L'Aquila\\n')]<|tool_call_end|>Wait.",
            "", "Wait.", [("get_weather", {"city": "L'Aquila\n"})],
        ),
        (
            GPT_OSS, "<|channel|>analysis<|message|>Hm.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>Yes.", "Hm.", "Yes.", [],
        ),
        (
            GPT_OSS, "<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>"
            '{"city":"Oslo"}', "", "", OSLO,
        ),
    ],
)  # fmt: skip
def test_replies_as_models_really_write_them(name, text, reasoning, content, calls):
    reply = streamed(form_of(name), chats.prompt(name, chats.QUESTION).text, TOOLS, text)
    assert (reply.reasoning, reply.content, calls_of(reply)) == (reasoning, content, calls)


def test_without_tools_a_call_is_content():
    text = f"<tool_call>\n{TIME}\n</tool_call>"
    assert parse_reply(form_of(QWEN), "", None, text) == Reply("", text, ())


def test_only_what_may_start_a_marker_is_held_back():
    parser = ReplyParser(form_of(QWEN), "", TOOLS)
    assert parser.push("If a <tool") == [Content("If a")]
    assert parser.push("box") == [Content(" <toolbox")]
