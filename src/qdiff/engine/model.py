"""A loaded model."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from qdiff.arrays import Floats
from qdiff.backends import open_backend
from qdiff.engine.generation import Generation, Step, collect, decode
from qdiff.engine.runner import Feed, Runner
from qdiff.engine.session import Session, checked_ids, feed_together
from qdiff.errors import QdiffError, require_count
from qdiff.files.model_file import ModelFile
from qdiff.numerics.sampling import Sampling
from qdiff.numerics.setup import Setup
from qdiff.sources import open_model
from qdiff.text.tokenizer import Tokenizer

GREEDY = Sampling()
MAX_TOKENS = 128


def load(
    model: str | os.PathLike[str] | ModelFile,
    setup: str | Setup = "exact",
    *,
    threads: int | None = None,
    context: int | None = None,
    isa: str | None = None,
) -> "Model":
    """Open a GGUF under a setup such as `exact@cuda` or `candle-cpu+deq`.

    `threads` defaults to the physical cores, `context` to the one the model was trained with,
    and `isa` to `QDIFF_ISA` or else the best instruction set of this CPU.
    """
    setup = Setup.parse(setup)
    if context is not None:
        require_count("the context", context, 1)
    file = open_model(model)
    return Model(Runner(file, setup, open_backend(setup, threads, isa)), context)


class Model:
    """A GGUF under one setup. Get one from `qdiff.load`, and use it from one thread at a time."""

    def __init__(self, runner: Runner, context: int | None = None) -> None:
        self.runner, self.file, self.setup = runner, runner.file, runner.setup
        self.vocabulary_size = runner.architecture.vocabulary
        self.context = context or runner.architecture.context
        runner.program(runner.graph())

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.file)

    def session(self, capacity: int | None = None) -> Session:
        """An empty sequence with room for `capacity` tokens, by default the whole context."""
        if capacity is not None:
            require_count("the capacity", capacity, 1)
        return Session(self.runner, min(capacity or self.context, self.context))

    def logits(self, ids: Iterable[int], last: int | None = None) -> Floats:
        """Float32 [len(ids), vocabulary], or only the `last` few rows."""
        return self.logits_batch([ids], last)[0]

    def logits_batch(self, batch: Iterable[Iterable[int]], last: int | None = None) -> list[Floats]:
        """`logits` for sequences of any lengths, run together."""
        prompts = [self._checked(ids) for ids in batch]
        return feed_together([self.session(len(ids)) for ids in prompts], prompts, last)

    def taps(self, ids: Iterable[int], names: Iterable[str]) -> dict[str, Floats]:
        """`logits` and the named values inside the forward pass, each [len(ids), width]."""
        tokens, names = self._checked(ids), tuple(name for name in names if name != "logits")
        known = self.runner.graph(len(tokens), len(tokens)).named
        for name in names:
            if name not in known or "~" in name:
                raise QdiffError(f"this model has no tap {name!r}. Try embed or blk.0.attn_q.")
        feed = Feed(self.runner.new_cache(len(tokens)), 0, tokens, len(tokens))
        steps = [values for _, values in self.runner.call([feed], names)]
        return {name: np.vstack([values[name] for values in steps]) for name in steps[0]}

    def generate(
        self,
        ids: Iterable[int],
        max_tokens: int = MAX_TOKENS,
        *,
        sampling: Sampling = GREEDY,
        session: Session | None = None,
        ignore_eos: bool = False,
        digest: bool = False,
    ) -> Generation:
        """Continue `ids` up to a token that ends the text, `max_tokens` or the context's end.

        A `session` keeps its cache between calls, and whatever start it shares with `ids` is not
        computed again.
        """
        return self._generate([ids], max_tokens, sampling, session, ignore_eos, digest)[0]

    def generate_batch(
        self,
        batch: Iterable[Iterable[int]],
        max_tokens: int = MAX_TOKENS,
        *,
        sampling: Sampling = GREEDY,
        ignore_eos: bool = False,
        digest: bool = False,
    ) -> list[Generation]:
        """`generate` for several prompts, run together."""
        return self._generate(batch, max_tokens, sampling, None, ignore_eos, digest)

    def stream(
        self,
        ids: Iterable[int],
        max_tokens: int = MAX_TOKENS,
        *,
        sampling: Sampling = GREEDY,
        session: Session | None = None,
        ignore_eos: bool = False,
    ) -> Iterator[Step]:
        """As `generate`, a token at a time."""
        steps = self._steps([self._checked(ids)], max_tokens, sampling, session, ignore_eos)
        return (step for _, step in steps)

    def _generate(
        self,
        batch: Iterable[Iterable[int]],
        max_tokens: int,
        sampling: Sampling,
        session: Session | None,
        ignore_eos: bool,
        digest: bool,
    ) -> list[Generation]:
        prompts = [self._checked(ids) for ids in batch]
        steps = self._steps(prompts, max_tokens, sampling, session, ignore_eos)
        return collect(prompts, steps, digest)

    def _steps(
        self,
        prompts: Sequence[list[int]],
        max_tokens: int,
        sampling: Sampling,
        session: Session | None,
        ignore_eos: bool,
    ) -> Iterator[tuple[int, Step]]:
        require_count("max_tokens", max_tokens)
        if session is None:
            sessions = [self.session(len(prompt) + max_tokens) for prompt in prompts]
        elif session._runner is self.runner:
            checked_ids(prompts[0], self.vocabulary_size, session.capacity)
            sessions = [session]
        else:
            raise QdiffError(
                "that session is another model's. Get one from this model's session()."
            )
        return decode(sessions, prompts, max_tokens, sampling, self.tokenizer, ignore_eos)

    def _checked(self, ids: Iterable[int]) -> list[int]:
        return checked_ids(ids, self.vocabulary_size, self.context)
