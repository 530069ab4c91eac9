"""What a saved response shows of each choice, in any API of the server's, whole or streamed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class ShownScore:
    token: str
    logprob: float | None
    top: dict[str, float]


@dataclass
class Shown:
    reasoning: str = ""
    content: str = ""
    calls: list[list[Any]] = field(default_factory=list)  # A name, and arguments as text or not.
    scores: list[ShownScore] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)


def shown_in(chunks: Sequence[Json]) -> list[tuple[int, Shown]]:
    """Each with its choice's index. A stream of the Responses API shows its one choice twice."""
    if "choices" in chunks[-1]:
        return list(_choices(chunks).items())
    if "stop_type" in chunks[-1]:  # llama-server's /completion
        entries = [entry for chunk in chunks for entry in chunk.get("completion_probabilities", ())]
        content = "".join(chunk["content"] for chunk in chunks)
        tokens = [token for chunk in chunks for token in chunk["tokens"]]
        return [(0, Shown(content=content, scores=list(_scores(entries)), tokens=tokens))]
    if "response" in chunks[-1]:
        whole = (0, _output(chunks[-1]["response"]))
        return [whole, (0, _response_events(chunks))] if chunks[1:] else [whole]
    return [(0, _output(chunks[-1]) if "output" in chunks[-1] else _message(chunks))]


def _choices(chunks: Sequence[Json]) -> dict[int, Shown]:
    choices: dict[int, Shown] = defaultdict(Shown)
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        shown, message = (
            choices[choice["index"]],
            choice.get("message") or choice.get("delta") or {},
        )
        shown.reasoning += message.get("reasoning_content") or ""
        shown.content += (message.get("content") or "") + (choice.get("text") or "")
        for call in message.get("tool_calls") or ():
            shown.calls.append([call["function"]["name"], call["function"]["arguments"]])
        logprobs = choice.get("logprobs") or {}
        shown.scores += _scores(logprobs.get("content") or ())
        columns = [logprobs.get(key) or () for key in ("tokens", "token_logprobs", "top_logprobs")]
        for token, logprob, top in zip(*columns, strict=True):
            shown.scores.append(ShownScore(token, logprob, dict(top or {})))
    return choices


def _scores(entries: Sequence[Json]) -> Iterator[ShownScore]:
    for entry in entries:
        top = {each["token"]: each["logprob"] for each in reversed(entry["top_logprobs"])}
        yield ShownScore(entry["token"], entry["logprob"], top)


def _output(response: Json) -> Shown:
    shown = Shown()
    for item in response["output"]:
        if item["type"] == "function_call":
            shown.calls.append([item["name"], item["arguments"]])
        for part in item.get("content") or ():
            if item["type"] == "reasoning":
                shown.reasoning += part["text"]
            else:
                shown.content += part["text"]
                shown.scores += _scores(part.get("logprobs") or ())
    return shown


def _response_events(events: Sequence[Json]) -> Shown:
    shown = Shown()
    for event in events:
        match event["type"].removeprefix("response."):
            case "reasoning_text.delta":
                shown.reasoning += event["delta"]
            case "output_text.delta":
                shown.content += event["delta"]
            case "output_item.added" if event["item"]["type"] == "function_call":
                shown.calls.append([event["item"]["name"], ""])
            case "function_call_arguments.delta":
                shown.calls[-1][1] += event["delta"]
    return shown


def _message(events: Sequence[Json]) -> Shown:
    shown = Shown()
    for event in events:
        for block in (*event.get("content", ()), event.get("content_block"), event.get("delta")):
            match block:
                case {"thinking": text}:
                    shown.reasoning += text
                case {"text": text}:
                    shown.content += text
                case {"type": "tool_use", "name": name, "input": arguments}:
                    shown.calls.append([name, arguments])
                case {"partial_json": arguments}:  # The server sends them in one piece.
                    shown.calls[-1][1] = arguments
    return shown
