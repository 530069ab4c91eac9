"""Guesses by a smaller model, which has a KV cache of its own."""

import time
from dataclasses import dataclass, field

from qdiff.arrays import shared_length
from qdiff.backends.drawing import NO_TOKEN
from qdiff.engine.cache import KvCache, Sequence
from qdiff.engine.costs import Costs
from qdiff.engine.requests import Request
from qdiff.engine.runner import Feed, Runner
from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile

TOKENS = "tokenizer.ggml.tokens"
MOST_UNLIKE = 0.01  # Of two vocabularies. The models of a family differ in a few control tokens.
FIRST_CHANCE, FIRST_WEIGHT = 0.7, 4  # That a guess is right, as if from so many guesses.
FADING = 0.95  # What a step leaves of the weight of those before it.


def require_same_vocabulary(draft: ModelFile, model: ModelFile) -> None:
    ours, theirs = (
        file.strings(TOKENS) if TOKENS in file.metadata else () for file in (draft, model)
    )
    if sum(a != b for a, b in zip(ours, theirs, strict=False)) > MOST_UNLIKE * len(theirs):
        raise QdiffError(
            f"the draft model {draft.path.name} has another vocabulary than {model.path.name}. "
            "Take a smaller model of the same family."
        )


@dataclass
class _Progress:
    """The draft's, on one request."""

    sequence: Sequence  # It holds only tokens that were chosen.
    fed: list[int] = field(default_factory=list)  # The guesses that its pages hold after those.
    right: float = FIRST_CHANCE * FIRST_WEIGHT
    tried: float = FIRST_WEIGHT


class Draft:
    def __init__(self, runner: Runner, target: Runner, cache_tokens: int | None) -> None:
        self.runner = runner
        runner.program(graph := runner.graph())
        self.cache = KvCache(runner.backend.new_pool(graph), graph, cache_tokens)
        self.costs = Costs(runner.setup.device)
        self.share = runner.step_bytes() / target.step_bytes()  # Of the model's time, as a guess.
        # The larger of a family often has more padding after its last token.
        self._last_id = min(runner.architecture.vocabulary, target.architecture.vocabulary) - 1
        self._progress: dict[Request, _Progress] = {}

    def chance(self, request: Request) -> float:
        """That a guess is right, to go by this request's so far. It is 0 if it has had none."""
        progress = self._progress.get(request)
        return progress.right / progress.tried if progress else 0

    def unread(self, request: Request) -> int:
        """The tokens that it must take in before it can guess."""
        progress = self._progress.get(request)
        read = len(progress.sequence.tokens) + len(progress.fed) if progress else 0
        return max(len(request.tokens) - read, 1)

    def guesses(self, requests: list[Request], count: int) -> dict[Request, list[int]]:
        """`count` for each, or fewer if the draft runs out of memory or of finite numbers."""
        texts = {request: self._text(request) for request in requests}
        feeds = {r: feed for r, text in texts.items() if (feed := self._feed(r, text))}
        guesses = {request: [token] for request, token in self._step(feeds).items()}
        for request in guesses:
            self.cache.commit(self._progress[request].sequence, texts[request], len(texts[request]))
        trials = {
            request: sequence
            for request in guesses
            if self.cache.start_trial(sequence := self._progress[request].sequence, count - 1)
        }
        going = list(trials)
        for ahead in range(count - 1):
            feeds = {
                r: Feed(trials[r].cache, len(r.tokens) + ahead, guesses[r][-1:], 1) for r in going
            }
            going = list(tokens := self._step(feeds))
            for request, token in tokens.items():
                guesses[request].append(token)
        for request, sequence in trials.items():
            end = len(request.tokens)
            self.cache.end_trial(sequence, texts[request], end, end, is_whole=False)
            if not self.cache.is_recurrent:
                self._progress[request].fed = guesses[request][:-1]
        return guesses

    def judge(self, request: Request, guessed: int, right: int) -> None:
        """Guesses after the first wrong one say nothing."""
        if progress := self._progress.get(request):
            progress.right = progress.right * FADING + right
            progress.tried = progress.tried * FADING + min(right + 1, guessed)

    def forget(self, request: Request) -> None:
        if progress := self._progress.pop(request, None):
            self.cache.cut(progress.sequence, 0)

    def _text(self, request: Request) -> list[int]:
        if request not in self._progress:
            self._progress[request] = _Progress(self.cache.new_sequence(shares=True))
        read = self._progress[request].sequence.tokens
        return read + [min(token, self._last_id) for token in request.tokens[len(read) :]]

    def _feed(self, request: Request, text: list[int]) -> Feed | None:
        progress = self._progress[request]
        sequence, fed, progress.fed = progress.sequence, progress.fed, []
        if right := shared_length(fed, text[len(sequence.tokens) : -1]):
            self.cache.commit(sequence, text, min(len(sequence.tokens) + right, sequence.room))
        start = self.cache.prepare(sequence, text, len(text) - 1)
        return None if start is None else Feed(sequence.cache, start, text[start:], 1)

    def _step(self, feeds: dict[Request, Feed]) -> dict[Request, int]:
        """It draws with the model's own random numbers, so like logits give the same token."""
        if not feeds:
            return {}
        draws = [r.job.guessing.draw(f.start + len(f.ids)) for r, f in feeds.items()]
        began = time.perf_counter()
        try:
            steps = self.runner.draw(list(feeds.values()), draws, hashed=False)
            tokens = [token for drawn in steps for token in drawn.tokens]
        except QdiffError:  # The model goes on without it, to the same tokens.
            return {}
        self.costs.note(sum(len(feed.ids) for feed in feeds.values()), time.perf_counter() - began)
        pairs = zip(feeds, tokens, strict=True)
        return {request: min(token, self._last_id) for request, token in pairs if token != NO_TOKEN}
