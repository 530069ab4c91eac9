"""A file's own tokenizer, which gives the ids that llama.cpp gives."""

import codecs
import copy
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property

import numpy as np

from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.text.encoders import SPACE, ByteLevel, GemmaPieces, SentencePiece, spelled_bytes
from qdiff.text.pretokenizers import PRETOKENIZERS, Pretokenizer
from qdiff.text.vocabulary import EMBEDDINGS, KEY, Kind, Vocabulary

_BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")
_SPACES = " \t\n\v\f\r"
_PREFIX = 4  # Special tokens come in thousands, but start in a few dozen ways.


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
    """Any number of threads may use one. Any file has one, but not every one `can_encode`."""

    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self.vocabulary = vocabulary = Vocabulary(file)
        self._tokens = vocabulary.tokens
        self._byte_level = vocabulary.is_byte_level
        self.bos = vocabulary.special_id("bos", 1 if vocabulary.model == "llama" else None)
        self.eos = vocabulary.eos
        rule = PRETOKENIZERS.get(vocabulary.pre)
        usual = vocabulary.model == "llama" or (rule is not None and rule.adds_bos)
        # Gemma 4 needs BOS, though its first files say that it does not.
        asked = file.flag(KEY + "add_bos_token", usual) or vocabulary.model == "gemma4"
        self.adds_bos = self.bos is not None and asked
        # An embedding model may read its result at EOS. A prompt to be continued never gets one.
        self.adds_eos = self.eos is not None and file.flag(KEY + "add_eos_token", False)

    def __len__(self) -> int:
        return len(self._tokens)

    @cached_property
    def can_encode(self) -> bool:
        """If not, `encode` raises an error that says why. Ids can be decoded all the same."""
        try:
            return self._encoder is not None
        except QdiffError:
            return False

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        """The ids of `text`, with nothing added. `special=False` reads `<s>` as plain text."""
        found = self._specials_in(text)
        if not special:
            found = [token for token in found if self.vocabulary.kinds[token] == Kind.USER_DEFINED]
        return self._encode(text, text, found)

    def encode_masked(self, text: str, masked: str) -> list[int]:
        """As `encode`, but a control token counts only where `masked`, of equal length, has it."""
        return self._encode(text, masked, self._specials_in(text))

    def encode_fragment(self, text: str) -> list[int]:
        """Ids whose bytes are just those of `text`: no control token, and no space before it."""
        found = [token for token in self._specials_in(text) if token not in self.control_ids]
        return self._encode(text, text, found, prefix=False)

    def under(self, rule: Pretokenizer) -> "Tokenizer":
        """A byte-level tokenizer with another way to cut words."""
        assert isinstance(self._encoder, ByteLevel)
        other = copy.copy(self)
        other._encoder = self._encoder.under(rule)
        return other

    def controls_in(self, text: str) -> list[str]:
        """The control tokens that are spelled out in `text`."""
        return [
            self._tokens[token] for token in self._specials_in(text) if token in self.control_ids
        ]

    def decode(self, ids: Iterable[int], *, special: bool = True) -> str:
        """The tokens' text, end to end. `special=False` leaves control tokens out."""
        joined = b"".join(self.token_bytes(token, special=special) for token in ids)
        return joined.decode("utf-8", "replace")

    def stream(self, *, special: bool = True, keep: Collection[str] = ()) -> TextStream:
        """A decoder whose outputs add up to what `decode` returns.

        The control tokens that are spelled out in `keep` show even without `special`.
        """
        kept = {token for text in keep for token in self._specials_in(text)}
        return TextStream(lambda token: self.token_bytes(token, special=special or token in kept))

    def piece(self, token: int) -> str:
        """One token for display. Part of a character shows as its bytes, like `\\xe2\\x80`."""
        return self.token_bytes(token).decode("utf-8", "backslashreplace") or self._tokens[token]

    def token_bytes(self, token: int, *, special: bool = True) -> bytes:
        if not 0 <= token < len(self._tokens):
            raise QdiffError(f"there is no token {token}. Give ids from 0 to {len(self) - 1}.")
        text = self._tokens[token]
        match self.vocabulary.kinds.item(token):  # NumPy's scalars are slow to compare.
            case Kind.NORMAL if self._byte_level:
                return spelled_bytes(text)
            # Ollama calls them normal.
            case Kind.BYTE | Kind.NORMAL if _BYTE_TOKEN.fullmatch(text):
                return bytes.fromhex(text[3:5])
            case Kind.NORMAL:
                return text.replace(SPACE, " ").encode()
            case Kind.USER_DEFINED:
                return text.encode()
            case Kind.CONTROL | Kind.UNKNOWN if special:
                return text.encode()
        return b""

    @property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end generation."""
        return self.vocabulary.stop_ids

    @property
    def control_ids(self) -> frozenset[int]:
        """The tokens that give a chat its structure, and are never part of a message's text."""
        return self.vocabulary.control_ids

    @cached_property
    def suppressed_ids(self) -> frozenset[int]:
        """The tokens that the file forbids a sampler to choose."""
        return self.vocabulary.listed_ids("suppress_tokens")

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """`bos_token` and the others that a chat template may print."""
        ids = {
            "bos_token": self.bos,
            "eos_token": self.eos,
            "unk_token": self.vocabulary.special_id("unknown"),
            "pad_token": self.vocabulary.special_id("padding"),
        }
        return {name: self._tokens[token] for name, token in ids.items() if token is not None}

    def _encode(
        self, text: str, masked: str, specials: Iterable[int], prefix: bool = True
    ) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise QdiffError(
                f"the text is not valid Unicode at character {error.start + 1}. Give it as UTF-8."
            ) from None
        encoder, space = self._encoder, " " * (prefix and self.adds_space)
        ids: list[int] = []
        done = 0
        for start, end, token in sorted(self._places(text, masked, specials)):
            ids += encoder.encode(space + text[done:start]) if start > done else ()
            ids.append(token)
            done = end
        return [*ids, *(encoder.encode(space + text[done:]) if done < len(text) else ())]

    def _places(
        self, text: str, masked: str, specials: Iterable[int]
    ) -> Iterator[tuple[int, int, int]]:
        """Where each special token starts and ends. Of two that overlap, the first listed wins."""
        taken = bytearray(len(text))
        for token in specials:
            marker, at = self._tokens[token], 0
            searched = masked if token in self.control_ids else text
            strips = self._is_phi3 and marker not in ("<unk>", "<s>", "<|endoftext|>")
            while (at := taken.find(0, at)) >= 0 and (at := searched.find(marker, at)) >= 0:
                end = at + len(marker)
                if taken.find(1, at, end) >= 0 or not text.startswith(marker, at):
                    at += 1
                    continue
                while strips and end < len(text) and text[end] in _SPACES and not taken[end]:
                    end += 1
                taken[at:end] = b"\1" * (end - at)
                yield at, end, token

    @cached_property
    def adds_space(self) -> bool:
        # No Gemma starts a text with a space, but Ollama's files of it do not say so.
        gemma = self.vocabulary.architecture.startswith("gemma")
        return self.vocabulary.model == "llama" and self.file.flag(
            KEY + "add_space_prefix", not gemma
        )

    @cached_property
    def _is_phi3(self) -> bool:
        """Its markers swallow the spaces after them, which no key of GGUF's can say."""
        return bool(re.search("phi-?3", self.file.text("general.name", "").lower()))

    @cached_property
    def _specials(self) -> dict[str, dict[int, str]]:
        """The tokens that are found in a text before it is cut into words, by how they start."""
        # Ollama's Gemma 3 lists a token for images that has no embedding.
        embeddings = self.file.tensors.get(EMBEDDINGS)
        kinds = self.vocabulary.kinds[: embeddings and embeddings.shape[0]]
        chosen = np.isin(kinds, [Kind.CONTROL, Kind.UNKNOWN, Kind.USER_DEFINED])
        groups = defaultdict[str, dict[int, str]](dict)
        for token in np.flatnonzero(chosen).tolist():
            if marker := self._tokens[token]:
                groups[marker[:_PREFIX]][token] = marker
        return groups

    def _specials_in(self, text: str) -> list[int]:
        """Longest first, which is the order in which llama.cpp cuts them out."""
        groups = (group for prefix, group in self._specials.items() if prefix in text)
        found = [token for group in groups for token, marker in group.items() if marker in text]
        return sorted(found, key=lambda token: (-len(self._tokens[token].encode()), token))

    @cached_property
    def _encoder(self) -> ByteLevel | SentencePiece | GemmaPieces:
        file, vocabulary = self.file, self.vocabulary
        vocabulary.require_known()
        if self._byte_level:
            return ByteLevel(vocabulary.ids, file.strings(KEY + "merges"), self._pretokenizer())
        if vocabulary.model == "gemma4":
            return GemmaPieces(vocabulary.ids, file.strings(KEY + "merges"))
        return SentencePiece(vocabulary.ids, vocabulary.per_token("scores", 0).tolist())

    def _pretokenizer(self) -> Pretokenizer:
        name = self.vocabulary.pre
        if not name:
            raise QdiffError(
                f"{self.file.path} names no pre-tokenizer, so its ids would be a guess. "
                "Use a file converted since May 2024, or give the ids with --tokens."
            )
        if name not in PRETOKENIZERS:
            raise QdiffError(
                f"{self.file.path} needs the pre-tokenizer {name!r:.60}, which qdiff lacks. "
                "Give the ids with --tokens; llama-tokenize prints them."
            )
        return PRETOKENIZERS[name]
