"""Published chat templates, a vocabulary for each, and a conversation with tools."""

import functools
import re

from support import peers

from qdiff.files.model_file import ModelFile
from qdiff.text.encoders import spelled_bytes
from qdiff.text.prompt import build_prompt
from qdiff.text.tokenizer import Tokenizer

# For each template: its format of calls, and the token with which its model stops after a call.
TEMPLATES = {
    "Qwen3.5-4B": ("qwen3-coder", "<|im_end|>"),
    "Qwen3-Coder": ("qwen3-coder", "<|im_end|>"),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ("qwen3-coder", "<|im_end|>"),
    "NVIDIA-Nemotron-Nano-v2": ("nemotron2", "<SPECIAL_12>"),
    "Qwen-Qwen3-0.6B": ("hermes", "<|im_end|>"),
    "Qwen-Qwen2.5-7B-Instruct": ("hermes", "<|im_end|>"),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ("hermes", "<|im_end|>"),
    "ibm-granite-granite-4.0": ("hermes", "<|end_of_text|>"),
    "ibm-granite-granite-3.3-2B-Instruct": ("granite3", "<|end_of_text|>"),
    "google-gemma-4-31B-it": ("gemma4", "<|tool_response>"),
    "openai-gpt-oss-120b": ("harmony", "<|call|>"),
    "LFM2-8B-A1B": ("lfm2", "<|im_end|>"),
    "LFM2.5-8B-A1B": ("lfm2", "<|im_end|>"),
    "GLM-4.6": ("glm4.5", "<|observation|>"),
    "GLM-4.7-Flash": ("glm4.7", "<|observation|>"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral", "</s>"),
    "Mistral-Small-3.2-24B-Instruct-2506": ("mistral", "</s>"),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral-nemo", "</s>"),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama3", "<|eot_id|>"),
    "ByteDance-Seed-OSS": ("seed", "<seed:eos>"),
    "llama-cpp-deepseek-r1": ("deepseek-r1", "<｜end▁of▁sentence｜>"),
    "like-phi-4": ("phi4", "<|end|>"),
}
# llama.cpp has no copy of Phi-4-mini's. Like this one, it takes the tools from the system message.
LIKE_PHI_4 = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}{# <|tool_call|> <|/tool_call|> #}"
)


def tool(name, required=(), **properties):
    described = {key: {"description": key, **schema} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(required)}
    function = {"name": name, "description": f"Does {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    tool(
        "get_weather",
        ["city"],
        city={"type": "string"},
        days={"type": "integer"},
        hourly={"type": "boolean"},
        unit={"type": "string", "enum": ["C", "F"]},
    ),
    tool(
        "plan-trip",
        ["stops"],
        budget={"type": "number", "minimum": 0, "maximum": 99},
        rooms={"type": "object", "properties": {"beds": {"type": "integer"}}},
        stops={"type": "array", "items": {"type": "string"}},
    ),
    tool("get_time"),
]
CALLS = [
    ("get_weather", {"city": "São Paulo, 東京", "days": 2, "hourly": True, "unit": "C"}),
    ("plan-trip", {"budget": 1.5, "rooms": {"beds": 3}, "stops": ["a b", "12"]}),
    ("get_weather", {"city": "12"}),
    ("get_time", {}),
]
QUESTION = {"role": "user", "content": "Will it rain?"}


def calling(calls, result="RAIN", **more):
    """The assistant's turn with these calls, and then their results."""
    listed = [
        {"id": f"call_{n}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": result} for call in listed]
    return [{"role": "assistant", "content": None, "tool_calls": listed, **more}, *results]


def template(name):
    if name == "like-phi-4":
        return LIKE_PHI_4
    return (peers.llama_cpp_source() / "models/templates" / f"{name}.jinja").read_text()


@functools.cache
def model(name):
    """A file with the template, and its tokenizer: bytes, a few words, and control tokens."""
    text, end = template(name), TEMPLATES[name][1]
    markup = r"<[|｜][^<>\s'+{]*>|<\w+\|>|\[/?[A-Z_]{4,}\]|<SPECIAL_\d+>|</?seed:\w+>"
    controls = sorted({"<s>", "</s>", end, *re.findall(markup, text)})
    letters = [chr(code) for code in range(33, 324) if code > 255 or chr(code).isprintable()]
    letters.sort(key=spelled_bytes)
    pairs = ['" }', "> Ċ", "< /", '{ "', "Ċ Ċ", '" :', "Ġ {", "} }", ") ]"]
    tokens = [*letters, *(pair.replace(" ", "") for pair in pairs), *controls]
    keys = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": tokens,
        "merges": pairs,
        "token_type": [3 if token in controls else 1 for token in tokens],
        "bos_token_id": tokens.index("<s>"),
        "eos_token_id": tokens.index(end),
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    file = ModelFile(metadata | {"tokenizer.chat_template": text}, {})
    return file, Tokenizer(file)


def prompt(name, *messages, tools=TOOLS, thinking=True, **options):
    variables = {"enable_thinking": thinking}
    return build_prompt(
        *model(name), messages=messages, tools=tools, variables=variables, **options
    )


def published_reply(name, calls, **more):
    """A prompt, and the reply with these calls that the template teaches its model to write."""
    before, after = (
        prompt(name, QUESTION).text,
        prompt(name, QUESTION, *calling(calls, **more)).text,
    )
    # In an earlier turn, some templates leave out the reasoning that they open in the last.
    opened = re.search(r"(<think>\s*)?\Z", before)[0]
    start = before.removesuffix(opened)
    start = start[start.rindex(QUESTION["content"]) :]
    reply = after[after.index(start) + len(start) :].partition(TEMPLATES[name][1])[0]
    if opened:
        closed = "</think>" in reply
        reply = reply.removeprefix("<think>").removeprefix("\n") if closed else "</think>" + reply
    return before, reply
