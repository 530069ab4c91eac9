"""Log-probabilities of given tokens, and embeddings. Both come a step at a time, and hold none."""

from collections.abc import Iterator
from typing import get_args

from qdiff.arrays import Floats
from qdiff.engine.session import Session, call
from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.host import default_floats
from qdiff.numerics.scores import Pooling, Score, pool, score, unit

CHUNK = 256  # Tokens that are embedded before others get a turn.


def score_steps(session: Session, ids: list[int], last: int, top: int) -> Iterator[list[Score]]:
    """The scores of the `last` few of `ids`, on an empty session. The first id has none."""
    if last := min(last, len(ids) - 1):
        scored = iter(ids[-last:])
        for block in session.feed_stream(ids[:-1], last):
            with default_floats():
                scores = [score(row, next(scored), top) for row in block]
            yield scores


def embed_steps(session: Session, ids: list[int], pooling: Pooling) -> Iterator[Floats | None]:
    """None after each step on an empty session, and at last the embedding of `ids`."""
    fed, pooled = ids[:1] if pooling == "cls" else ids, None
    for first in range(0, len(fed), CHUNK):
        chunk, wanted = fed[first : first + CHUNK], None if pooling == "mean" else 1
        for _, values in call([session], [chunk], wanted, ("output_norm",)):
            with default_floats():
                pooled = pool(pooled, values["output_norm"].astype("f4"), pooling)
            yield None
    assert pooled is not None
    with default_floats():
        embedding = unit(pooled)
    yield embedding


def pooling_of(file: ModelFile) -> Pooling | None:
    """The pooling that the file names, if any. GGUF counts them from 1, and 0 is none."""
    number = file.integer(f"{file.text('general.architecture')}.pooling_type", 0)
    if not 0 <= number <= len(get_args(Pooling)):
        raise QdiffError(
            f"{file.path.name} has the pooling type {number}, as a reranker does, and qdiff has "
            f"only {', '.join(get_args(Pooling))}. Use a model for embeddings."
        )
    return get_args(Pooling)[number - 1] if number else None
