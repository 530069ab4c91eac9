"""A response that is generated. Each API says how its events and its whole are written."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from qdiff.engine.session import Session
from qdiff.numerics.scores import Score
from qdiff.runs.served.reading import piece_of, spelling
from qdiff.server.answer import Answer, News
from qdiff.server.asking import Ask
from qdiff.server.errors import Json
from qdiff.server.fields import Fields
from qdiff.server.service import Service
from qdiff.server.worker import Pass, Task, Worker


class Reply(Task):
    def __init__(self, service: Service, fields: Fields, ask: Ask) -> None:
        """A subclass reads its own fields first."""
        super().__init__()
        fields.finish()
        self.service, self.ask, self._ignored = service, ask, fields.ignored
        self.id, self.created = secrets.token_hex(12), int(time.time())
        seeds = [(ask.sampling.seed + number) % 2**64 for number in range(ask.n)]
        pairs = [(prompt, replace(ask.sampling, seed=s)) for prompt in ask.prompts for s in seeds]
        self.answers = [Answer(service, ask, index, *pair) for index, pair in enumerate(pairs)]
        self.streams, self.size = ask.streams, len(pairs)
        self._accepted, self._first_token = time.monotonic(), 0.0

    @abstractmethod
    def events(self, answer: Answer, news: News) -> Iterable[Json]:
        """A stream's events for one token. Each is written before the next is asked for."""

    def start(self, worker: Worker) -> None:
        for answer in self.answers:
            if self.ask.reading.echo and self.ask.top is not None:
                steps = partial(self._echo, worker, answer)
                self.passes.append(Pass(len(answer.prompt.ids), steps))
            else:
                answer.submit(partial(worker.announce, self))

    def _echo(self, worker: Worker, answer: Answer, session: Session) -> Iterator[None]:
        yield from answer.score_prompt(session)
        # An evaluation asks for one token more, which is not worth a second prefill.
        goes_on = self.ask.max_tokens == 1 and worker.interleaves and worker.model.setup.is_exact
        request = answer.submit(partial(worker.announce, self), session if goes_on else None)
        while goes_on and not request.done:
            yield

    def take(self) -> Iterator[Json]:
        self._first_token = self._first_token or time.monotonic()
        for answer in self.answers:
            for news in answer.take():
                yield from self.events(answer, news) if self.streams else ()

    @property
    def is_done(self) -> bool:
        return all(answer.is_done for answer in self.answers)

    def cancel(self) -> None:
        for answer in self.answers:
            answer.cancel()
        super().cancel()

    def counts(self) -> tuple[int, int, int]:
        firsts = self.answers[:: self.ask.n]
        return (
            sum(len(answer.prompt.ids) for answer in firsts),
            sum(answer.cached for answer in firsts),
            sum(len(answer.generated) for answer in self.answers),
        )

    def timings(self) -> Json:
        """As llama-server's, which front ends show. The prompt's time includes any wait."""
        (prompt, cached, generated), now = self.counts(), time.monotonic()
        first, timings = self._first_token or now, dict[str, float](cache_n=cached)
        for name, count, steps, seconds in (
            ("prompt", prompt - cached, prompt - cached, first - self._accepted),
            ("predicted", generated, max(0, generated - 1), now - first),
        ):
            timings |= {f"{name}_n": count, f"{name}_ms": round(seconds * 1000, 3)}
            timings[f"{name}_per_second"] = round(steps / seconds, 2) if seconds else 0.0
        return {"timings": timings}

    def stamp(self) -> Json:
        digests = [answer.digest for answer in self.answers]
        stamp = self.service.stamp(self.ask.sampling.seed, digests, self._ignored)
        if self.ask.receipt:
            stamp["receipts"] = [answer.receipt() for answer in self.answers]
        return {"qdiff": stamp}

    def logprobs(self, scores: Iterable[Score]) -> list[Json]:
        """As OpenAI's chats have them, and with each token's id, as llama-server adds it."""

        def entry(token: int, logprob: float) -> Json:
            piece = piece_of(token, self.service.tokenizer)
            return {"id": token, "token": spelling(piece), "bytes": [*piece], "logprob": logprob}

        return [
            entry(each.token, each.logprob) | {"top_logprobs": [entry(*pair) for pair in each.top]}
            for each in scores
        ]
