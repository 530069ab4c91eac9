"""Did the engine read the prompt that was meant: the template, BOS, and the split into tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from qdiff.arrays import shared_length
from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.text.intended import IntendedPrompt
from qdiff.text.prompt import build_prompt
from qdiff.text.tokenizer import Tokenizer

CAUSE = "tokenization"
CURE = "Feed the ids that `qdiff inspect MODEL -p PROMPT` prints."
TEMPLATE_CURE = (
    "Give both engines the same prompt: `qdiff inspect MODEL -p PROMPT` prints the file's."
)
NO_BOS = "The tokens do not start with BOS, which the file asks for."
EXCERPT, COMPARED = 40, 1000  # Characters.


@dataclass(frozen=True)
class Remark:
    words: str
    is_bug: bool = False


def check_tokens(
    tokenizer: Tokenizer, ids: Sequence[int], meant: IntendedPrompt | None
) -> Remark | None:
    """`ids` start with the engine's prompt. Without `meant`, only plain mistakes count."""
    ids = list(ids)
    if meant and tuple(ids[: len(meant.prompt.ids)]) == meant.prompt.ids:
        return Remark(f"The prompt's {len(meant.prompt.ids)} tokens are the right ones.")
    if ids[:2] == [tokenizer.bos] * 2:
        return Remark(f"The tokens start with BOS ({tokenizer.piece(ids[0])!r}) twice.", True)

    read = tokenizer.decode(ids)
    proper = tokenizer.encode(read)
    for token in dict.fromkeys(proper):
        is_control = not tokenizer.token_bytes(token, special=False)
        if is_control and proper.count(token) > ids.count(token) and (meant or token not in ids):
            return Remark(f"The special token {tokenizer.piece(token)!r} is split as text.", True)
    lacks_bos = tokenizer.adds_bos and ids[0] != tokenizer.bos
    if meant:
        return _against(tokenizer, ids, meant, lacks_bos)
    return Remark(NO_BOS) if lacks_bos else None


def _against(
    tokenizer: Tokenizer, ids: list[int], meant: IntendedPrompt, lacks_bos: bool
) -> Remark:
    wanted = list(meant.prompt.ids)
    if lacks_bos and wanted[0] == tokenizer.bos:
        return Remark(NO_BOS, True)
    if ids[0] == tokenizer.bos and ids[1 : len(wanted) + 1] == wanted:
        return Remark("The tokens start with a BOS that the file does not ask for.", True)
    read, text = tokenizer.decode(ids), tokenizer.decode(wanted)
    if read.startswith(text):
        return Remark(_split_otherwise(tokenizer, ids, wanted), True)

    at = shared_length(read, text)
    parting = f"it has {read[at : at + EXCERPT]!r} where {text[at : at + EXCERPT]!r} was meant"
    if meant.message and meant.message.strip() in read and meant.prompt.templated:
        # The message's own tokens can still be checked.
        upto = read[: read.index(meant.message.strip()) + len(meant.message.strip())]
        proper = encode_decoded(tokenizer, upto)[:-1]
        if ids[: len(proper)] != proper:
            return Remark(_split_otherwise(tokenizer, ids, proper), True)
        return Remark(f"The engine did not use the file's chat template: {parting}.")
    rests = read[at : at + COMPARED], text[at : at + COMPARED]
    in_common = SequenceMatcher(None, *rests).find_longest_match().size
    if at < len(text) // 2 and in_common < len(rests[1]) // 10:
        raise QdiffError(f"that is not the run's prompt: {parting}. Give the run's own, or none.")
    return Remark(f"The engine read another text: {parting}.", True)


def encode_decoded(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids that decode to `text`. SentencePiece's decoding keeps the spaces that it added."""
    if tokenizer.decode(ids := tokenizer.encode(text)) == text:
        return ids
    markers = [tokenizer.piece(t) for t in set(ids) if not tokenizer.token_bytes(t, special=False)]
    for marker in markers:
        text = text.replace(marker + " ", marker)
    return tokenizer.encode(text.removeprefix(" "))


def _split_otherwise(tokenizer: Tokenizer, ids: list[int], wanted: list[int]) -> str:
    at = shared_length(ids, wanted)
    got, right = ([tokenizer.piece(token) for token in x[at : at + 3]] for x in (ids, wanted))
    return (
        f"The prompt's text is right, but from position {at} it is split as {got} where the "
        f"file's tokenizer gives {right}."
    )


def other_readings(
    file: ModelFile, tokenizer: Tokenizer, meant: IntendedPrompt
) -> Iterator[tuple[Remark, list[int]]]:
    """What an engine that shows no tokens may have made of the prompt."""
    prompt, ids = meant.prompt, list(meant.prompt.ids)
    if meant.message and prompt.templated:
        raw = build_prompt(file, tokenizer, text=meant.message, raw=True)
        yield Remark("The text fits the prompt without its chat template."), list(raw.ids)
        # Many templates add a system message of their own. Many engines' copies of them do not.
        for end in sorted(tokenizer.stop_ids.intersection(ids)):
            rest = ids[ids.index(end) + 1 :]
            start = next((i for i, t in enumerate(rest) if t == ids[tokenizer.adds_bos]), None)
            if start is not None and meant.message.strip() in tokenizer.decode(rest):
                words = "The text fits the prompt without the template's own system message."
                yield Remark(words), ids[: tokenizer.adds_bos] + rest[start:]
    if tokenizer.bos is not None:
        extra = "BOS twice" if ids[0] == tokenizer.bos else "a BOS that the file does not ask for"
        yield Remark(f"The text fits the prompt with {extra}.", True), [tokenizer.bos, *ids]
        if tokenizer.adds_bos and len(ids) > 1:
            yield Remark("The text fits the prompt without its BOS.", True), ids[1:]
    if prompt.text:
        marker = tokenizer.named_tokens.get("bos_token", "") * tokenizer.adds_bos
        split = tokenizer.encode(prompt.text.removeprefix(marker), special=False)
        if (split := ids[: tokenizer.adds_bos] + split) != ids:
            yield Remark("The text fits the prompt with special tokens split as text.", True), split
