"""A file's own tokenizer, which gives the ids that llama.cpp gives."""

import codecs
import enum
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np

from qdiff.arrays import Array
from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.text.encoders import SPACE, ByteLevel, SentencePiece, spelled_bytes
from qdiff.text.pretokenizers import PRETOKENIZERS, Pretokenizer

_KEY = "tokenizer.ggml."


class _Kind(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


# Converters often mislabel these, so llama.cpp knows them by their text, and treats them as
# control tokens. These end a turn:
_ENDS = (
    "</s>", "<eos>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<end_of_turn>", "<end_of_utterance>",
    "<|end|>", "<|endoftext|>", "<|end_of_text|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>",
    "<｜end▁of▁sentence｜>",
)  # fmt: skip
# These mark the parts of a code completion, unless the file has a key for the part:
_INFILL = {
    ("fim_pre", "prefix"): "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE>",
    ("fim_suf", "suffix"): "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF>",
    ("fim_mid", "middle"): "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID>",
    ("fim_pad",): "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    ("fim_rep",): "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    ("fim_sep",): "<|file_sep|>",
}
_INFILL_ENDS = ("fim_pad", "fim_rep", "fim_sep")


class TextStream:
    """Decodes ids as they come. The start of a character waits for the token that ends it."""

    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self._token_bytes = token_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token: int) -> str:
        return self._decoder.decode(self._token_bytes(token))

    def finish(self) -> str:
        """U+FFFD if the last token left a character unfinished, or else nothing."""
        return self._decoder.decode(b"", final=True)


