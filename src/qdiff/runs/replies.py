"""What a server's response says, whichever API it came through."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from qdiff.errors import QdiffError


@dataclass(frozen=True)
class TokenLogprob:
    id: int | None
    piece: bytes
    logprob: float | None


@dataclass
class Reply:
    """A response, or the chunks of a streamed one, joined."""

    text: str = ""
    # For each token: the one that was chosen, then the best few.
    steps: list[list[TokenLogprob]] = field(default_factory=list)
    generated: list[int] = field(default_factory=list)
    prompt_text: str | None = None
    prompt_ids: list[int] | None = None
    prompt_count: int | None = None
    context: list[int] | None = None  # Ollama's ids for the prompt and the text together.


def parse_chunks(text: str) -> list[Any]:
    """One JSON value, or a stream of them: a line each, or as server-sent events."""
    try:
        return [json.loads(text)]
    except ValueError:
        lines = (line.removeprefix("data:").strip() for line in text.split("\n"))
        return [json.loads(line) for line in lines if line and line != "[DONE]" and line[0] != ":"]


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
            _add(reply, chunk)
    except (AttributeError, KeyError, IndexError, TypeError, ValueError, OverflowError):
        raise QdiffError(
            "the response is not in the form of llama-server, Ollama or the OpenAI API. "
            "Save it as the server sent it."
        ) from None
    return reply


def _add(reply: Reply, chunk: dict[str, Any]) -> None:
    choice = (chunk["choices"] or [{"text": ""}])[0] if "choices" in chunk else chunk
    if choice.get("index") and choice is not chunk:
        return  # Another of several streamed choices.
    message = choice.get("message", choice.get("delta"))
    if message is None:
        reply.text += choice[
            next((key for key in ("text", "response") if key in choice), "content")
        ]
    else:
        reply.text += message.get("content") or ""
    reply.steps += _steps(choice.get("logprobs") or choice.get("completion_probabilities") or [])
    reply.generated += map(int, choice.get("tokens") or choice.get("token_ids") or ())

    if isinstance(chunk.get("prompt"), str):
        reply.prompt_text = chunk["prompt"]
    if ids := choice.get("prompt_token_ids") or chunk.get("prompt_token_ids"):
        reply.prompt_ids = list(map(int, ids))
    if chunk.get("context"):
        reply.context = list(map(int, chunk["context"]))
    usage = chunk.get("usage") or {}
    count = usage.get("prompt_tokens") or chunk.get("prompt_eval_count")
    if count := count or chunk.get("tokens_evaluated"):
        reply.prompt_count = int(count)


def _steps(logprobs: Any) -> Iterator[list[TokenLogprob]]:
    if isinstance(logprobs, dict) and "tokens" in logprobs:  # The older completions API.
        tokens = logprobs["tokens"]
        tops = logprobs.get("top_logprobs") or [{}] * len(tokens)
        for token, logprob, top in zip(tokens, logprobs["token_logprobs"], tops, strict=True):
            pairs = [(token, logprob), *(top or {}).items()]
            yield [_token_logprob({"token": token, "logprob": logprob}) for token, logprob in pairs]
        return
    for step in (logprobs.get("content") or []) if isinstance(logprobs, dict) else logprobs:
        yield [_token_logprob(entry) for entry in (step, *(step.get("top_logprobs") or ()))]


def _token_logprob(entry: dict[str, Any]) -> TokenLogprob:
    token, id_, logprob = entry["token"], entry.get("id"), entry.get("logprob")
    if token.startswith("token_id:"):  # vLLM, when asked for ids.
        id_, token = token.removeprefix("token_id:"), ""
    piece = bytes(list(entry["bytes"])) if entry.get("bytes") and token else token.encode()
    # Servers write a probability of 0 as -9999, or as the lowest float.
    known = None if logprob is None or logprob <= -9000 else float(logprob)
    return TokenLogprob(None if id_ is None else int(id_), piece, known)
