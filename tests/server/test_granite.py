"""A published model calls a tool of its own accord, and answers from the result."""

import json

import pytest
from support import peers
from support.server.serving import serving

import qdiff

QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
NAMED = {"name": "get_weather", "description": "The weather in a city"}
RESULT, LENGTH = '{"celsius": 17}', 32


@pytest.fixture(scope="module")
def url():
    path = peers.PEERS / "granite-Q8_0.gguf"
    with serving(
        qdiff.load(path if path.exists() else peers.missing("Granite"), threads=1)
    ) as server:
        yield server.url


def test_openai(url):
    tools = [{"type": "function", "function": NAMED | {"parameters": SCHEMA}}]
    fields = {"model": "any", "tools": tools, "max_tokens": LENGTH}
    with peers.package("openai").OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        said = client.chat.completions.create(messages=[QUESTION], **fields).choices[0].message
        (call,) = said.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == (
            "get_weather",
            {"city": "Paris"},
        )
        turns = [QUESTION, said, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
        chunks = client.chat.completions.create(messages=turns, stream=True, **fields)
        assert "17" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def test_anthropic(url):
    fields = {"model": "any", "tools": [NAMED | {"input_schema": SCHEMA}], "max_tokens": LENGTH}
    with peers.package("anthropic").Anthropic(base_url=url, api_key="none") as client:
        with client.messages.stream(messages=[QUESTION], **fields) as stream:
            (call,) = stream.get_final_message().content
        assert (call.name, call.input) == ("get_weather", {"city": "Paris"})
        result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
        turns = [
            QUESTION,
            {"role": "assistant", "content": [call]},
            QUESTION | {"content": [result]},
        ]
        assert "17" in client.messages.create(messages=turns, **fields).content[0].text


def test_langchain_through_the_responses_api(url):
    settings = {"base_url": f"{url}/v1", "api_key": "none", "max_tokens": LENGTH}
    llm = peers.package("langchain_openai").ChatOpenAI(
        model="any", use_responses_api=True, **settings
    )
    llm = llm.bind_tools([NAMED | {"parameters": SCHEMA}])
    (call,) = (said := llm.invoke([QUESTION])).tool_calls
    assert (call["name"], call["args"]) == ("get_weather", {"city": "Paris"})
    turns = [QUESTION, said, {"role": "tool", "tool_call_id": call["id"], "content": RESULT}]
    assert "17" in "".join(chunk.text for chunk in llm.stream(turns))
