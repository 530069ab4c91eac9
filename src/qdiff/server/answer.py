"""One choice of a response: its job in the scheduler, and all that has come of it."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from blake3 import blake3

from qdiff.arrays import Floats
from qdiff.engine.requests import Job, Request
from qdiff.engine.scoring import score_steps
from qdiff.engine.session import Session
from qdiff.numerics.digest import run_digest
from qdiff.numerics.sampling import Sampling
from qdiff.numerics.scores import Score, score
from qdiff.runs.served.reading import Part, Reader
from qdiff.runs.served.receipts import Receipt, run_of
from qdiff.server.asking import Ask
from qdiff.server.errors import Json
from qdiff.server.service import Service
from qdiff.text.prompt import Prompt
from qdiff.text.replies import Reasoning, ToolCall

AHEAD = 64  # With this many tokens unread, a job pauses. A GPU makes fewer in a worker's round.


@dataclass(frozen=True)
class News:
    """What one token adds. Every token has its own, so no stream is cut otherwise under load."""

    parts: list[Part]
    scores: list[Score]


class Answer:
    """`submit` and `score_prompt` run on the worker's thread, and the rest on the event loop."""

    def __init__(
        self, service: Service, ask: Ask, index: int, prompt: Prompt, sampling: Sampling
    ) -> None:
        self.index, self.prompt, self.sampling = index, prompt, sampling
        self._service, self._ask = service, ask
        self.reader = Reader(ask.reading, service.model.file, service.tokenizer, prompt.text)
        self.generated: list[int] = []
        self.parts: list[Part] = []
        self.scores: list[Score] = []  # Those of the generated tokens.
        self.prompt_scores: list[Score] = []
        self.cached = self.reasoning_tokens = 0
        self.is_done = False
        self._hashes: list[bytes] = []
        self._unread_scores: deque[Score] = deque()
        self._job = self._make_job()
        self._request: Request | None = None
        self._cancelled = False

    def _make_job(self) -> Job:
        ask, top, scores = self._ask, self._ask.top, self._unread_scores
        job = self._service.model._job(
            self.prompt.ids,
            ask.max_tokens,
            self.sampling,
            ask.reading.ignore_eos,
            keeps_logits=False,
            hashed=True,
        )
        if top is None:
            return job

        def choose(logits: Floats, tokens: list[int]) -> int:
            scores.append(score(logits, token := job.choose(logits, tokens), top))
            return token

        return replace(job, choose=choose, sampling=None)

    def submit(self, notify: Callable[[bool], None], session: Session | None = None) -> Request:
        """`notify` learns whether the news is urgent."""
        is_first = True

        def on_news() -> None:
            nonlocal is_first
            if not (request := self._request):  # It is cancelled.
                return
            if is_first and session is None and not request.error:
                self.cached = max(0, len(self.prompt.ids) - request.computed)
            notify(is_first or request.done)
            is_first = False

        job = self._job if session is None else replace(self._job, sequence=session._sequence)
        (request,) = self._service.model.scheduler.submit([job], AHEAD, on_news)
        self._request = request
        if self._cancelled:
            self.cancel()
        if request.done:
            notify(True)
        return request

    def score_prompt(self, session: Session) -> Iterator[None]:
        ids = list(self.prompt.ids)
        for scores in score_steps(session, ids, len(ids), self._ask.top or 0):
            self.prompt_scores += scores
            yield

    def cancel(self) -> None:
        self._cancelled = True
        if request := self._request:
            request.cancel()
            self._request = None  # Its callback leads back here, and a cycle is freed only late.

    def take(self) -> Iterator[News]:
        """`is_done` is set before the last one comes."""
        if (request := self._request) is None:
            return
        was_done = request.done
        for choice in request.take():
            self.generated.append(choice.token)
            assert choice.hash
            self._hashes.append(choice.hash)
            scores = [] if self._ask.top is None else [self._unread_scores.popleft()]
            parts = self.reader.push(choice.token, choice.is_last)
            self.parts += parts
            self.scores += scores
            if parts and isinstance(parts[0], Reasoning):
                self.reasoning_tokens = len(self.generated)
            self.is_done = choice.is_last or self.reader.ended
            yield News(parts, scores)
            if self.is_done:
                return self.cancel()
        if was_done and request.error:
            raise request.error
        if was_done and not self._ask.max_tokens:
            self.is_done = True
            yield News([], [])
            self.cancel()

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def finish_reason(self) -> str | None:
        if not self.is_done:
            return None
        return "length" if not self.reader.ended else "tool_calls" if self.calls else "stop"

    def call_id(self, number: int) -> str:
        """Not random: some templates print it, and the next turn's answer would then vary."""
        named = repr((self.prompt.ids, self.sampling.seed, number, self.calls[number]))
        return blake3(named.encode()).hexdigest(12)

    @cached_property
    def digest(self) -> str:
        return run_digest(self.prompt.ids, self.generated, self._hashes)

    def receipt(self) -> Json:
        run = run_of(
            self.prompt.ids,
            self.generated,
            sampling=self.sampling,
            step_hashes=tuple(self._hashes),
            digest=self.digest,
            **self._service.notes,
        )
        return Receipt(run, self.prompt.text, self._ask.reading).as_json()
