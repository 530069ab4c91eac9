"""A loaded model."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal, overload

import numpy as np

from qdiff.arrays import Floats
from qdiff.backends import open_backend
from qdiff.engine.cache import KvCache
from qdiff.engine.choosing import Chooser
from qdiff.engine.draft import Draft, require_same_vocabulary
from qdiff.engine.generation import Generation, Step, collect, steps_of
from qdiff.engine.lock import FairLock
from qdiff.engine.offload import load_weights, open_split, split_of
from qdiff.engine.requests import Job, Request
from qdiff.engine.runner import Runner
from qdiff.engine.scheduler import Scheduler
from qdiff.engine.scoring import score_steps
from qdiff.engine.session import Session, call, checked_ids, feed_together
from qdiff.engine.speculation import Speculator
from qdiff.errors import QdiffError, require_count
from qdiff.files.model_file import ModelFile
from qdiff.numerics.sampling import Sampling
from qdiff.numerics.scores import Score
from qdiff.numerics.setup import Setup
from qdiff.sources import open_model
from qdiff.text.tokenizer import Tokenizer

GREEDY = Sampling()
MAX_TOKENS = 128
AHEAD = 4  # Tokens that other threads' steps may add to a generation before its own thread wakes.


def load(
    model: str | os.PathLike[str] | ModelFile,
    setup: str | Setup = "exact",
    *,
    threads: int | None = None,
    context: int | None = None,
    isa: str | None = None,
    cache_tokens: int | None = None,
    speculate: bool = True,
    draft: str | os.PathLike[str] | ModelFile | None = None,
    gpu_layers: int | None = None,
    cpu_moe: bool = False,
) -> "Model":
    """Open a GGUF under a setup such as `exact@cuda` or `candle-cpu+deq`.

    `threads` defaults to the physical cores, `context` to the one the model was trained with,
    and `isa` to `QDIFF_ISA` or else the best instruction set of this CPU. `cache_tokens` bounds the
    KV cache of all sequences together, which otherwise grows while there is memory.

    Under `exact`, generation guesses ahead where that is faster, which changes no bit: from the
    text's own repeats, and by a smaller `draft` model if one is given.

    On a GPU, `gpu_layers` and `cpu_moe` are llama.cpp's -ngl and --cpu-moe. The CPU runs the rest.
    """
    setup = Setup.parse(setup)
    split = split_of(setup, gpu_layers, cpu_moe)
    if context is not None:
        require_count("the context", context, 1)
    if cache_tokens is not None:
        require_count("cache_tokens", cache_tokens, 1)
    if draft is not None and not speculate:
        raise QdiffError("a draft model is for speculation, which is off. Leave one of them out.")
    if draft is not None and not setup.is_exact:
        raise QdiffError(
            f"a draft model would change the results of {setup}. Leave it out, or run exact."
        )
    file, small = open_model(model), None if draft is None else open_model(draft)
    if small:
        require_same_vocabulary(small, file)
    backend = open_split(setup, split, file, threads, isa)
    runner, *drafts = runners = [Runner(x, setup, backend) for x in (file, small) if x]
    load_weights(runners, split, cache_tokens or context)
    loaded = Model(runner, context, cache_tokens)
    if speculate and setup.is_exact:
        drafter = Draft(drafts[0], runner, cache_tokens) if drafts else None
        is_recurrent = loaded.scheduler.cache.is_recurrent
        loaded.scheduler.speculator = Speculator(is_recurrent, drafter, loaded.setup.device)
    return loaded


class Model:
    """A GGUF under one setup. Get one from `qdiff.load`. Any number of threads may use it."""

    def __init__(
        self,
        runner: Runner,
        context: int | None = None,
        cache_tokens: int | None = None,
        lock: FairLock | None = None,
    ) -> None:
        self.runner, self.file, self.setup = runner, runner.file, runner.setup
        self.vocabulary_size = runner.architecture.vocabulary
        self.context = context or runner.architecture.context
        with (lock := lock or FairLock()):
            runner.program(graph := runner.graph())
            cache = KvCache(runner.backend.new_pool(graph), graph, cache_tokens)
        self.scheduler = Scheduler(runner, cache, lock)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.file)

    def under(self, setup: str | Setup, file: ModelFile | None = None) -> "Model":
        """This model, or `file`, under another setup: on the same threads and weights if it can."""
        setup, backend, lock = Setup.parse(setup), self.runner.backend, self.scheduler.lock
        if _executor(setup) != _executor(self.setup):
            threads, isa = getattr(backend, "threads", None), getattr(backend, "isa", None)
            backend, lock = open_backend(setup, threads, isa), FairLock()
        if file is not None and file is not self.file:
            return Model(Runner(file, setup, backend), lock=lock)
        model = Model(Runner(self.file, setup, backend), self.context, lock=lock)
        if "tokenizer" in vars(self):
            model.tokenizer = self.tokenizer
        return model

    def session(self, capacity: int | None = None) -> Session:
        """An empty sequence with room for `capacity` tokens, by default the whole context."""
        if capacity is not None:
            require_count("the capacity", capacity, 1)
        return Session(self.scheduler, min(capacity or self.context, self.context))

    def logits(self, ids: Iterable[int], last: int | None = None) -> Floats:
        """Float32 [len(ids), vocabulary], or only the `last` few rows."""
        return self.logits_batch([ids], last)[0]

    def logits_batch(self, batch: Iterable[Iterable[int]], last: int | None = None) -> list[Floats]:
        """`logits` for sequences of any lengths, run together."""
        prompts = [self._checked(ids) for ids in batch]
        return feed_together([self.session(len(ids)) for ids in prompts], prompts, last)

    def score(self, ids: Iterable[int], last: int | None = None, *, top: int = 0) -> list[Score]:
        """The log-probability of each id but the first, or of the `last` few. Holds no logits."""
        tokens = checked_ids(ids, self.vocabulary_size, self.context + 1)  # The last is not fed.
        require_count("last", last := len(tokens) if last is None else last)
        require_count("top", top)
        return [one for block in score_steps(self.session(), tokens, last, top) for one in block]

    def taps(self, ids: Iterable[int], names: Iterable[str]) -> dict[str, Floats]:
        """`logits` and the named values inside the forward pass, each [len(ids), width]."""
        tokens, names = self._checked(ids), tuple(name for name in names if name != "logits")
        known = self.runner.graph(len(tokens), len(tokens)).named
        for name in names:
            if name not in known or "~" in name:
                raise QdiffError(f"this model has no tap {name!r}. Try embed or blk.0.attn_q.")
        steps = [values for _, values in call([self.session()], [tokens], None, names)]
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
        job = self._job(ids, max_tokens, sampling, ignore_eos, session, False, digest)
        requests = self._submit(job, session, AHEAD)
        (result,) = collect(self.scheduler, requests, self.tokenizer, digest)
        if isinstance(result, QdiffError):
            raise result
        return result

    @overload
    def generate_batch(
        self,
        batch: Iterable[Iterable[int]],
        max_tokens: int = ...,
        *,
        sampling: Sampling | Sequence[Sampling] = ...,
        ignore_eos: bool = ...,
        digest: bool = ...,
        return_errors: Literal[False] = ...,
    ) -> list[Generation]: ...

    @overload
    def generate_batch(
        self,
        batch: Iterable[Iterable[int]],
        max_tokens: int = ...,
        *,
        sampling: Sampling | Sequence[Sampling] = ...,
        ignore_eos: bool = ...,
        digest: bool = ...,
        return_errors: bool,
    ) -> Sequence[Generation | QdiffError]: ...

    def generate_batch(
        self,
        batch: Iterable[Iterable[int]],
        max_tokens: int = MAX_TOKENS,
        *,
        sampling: Sampling | Sequence[Sampling] = GREEDY,
        ignore_eos: bool = False,
        digest: bool = False,
        return_errors: bool = False,
    ) -> Sequence[Generation | QdiffError]:
        """`generate` for several prompts, run together, with one `sampling` or one for each.

        If a prompt fails as it runs, its error is raised, or with `return_errors` is its result.
        """
        prompts = list(batch)
        samplings = [sampling] * len(prompts) if isinstance(sampling, Sampling) else sampling
        if len(samplings) != len(prompts):
            raise QdiffError(
                f"there are {len(samplings)} samplings for {len(prompts)} prompts. "
                "Give one for all, or one for each."
            )
        pairs = zip(prompts, samplings, strict=True)
        jobs = [
            self._job(ids, max_tokens, own, ignore_eos, None, False, digest) for ids, own in pairs
        ]
        results = collect(
            self.scheduler, self.scheduler.submit(jobs, AHEAD), self.tokenizer, digest
        )
        for index, result in enumerate(results):
            if isinstance(result, QdiffError) and not return_errors:
                raise QdiffError(f"prompt {index}: {result}") from result
        return results

    def stream(
        self,
        ids: Iterable[int],
        max_tokens: int = MAX_TOKENS,
        *,
        sampling: Sampling = GREEDY,
        session: Session | None = None,
        ignore_eos: bool = False,
    ) -> Iterator[Step]:
        """As `generate`, a token at a time. Closing or dropping the stream cancels it."""
        job = self._job(ids, max_tokens, sampling, ignore_eos, session)
        # A session must never hold tokens that its stream has not yet given.
        return self._stream(replace(job, speculates=session is None), session)

    def _stream(self, job: Job, session: Session | None) -> Iterator[Step]:
        (request,) = requests = self._submit(job, session, 1)
        changes = 0 if session is None else session._changes
        for count, (_, step) in enumerate(steps_of(self.scheduler, requests, self.tokenizer), 1):
            yield step
            if session is not None and not (step.token in job.stop_ids or count == job.max_tokens):
                session._require_unchanged(changes)
        if request.error:
            raise request.error

    def _job(
        self,
        ids: Iterable[int],
        max_tokens: int,
        sampling: Sampling,
        ignore_eos: bool,
        session: Session | None = None,
        keeps_logits: bool = True,
        hashed: bool = False,
    ) -> Job:
        require_count("max_tokens", max_tokens)
        if session is not None and session._scheduler is not self.scheduler:
            raise QdiffError(
                "that session is another model's. Get one from this model's session()."
            )
        room = self.context if session is None else session.capacity
        prompt = checked_ids(ids, self.vocabulary_size, room)
        chooser = Chooser(sampling, self.tokenizer, self.vocabulary_size, len(prompt))
        return Job(
            prompt,
            min(max_tokens, room + 1 - len(prompt)),  # The last token is not fed.
            chooser,
            () if ignore_eos else self.tokenizer.stop_ids,
            None if session is None else session._sequence,
            sampling if chooser.only_draws else None,
            keeps_logits,
            hashed,
            guessing=sampling,
        )

    def _submit(self, job: Job, session: Session | None, ahead: int) -> list[Request]:
        if session is None or not job.max_tokens:
            return self.scheduler.submit([job], ahead)
        session.keep_prefix(job.prompt[:-1])
        (session._request,) = requests = self.scheduler.submit([job], ahead)
        return requests

    def _checked(self, ids: Iterable[int]) -> list[int]:
        return checked_ids(ids, self.vocabulary_size, self.context)


def _executor(setup: Setup) -> str:
    return "numpy" if setup.numerics.arithmetic == "float64" else setup.device
