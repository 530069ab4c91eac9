"""Is it the file's fault that an engine's ids are not the file's?

An engine that reads the publisher's tokenizer.json can be right where a converted header is wrong.
The file is blamed only for a defect that shows in the file itself.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from qdiff.text.pretokenizers import PRETOKENIZERS, Pretokenizer
from qdiff.text.remarks import Remark
from qdiff.text.tokenizer import Tokenizer
from qdiff.text.vocabulary import KEY, Kind

CONVERT = "Convert the model again, or download a newer GGUF of it."
SAME_IDS = "To compare two engines, give both the same ids."
MARKER = re.compile(r"<[|｜][^\s<>]+[|｜]>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]")
# Tokens are learnt inside words, so the right pre-tokenizer cuts hardly any. It cuts none in 11
# published vocabularies. Llama 3's has 1.2% cut by Qwen's, which differs only in its digits.
MOST_CUT = 0.004
SAMPLED_TOKENS = 10_000


def blame_file(defect: str, cure: str = CONVERT) -> Remark:
    return Remark(f"The file is at fault, not the engine: {defect}.", False, "file", cure)


def plain_defect(tokenizer: Tokenizer, text: str) -> str | None:
    """What is wrong with the file's tokenizer, as far as that shows with no other to hand."""
    vocabulary = tokenizer.vocabulary
    if vocabulary.model == "llama":
        scores = vocabulary.per_token("scores", 0)[vocabulary.kinds == Kind.NORMAL]
        if len(scores) > 1 and np.ptp(scores) == 0:
            return f"its {KEY}scores are missing or all equal, so it merges in no order"
    elif 2 * len(tokenizer.file.strings(KEY + "merges")) < np.sum(vocabulary.kinds == Kind.NORMAL):
        return f"its {KEY}merges can make fewer than half of its tokens"
    for marker in dict.fromkeys(MARKER.findall(text)):
        token = vocabulary.ids.get(marker)
        if token is not None and token not in tokenizer.encode(marker):
            return (
                f"its {KEY}token_type does not mark {marker!r} as special, so it is split as text"
            )
    return None


def rival_split(tokenizer: Tokenizer, gives: Callable[[Tokenizer], bool]) -> Remark | None:
    """A pre-tokenizer that `gives` the engine's ids, and has a better claim than the file's."""
    vocabulary = tokenizer.vocabulary
    if vocabulary.model != "gpt2":
        return None
    own, written = PRETOKENIZERS[vocabulary.pre], PRETOKENIZERS.get(vocabulary.written_pre)
    if written and written != own and gives(tokenizer.under(written)):
        return blame_file(
            f"its {KEY}pre is {vocabulary.written_pre!r}, which the engine follows, but the "
            f"publisher's tokenizer cuts words as {vocabulary.pre!r} does",
            f"In llama.cpp, add `--override-kv {KEY}pre=str:{vocabulary.pre}`.",
        )
    if own.published and gives(tokenizer.under(replace(own, patterns=own.published))):
        return blame_file(
            f"{vocabulary.pre!r} in a GGUF only approximates the publisher's way to cut words, "
            "which the engine follows",
            SAME_IDS,
        )
    if (share := cut_share(tokenizer, own)) <= MOST_CUT:
        return None
    for name, rule in _distinct_rules():
        if gives(tokenizer.under(rule)) and cut_share(tokenizer, rule) <= MOST_CUT:
            return blame_file(
                f"its {KEY}pre, {vocabulary.pre!r}, cuts {share:.1%} of its own tokens apart. "
                f"{name!r} does not, and gives the engine's ids"
            )
    return None


def _distinct_rules() -> Iterator[tuple[str, Pretokenizer]]:
    for rule in dict.fromkeys(PRETOKENIZERS.values()):
        yield next(name for name, named in PRETOKENIZERS.items() if named == rule), rule


def cut_share(tokenizer: Tokenizer, rule: Pretokenizer) -> float:
    """The share of the vocabulary's ASCII tokens that `rule` does not leave whole."""
    normal = np.flatnonzero(tokenizer.vocabulary.kinds == Kind.NORMAL).tolist()
    pieces = map(tokenizer.token_bytes, normal[:: 1 + len(normal) // SAMPLED_TOKENS])
    words = [piece.decode() for piece in pieces if piece.isascii()]
    return sum(len(rule.split(word)) > 1 for word in words) / max(len(words), 1)


def unrecorded_step(tokenizer: Tokenizer, read: str, wanted: Sequence[int]) -> Remark | None:
    """A step of the publisher's tokenizer that changes the text, and that a GGUF has no key for."""
    text, vocabulary = tokenizer.decode(wanted), tokenizer.vocabulary
    composes = vocabulary.model == "gpt2" and PRETOKENIZERS[vocabulary.pre].composes
    if composes and read.startswith(unicodedata.normalize("NFC", text)):
        return blame_file(
            "a GGUF cannot say that the publisher's tokenizer normalizes text to NFC, as the "
            "engine did",
            "Normalize the prompt to NFC first.",
        )
    if tokenizer.adds_space:
        # transformers' `legacy=False`: only the start of the whole text gets a space.
        for marker in set(tokenizer.controls_in(text)):
            text, read = (
                re.sub(f"(?s)(?<=.)({re.escape(marker)}) +", r"\1", t) for t in (text, read)
            )
        if read.startswith(text):
            return blame_file(
                "a GGUF cannot say whether a space follows each special token, and the ids differ "
                "by such spaces",
                SAME_IDS,
            )
    return None


def foreign_template(tokenizer: Tokenizer, ids: Sequence[int], text: str) -> Remark | None:
    """The file's template is in another model's markers, and the engine's is in this one's."""
    lacking = [marker for marker in MARKER.findall(text) if marker not in tokenizer.vocabulary.ids]
    used = tokenizer.control_ids.intersection(ids) - {*tokenizer.encode(text), tokenizer.bos}
    if not lacking or not used - tokenizer.stop_ids:
        return None
    return blame_file(
        f"its chat template prints {lacking[0]!r}, which is not in its vocabulary, and the "
        f"engine's has {tokenizer.piece(min(used - tokenizer.stop_ids))!r}, which is",
        "Give the model's own template with --chat-template-file.",
    )
