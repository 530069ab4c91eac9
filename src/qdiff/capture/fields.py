"""How each kind of server spells the fields of a request."""

import json
from collections.abc import Sequence

from qdiff.errors import QdiffError
from qdiff.runs.replies import Json
from qdiff.text.chat import Message
from qdiff.text.messages import checked_messages

STANDARD = ("temperature", "presence_penalty", "frequency_penalty")
# Whatever the server was started with applies to each field that a request leaves out.
SAMPLERS_OFF: dict[str, Json] = {
    "llama-server": {
        "mirostat": 0,
        "dynatemp_range": 0,
        "xtc_probability": 0,
        "typical_p": 1,
        "adaptive_target": -1,
        "logit_bias": [],
        "ignore_eos": False,
        "grammar": "",
    },
}
PENALTIES_OFF: dict[str, Json] = {
    "llama-server": {"repeat_penalty": 1, "dry_multiplier": 0},
    "Ollama": {"repeat_penalty": 1},
}
# As LM Studio, vLLM and mistral.rs call them.
OTHERS_PENALTIES_OFF = {"repeat_penalty": 1, "repetition_penalty": 1, "dry_multiplier": 0}


def greedy_fields(kind: str, keep_penalties: bool) -> Json:
    fields = {"temperature": 0, **SAMPLERS_OFF.get(kind, {})}
    if not keep_penalties:
        fields |= {"presence_penalty": 0, "frequency_penalty": 0}
        fields |= PENALTIES_OFF.get(kind, OTHERS_PENALTIES_OFF)
    return fields


def chat_fields(
    kind: str, messages: Sequence[Message], tools: Sequence[Json], variables: Json
) -> Json:
    fields: Json = {"messages": checked_messages(messages)}
    if tools:
        fields["tools"] = list(tools)
    if kind != "Ollama":
        fields["messages"] = list(map(_with_arguments_as_text, fields["messages"]))
        return fields | ({"chat_template_kwargs": variables} if variables else {})
    for name, value in variables.items():
        if name not in ("enable_thinking", "reasoning_effort"):
            raise QdiffError(f"Ollama cannot pass {name} to a template. Leave it out.")
        fields["think"] = value
    return fields


def _with_arguments_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [
        call
        | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return {**message, "tool_calls": calls}
