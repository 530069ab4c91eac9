"""From a text to the tokens that most likely made it, which need not be the tokenizer's own."""

from collections.abc import Iterator, Sequence

import numpy as np

from qdiff.diagnosis.emulation.emulator import Emulator
from qdiff.diagnosis.statistics.effects import EffectsCache
from qdiff.diagnosis.tokens.sampler import Picks, true_picks
from qdiff.errors import QdiffError
from qdiff.runs import Run
from qdiff.text.tokenizer import Tokenizer

RESPLITS = 16  # The most that are tried. Each costs a forward pass.


def read_transcript(model: Emulator, cache: EffectsCache, prompt: Sequence[int], text: str) -> Run:
    if not text.strip():
        raise QdiffError("the text is empty. Give what the engine wrote after the prompt.")
    ids = _continuation(model.tokenizer, text)
    if len(prompt) + len(ids) > model.architecture.context + 1:
        raise QdiffError(
            f"the prompt and the text come to {len(prompt) + len(ids)} tokens, which is past the "
            f"model's context of {model.architecture.context}. Give the start of the text."
        )
    picks, start = true_picks(cache, prompt, ids)[1], 0
    for _ in range(RESPLITS):
        if not (found := next(_resplits(model.tokenizer, picks, start), None)):
            break
        at, other = found
        rival, start = true_picks(cache, prompt, other)[1], at + 1
        if rival.deficits().sum() < picks.deficits().sum():
            ids, picks = other, rival
    return Run(
        np.array([*prompt, *ids[:-1]]), prompt_length=len(prompt), next_token=ids[-1], text=text
    )


def _resplits(tokenizer: Tokenizer, picks: Picks, start: int) -> Iterator[tuple[int, list[int]]]:
    """Splits of the same text that take a better token at one place, from `start` on."""
    ids = picks.ids[:, 0].tolist()
    for at in range(start, len(ids)):
        rest = b"".join(map(tokenizer.token_bytes, ids[at:]))
        for better in picks.ids[at, 1 : 1 + min(3, picks.ranks()[at])].tolist():
            piece = tokenizer.token_bytes(better)
            # Servers and terminals drop the spaces at the start.
            shown = piece if at or rest[:1].isspace() else piece.lstrip()
            if piece and rest.startswith(shown):
                try:
                    after = _continuation(tokenizer, rest[len(shown) :].decode())
                except UnicodeDecodeError:
                    continue
                yield at, [*ids[:at], better, *after]


def _continuation(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids of text that goes on from other text, and so takes no space before it."""
    ids = tokenizer.encode(text)
    if tokenizer.decode(ids) == text:
        return ids
    lead, joined = tokenizer.encode("\n"), tokenizer.encode("\n" + text)
    return joined[len(lead) :] if joined[: len(lead)] == lead else ids
