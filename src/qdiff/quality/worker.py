"""Does a job's tasks. The passes advance side by side, so logits are scored and dropped at once."""

import itertools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum

import numpy as np

from qdiff.arrays import Floats, first_difference
from qdiff.backends import open_backend
from qdiff.engine.model import Model
from qdiff.engine.runner import Runner
from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.numerics.setup import Setup
from qdiff.quality.job import Job, Task, scored_tokens

POSITIONS_AT_ONCE = 32


class Score(IntEnum):
    """What is kept of a pass's logits at one position."""

    LOSS = 0  # The negative log-probability of the text's next token.
    KL = 1  # From the reference.
    ARITHMETIC_KL = 2  # From the same file under the yardstick.
    AGREES = 3  # Whether the top token is the reference's.


class Worker:
    def __init__(self, job: Job, files: Sequence[ModelFile], threads: int | None) -> None:
        """`files` are the reference, then the job's models."""
        self.job, self.threads = job, threads or os.cpu_count()
        passes = [(files[0], job.reference_setup), *itertools.product(files[1:], job.setups)]
        self.models = _load(passes, threads)
        # Past this, some file has only padding.
        self.vocabulary = min(model.vocabulary_size for model in self.models)

    def do(self, task: Task) -> Floats:
        """Float32: [passes, scores, positions] for a chunk, and [passes, 2] for a prompt."""
        ids = task.ids.tolist()
        return (self._forks(ids) if task.is_prompt else self._scores(ids)).astype(np.float32)

    def _scores(self, ids: list[int]) -> Floats:
        count = scored_tokens(len(ids))
        streams = (model.session(len(ids)).feed_stream(ids[:-1], count) for model in self.models)
        rows = zip(*map(itertools.chain.from_iterable, streams), strict=True)
        targets, scores = ids[-count:], list[Floats]()
        with ThreadPoolExecutor(self.threads) as pool:
            while len(scores) < count:
                some = itertools.islice(rows, POSITIONS_AT_ONCE)
                scores += pool.map(self._score, some, targets[len(scores) :])
        return np.stack(scores, axis=-1)

    def _score(self, rows: Sequence[Floats], target: int) -> Floats:
        """Every pass at one position. In float64, as arithmetic's share can be under 1e-7."""
        scores = np.zeros((len(rows), len(Score)))
        for index, row in enumerate(rows):
            this = _Distribution(row[: self.vocabulary], self.models[index])
            if index == 0:
                reference = this
            else:
                scores[index, Score.KL] = reference.divergence(this)
            if index == self.job.yardstick_of(index):
                yardstick = this
            else:
                scores[index, Score.ARITHMETIC_KL] = yardstick.divergence(this)
            scores[index, Score.LOSS] = -this.logs[target]
            scores[index, Score.AGREES] = this.top == reference.top
        return scores

    def _forks(self, prompt: list[int]) -> Floats:
        """Where each pass's text leaves the reference's and its yardstick's: from 1, or else 0."""
        texts = [self._greedy(model, prompt) for model in self.models]
        forks = [
            (_fork(text, texts[0]), _fork(text, texts[self.job.yardstick_of(index)]))
            for index, text in enumerate(texts)
        ]
        return np.array(forks, np.float64)

    def _greedy(self, model: Model, prompt: list[int]) -> list[int]:
        """Not `generate`: a checkpoint has no tokenizer, and all passes must stop alike."""
        session, text = model.session(len(prompt) + self.job.max_tokens), list[int]()
        while len(text) < self.job.max_tokens and not (text and text[-1] in self.job.stop_ids):
            logits = session.feed(text[-1:] or prompt, last=1)
            text.append(int(logits[0, : self.vocabulary].argmax()))
        return text


def _load(passes: Sequence[tuple[ModelFile, str]], threads: int | None) -> list[Model]:
    """The passes on the CPU share a back end, and so its threads and each file's weights."""
    models, cpu = [], open_backend(Setup.parse("f32"), threads)
    for file, name in passes:
        setup = Setup.parse(name)
        is_native = setup.device == "cpu" and setup.numerics.arithmetic != "float64"
        models.append(Model(Runner(file, setup, cpu if is_native else open_backend(setup))))
    return models


class _Distribution:
    def __init__(self, logits: Floats, model: Model) -> None:
        self.top = int(logits.argmax())
        if not np.isfinite(logits[self.top]) or not np.isfinite(logits.min()):
            raise QdiffError(
                f"{model.file.path} gives logits that are not finite under {model.setup}. "
                "Leave that setup out, or check the file with `qdiff compare`."
            )
        self.logs = np.subtract(logits, logits[self.top], dtype=np.float64)
        self.weights = np.exp(self.logs)
        self.total = self.weights.sum()
        self.logs -= np.log(self.total)

    def divergence(self, other: "_Distribution") -> float:
        # Not a dot product, whose order of sums BLAS would pick by its thread count.
        terms = self.logs - other.logs
        terms *= self.weights
        return max(float(terms.sum() / self.total), 0.0)


def _fork(text: list[int], other: list[int]) -> int:
    at = first_difference(text, other)
    return 0 if at is None else at + 1
