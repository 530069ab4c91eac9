"""The decoding loop and its results."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from qdiff.arrays import Floats
from qdiff.engine.session import Session, feed_together
from qdiff.numerics.digest import run_digest, step_hash
from qdiff.numerics.sampling import Sampling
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


def decode(
    sessions: Sequence[Session],
    prompts: Sequence[list[int]],
    max_tokens: int,
    sampling: Sampling,
    tokenizer: Tokenizer,
    ignore_eos: bool,
) -> Iterator[tuple[int, Step]]:
    """Yield each new token with its sequence's index, until every sequence has ended."""
    streams = [tokenizer.stream() for _ in prompts]
    pending = {
        index: prompt[sessions[index].keep_prefix(prompt[:-1]) :]
        for index, prompt in enumerate(prompts)
        if max_tokens
    }
    while pending:
        logits = feed_together([sessions[index] for index in pending], list(pending.values()), 1)
        for index, (row,) in zip(list(pending), logits, strict=True):
            session = sessions[index]
            token = sampling.choose(row, len(session))
            stops = not ignore_eos and token in tokenizer.stop_ids
            text = "" if stops else streams[index].push(token)
            pending[index] = [token]
            if stops or len(session) >= min(len(prompts[index]) + max_tokens - 1, session.capacity):
                text += streams[index].finish()
                del pending[index]
            changes = session._changes
            yield index, Step(token, text, row)
            if index in pending:
                session._require_unchanged(changes)


def collect(
    prompts: Sequence[list[int]], steps: Iterable[tuple[int, Step]], digest: bool
) -> list[Generation]:
    """Gather `decode`'s steps by sequence, without keeping their logits."""
    tokens: list[list[int]] = [[] for _ in prompts]
    texts: list[list[str]] = [[] for _ in prompts]
    hashes: list[list[bytes]] = [[] for _ in prompts]
    for index, step in steps:
        tokens[index].append(step.token)
        texts[index].append(step.text)
        if digest:
            hashes[index].append(step_hash(step.logits))
    return [
        Generation(prompt, ids, "".join(text), run_digest(prompt, ids, hashed) if digest else None)
        for prompt, ids, text, hashed in zip(prompts, tokens, texts, hashes, strict=True)
    ]
