"""The real clients of OpenAI, Anthropic and LangChain, streamed and not."""

import json

import numpy as np
import pytest
from support import peers
from support.server.loads import SCHEMA

USER = [{"role": "user", "content": "Hello"}]
FUNCTION = {"name": "rate", "description": "Rates a topic", "parameters": SCHEMA}
ARGUMENTS = {"topic": "é→", "score": 2}
CALL = f"<tool_call>{json.dumps({'name': 'rate', 'arguments': ARGUMENTS})}</tool_call>"
SCRIPT = f"<think>Let me see.</think>So: 雪.{CALL}{CALL}"

both_ways = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
STRICT = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}


@pytest.fixture(scope="module")
def openai(server):
    with peers.package("openai").OpenAI(base_url=f"{server.url}/v1", **STRICT) as client:
        yield client


@pytest.fixture(scope="module")
def anthropic(server):
    with peers.package("anthropic").Anthropic(base_url=server.url, **STRICT) as client:
        yield client


def chat(openai, streams, **fields):
    if not streams:
        return openai.chat.completions.create(model="any", **fields)
    state = peers.package("openai.lib.streaming.chat").ChatCompletionStreamState()
    options = {"stream": True, "stream_options": {"include_usage": True}}
    for chunk in openai.chat.completions.create(model="any", **options, **fields):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def respond(openai, streams, **fields):
    if not streams:
        return openai.responses.create(model="any", **fields)
    with openai.responses.stream(model="any", **fields) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == events[-1].response.output_text
    return events[-1].response


def message(anthropic, streams, **fields):
    if not streams:
        return anthropic.messages.create(model="any", **fields)
    with anthropic.messages.stream(model="any", **fields) as stream:
        return stream.get_final_message()


@both_ways
def test_the_three_apis_give_one_answer(openai, anthropic, server, streams):
    fields = {"extra_body": {"temperature": 0.9, "seed": 7}}
    expected = server.chat(temperature=0.9, seed=7)
    text, prompt = expected["choices"][0]["message"]["content"], expected["usage"]["prompt_tokens"]

    first = chat(openai, streams, messages=USER, max_completion_tokens=12, **fields)
    assert (first.choices[0].message.content, first.choices[0].finish_reason) == (text, "length")
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (prompt, 12)
    second = respond(openai, streams, input="Hello", max_output_tokens=12, **fields)
    assert (second.output_text, second.status) == (text, "incomplete")
    assert (second.qdiff, second.usage.total_tokens) == (expected["qdiff"], prompt + 12)
    third = message(anthropic, streams, messages=USER, max_tokens=12, **fields)
    assert (third.content[0].text, third.stop_reason) == (text, "max_tokens")
    assert (third.usage.input_tokens, third.usage.output_tokens) == (prompt, 12)
    assert anthropic.messages.count_tokens(model="any", messages=USER).input_tokens == prompt


@both_ways
def test_reasoning_and_calls_are_set_apart_and_can_be_sent_back(
    openai, anthropic, server, saying, streams
):
    script, tool = {"extra_body": saying(SCRIPT)}, {"type": "function", "function": FUNCTION}
    (choice,) = chat(openai, streams, messages=USER, tools=[tool], **script).choices
    said, calls = choice.message, choice.message.tool_calls
    assert (said.reasoning_content, said.content) == ("Let me see.", "So: 雪.")
    assert [json.loads(call.function.arguments) for call in calls] == [ARGUMENTS] * 2
    assert (choice.finish_reason, len({call.id for call in calls})) == ("tool_calls", 2)
    results = [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in calls]
    turns = [*USER, said.model_dump(), *results]
    digests = server.chat(messages=turns, tools=[tool], max_tokens=2)["qdiff"]["digests"]
    prompt = server.post("/apply-template", messages=turns, tools=[tool])["prompt"]
    assert prompt.count("é→") == prompt.count("tool\nok") == 2 == prompt.count("Let me see") + 1

    tools = [{"type": "function", **FUNCTION}, {"type": "web_search"}]
    output = respond(openai, streams, input=USER, tools=tools, **script).output
    assert [item.type for item in output] == ["reasoning", "message", *["function_call"] * 2]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "ok"}
        for call in output[2:]
    ]
    items = [*USER, *(item.model_dump() for item in output), *results]
    stamp = openai.responses.create(input=items, tools=tools, max_output_tokens=2).qdiff
    assert (stamp["digests"], stamp["ignored"]) == (digests, ["tools[1]"])

    fields = {"tools": [{"name": "rate", "description": "Rates a topic", "input_schema": SCHEMA}]}
    answer = message(anthropic, streams, messages=USER, max_tokens=400, **fields, **script)
    blocks = answer.content
    assert [block.type for block in blocks] == ["thinking", "text", "tool_use", "tool_use"]
    assert (answer.stop_reason, blocks[3].input) == ("tool_use", ARGUMENTS)
    results = [{"type": "tool_result", "tool_use_id": b.id, "content": "ok"} for b in blocks[2:]]
    turns = [*USER, {"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
    assert (
        message(anthropic, False, messages=turns, max_tokens=2, **fields).qdiff["digests"]
        == digests
    )


@both_ways
def test_langchain_gets_text_structures_and_calls(server, streams):
    chat_openai = peers.package("langchain_openai").ChatOpenAI
    settings = {"base_url": f"{server.url}/v1", "api_key": "none", "max_retries": 0}
    llm = chat_openai(model="any", streaming=streams, max_completion_tokens=200, **settings)
    expected = server.chat(max_tokens=200)["choices"][0]["message"]["content"]
    assert llm.invoke("Hello").content == expected
    llm = llm.model_copy(
        update={"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
    )
    rating = llm.with_structured_output({"title": "rating", **SCHEMA}).invoke("Hello")
    (call,) = llm.bind_tools([FUNCTION], tool_choice="rate").invoke("Hello").tool_calls
    for value in rating, call["args"]:
        assert (list(value), value["score"] in (1, 2, 3)) == (["topic", "score"], True)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_models_completions_and_embeddings(openai, anthropic, server):
    assert [one.id for one in openai.models.list()] == [one.id for one in anthropic.models.list()]
    assert openai.models.retrieve("org/any").id == "tiny"
    fields = {"model": "any", "prompt": ["one", "two"], "n": 2, "temperature": 1}
    choices = openai.completions.create(**fields).choices
    assert [choice.index for choice in choices] == [0, 1, 2, 3]
    assert len({choice.text for choice in choices}) == 4
    # The client asks for base64, which its own strict validation does not allow.
    with peers.package("openai").OpenAI(base_url=openai.base_url, api_key="none") as usual:
        packed = usual.embeddings.create(model="any", input=["one", "two"]).data
    plain = server.post("/v1/embeddings", input="two")["data"][0]["embedding"]
    assert np.array_equal(packed[1].embedding, plain)


def test_errors_reach_each_client_in_its_own_form(openai, anthropic):
    long = [{"role": "user", "content": "\1" * 2000}]
    with pytest.raises(peers.package("openai").BadRequestError) as caught:
        chat(openai, True, messages=long)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")
    with pytest.raises(peers.package("anthropic").BadRequestError, match="too long") as caught:
        message(anthropic, True, messages=long, max_tokens=1)
    assert caught.value.body["error"]["type"] == "invalid_request_error"