class Tokenizer:
    def __init__(self, file: ModelFile) -> None:
        self._file = file
        model = file.text(_KEY + "model", "none")
        if model not in ("gpt2", "llama"):
            raise QdiffError(
                f"{file.path} has the tokenizer {model!r:.60}; qdiff has byte-level BPE ('gpt2') "
                "and SentencePiece ('llama'). Use a model with one of those."
            )
        self._byte_level = model == "gpt2"
        self._tokens = file.strings(_KEY + "tokens")
        self.bos = self._special_id("bos", None if self._byte_level else 1)
        self.eos = self._special_id("eos", None if self._byte_level else 2)
        rule = PRETOKENIZERS.get(file.text(_KEY + "pre", ""))
        usual = not self._byte_level or (rule is not None and rule.adds_bos)
        self.adds_bos = self.bos is not None and file.flag(_KEY + "add_bos_token", usual)

    def __len__(self) -> int:
        return len(self._tokens)

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        """The ids of `text`, with nothing added. `special=False` reads `<s>` as plain text."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise QdiffError(
                f"the text is not valid Unicode at character {error.start + 1}. Give it as UTF-8."
            ) from None
        encoder = self._encoder
        ids: list[int] = []
        for part in self._cut_at_specials(text, special):
            ids += [part] if isinstance(part, int) else encoder.encode(part)
        return ids

    def decode(self, ids: Iterable[int], *, special: bool = True) -> str:
        """The tokens' text, end to end. `special=False` leaves control tokens out."""
        joined = b"".join(self.token_bytes(token, special=special) for token in ids)
        return joined.decode("utf-8", "replace")

    def stream(self, *, special: bool = True) -> TextStream:
        """A decoder whose outputs add up to what `decode` returns."""
        return TextStream(lambda token: self.token_bytes(token, special=special))

    def piece(self, token: int) -> str:
        """One token for display. Part of a character shows as its bytes, like `\\xe2\\x80`."""
        return self.token_bytes(token).decode("utf-8", "backslashreplace") or self._tokens[token]

    def token_bytes(self, token: int, *, special: bool = True) -> bytes:
        if not 0 <= token < len(self):
            raise QdiffError(f"there is no token {token}. Give ids from 0 to {len(self) - 1}.")
        text = self._tokens[token]
        match self._kinds[token]:
            case _Kind.NORMAL if self._byte_level:
                return spelled_bytes(text)
            case _Kind.NORMAL:
                return text.replace(SPACE, " ").encode()
            case _Kind.BYTE if re.fullmatch("<0x[0-9A-Fa-f]{2}>", text):
                return bytes.fromhex(text[3:5])
            case _Kind.USER_DEFINED:
                return text.encode()
            case _Kind.CONTROL | _Kind.UNKNOWN if special:
                return text.encode()
        return b""

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end generation."""
        stops = {self.eos, self._special_id("eot"), self._special_id("eom")}
        stops.update(map(self._ids.get, _ENDS), map(self._infill_ids.get, _INFILL_ENDS))
        if (listed := self._file.numbers(_KEY + "eos_token_ids")) is not None:  # Ollama's key
            stops.update(token for token in listed.tolist() if token in range(len(self)))
        return frozenset(int(token) for token in stops if token is not None)

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """`bos_token` and the others that a chat template may print."""
        ids = {
            "bos_token": self.bos,
            "eos_token": self.eos,
            "unk_token": self._special_id("unknown"),
            "pad_token": self._special_id("padding"),
        }
        return {name: self._tokens[token] for name, token in ids.items() if token is not None}

    def _special_id(self, name: str, default: int | None = None) -> int | None:
        # Some converters write -1 for "none".
        for token in (self._file.integer(f"{_KEY}{name}_token_id", None), default):
            if token is not None and 0 <= token < len(self):
                return token
        return None

    def _per_token(self, name: str, default: int) -> Array:
        values = self._file.numbers(_KEY + name)
        if values is None:
            return np.full(len(self), default)
        if len(values) < len(self):
            raise QdiffError(
                f"{self._file.path} is damaged: {_KEY}{name} covers {len(values):,} of "
                f"{len(self):,} tokens. Download or convert it again."
            )
        return values[: len(self)]

    @cached_property
    def _ids(self) -> dict[str, int]:
        return dict(zip(self._tokens, range(len(self)), strict=True))

    @cached_property
    def _infill_ids(self) -> dict[str, int]:
        found: dict[str, int] = {}
        for keys, texts in _INFILL.items():
            for token in (*map(self._special_id, keys), *map(self._ids.get, texts.split())):
                if token is not None:
                    found.setdefault(keys[0], token)
        return found

    @cached_property
    def _kinds(self) -> Array:
        kinds = self._per_token("token_type", _Kind.NORMAL).copy()
        known = [self._ids[text] for text in _ENDS if text in self._ids]
        for keys in _INFILL:
            if keys[0] in self._infill_ids and all(self._special_id(key) is None for key in keys):
                known.append(self._infill_ids[keys[0]])
        kinds[known] = _Kind.CONTROL
        return kinds

    @cached_property
    def _specials(self) -> Sequence[int]:
        """The tokens that are found in a text before it is cut into words, longest first."""
        chosen = np.isin(self._kinds, [_Kind.CONTROL, _Kind.UNKNOWN, _Kind.USER_DEFINED])
        ids = [token for token in np.flatnonzero(chosen).tolist() if self._tokens[token]]
        return sorted(ids, key=lambda token: -len(self._tokens[token].encode()))

    def _cut_at_specials(self, text: str, special: bool) -> list[str | int]:
        # Phi-3's markers swallow the spaces after them, which no key of GGUF's can say.
        phi3 = re.search("phi-?3", self._file.text("general.name", "").lower())
        parts: list[str | int] = [text] if text else []
        for token in self._specials:
            marker = self._tokens[token]
            if marker not in text or not (special or self._kinds[token] == _Kind.USER_DEFINED):
                continue
            strips = phi3 and marker not in ("<unk>", "<s>", "<|endoftext|>")
            cut: list[str | int] = []
            for part in parts:
                if isinstance(part, int):
                    cut.append(part)
                    continue
                first, *rest = part.split(marker)
                cut.append(first)
                for after in rest:
                    cut += [token, after.lstrip(" \t\n\v\f\r") if strips else after]
            parts = [part for part in cut if part != ""]
        return parts

    @cached_property
    def _encoder(self) -> ByteLevel | SentencePiece:
        file = self._file
        if self._byte_level:
            return ByteLevel(self._ids, file.strings(_KEY + "merges"), self._pretokenizer())
        # No Gemma starts a text with a space, but Ollama's files of it do not say so.
        gemma = file.text("general.architecture", "").startswith("gemma")
        prefix = file.flag(_KEY + "add_space_prefix", not gemma)
        return SentencePiece(self._ids, self._per_token("scores", 0).tolist(), prefix)

    def _pretokenizer(self) -> Pretokenizer:
        name = self._file.text(_KEY + "pre", "")
        if not name:
            raise QdiffError(
                f"{self._file.path} names no pre-tokenizer, so its ids would be a guess. "
                "Use a file converted since May 2024, or give the ids with --tokens."
            )
        if name not in PRETOKENIZERS:
            raise QdiffError(
                f"{self._file.path} needs the pre-tokenizer {name!r:.60}, which qdiff lacks. "
                "Give the ids with --tokens; llama-tokenize prints them."
            )
        return PRETOKENIZERS[name]
