"""Did the engine read the prompt that was meant: the template, BOS, and the split into tokens.

If not, the fault is that of its chat template, of its tokenizer, or of the file.
"""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher

from qdiff.arrays import shared_length
from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.text import defects
from qdiff.text.intended import IntendedPrompt
from qdiff.text.prompt import build_prompt
from qdiff.text.remarks import Remark as Remark
from qdiff.text.tokenizer import Tokenizer

CAUSE = "tokenization"
CURE = "Feed the ids that `qdiff inspect MODEL -p PROMPT` prints."
TEMPLATE_CURE = (
    "Give both engines the same prompt: `qdiff inspect MODEL -p PROMPT` prints the file's."
)
NO_BOS = "do not start with BOS, which the file asks for"
EXCERPT, COMPARED = 40, 1000  # Characters.


def check_tokens(
    tokenizer: Tokenizer, ids: Sequence[int], meant: IntendedPrompt | None
) -> Remark | None:
    """`ids` start with the engine's prompt. Without `meant`, only plain mistakes count."""
    ids = list(ids)
    if meant and tuple(ids[: len(meant.prompt.ids)]) == meant.prompt.ids:
        count = len(meant.prompt.ids)
        if defect := meant.prompt.text and defects.plain_defect(tokenizer, meant.prompt.text):
            words = (
                f"The prompt's {count} tokens are the file's, but the file is at fault: {defect}."
            )
            return Remark(words, False, "file", defects.CONVERT)
        return Remark(f"The prompt's {count} tokens are the right ones.")
    if ids[:2] == [tokenizer.bos] * 2:
        return _blame_engine(
            f"the tokens start with BOS ({tokenizer.piece(ids[0])!r}) twice, as when it adds one "
            "after the template has"
        )

    read = tokenizer.decode(ids)
    proper = tokenizer.encode(read)
    for token in dict.fromkeys(proper):
        is_control = not tokenizer.token_bytes(token, special=False)
        if is_control and proper.count(token) > ids.count(token) and (meant or token not in ids):
            return _blame_engine(f"the special token {tokenizer.piece(token)!r} is split as text")
    lacks_bos = tokenizer.adds_bos and ids[0] != tokenizer.bos
    if not meant:
        return Remark(f"The tokens {NO_BOS}.") if lacks_bos else None
    wanted = list(meant.prompt.ids)
    if lacks_bos and wanted[0] == tokenizer.bos:
        return _blame_engine(f"the tokens {NO_BOS}")
    if ids[0] == tokenizer.bos and ids[1 : len(wanted) + 1] == wanted:
        if tokenizer.vocabulary.architecture.startswith("gemma") and not tokenizer.adds_bos:
            return defects.blame_file("it turns BOS off, which every Gemma needs")
        return _blame_engine("the tokens start with a BOS that the file does not ask for")
    if read.startswith(text := tokenizer.decode(wanted)):
        return _other_split(tokenizer, ids, text, wanted)
    return defects.unrecorded_step(tokenizer, read, wanted) or _other_text(tokenizer, ids, meant)


def _blame_engine(mistake: str) -> Remark:
    return Remark(f"The engine's tokenizer is at fault: {mistake}.", True, "engine")


def _other_split(tokenizer: Tokenizer, ids: list[int], text: str, wanted: list[int]) -> Remark:
    at = shared_length(ids, wanted)
    got, right = ([tokenizer.piece(token) for token in x[at : at + 3]] for x in (ids, wanted))
    split = f"from position {at} it is split as {got} where the file's tokenizer gives {right}"

    def gives(rival: Tokenizer) -> bool:
        made = rival.encode(text)
        # The last token may run on into what the engine has after this text.
        return len(made) > at and shared_length(ids, made) >= max(len(made) - 1, at + 1)

    defect = defects.plain_defect(tokenizer, text)
    if remark := defects.blame_file(defect) if defect else defects.rival_split(tokenizer, gives):
        return replace(remark, words=f"{remark.words} The prompt's text is right, but {split}.")
    return _blame_engine(f"the prompt's text is right, but {split}")


