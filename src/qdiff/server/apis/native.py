"""llama-server's own /completion."""

from collections.abc import Iterator, Sequence

from qdiff.numerics.scores import Score
from qdiff.runs.served.reading import Part, Reading, text_of
from qdiff.server import limits
from qdiff.server.answer import Answer, News
from qdiff.server.apis.completions import read_grammar
from qdiff.server.asking import read_ask, read_max_tokens, read_prompts
from qdiff.server.errors import Json
from qdiff.server.fields import Fields
from qdiff.server.reply import Reply
from qdiff.server.service import Service
from qdiff.text.replies import Content


class NativeCompletion(Reply):
    def __init__(self, service: Service, fields: Fields) -> None:
        names = "n_predict", "max_tokens", "max_completion_tokens"
        max_tokens = read_max_tokens(fields, service.settings.max_tokens, *names, least=0)
        top = fields.number("n_probs", int, 0, limits.TOP_LOGPROBS) or None
        self._returns_tokens = fields.get("return_tokens", bool)
        prompts, grammar = read_prompts(service, fields, "prompt", 1), read_grammar(service, fields)
        ask = read_ask(service, fields, prompts, Reading(), grammar, max_tokens, top=top)
        super().__init__(service, fields, ask)

    def whole(self) -> Json:
        (answer,) = self.answers
        tokens = answer.generated if self._returns_tokens else []
        return self._piece(answer.parts, tokens, answer.scores) | self._end(answer)

    def events(self, answer: Answer, news: News) -> Iterator[Json]:
        if answer.generated:
            yield self._piece(news.parts, answer.generated[-1:], news.scores)
        if answer.is_done:
            yield self._piece([], [], []) | self._end(answer)

    def _piece(self, parts: Sequence[Part], tokens: list[int], scores: Sequence[Score]) -> Json:
        prompt, _, generated = self.counts()
        piece = {"index": 0, "content": text_of(parts, Content), "tokens": tokens, "stop": False}
        piece |= {"tokens_predicted": generated, "tokens_evaluated": prompt}
        return piece | ({"completion_probabilities": self.logprobs(scores)} if scores else {})

    def _end(self, answer: Answer) -> Json:
        reader = answer.reader
        return {
            "stop": True,
            "model": self.service.name,
            "truncated": False,
            "stop_type": "word" if reader.stop else "eos" if reader.ended else "limit",
            "stopping_word": reader.stop or "",
            **self.timings(),
            **self.stamp(),
        }
