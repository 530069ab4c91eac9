"""What a server's response says, whichever API it came through."""

import datetime
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from qdiff.errors import QdiffError

Json = dict[str, Any]

# What lies between the values of a stream: the framing of server-sent events.
_FRAMING = re.compile(r"(?:\s+|data:|\[DONE\]|(?:event|id|retry|):[^\n]*)*+")
_HEADERS = re.compile(r"(?:HTTP/[^\n]*\n(?:[^\n]+\n)*+\n)*+")  # From `curl -i`.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
CUT_OFF = ("length", "limit", "max_tokens")


class NotAResponse(QdiffError):
    pass


@dataclass(frozen=True)
class TokenLogprob:
    id: int | None
    piece: bytes
    logprob: float | None


@dataclass
class Reply:
    """A response, or the chunks of a streamed one, joined."""

    text: str = ""
    reasoning: str = ""
    calls: list[Json] = field(default_factory=list)  # Each has a name, and arguments as JSON text.
    # For each token: the one that was chosen, then the best few.
    steps: list[list[TokenLogprob]] = field(default_factory=list)
    generated: list[int] = field(default_factory=list)
    output_count: int | None = None
    cut_off: bool = False  # It ended at its limit of tokens, and not with an end token.
    context_full: bool = False
    choices: int = 1
    prompt_text: str | None = None
    prompt_ids: list[int] | None = None
    prompt_count: int | None = None
    context: list[int] | None = None  # Ollama's ids for the prompt and the text together.
    created: datetime.datetime | None = None
    server: str | None = None  # Where its spelling shows which it was.


def unfenced(text: str) -> str:
    """Without the fence of Markdown that it has if it was copied from a report."""
    return found[1] if (found := re.fullmatch(r"\s*```\w*\n(.*)```\s*", text, re.S)) else text


def parse_chunks(text: str) -> list[Any]:
    """One JSON value, or a stream of them: in a list, end to end, or as server-sent events."""
    chunks, decoder, at = list[Any](), json.JSONDecoder(), _end(_HEADERS, text, 0)
    while (at := _end(_FRAMING, text, at)) < len(text):
        value, at = decoder.raw_decode(text, at)
        chunks += value if isinstance(value, list) else [value]
    return chunks


def _end(pattern: re.Pattern[str], text: str, start: int) -> int:
    return found.end() if (found := pattern.match(text, start)) else start


def error_message(chunk: Any) -> str | None:
    match chunk:
        case {"error": {"message": str(message)} | str(message)}:
            return message
        case {"object": "error", "message": str(message)} | {"detail": str(message)}:
            return message
    return None


def read_reply(chunks: Sequence[Any]) -> Reply:
    reply = Reply()
    try:
        for chunk in chunks:
            if message := error_message(chunk):
                raise QdiffError(f"the response is an error: {message:.200}. Ask the server again.")
            if "messages" in chunk:
                raise QdiffError("this is the request. Give it with --messages, and its response.")
            _add(reply, chunk)
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError, OSError):
        raise NotAResponse(
            "the response is not in the form of llama-server, Ollama or the OpenAI API. "
            "Save it as the server sent it."
        ) from None
    return reply


def _add(reply: Reply, chunk: Json) -> None:
    match chunk:
        case {"type": "response.completed" | "response.incomplete", "response": whole}:
            _add(reply, whole)
        case {"type": "chat.end", "result": whole} | {"type": "message_start", "message": whole}:
            _add(reply, whole)
        case {"output": [*items]} | {"type": "message", "content": [*items]}:
            _add_items(reply, items)
        case {"type": "content_block_start", "content_block": item}:
            _add_items(reply, [item])
        case {"type": "content_block_delta", "delta": item}:
            _add_items(reply, [item])
        case {"type": "message_delta", "delta": delta}:
            _add_facts(reply, delta)
        case {"type": str()} if "choices" not in chunk:
            return  # An event that its stream's last one repeats.
        case {"choices": [*choices]}:
            for choice in choices:
                index = int(choice.get("index") or 0)
                reply.choices = max(reply.choices, 1 + index)
                if not index:
                    _add_choice(reply, choice)
                    _add_facts(reply, choice)
        case _:
            _add_choice(reply, chunk)
    _add_facts(reply, chunk)


def _add_choice(reply: Reply, choice: Json) -> None:
    message = choice.get("message", choice.get("delta"))
    if message is None:  # A completion.
        key = next((key for key in ("text", "response") if key in choice), "content")
        message = choice | {"content": choice[key]}
    if isinstance(content := message.get("content") or "", list):
        _add_items(reply, content)
    else:
        reply.text += content
    reply.reasoning += next(filter(None, map(message.get, REASONING_KEYS)), "")
    for call in message.get("tool_calls") or ():
        _add_call(reply, call["function"].get("name"), call["function"].get("arguments"))
    reply.steps += _steps(choice.get("logprobs") or choice.get("completion_probabilities") or [])
    if "prompt_progress" not in choice:  # llama-server puts a placeholder among those tokens.
        reply.generated += map(int, choice.get("tokens") or choice.get("token_ids") or ())


