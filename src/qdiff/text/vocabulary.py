"""What a header says of its tokens, with the corrections that llama.cpp and Ollama make to it."""

import enum
import re
from functools import cached_property

import numpy as np

from qdiff.arrays import Array
from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile

KEY = "tokenizer.ggml."
EMBEDDINGS = "token_embd.weight"


class Kind(enum.IntEnum):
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
    "<｜end▁of▁sentence｜>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<turn|>",
    "<|tool_response>", "[e~[",
)  # fmt: skip
# These mark the parts of a code completion, unless the file has a key for the part:
_INFILL = {
    ("fim_pre", "prefix"): "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> "
    "<|code_prefix|> <|prefix|>",
    ("fim_suf", "suffix"): "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> "
    "<|code_suffix|> <|suffix|>",
    ("fim_mid", "middle"): "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> "
    "<|code_middle|> <|middle|>",
    ("fim_pad",): "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    ("fim_rep",): "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    ("fim_sep",): "<|file_sep|>",
}
_INFILL_ENDS = ("fim_pad", "fim_rep", "fim_sep")
# Control tokens of gpt-oss and Gemma 4 that llama.cpp and its converter call user-defined, so that
# they show in an answer. A message could forge a turn with them, so they count as control ones too.
_HARMONY = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
_SHOWN_CONTROLS = (
    *_HARMONY, "<|end|>",
    "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>', "<|channel>", "<channel|>",
)  # fmt: skip

# Ollama's own files of these name no pre-tokenizer, or the default one. Its loader knows better.
_OLLAMAS_PRETOKENIZERS = {
    "gptoss": "gpt-4o",
    "gpt-oss": "gpt-4o",
    "glm4moelite": "glm4",
    "lfm2": "lfm2",
    "lfm2moe": "lfm2",
    "mistral3": "tekken",
}
_LLAMA3_EOT = 128009

# The keys that are applied, and those that name or count something and so change no id.
_KNOWN_KEYS = re.compile(
    r"model|pre|tokens|merges|scores|token_type|add_space_prefix|suppress_tokens"
    r"|\w+_token_ids?|add_\w+_token|token_type_count|added_tokens"
)


def _numbered(file: ModelFile) -> list[str]:
    """Names for the tokens of a file that lists none."""
    if embeddings := file.tensors.get(EMBEDDINGS):
        return [f"[{token}]" for token in range(embeddings.shape[0])]
    return []


