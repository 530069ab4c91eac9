"""One run of one engine."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import MappingProxyType

import numpy as np

from qdiff.arrays import Array, Floats, Integers
from qdiff.errors import QdiffError
from qdiff.numerics.sampling import Sampling
from qdiff.runs import shapes
from qdiff.runs.containers import write_container
from qdiff.runs.rows import row_of

VERSION = 1
ARRAYS = ("tokens", "logits", "top_ids", "top_logprobs", "positions", "batch_sizes")
NUMBERS = ("prompt_length", "next_token")
NOTES = ("prompt_text", "text", "engine", "model_sha256", "setup", "digest", "machine")
LOGPROB_SLACK = 0.05  # How far from 1 a row's probabilities may sum. BF16 needs most of it.


@dataclass(frozen=True)
class Truncation:
    """A server read only a part of the prompt, and so answered another question."""

    words: str
    cure: str


@dataclass(frozen=True, eq=False)
class Run:
    """The fields hold what was recorded, or None. The properties fill in the defaults.

    Arrays may be lists, of any integer or float type, and may have a leading batch axis.
    """

    tokens: Integers  # Every id fed to the model, prompt first.
    logits: Floats | None = field(default=None, repr=False)  # Or log-probabilities.
    # The best few of each row. A short row is padded with the id -1.
    top_ids: Integers | None = field(default=None, repr=False)
    top_logprobs: Floats | None = field(default=None, repr=False)
    positions: Integers | None = None
    prompt_length: int | None = None
    batch_sizes: Integers | None = None
    next_token: int | None = None  # Chosen after the last of `tokens`, and so never fed.
    # Each is [tokens, width]. One with fewer rows has those of the last tokens.
    taps: Mapping[str, Floats] = field(default_factory=dict, repr=False)

    prompt_text: str | None = None  # All that the engine was to tokenize, after any template.
    text: str | None = None  # What came out.
    engine: str | None = None  # For people.
    sampling: Sampling | None = None
    followed: bool = False  # The tokens after the prompt were given to the engine, not chosen.

    model_sha256: str | None = None
    setup: str | None = None  # Only qdiff's own runs have this and the rest.
    step_hashes: tuple[bytes, ...] = field(default=(), repr=False)  # One for each generated token.
    digest: str | None = None
    machine: str | None = None
    path: Path | None = None  # The file that it was read from.
    # What reading it had to assume or leave out, in sentences. These are not saved.
    remarks: tuple[str, ...] = ()
    truncation: Truncation | None = None
    transcribed: bool = False  # The tokens after the prompt were inferred from `text`.

    def __post_init__(self) -> None:
        def settle(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        for name in (*ARRAYS, *NUMBERS):
            if (value := getattr(self, name)) is None:
                continue
            if name in NUMBERS:
                settle(name, shapes.number(name, value))
            elif name in ("logits", "top_logprobs"):
                settle(name, shapes.rows(name, value))
            else:
                settle(name, shapes.integers(name, value, axes=2 if name == "top_ids" else 1))
        settle("taps", MappingProxyType({n: shapes.rows(n, x) for n, x in self.taps.items()}))
        self._check_counts()

    @property
    def name(self) -> str:
        return str(self.path or self.setup or self.engine or "the run")

    @property
    def is_text(self) -> bool:
        """Whether all that is known of the output is its text."""
        has_more = self.generated or self.taps or self._row_count
        return self.transcribed or (bool(self.text) and not has_more)

    @cached_property
    def row_positions(self) -> Integers:
        """The position of the token that each row of `logits` or `top_ids` comes after."""
        if self.positions is not None:
            return self.positions
        return np.arange(len(self.tokens) - self._row_count, len(self.tokens))

    @property
    def prompt(self) -> list[int]:
        if self.prompt_length is None and self._row_count:
            return self.tokens[: self.row_positions[0] + 1].tolist()
        return self.tokens[: self.prompt_length].tolist()

    @property
    def generated(self) -> list[int]:
        last = [] if self.next_token is None else [self.next_token]
        return self.tokens[len(self.prompt) :].tolist() + last

    @property
    def calls(self) -> list[int]:
        """The tokens in each call of the engine."""
        if self.batch_sizes is not None:
            return self.batch_sizes.tolist()
        return [len(self.prompt)] + [1] * (len(self.tokens) - len(self.prompt))

    @cached_property
    def holds_logprobs(self) -> bool:
        """Whether the rows are log-probabilities. They differ from logits by a number per row."""
        if self.logits is None:
            return self.top_logprobs is not None
        with np.errstate(all="ignore"):
            rows = (row_of(self.logits, index) for index in range(len(self.logits)))
            return all(abs(np.exp(row).sum() - 1) < LOGPROB_SLACK for row in rows)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a run file: `.npz` if the name ends so, else safetensors."""
        arrays: dict[str, Array] = dict(self.taps)
        for name in (*ARRAYS, *NUMBERS):
            if (value := getattr(self, name)) is not None:
                array = np.asarray(value)
                arrays[name] = array.astype(np.int32) if array.dtype.kind == "i" else array
        if self.step_hashes:
            joined = np.frombuffer(b"".join(self.step_hashes), np.uint8)
            arrays["step_hashes"] = joined.reshape(len(self.step_hashes), -1)
        notes = {"qdiff_version": str(VERSION)}
        notes |= {name: note for name in NOTES if (note := getattr(self, name)) is not None}
        if self.sampling:
            notes["sampling"] = json.dumps(self.sampling.as_json())
        if self.followed:
            notes["followed"] = "true"
        write_container(Path(path), arrays, notes)

    @property
    def _row_count(self) -> int:
        rows = self.top_ids if self.logits is None else self.logits
        return 0 if rows is None else len(rows)

    def _check_counts(self) -> None:
        count, rows = len(self.tokens), self._row_count
        if not count:
            raise QdiffError("tokens is empty. Save every id that the model was fed.")
        tops = [None if x is None else list(x.shape) for x in (self.top_ids, self.top_logprobs)]
        if tops[0] != tops[1] or (tops[0] and tops[0][0] != rows):
            raise QdiffError(
                f"top_ids has the shape {tops[0]} and top_logprobs {tops[1]}. "
                f"Save both, each as [{rows or 'rows'}, the best few]."
            )
        for name, held in {"logits": rows, **{n: len(x) for n, x in self.taps.items()}}.items():
            if held > count:
                raise QdiffError(
                    f"{name} has {held} rows for {count} tokens. Save a row per position, "
                    "and in tokens every id that was fed, the generated ones too."
                )
        if (at := self.positions) is not None:
            if len(at) != rows:
                raise QdiffError(f"there are {len(at)} positions for {rows} rows. Give one a row.")
            if rows and (at[0] < 0 or at[-1] >= count or (np.diff(at) < 1).any()):
                raise QdiffError(f"positions must rise, from 0 to at most {count - 1}.")
        if self.prompt_length is not None and not 1 <= self.prompt_length <= count:
            raise QdiffError(f"prompt_length is {self.prompt_length}. It must be 1 to {count}.")
        if self.batch_sizes is not None and (sum(self.calls) != count or min(self.calls) < 1):
            raise QdiffError(f"batch_sizes must be 1 or more, and add up to the {count} tokens.")
