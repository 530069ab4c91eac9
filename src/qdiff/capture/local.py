"""The greedy loop that records an engine on this machine."""

import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from qdiff.arrays import Floats
from qdiff.capture.taps import Taps
from qdiff.engine.model import GREEDY
from qdiff.errors import QdiffError
from qdiff.families.architecture import read_architecture
from qdiff.files.model_file import ModelFile
from qdiff.runs.recording import PromptLike, as_prompt
from qdiff.runs.rows import RowStore
from qdiff.runs.run import Run
from qdiff.runs.sizes import vocabulary_and_context, why_not_runnable
from qdiff.sources import open_model
from qdiff.text.prompt import Prompt
from qdiff.text.tokenizer import Tokenizer

MAX_TOKENS = 32
PROMPT_ROWS = 512  # Rows of logits kept from a prompt's end. More would only fill the disk.


class LocalEngine(ABC):
    """Loads once and records many runs. Close it, or use it in a `with` block."""

    description: str
    context: int | None = None
    notes: tuple[str, ...] = ()  # On settings that were given, and not applied.

    def __init__(self, model: str | os.PathLike[str] | ModelFile) -> None:
        self.file = open_model(model)
        # An engine may run a model that qdiff cannot. Only its taps need the architecture.
        self._why_not_runnable = why_not_runnable(self.file)
        self._architecture = None if self._why_not_runnable else read_architecture(self.file)
        self._vocabulary, self._trained_context = vocabulary_and_context(self.file)
        self._tokenizer = Tokenizer(self.file)

    def run(self, prompt: PromptLike, max_tokens: int = MAX_TOKENS, *, taps: bool = False) -> Run:
        """Read a text or ids, and generate greedily. Given a `Run`, follow its tokens.

        The run has the logits of the prompt too, and with `taps` every operation's output.
        """
        if max_tokens < 0:
            raise QdiffError(f"cannot generate {max_tokens} tokens. Ask for 0 or more.")
        given = as_prompt(prompt, self.file, self._tokenizer, self.context)
        followed = prompt if isinstance(prompt, Run) else None
        if followed:
            tokens = list(as_prompt(followed.tokens, self.file, self._tokenizer, self.context).ids)
            calls, last, length = followed.calls, followed.next_token, len(given.ids)
            capacity = len(tokens)
        else:
            tokens = self._tokenize(given) if given.text else list(given.ids)
            calls, last, length = [len(tokens)], None, len(tokens)
            context = self.context or self._trained_context
            capacity = max(length, min(length + max_tokens - 1, context))

        if taps and self._why_not_runnable:
            raise QdiffError(f"{self._why_not_runnable} It can be captured, but without --taps.")
        fit = Taps(self.file, self._architecture).fit if taps and self._architecture else dict
        self._begin(capacity, taps)
        values: dict[str, RowStore] = defaultdict(RowStore)
        latest: dict[str, Floats] = {}
        sizes: list[int] = []
        first_row = 0 if taps else max(0, length - PROMPT_ROWS)

        def feed(start: int, counts: Iterable[int]) -> None:
            for count in counts:
                wanted = min(count, max(0, start + count - first_row))
                found = self._feed(tokens[start : start + count], start, wanted)
                for name, rows in fit(found).items():
                    values[name].append(rows.astype(np.float32, copy=False))
                    latest[name] = rows
                sizes.append(count)
                start += count

        feed(0, [part for count in calls for part in self._split(count)])
        while max_tokens and not followed:
            last = int(latest["logits"][-1].argmax())
            if len(tokens) == capacity or last in self._tokenizer.stop_ids:
                break
            tokens.append(last)
            feed(len(tokens) - 1, [1])

        arrays = {n: rows.finish(np.float32, -1, latest[n].shape[1]) for n, rows in values.items()}
        generated = tokens[length:] + ([] if last is None else [last])
        return Run(
            np.array(tokens),
            arrays.pop("logits"),
            prompt_length=length,
            batch_sizes=np.array(sizes),
            next_token=last,
            taps=arrays,
            prompt_text=followed.prompt_text if followed else given.text or None,
            text=self._tokenizer.decode(generated, special=False),
            engine=self.description,
            sampling=GREEDY,
            followed=followed is not None,
            remarks=self.notes,
            model_sha256=self.file.sha256(),
        )

    @abstractmethod
    def close(self) -> None:
        """Release the engine's memory."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _tokenize(self, prompt: Prompt) -> list[int]:
        return list(prompt.ids)

    def _split(self, count: int) -> list[int]:
        """The batches in which the engine computes a call of `count` tokens."""
        return [count]

    @abstractmethod
    def _begin(self, capacity: int, taps: bool) -> None:
        """Start an empty sequence."""

    @abstractmethod
    def _feed(self, ids: Sequence[int], start: int, wanted: int) -> dict[str, Floats]:
        """`logits` for the last `wanted` of `ids`, and any taps."""
