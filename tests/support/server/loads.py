"""Requests for every route of the server, made from a seed: sound ones, and spoilt ones."""

import copy
import json
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from http.client import IncompleteRead

from support.texts import prose

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
GENERATING = (CHAT, COMPLETIONS, "/v1/responses", "/v1/messages")
OTHERS = ("/v1/embeddings", "/v1/messages/count_tokens", "/tokenize", "/detokenize")
NATIVE, COUNTING = (
    "/completion",
    ("/v1/chat/completions/input_tokens", "/v1/responses/input_tokens"),
)
ROUTES = (*GENERATING, *OTHERS, "/apply-template", NATIVE, *COUNTING)
SCHEMA = {
    "type": "object",
    "properties": {"topic": {"type": "string", "maxLength": 12}, "score": {"enum": [1, 2, 3]}},
    "required": ["topic", "score"],
    "additionalProperties": False,
}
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
TEXT = prose(6000).encode("ascii", "replace").decode()
ODD = [
    None,
    True,
    -1,
    0,
    0.5,
    2**64,
    10**400,
    -1e308,
    "",
    "x",
    "\ud800",
    "\0<|im_end|>",
    "9" * 5000,
]
ODD += [[], {}, [[]], [None], [{}], [1, "a"], {"type": "x"}, {"type": []}, {"$ref": "#"}, {"²": 1}]
FIELDS = [
    "messages",
    "prompt",
    "input",
    "system",
    "tools",
    "tool_choice",
    "response_format",
    "json_schema",
    "grammar",
    "stop",
    "n",
    "seed",
    "logit_bias",
    "logprobs",
    "top_logprobs",
    "echo",
    "stream",
    "stream_options",
    "receipt",
    "chat_template_kwargs",
    "text",
    "reasoning",
    "thinking",
    "include",
    "output_config",
    "continue_final_message",
    "add_generation_prompt",
    "top_p",
    "temperature",
    "top_k",
    "repeat_last_n",
    "ignore_eos",
    "metadata",
    "instructions",
    "dimensions",
    "mirostat",
    "options",
]


@dataclass(frozen=True)
class Request:
    path: str
    body: dict | bytes
    leaves_after: int | None = None  # The events of a stream that its client reads.


