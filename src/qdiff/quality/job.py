"""A quality job, and its tasks. Each task stands alone, so it may run anywhere, or run twice."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np

from qdiff.arrays import Integers
from qdiff.errors import QdiffError
from qdiff.families.architecture import read_architecture
from qdiff.files.model_file import ModelFile
from qdiff.numerics.exact import OWN_INTEGERS
from qdiff.numerics.presets import NUMERICS
from qdiff.numerics.setup import Setup
from qdiff.text.tokenizer import Tokenizer
from qdiff.version import __version__

MIN_CONTEXT = 8
# What may stand for a file's true answer, best first. Each is far nearer than any engine.
YARDSTICKS = ("reference", "f32", "exact")
# How many fields each part of an architecture had when journals were first written.
FIRST_FIELDS = {"Architecture": 10, "Family": 4, "Layer": 5, "Rotation": 5, "Yarn": 4}


@dataclass(frozen=True)
class Job:
    """What a worker must load. A pass is one model under one setup, and pass 0 is the reference."""

    reference: str
    reference_setup: str
    models: tuple[str, ...]
    setups: tuple[str, ...]  # The first is the yardstick.
    max_tokens: int
    stop_ids: tuple[int, ...]
    fingerprint: str  # Of the files, so that a worker can tell that it has the same ones.

    @property
    def passes(self) -> int:
        return 1 + len(self.models) * len(self.setups)

    def pass_of(self, model: int, setup: int) -> int:
        return 1 + model * len(self.setups) + setup

    def yardstick_of(self, index: int) -> int:
        """The pass that gives the true answer of the file that pass `index` runs."""
        return index and index - (index - 1) % len(self.setups)


@dataclass(frozen=True, eq=False)
class Task:
    """A chunk of the text to score, or a prompt to continue."""

    number: int
    ids: Integers
    is_prompt: bool


@dataclass(frozen=True, eq=False)
class Tasks:
    chunks: Integers  # [chunks, context]
    prompts: Sequence[Integers]

    def __len__(self) -> int:
        return len(self.chunks) + len(self.prompts)

    def __iter__(self) -> Iterator[Task]:
        for number, chunk in enumerate(self.chunks):
            yield Task(number, chunk, is_prompt=False)
        for number, prompt in enumerate(self.prompts, len(self.chunks)):
            yield Task(number, prompt, is_prompt=True)


def scored_tokens(context: int) -> int:
    """As in llama-perplexity, the first half of a chunk is only context for the second."""
    return context - 1 - context // 2


def cut_text(text: str, tokenizer: Tokenizer, context: int, most: int | None) -> Integers:
    """llama-perplexity's chunks: no overlap, no remainder, and BOS over each one's first token."""
    start = [tokenizer.bos] if tokenizer.adds_bos and tokenizer.bos is not None else []
    ids = np.array(start + _encode_start(text, tokenizer, context * (most or len(text))), np.int32)
    if len(ids) < MIN_CONTEXT:
        raise QdiffError(f"the text has only {len(ids)} tokens. Give a few thousand or more.")
    context = min(context, len(ids))
    chunks = ids[: len(ids) // context * context].reshape(-1, context)[:most].copy()
    chunks[:, : len(start)] = start
    return chunks


def _encode_start(text: str, tokenizer: Tokenizer, wanted: int) -> list[int]:
    """At least the text's first `wanted` tokens, without reading all of a long text for a few."""
    wanted += 1024  # A cut changes only the tokens near it.
    characters = 8 * wanted
    while True:
        ids = tokenizer.encode(text[:characters], special=False)
        if len(ids) >= wanted or characters >= len(text):
            return ids
        characters *= 2


def with_yardstick(setups: Sequence[Setup]) -> tuple[str, ...]:
    """The setups' names with the most precise first, which is `exact` unless one is given."""
    candidates = (
        str(setup)
        for name in YARDSTICKS
        for setup in setups
        if setup.numerics.name.partition(":")[0] == name and setup.form == "packed"
    )
    return tuple(dict.fromkeys([next(candidates, "exact"), *map(str, setups)]))


def fingerprint(files: Sequence[ModelFile], setups: Sequence[str]) -> str:
    """A hash of all that decides the logits. The environment can change what a setup means."""
    models = [(file.sha256(), read_architecture(file)) for file in files]
    formats = {tensor.format.name for file in files for tensor in file.tensors.values()}
    parsed = [_pinned(Setup.parse(setup), formats) for setup in setups]
    return hashlib.sha256(_spelled((__version__, models, parsed)).encode()).hexdigest()


def _pinned(setup: Setup, formats: set[str]) -> str:
    """Plain `exact` has meant other versions. It keeps its name while it has exact:1's bits."""
    version = setup.numerics.version
    if version and formats & (OWN_INTEGERS[version] ^ OWN_INTEGERS[1]):
        setup = replace(setup, numerics=NUMERICS[f"exact:{version}"])
    return str(setup)


def _spelled(value: Any) -> str:
    """`repr`, without the later fields that have their defaults: old journals must still match."""
    if isinstance(value, list):
        return f"[{', '.join(map(_spelled, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(_spelled, value))}{',' * (len(value) == 1)})"
    if not is_dataclass(value):
        return repr(value)
    kind, all_fields = type(value).__name__, fields(value)
    first = FIRST_FIELDS.get(kind, len(all_fields))
    # The rest of a family follows from its name.
    later = [] if kind == "Family" else all_fields[first:]
    shown = (
        *all_fields[:first],
        *(f for f in later if f.repr and getattr(value, f.name) != f.default),
    )
    return f"{kind}({', '.join(f'{f.name}={_spelled(getattr(value, f.name))}' for f in shown)})"
