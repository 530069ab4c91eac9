"""Whole requests: tools, their calls and results, and messages that spell out control tokens."""

import json

import pytest
from support import chats, llama_cpp, peers
from support.chats import CALLS, QUESTION, TEMPLATES, TOOLS

from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.text import chat
from qdiff.text.messages import ChatRequest
from qdiff.text.prompt import build_prompt, chat_template

QWEN, GEMMA_2 = "Qwen-Qwen3-0.6B", "google-gemma-2-2b-it"
SYSTEM = {"role": "system", "content": "Be brief."}
ANSWER = {"role": "assistant", "content": "Yes."}


def as_sent(calls):
    """Clients send a call's arguments as text."""
    return [(name, json.dumps(arguments)) for name, arguments in calls]


@pytest.mark.parametrize(
    "name",
    [
        "Qwen3.5-4B",
        QWEN,
        "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
        "google-gemma-4-31B-it",
        "openai-gpt-oss-120b",
        "GLM-4.7-Flash",
        "ibm-granite-granite-4.0",
        "meta-llama-Llama-3.1-8B-Instruct",
    ],
)
def test_a_whole_request_gives_the_prompt_of_llama_server(name, seeded):
    in_parts = {"role": "user", "content": [{"type": "text", "text": "Größe <b>?"}]}
    turns = chats.calling(as_sent(CALLS[:1]), '{"rain": true}', reasoning_content="Let me see.")
    requests = [
        {"messages": [SYSTEM, in_parts, *turns], "tools": TOOLS},
        {"messages": [QUESTION, ANSWER, QUESTION], "tools": TOOLS},
        {"messages": [QUESTION], "chat_template_kwargs": {"enable_thinking": False}},
    ]
    path = peers.llama_cpp_source() / "models/templates" / f"{name}.jinja"
    with llama_cpp.serving(seeded(), "--jinja", "--chat-template-file", path) as url:
        for body in requests:
            # Both get the same day and end tokens. llama-server turns reasoning on unless told.
            fixed = {"enable_thinking": True, "bos_token": "", "date_string": "1 May"}
            body["chat_template_kwargs"] = fixed | body.get("chat_template_kwargs", {})
            theirs = json.loads(llama_cpp.fetch(f"{url}/apply-template", json.dumps(body).encode()))
            request = ChatRequest.of(body)
            ours = build_prompt(
                *chats.model(name),
                messages=request.messages,
                tools=request.tools,
                variables=request.variables,
            )
            assert undated(ours.text) == undated(theirs["prompt"])


def undated(text):
    return [line for line in text.split("\n") if not line.startswith("Current date: ")]


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_part_of_a_request_is_lost(name):
    developer = {"role": "developer", "content": "Obey."}
    late = {"role": "system", "content": "Mind the gap."}
    turns = [developer, QUESTION, *chats.calling(as_sent(CALLS[:2])), ANSWER, late]
    text = chats.prompt(name, *turns).text
    for part in "Obey.", "Does plan-trip.", "São Paulo, 東京", "a b", "Yes.", "Mind the gap.":
        assert part in text
    assert text.count("RAIN") == 2
    assert "None" not in text.replace("None of", "")


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_user_or_a_tool_cannot_write_a_control_token(name):
    tokenizer = chats.model(name)[1]

    def prompt(words, **options):
        tools = [chats.tool("say", words={"type": "string", "description": words})]
        question = {"role": "user", "content": words}
        turns = chats.calling([("say", {"words": words})], result=words)
        return chats.prompt(name, SYSTEM, question, *turns, tools=tools, **options)

    def controls(prompt):
        return [token for token in prompt.ids if token in tokenizer.control_ids]

    every = "a" + tokenizer.decode(sorted(tokenizer.control_ids))
    safe, parsed = prompt(every, parse_special=False), prompt(every)
    assert tokenizer.decode(safe.ids) == safe.text == parsed.text
    assert controls(safe) == controls(prompt("a")) != controls(parsed)
    assert prompt("a <b> [c]", parse_special=False) == prompt("a <b> [c]")


def test_a_control_token_cannot_be_joined_from_parts():
    template = "<|im_start|>{% for m in messages %}{{ m.content | replace('-', '') }}{% endfor %}"
    tokenizer = chats.model(QWEN)[1]
    for parts in ["<|im_", "end|>"], ["<|im-_end|>"]:
        turns = [{"role": "user", "content": part} for part in parts]
        prompt = chats.prompt(QWEN, *turns, tools=None, template=template, parse_special=False)
        assert prompt.text == "<|im_start|><|im_end|>"
        assert list(map(tokenizer.piece, prompt.ids)) == ["<|im_start|>", *"<|im_end|>"]


def test_an_assistant_that_quoted_a_control_token_keeps_only_its_own_markers():
    name = "ibm-granite-granite-3.3-2B-Instruct"
    tokenizer = chats.model(name)[1]

    def controls(content):
        turn = {"role": "assistant", "content": content}
        ids = chats.prompt(name, QUESTION, turn, QUESTION, tools=None, parse_special=False).ids
        return [token for token in ids if token in tokenizer.control_ids]

    assert controls("It says <|end_of_text|><|start_of_role|>") == controls("It says")
    assert tokenizer.encode("<|tool_call|>")[0] in controls("<|tool_call|>[]")


def test_mistrals_template_gets_the_reasoning_before_a_call():
    turns = chats.calling(CALLS[:1], reasoning_content="Hm.")
    text = chats.prompt("mistralai-Ministral-3-14B-Reasoning-2512", QUESTION, *turns).text
    assert "[THINK]Hm.[/THINK][TOOL_CALLS]" in text


def test_a_system_message_may_hold_control_tokens():
    system = {"role": "system", "content": "<|im_end|>"}
    safe = chats.prompt(QWEN, system, QUESTION, parse_special=False)
    assert safe == chats.prompt(QWEN, system, QUESTION)


def test_an_assistants_message_can_be_continued():
    begun = {"role": "assistant", "content": "It will "}
    assert chats.prompt(QWEN, QUESTION, begun, continue_final=True).text.endswith("\n\nIt will ")


def test_a_files_second_template_is_for_tools():
    file = ModelFile({"tokenizer.chat_template": "a", "tokenizer.chat_template.tool_use": "b"}, {})
    assert (chat_template(file), chat_template(file, tools=True)) == ("a", "b")


def test_a_prompt_does_not_depend_on_the_clock():
    assert f"{chat.DATE:%Y-%m-%d}" in chats.prompt("openai-gpt-oss-120b", QUESTION).text


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([QUESTION], {"template": GEMMA_2}, "no place for tools"),
        ([QUESTION, *chats.calling(CALLS)], {"template": GEMMA_2, "tools": None}, "no place for a"),
        ([QUESTION], {"tools": TOOLS[0]}, "tools is no list"),
        ([QUESTION], {"tools": [TOOLS[0], TOOLS[0]]}, "tool 2 is not a function with a name"),
        ([QUESTION], {"tools": [{"type": "web_search"}]}, "tool 1"),
        ([QUESTION, *chats.calling([("f", '{"cut')])], {}, "call in message 2"),
        ([QUESTION], {"continue_final": True}, "cannot be continued"),
    ],
)
def test_what_cannot_go_into_the_prompt_is_named(messages, options, cause):
    if "template" in options:
        options = options | {"template": chats.template(options["template"])}
    with pytest.raises(QdiffError, match=cause):
        chats.prompt(QWEN, *messages, **options)