def sound(rng, routes=GENERATING, tokens=32, prefix=400, tools=False):
    """Greedy or sampled, after one of four shared prefixes of up to `prefix` characters."""
    start, at = rng.randrange(4), rng.randrange(len(TEXT) - 100)
    system = TEXT[start * 1000 :][: prefix * start // 3] or "Be brief."
    question, path = TEXT[at : at + rng.randint(5, 100)], rng.choice(routes)
    body = {"max_tokens": rng.randint(tokens // 4 + 1, tokens), "stream": rng.random() < 0.6}
    body |= {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "seed": rng.randrange(1000)}
    if rng.random() < 0.5:
        body |= {"temperature": 0.8, "top_p": 0.95, "top_k": rng.choice([0, 40])}
    if rng.random() < 0.2:
        body |= {"repeat_penalty": 1.2, "frequency_penalty": 0.3, "logit_bias": {"300": 2.5}}
    if rng.random() < 0.1:
        body["stop"] = [". ", "th"]
    if rng.random() < 0.2:
        body["json_schema"] = SCHEMA
    user, scores = {"role": "user", "content": question}, rng.random() < 0.4
    function = {"name": "rate", "description": "Rates a topic", "parameters": SCHEMA}
    tools = tools and rng.random() < 0.4

    if path.startswith((CHAT, "/apply-template")):
        body["messages"] = [{"role": "system", "content": system}, user]
        body |= {"logprobs": True, "top_logprobs": 3} if scores else {}
        if tools:
            call = {"id": "1", "type": "function", "function": {"name": "rate", "arguments": "{}"}}
            result = {
                "role": "tool",
                "tool_call_id": "1",
                "content": [{"type": "text", "text": "2"}],
            }
            body["messages"] += [{"role": "assistant", "tool_calls": [call]}, result]
            body |= {
                "tools": [{"type": "function", "function": function}],
                "tool_choice": "required",
            }
    elif path == COMPLETIONS:
        body |= {"prompt": system + question}
        body |= {"logprobs": 2, "echo": rng.random() < 0.3} if scores else {}
    elif path == NATIVE:
        body |= {"prompt": system + question, "n_probs": 2 * scores}
    elif path.startswith("/v1/responses"):
        parts = [{"type": "input_text", "text": question}]
        body |= {"instructions": system, "input": [{"role": "user", "content": parts}]}
        body["max_output_tokens"] = body.pop("max_tokens")
        if tools:
            call = {"type": "function_call", "call_id": "1", "name": "rate", "arguments": "{}"}
            body["input"] += [call, {"type": "function_call_output", "call_id": "1", "output": "2"}]
            body["tools"] = [{"type": "function", **function}, {"type": "web_search"}]
    elif path.startswith("/v1/messages"):
        body |= {"system": system, "messages": [user]}
        if tools:
            call = {"type": "tool_use", "id": "1", "name": "rate", "input": {}}
            result = {"type": "tool_result", "tool_use_id": "1", "content": "2"}
            body["messages"] += [
                {"role": "assistant", "content": [call]},
                user | {"content": [result]},
            ]
            body["tools"] = [{"name": "rate", "input_schema": SCHEMA}]
            body["tool_choice"] = {"type": "tool", "name": "rate"}
    else:
        body = {
            "/v1/embeddings": {"input": [question, system]},
            "/tokenize": {"content": question, "with_pieces": scores},
            "/detokenize": {"tokens": [rng.randrange(500) for _ in range(20)]},
        }[path]
    leaves = body.get("stream") and rng.random() < 0.2
    return Request(path, body, rng.randint(1, 6) if leaves else None)


def spoilt(rng, request):
    """One value of it changed, added or taken out, or its bytes damaged."""
    body, how = copy.deepcopy(request.body), rng.random()
    if how < 0.1:
        data = json.dumps(body).encode()
        at = rng.randrange(len(data))
        rest = rng.choice([b"", b"\xff", b"NaN", b"[" * 5000, b"1e999"])
        return Request(request.path, data[:at] + rest + data[at:] * bool(rest))
    holder, key = (body, rng.choice(FIELDS)) if how < 0.4 else rng.choice(list(_places(body)))
    if how > 0.9 and not _is_length(key):
        del holder[key]
    else:
        holder[key] = rng.choice(ODD[1:2] + ODD[8:] if _is_length(key) else ODD)
    return Request(request.path, body, request.leaves_after)


def _is_length(key):
    """Without a length an answer runs to the context's end, which is sound but slow."""
    return key in ("max_tokens", "max_output_tokens")


def _places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


@dataclass(frozen=True)
class Outcome:
    status: int
    chunks: list  # The one JSON value of a whole response, or a stream's events.
    is_whole: bool  # False if the client left, or the stream broke.

    def values(self, *names):
        """All that stands under these keys, at any depth, in order."""
        return [holder[key] for holder, key in _places(self.chunks) if key in names]

    @property
    def text(self):
        said = self.values("content", "text", "delta", "arguments", "partial_json")
        return "".join(piece for piece in said if isinstance(piece, str))

    @property
    def logprobs(self):
        return self.values("logprob", "token_logprobs", "top_logprobs", "embedding")

    @property
    def digests(self):
        return self.values("digests")

    @property
    def is_failure(self):
        return self.status != 200 or any(self.values("error"))


def perform(client, request, on_event=lambda event: None):
    with client.opened(request.path, request.body) as response:
        kind = response.headers["content-type"]
        if "event-stream" not in kind:
            return Outcome(response.status, [json.load(response)] if "json" in kind else [], True)
        events, rest = [], b""
        # Unlike `readline`, `read1` tells a stream that broke from one that ended.
        with suppress(ConnectionError, IncompleteRead):
            while len(events) < (request.leaves_after or math.inf):
                if not (data := response.read1()):
                    return Outcome(response.status, events, True)
                *lines, rest = (rest + data).split(b"\n")
                for line in (line for line in lines if line.startswith(b"data: {")):
                    events.append(json.loads(line[6:]))
                    on_event(events[-1])
        return Outcome(response.status, events, False)


def perform_all(client, requests, clients):
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(lambda request: perform(client, request), requests))


def differences(alone, loaded):
    """What changed in an answer. Of one that was left, only its start can be compared."""
    if not loaded.is_whole:
        return set() if alone.text.startswith(loaded.text) else {"text"}
    kinds = "status", "text", "logprobs", "digests"
    return {kind for kind in kinds if getattr(alone, kind) != getattr(loaded, kind)}
