import json

import pytest
from support.serving import serving

import qdiff

# Tools and reasoning, marked as Qwen's models mark them.
TEMPLATE = """
{%- if tools %}<|im_start|>tools: {{ tools | tojson }}<|im_end|>{% endif %}
{%- for turn in messages %}<|im_start|>{{ turn.role + '\\n' }}
{%- if turn.reasoning_content %}<think>{{ turn.reasoning_content }}</think>{% endif %}
{{- turn.content }}
{%- for call in turn.tool_calls or [] -%}
<tool_call>{"name": "{{ call.function.name }}", "arguments": {{
call.function.arguments | tojson }}}</tool_call>{% endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}
{%- if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""


@pytest.fixture(scope="session")
def template():
    return TEMPLATE


@pytest.fixture(scope="session")
def path(seeded):
    return seeded("llama", "Q8_0")


@pytest.fixture(scope="module")
def model(path):
    """Not the one that is served."""
    return qdiff.load(path, threads=1)


@pytest.fixture(scope="module")
def server(path, template):
    served = qdiff.load(path, threads=1, context=1024)
    with serving(served, template=template, pooling="mean", alias="tiny") as client:
        yield client


@pytest.fixture(scope="session")
def saying():
    """The fields that make a model of random weights say just this."""
    return lambda text: {"grammar": f"root ::= {json.dumps(text, ensure_ascii=False)}"}