def _add_items(reply: Reply, items: Sequence[Json], is_reasoning: bool = False) -> None:
    """The typed parts of OpenAI's Responses, Anthropic's Messages and LM Studio's own API."""
    for item in items:
        kind = item["type"]
        thinks = is_reasoning or kind.startswith(("reasoning", "thinking"))
        said = next(filter(None, map(item.get, ("text", "thinking", "content"))), "")
        if kind.endswith(("_call", "tool_use", "json_delta")):
            parts = map(item.get, ("arguments", "input", "partial_json"))
            _add_call(reply, item.get("name") or item.get("tool"), next(filter(None, parts), ""))
        elif isinstance(said, list):
            _add_items(reply, said, thinks)
        elif thinks:
            reply.reasoning += said
        else:
            reply.text += said
        reply.steps += _steps(item.get("logprobs") or [])


def _add_call(reply: Reply, name: str | None, arguments: Any) -> None:
    if name:  # In a stream, only a call's first part has its name.
        reply.calls.append({"name": name, "arguments": ""})
    is_text = isinstance(arguments, str | None)
    reply.calls[-1]["arguments"] += (arguments or "") if is_text else json.dumps(arguments)


def _add_facts(reply: Reply, part: Json) -> None:
    facts = (
        (part.get("timings") or {}) | (part.get("stats") or {}) | (part.get("usage") or {}) | part
    )

    def first(*keys: str) -> Any:
        return next(filter(None, map(facts.get, keys)), None)

    if isinstance(text := first("prompt", "prompt_text"), str):
        reply.prompt_text = text
    if ids := first("prompt_token_ids"):
        reply.prompt_ids = list(map(int, ids))
    if ids := first("context"):
        reply.context = list(map(int, ids))
    if count := first("prompt_tokens", "prompt_eval_count", "tokens_evaluated", "input_tokens"):
        reply.prompt_count = int(count) + int(first("cache_read_input_tokens") or 0)
    counts = "completion_tokens", "eval_count", "tokens_predicted", "predicted_n", "output_tokens"
    if count := first(*counts, "total_output_tokens"):
        reply.output_count = int(count)
    reply.cut_off |= first("finish_reason", "done_reason", "stop_type", "stop_reason") in CUT_OFF
    reply.context_full |= facts.get("truncated") is True
    if when := first("created", "created_at"):
        reply.created = reply.created or _time(when)
    if "qdiff" in facts:  # It has llama-server's fields too.
        reply.server = "qdiff serve"
    elif "done" in facts or first("system_fingerprint") == "fp_ollama":
        reply.server = "Ollama"
    elif "avg_tok_per_sec" in facts or first("system_fingerprint") == "local":
        reply.server = "mistral.rs"
    elif "timings" in facts or "tokens_evaluated" in facts:
        reply.server = "llama-server"
    elif "stats" in facts:
        reply.server = "LM Studio"


def _time(when: str | float) -> datetime.datetime:
    if isinstance(when, str):
        return datetime.datetime.fromisoformat(when)
    # mistral.rs counts milliseconds in a stream.
    return datetime.datetime.fromtimestamp(when / 1000 if when > 1e11 else when).astimezone()


def _steps(logprobs: Any) -> Iterator[list[TokenLogprob]]:
    if isinstance(logprobs, dict) and "tokens" in logprobs:  # The older completions API.
        tokens = logprobs["tokens"]
        tops = logprobs.get("top_logprobs") or [{}] * len(tokens)
        for token, logprob, top in zip(tokens, logprobs["token_logprobs"], tops, strict=True):
            pairs = [(token, logprob), *(top or {}).items()]
            yield [_token_logprob({"token": token, "logprob": logprob}) for token, logprob in pairs]
        return
    if isinstance(logprobs, dict):  # mistral.rs streams a step with no list around it.
        logprobs = [logprobs] if "token" in logprobs else logprobs.get("content") or []
    for step in logprobs:
        chosen = _token_logprob(step)
        top = [_top_logprob(entry) for entry in step.get("top_logprobs") or ()]
        # mistral.rs gives ids only for the best few, and its pieces may lack their first space.
        same = [one for one in top if (one.piece, one.logprob) == (chosen.piece, chosen.logprob)]
        yield [same[0] if same and chosen.id is None else chosen, *top]


def _top_logprob(entry: Json) -> TokenLogprob:
    if isinstance(entry["token"], int):  # mistral.rs: the id is `token`, and the text is `bytes`.
        spelled = {"token": entry.get("bytes") or "", "logprob": entry["logprob"]}
        return replace(_token_logprob(spelled), id=entry["token"])
    return _token_logprob(entry)


def _token_logprob(entry: Json) -> TokenLogprob:
    token, id_, logprob = entry["token"], entry.get("id"), entry.get("logprob")
    if token.startswith("token_id:"):  # vLLM, when asked for ids.
        id_, token = token.removeprefix("token_id:"), ""
    piece = bytes(list(entry["bytes"])) if entry.get("bytes") and token else token.encode()
    # Servers write a probability of 0 as -9999, or as the lowest float.
    known = None if logprob is None or logprob <= -9000 else float(logprob)
    return TokenLogprob(None if id_ is None else int(id_), piece, known)