def _other_text(tokenizer: Tokenizer, ids: list[int], meant: IntendedPrompt) -> Remark:
    read, text = tokenizer.decode(ids), tokenizer.decode(meant.prompt.ids)
    at = shared_length(read, text)
    parting = f"it has {read[at : at + EXCERPT]!r} where {text[at : at + EXCERPT]!r} was meant"
    messages = map(str.strip, meant.words or [meant.message or ""])
    words = [one for one in messages if one and one in text]
    if meant.prompt.templated and words and words[-1] in read:
        # The tokens up to the last message's end can still be checked.
        upto = read[: read.index(words[-1]) + len(words[-1])]
        proper = encode_decoded(tokenizer, upto)
        is_checked = tokenizer.decode(proper) == upto
        if is_checked and shared_length(ids, proper) < len(proper) - 1:
            return _other_split(tokenizer, ids, upto, proper)
        if remark := defects.foreign_template(tokenizer, ids, text):
            return remark
        if lost := [one for one in words if one not in read]:
            fact = f"The engine's chat template is at fault: it drops {lost[0][:EXCERPT]!r}."
            return Remark(fact, True, "template", TEMPLATE_CURE)
        fact = f"The engine did not use the file's chat template: {parting}."
        fact += " Its tokenizer split that text rightly." * is_checked
        return Remark(fact, False, "template", TEMPLATE_CURE)
    if _letters(read).startswith(_letters(text)):
        return _blame_engine(f"it changes spaces, accents or control characters: {parting}")
    rests = read[at : at + COMPARED], text[at : at + COMPARED]
    in_common = SequenceMatcher(None, *rests).find_longest_match().size
    if at < len(text) // 2 and in_common < len(rests[1]) // 10:
        raise QdiffError(f"that is not the run's prompt: {parting}. Give the run's own, or none.")
    return Remark(f"The engine read another text: {parting}.", True)


def _letters(text: str) -> str:
    """What no normalizer changes."""
    signs = unicodedata.normalize("NFKD", text)
    return "".join(s for s in signs if unicodedata.category(s)[0] not in "CMZ")


def encode_decoded(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids that decode to `text`. SentencePiece's decoding keeps the spaces that it added."""
    if tokenizer.decode(ids := tokenizer.encode(text)) == text:
        return ids
    markers = [tokenizer.piece(t) for t in set(ids) if not tokenizer.token_bytes(t, special=False)]
    for marker in markers:
        text = text.replace(marker + " ", marker)
    return tokenizer.encode(text.removeprefix(" "))


def _template(how: str) -> Remark:
    return Remark(f"The text fits the prompt {how}.", False, "template", TEMPLATE_CURE)


def _misread(how: str) -> Remark:
    return Remark(f"The text fits the prompt {how}.", True, "engine")


def other_readings(
    file: ModelFile, tokenizer: Tokenizer, meant: IntendedPrompt
) -> Iterator[tuple[Remark, list[int]]]:
    """What an engine that shows no tokens may have made of the prompt."""
    prompt, ids = meant.prompt, list(meant.prompt.ids)
    if meant.message and prompt.templated:
        raw = build_prompt(file, tokenizer, text=meant.message, raw=True)
        yield _template("without its chat template"), list(raw.ids)
        # Many templates add a system message of their own. Many engines' copies of them do not.
        for end in sorted(tokenizer.stop_ids.intersection(ids)):
            rest = ids[ids.index(end) + 1 :]
            start = next((i for i, t in enumerate(rest) if t == ids[tokenizer.adds_bos]), None)
            if start is not None and meant.message.strip() in tokenizer.decode(rest):
                remark = _template("without the template's own system message")
                yield remark, ids[: tokenizer.adds_bos] + rest[start:]
    if tokenizer.bos is not None:
        extra = "BOS twice" if ids[0] == tokenizer.bos else "a BOS that the file does not ask for"
        yield _misread(f"with {extra}"), [tokenizer.bos, *ids]
        if tokenizer.adds_bos and len(ids) > 1:
            yield _misread("without its BOS"), ids[1:]
    if prompt.text:
        marker = tokenizer.named_tokens.get("bos_token", "") * tokenizer.adds_bos
        split = tokenizer.encode(prompt.text.removeprefix(marker), special=False)
        if (split := ids[: tokenizer.adds_bos] + split) != ids:
            yield _misread("with special tokens split as text"), split
