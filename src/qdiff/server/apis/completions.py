"""OpenAI's /v1/completions."""

from collections.abc import Iterator, Sequence

from qdiff.numerics.scores import Score
from qdiff.runs.served.reading import Part, Reading, piece_of, spelling, text_of
from qdiff.server import limits
from qdiff.server.answer import Answer, News
from qdiff.server.apis.choices import Choices
from qdiff.server.asking import read_ask, read_max_tokens, read_prompts, read_schema, require_small
from qdiff.server.errors import Json
from qdiff.server.fields import Fields
from qdiff.server.service import Service
from qdiff.text.replies import Content, ReplyFormat, reply_grammar

MAX_TOKENS = 16  # The API's own default.


def read_grammar(service: Service, fields: Fields) -> str:
    """That of the request's schema, if it has one."""
    if (schema := read_schema(fields, fields.inner("response_format"))) is None:
        return ""
    require_small([schema])
    return reply_grammar(ReplyFormat(None, None), service.tokenizer, "", schema=schema)


class Completion(Choices):
    id_prefix, objects = "cmpl-", ("text_completion", "text_completion")

    def __init__(self, service: Service, fields: Fields) -> None:
        default = service.settings.max_tokens or MAX_TOKENS
        max_tokens = read_max_tokens(
            fields, default, "max_tokens", "max_completion_tokens", least=0
        )
        n = fields.number("n", int, 1, limits.N, 1)
        if fields.get("best_of", int) not in (None, 1, n):
            raise fields.wrong("best_of", "is not supported. Use n", "unsupported_parameter")
        if isinstance(top := fields.get("logprobs", int, bool), bool):
            top = 0 if top else None
        else:
            top = fields.number("logprobs", int, 0, limits.TOP_LOGPROBS)
        grammar = read_grammar(service, fields)
        reading = Reading(echo=bool(fields.get("echo", bool)))
        prompts = read_prompts(service, fields, "prompt", limits.CHOICES)
        ask = read_ask(service, fields, prompts, reading, grammar, max_tokens, n=n, top=top)
        super().__init__(service, fields, ask)

        # A text is echoed as it was given, without the BOS that was added to it.
        given = fields.values["prompt"]
        given = given if isinstance(given, list) else [given]
        self._prompts = [
            text if isinstance(text, str) else prompt.text
            for text, prompt in zip(given, prompts, strict=False)
        ]
        self._offsets: dict[int, int] = {}

    def choice(self, answer: Answer) -> Json:
        return self._piece(answer, answer.parts, answer.scores)

    def deltas(self, answer: Answer, news: News) -> Iterator[Json]:
        piece = self._piece(answer, news.parts, news.scores)
        if piece["text"] or piece["logprobs"] or answer.is_done:
            yield piece

    def _piece(self, answer: Answer, parts: Sequence[Part], scores: Sequence[Score]) -> Json:
        """The next of a choice. Its first has the echo."""
        prompt, text = self._prompts[answer.index // self.ask.n], text_of(parts, Content)
        rows: list[tuple[str, float | None, Json | None, int]] = []
        if answer.index not in self._offsets:
            self._offsets[answer.index] = len(prompt)
            if self.ask.reading.echo:
                text = prompt + text
                rows += self._echoed(answer, len(prompt))
        if self.ask.top is None:
            return {"text": text, "logprobs": None}
        for score in scores:
            rows.append((*self._row(score), self._offsets[answer.index]))
            self._offsets[answer.index] += self._length(score.token)
        names = "tokens", "token_logprobs", "top_logprobs", "text_offset"
        return {"text": text, "logprobs": {n: [r[i] for r in rows] for i, n in enumerate(names)}}

    def _echoed(
        self, answer: Answer, length: int
    ) -> Iterator[tuple[str, float | None, Json | None, int]]:
        first, *rest = answer.prompt.ids
        yield self._name(first), None, None, 0
        # Counted from the end, since the text lacks an added BOS or space.
        offset = length - sum(map(self._length, rest))
        for score in answer.prompt_scores:
            yield *self._row(score), max(offset, 0)
            offset += self._length(score.token)

    def _row(self, score: Score) -> tuple[str, float, Json]:
        top: Json = {}
        for token, logprob in (*score.top, (score.token, score.logprob)):
            top.setdefault(self._name(token), logprob)  # Of two with one name, the likelier.
        return self._name(score.token), score.logprob, top

    def _name(self, token: int) -> str:
        return spelling(piece_of(token, self.service.tokenizer))

    def _length(self, token: int) -> int:
        """The characters that start in a token."""
        return sum(byte & 0xC0 != 0x80 for byte in piece_of(token, self.service.tokenizer))
