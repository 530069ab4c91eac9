"""A run as one side of a comparison, and two sides as a pair."""

from qdiff.arrays import first_difference
from qdiff.comparison.results import Candidate, Pair, Side
from qdiff.runs.distance import best_token, distance, length_gap, margin
from qdiff.runs.run import Run
from qdiff.text.tokenizer import Tokenizer


def side_of(name: str, run: Run, tokenizer: Tokenizer) -> Side:
    """A run with its text. If it does not say what its last row chose, that is the top token."""
    generated = run.generated
    ended = bool(generated) and generated[-1] in tokenizer.stop_ids
    if not ended and (last := best_token(run, len(generated))) is not None:
        generated = [*generated, last]
    stream = tokenizer.stream()
    pieces = [stream.push(token) for token in generated[:-1]]
    for token in generated[-1:]:
        pieces.append(("" if token in tokenizer.stop_ids else stream.push(token)) + stream.finish())
    return Side(name, run, run, tuple(generated), tuple(pieces))


def pair_of(a: Side, b: Side, tokenizer: Tokenizer) -> Pair:
    measured = distance(a.shared, b.shared)
    fork = first_difference(a.generated, b.generated)
    if fork is None:
        return Pair(a.name, b.name, measured, None, gap=length_gap(a.run, b.run))
    x, y = a.generated[fork], b.generated[fork]
    candidates = tuple(
        Candidate(token, tokenizer.piece(token), margin(side.run, fork, token, rival))
        for side, token, rival in ((a, x, y), (b, y, x))
    )
    return Pair(a.name, b.name, measured, fork + 1, candidates)