class Vocabulary:
    """Any file has one. Only encoding needs a tokenizer that qdiff knows."""

    def __init__(self, file: ModelFile) -> None:
        self._file = file
        self.architecture = file.text("general.architecture", "")
        self.model = file.text(KEY + "model", "none")
        self.written_pre = file.text(KEY + "pre", "")
        if self.model == "llama" and self.written_pre == "gemma4":  # Ollama's spelling
            self.model = "gemma4"
        self.is_listed = KEY + "tokens" in file.metadata
        self.tokens = file.strings(KEY + "tokens") if self.is_listed else _numbered(file)
        # A converted checkpoint lists its tokens, and does not say of what kind they are.
        self.is_byte_level = self.model == "gpt2" or (
            self.model not in ("llama", "gemma4") and "Ġ" in self.tokens
        )
        self.eos = self.special_id("eos", 2 if self.model == "llama" else None)

    @cached_property
    def pre(self) -> str:
        """The pre-tokenizer's name, where the header's is known to be wrong too."""
        name = self.written_pre
        if name == "refact" and self.architecture in ("granite", "granitemoe"):
            # The converter mistakes it. Granite's tokenizer.json does not set digits apart, which
            # matters after two spaces or line ends, and the model prefers its own tokenizer's ids.
            return "gpt-2"
        if name not in ("", "default"):
            return name
        if len(self.tokens) > _LLAMA3_EOT and self.tokens[_LLAMA3_EOT] == "<|eot_id|>":
            return "llama-bpe"
        return _OLLAMAS_PRETOKENIZERS.get(self.architecture, name)

    def require_known(self) -> None:
        """Refuses another kind of tokenizer, and a key that may ask for other ids."""
        if self.model in ("none", "no_vocab") or not self.is_listed:
            raise QdiffError(
                f"{self._file.path} has no tokenizer, so it takes no text. "
                "Give the ids with --tokens."
            )
        if self.model not in ("gpt2", "llama", "gemma4"):
            raise QdiffError(
                f"{self._file.path} has the tokenizer {self.model!r:.60}; qdiff has byte-level BPE "
                "('gpt2'), SentencePiece ('llama') and 'gemma4'. Give the ids with --tokens."
            )
        for key, value in self._file.metadata.items():
            if key.startswith(KEY) and not _KNOWN_KEYS.fullmatch(key.removeprefix(KEY)):
                if not (len(value) if hasattr(value, "__len__") else value):
                    continue  # It is off, or empty.
                raise QdiffError(
                    f"{self._file.path} sets {key!r:.80}, which qdiff cannot apply and which may "
                    "change the ids. Give the ids with --tokens."
                )

    def special_id(self, name: str, default: int | None = None) -> int | None:
        # Some converters write -1 for "none".
        for token in (self._file.integer(f"{KEY}{name}_token_id", None), default):
            if token is not None and 0 <= token < len(self.tokens):
                return token
        return None

    def listed_ids(self, name: str) -> frozenset[int]:
        listed = self._file.numbers(KEY + name)
        ids = [] if listed is None else listed.tolist()
        return frozenset(int(token) for token in ids if token in range(len(self.tokens)))

    def per_token(self, name: str, default: int) -> Array:
        values, count = self._file.numbers(KEY + name), len(self.tokens)
        if values is None:
            return np.full(count, default)
        if len(values) < count:
            raise QdiffError(
                f"{self._file.path} is damaged: {KEY}{name} covers {len(values):,} of "
                f"{count:,} tokens. Download or convert it again."
            )
        return values[:count]

    @cached_property
    def ids(self) -> dict[str, int]:
        return dict(zip(self.tokens, range(len(self.tokens)), strict=True))

    @cached_property
    def kinds(self) -> Array:
        kinds = self.per_token("token_type", Kind.NORMAL).copy()
        kinds[self._ids_of(*_ENDS)] = Kind.CONTROL
        for keys in _INFILL:
            if keys[0] in self._infill_ids and all(self.special_id(key) is None for key in keys):
                kinds[self._infill_ids[keys[0]]] = Kind.CONTROL
        kinds[self._ids_of(*_HARMONY)] = Kind.USER_DEFINED
        for token, kind in self._false_ends.items():
            kinds[token] = kind
        return kinds

    @cached_property
    def control_ids(self) -> frozenset[int]:
        labelled = np.flatnonzero(np.isin(self.kinds, [Kind.CONTROL, Kind.UNKNOWN])).tolist()
        shown = [t for t in self._ids_of(*_SHOWN_CONTROLS) if self.kinds[t] == Kind.USER_DEFINED]
        return frozenset(labelled + shown)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        stops = {self.eos, self.special_id("eot"), self.special_id("eom"), *self._ids_of(*_ENDS)}
        stops.update(map(self._infill_ids.get, _INFILL_ENDS))
        stops.update(self.listed_ids("eos_token_ids"))  # Ollama's key
        return frozenset(token for token in stops if token is not None) - self._false_ends.keys()

    @cached_property
    def _false_ends(self) -> dict[int, Kind]:
        """The tokens that would end a turn in other vocabularies, and what they are in this one."""
        found: dict[int, Kind] = {}
        if self._ids_of("<|call|>", "<|calls|>") and self._ids_of("<|return|>", "<|flush|>"):
            # In Harmony it ends one message of several.
            found |= dict.fromkeys(self._ids_of("<|end|>"), Kind.USER_DEFINED)
        if self._ids_of("<|tool_response>"):  # Gemma 4 has it as a tag of HTML.
            found |= dict.fromkeys(self._ids_of("</s>"), Kind.NORMAL)
        return found

    @cached_property
    def _infill_ids(self) -> dict[str, int]:
        found: dict[str, int] = {}
        for keys, texts in _INFILL.items():
            for token in (*map(self.special_id, keys), *self._ids_of(*texts.split())):
                if token is not None:
                    found.setdefault(keys[0], token)
        return found

    def _ids_of(self, *texts: str) -> list[int]:
        return [self.ids[text] for text in texts if text in self.ids]
