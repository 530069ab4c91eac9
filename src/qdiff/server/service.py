"""The model that is served, with the settings of the command line."""

import datetime
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from qdiff.engine.model import GREEDY, Model
from qdiff.engine.scoring import pooling_of
from qdiff.errors import QdiffError
from qdiff.numerics.sampling import Sampling
from qdiff.numerics.scores import Pooling
from qdiff.runs.recording import provenance
from qdiff.server import limits
from qdiff.server.errors import Json, Refusal
from qdiff.text.prompt import Prompt, build_prompt


@dataclass(frozen=True)
class Settings:
    alias: str | None = None
    sampling: Sampling = GREEDY  # This and the next two are for requests that do not say.
    draws_seed: bool = False
    max_tokens: int | None = None
    template: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # For the template.
    date: datetime.date | None = None
    parse_special: bool = False
    pooling: Pooling | None = None
    queue: int = limits.QUEUE
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    hosts: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()


class Service:
    def __init__(self, model: Model, settings: Settings) -> None:
        self.model, self.settings, self.tokenizer = model, settings, model.tokenizer
        self.name = settings.alias or model.file.path.name
        self.notes = provenance(model)  # What a receipt says of where it was made.
        self.numerics = self.notes["setup"].partition("@")[0]
        self._longest_token = max([1, *map(len, self.tokenizer.vocabulary.tokens)])

    @property
    def pooling(self) -> Pooling | None:
        return self.settings.pooling or pooling_of(self.model.file)

    def warm_up(self) -> Iterator[str]:
        """Do what the first request would wait for, and tell what no request will be able to do."""
        model, runner = self.model, self.model.runner
        if load_kernels := getattr(runner.program(runner.graph()), "load_kernels", None):
            load_kernels()
        model.generate([0], 2, sampling=Sampling(1, top_p=0.5), ignore_eos=True, digest=True)
        try:
            self.tokenizer.encode("Hello")
            build_prompt(
                self.model.file,
                self.tokenizer,
                messages=[{"role": "user", "content": "Hello"}],
                template=self.settings.template,
                variables=self.settings.variables,
            )
        except QdiffError as error:
            if self.settings.template is not None:
                raise
            yield f"Chats may be refused: {error}"

    def stamp(self, seed: int | None, digests: list[str], ignored: list[str]) -> Json:
        """The `qdiff` object of a response."""
        return {
            "numerics": self.numerics,
            "model_sha256": self.notes["model_sha256"],
            "seed": seed,
            "digests": digests,
            **({"emulated": True} if self.model.setup.emulated else {}),
            **({"ignored": ignored} if ignored else {}),
        }

    def require_short(self, characters: int, param: str) -> None:
        """Spares the tokenizer a text that not even its longest tokens could fit."""
        if (least := characters // self._longest_token) > self.model.context:
            raise self._too_long(f"at least {least}", param)

    def require_room(self, prompt: Prompt, param: str) -> None:
        if len(prompt.ids) > self.model.context:
            raise self._too_long(len(prompt.ids), param)

    def _too_long(self, count: int | str, param: str) -> Refusal:
        # Clients look for these words, or for the code, and then shorten their history.
        return Refusal(
            f"prompt is too long: {count} tokens > {self.model.context} maximum context length. "
            "Shorten it, or raise the server's context (-c).",
            param=param,
            code="context_length_exceeded",
        )
