"""From the scheduler's tokens to text and digests."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from qdiff.arrays import Floats
from qdiff.engine.requests import Request
from qdiff.engine.scheduler import Scheduler
from qdiff.errors import QdiffError
from qdiff.numerics.digest import run_digest
from qdiff.text.tokenizer import Tokenizer


@dataclass(frozen=True, eq=False)
class Step:
    """One generated token."""

    token: int
    text: str  # The whole characters that this token completes.
    logits: Floats = field(repr=False)  # The row that it was chosen from.


@dataclass(frozen=True)
class Generation:
    prompt_tokens: list[int]
    generated: list[int]  # With the token that ended it, if one did.
    text: str
    digest: str | None = None


def steps_of(
    scheduler: Scheduler, requests: Sequence[Request], tokenizer: Tokenizer
) -> Iterator[tuple[int, Step]]:
    """Each new token with its request's index, until all have ended, by an error or not."""
    streams = [tokenizer.stream() for _ in requests]
    for index, choice in scheduler.follow(requests):
        text = "" if choice.stops else streams[index].push(choice.token)
        text += streams[index].finish() if choice.is_last else ""
        assert choice.logits is not None
        yield index, Step(choice.token, text, choice.logits)


def collect(
    scheduler: Scheduler, requests: Sequence[Request], tokenizer: Tokenizer, digest: bool
) -> list[Generation | QdiffError]:
    """Each request's result, without keeping its logits."""
    hashes: list[list[bytes]] = [[] for _ in requests]
    for index, choice in scheduler.follow(requests):
        if choice.hash:
            hashes[index].append(choice.hash)

    def result(request: Request, hashed: list[bytes]) -> Generation | QdiffError:
        if isinstance(request.error, QdiffError):
            return request.error
        if request.error:
            raise request.error
        prompt = request.job.prompt
        ids = request.tokens[len(prompt) :]
        hexadecimal = run_digest(prompt, ids, hashed) if digest else None
        stream, stops = tokenizer.stream(), request.job.stop_ids
        text = "".join(stream.push(token) for token in ids if token not in stops) + stream.finish()
        return Generation(prompt, ids, text, hexadecimal)

    return list(map(result, requests, hashes))
