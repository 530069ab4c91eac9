"""What OpenAI's chat completions and plain completions share: choices, chunks and usage."""

from abc import abstractmethod
from collections.abc import Iterator

from qdiff.server.answer import Answer, News
from qdiff.server.asking import Ask
from qdiff.server.errors import Json
from qdiff.server.fields import Fields
from qdiff.server.reply import Reply
from qdiff.server.service import Service


class Choices(Reply):
    last_line = b"data: [DONE]\n\n"
    id_prefix: str
    objects: tuple[str, str]  # What the whole is called, and a chunk.

    def __init__(self, service: Service, fields: Fields, ask: Ask) -> None:
        options = fields.inner("stream_options")
        self._ends_with_usage = options.get("include_usage", bool)
        self._always_has_usage = options.get("continuous_usage_stats", bool)
        super().__init__(service, fields, ask)

    @abstractmethod
    def choice(self, answer: Answer) -> Json: ...

    @abstractmethod
    def deltas(self, answer: Answer, news: News) -> Iterator[Json]:
        """What a token adds to a choice. Of the last token's, the last tells of the end."""

    def whole(self) -> Json:
        choices = [
            {"index": answer.index, **self.choice(answer), "finish_reason": answer.finish_reason}
            for answer in self.answers
        ]
        return self._envelope(choices) | self._usage() | self.timings() | self.stamp()

    def events(self, answer: Answer, news: News) -> Iterator[Json]:
        deltas = list(self.deltas(answer, news))
        for delta in deltas:
            reason = answer.finish_reason if delta is deltas[-1] else None
            chunk = self._envelope([{"index": answer.index, **delta, "finish_reason": reason}])
            if self._always_has_usage:
                chunk |= self._usage()
            if reason and self.is_done:
                if self._ends_with_usage:  # No other client expects a chunk with no choice.
                    yield chunk
                    chunk = self._envelope([]) | self._usage()
                chunk |= self.timings() | self.stamp()
            yield chunk

    def _envelope(self, choices: list[Json]) -> Json:
        return {
            "id": self.id_prefix + self.id,
            "object": self.objects[self.streams],
            "created": self.created,
            "model": self.service.name,
            "system_fingerprint": self.service.numerics,
            "choices": choices,
        }

    def _usage(self) -> Json:
        prompt, cached, generated = self.counts()
        reasoning = sum(answer.reasoning_tokens for answer in self.answers)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }
        return {"usage": usage}
