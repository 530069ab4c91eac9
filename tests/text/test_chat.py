import datetime
import json
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jinja2
import pytest
from support import peers
from support.skips import limits_memory

from qdiff.errors import QdiffError
from qdiff.text import chat

HELLO = [{"role": "user", "content": "Hello"}]
TURNS = [
    {"role": "user", "content": ' Größe <b> & "{{ 1 }}" 🦙\n'},
    {"role": "assistant", "content": "<think>\nhm\n</think>\n\n是的", "tool_calls": None},
    {"role": "user", "content": "And?"},
]
SYSTEM = {"role": "system", "content": "Be brief."}
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
TEMPLATES = [
    "meta-llama-Llama-3.1-8B-Instruct",
    "meta-llama-Llama-3.2-3B-Instruct",
    "meta-llama-Llama-3.3-70B-Instruct",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "HuggingFaceTB-SmolLM3-3B",
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-QwQ-32B",
    "Qwen-Qwen3-0.6B",
    "google-gemma-2-2b-it",
    "google-gemma-4-31B-it",
]


def by_transformers(template, messages, **variables):
    """Its text, or the error that it raises."""
    utilities = peers.package("transformers.utils.chat_template_utils")
    variables |= {"add_generation_prompt": True}
    messages = [{k: v for k, v in message.items() if v is not None} for message in messages]
    try:
        with mock.patch.object(utilities, "datetime", **{"now.return_value": chat.DATE}):
            texts = utilities.render_jinja_template([messages], chat_template=template, **variables)
        return texts[0][0]
    except jinja2.TemplateError as error:
        return error


@pytest.mark.parametrize("name", TEMPLATES)
def test_real_templates_render_as_in_transformers(name):
    template = (peers.llama_cpp_source() / "models/templates" / f"{name}.jinja").read_text()
    variables = TOKENS | (
        {
            "tools": [
                {"function": {"name": "é<", "description": "d", "parameters": {"properties": {}}}}
            ]
        }
        if "tool_use" in name
        else {}
    )
    assert chat.render(template, TURNS, variables) == by_transformers(template, TURNS, **variables)

    variables |= {"enable_thinking": False}
    expected = by_transformers(template, [SYSTEM, *TURNS], **variables)
    if isinstance(expected, str):
        assert chat.render(template, [SYSTEM, *TURNS], variables) == expected
    else:  # Gemma 2 refuses a system prompt.
        with pytest.raises(QdiffError, match=re.escape(str(expected))):
            chat.render(template, [SYSTEM, *TURNS], variables)


@pytest.mark.parametrize(
    "name", ["Mistral-7B-Instruct-v0.2", "FusionNet_34Bx2", "vigogne-2-70b-chat", "Llama-3"]
)
def test_templates_of_llama_2_and_its_time_render_as_in_transformers(name):
    source = (peers.llama_cpp_source() / "tests" / "test-chat-template.cpp").read_text()
    literal = re.search(rf'\.name= .*{name}.*\n.*\.template_str= \*/ (".*"),', source)[1]
    template = json.loads(literal)
    assert chat.render(template, TURNS, TOKENS) == by_transformers(template, TURNS, **TOKENS)


def test_the_additions_to_jinja_match_those_of_transformers():
    template = (
        "{% for message in messages %}\n  {% generation %}\n{{ message | tojson(indent=1) }}\n"
        "  {% endgeneration %}\n{% if loop.index == 2 %}{% break %}{% endif %}\n{% endfor %}\n"
        "{{ tools }} {{ documents }} {{ nothing }} {{ messages[0] | tojson(sort_keys=true) }}\n"
    )
    assert chat.render(template, TURNS) == by_transformers(template, TURNS)


def test_the_date_is_fixed_unless_given():
    template = "{{ strftime_now('%d %b %Y %H:%M') }}"
    assert chat.render(template, HELLO) == "26 Jul 2024 00:00"
    assert chat.render(template, HELLO, date=datetime.date(2031, 2, 3)) == "03 Feb 2031 00:00"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% include 'SECRET' %}", "no loader"),
        ("{{ cycler.__init__.__globals__.os.popen('cat SECRET').read() }}", "unsafe"),
        ("{{ raise_exception.__globals__['__builtins__'].open('SECRET').read() }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
    ],
)
def test_a_template_cannot_reach_files_or_python(template, cause, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("secret")
    with pytest.raises(QdiffError, match=cause):
        chat.render(template.replace("SECRET", secret.as_posix()), HELLO)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "second",
        ),
        ("{{ 9 ** (9 ** 9) }}", "second"),
        pytest.param(
            "{{ ('a' * 1000000000) | length }}{{ messages[0].role * 1000000000 }}",
            "memory",
            marks=limits_memory,
        ),
        pytest.param("{{ messages[0].role.ljust(1000000000) }}", "memory", marks=limits_memory),
        ("{{ messages[0].role * 1000000 }}", "characters"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% if %}", "Expected an expression"),
        ("{{ raise_exception('two\nlines \x1b[31m') }}", r"two\\nlines \\x1b"),
    ],
)
def test_a_template_that_runs_away_or_fails_gives_one_line(template, cause, monkeypatch):
    monkeypatch.setattr(chat, "MAX_SECONDS", 1)
    with pytest.raises(QdiffError, match=cause) as caught:
        chat.render(template, HELLO)
    assert str(caught.value).isprintable()


def test_a_long_message_is_within_the_limits():
    text = "long é " * 1_000_000
    assert chat.render("{{ messages[0].content }}", [{"role": "user", "content": text}]) == text


@limits_memory
def test_threads_get_their_own_texts_while_others_break_the_limits():
    template = "{{ messages[0].content * times }}"

    def render(number):
        times = 1 << 30 if number % 40 == 0 else 2
        try:
            return chat.render(template, [{"content": f"{number} "}], {"times": times})
        except QdiffError as error:
            return "memory" in str(error)

    with ThreadPoolExecutor(8) as threads:
        texts = list(threads.map(render, range(120)))
    assert texts == [number % 40 == 0 or f"{number} " * 2 for number in range(120)]


def test_a_render_leaves_nothing_for_the_next():
    chat.render("{% set secret = messages[0].content %}{% set ns = namespace(a=secret) %}", HELLO)
    with pytest.raises(QdiffError, match="namespace"):
        chat.render("{% set range.kept = messages[0].content %}", HELLO)
    assert chat.render("{{ secret }}{{ ns }}{{ range.kept }}", HELLO) == ""
