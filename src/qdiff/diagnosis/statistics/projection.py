"""Which logits are compared, and how their errors are weighed."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from qdiff.arrays import Floats, Integers
from qdiff.diagnosis.emulation.emulator import Emulator
from qdiff.diagnosis.emulation.forward import Forward
from qdiff.diagnosis.thresholds import RIDGE, SAMPLED_IDS
from qdiff.files.tensor import Tensor
from qdiff.graph import MatMul, Node, Norm


@dataclass(frozen=True, eq=False)
class Error:
    """A difference between two sets of logits."""

    values: Floats  # [rows, ids], each row less its mean.
    # The same in axes along which rounding noise is about equal and independent. A few directions
    # hold most of the logits' noise, and would hide a small bug that shows in all the others.
    white: Floats

    def __add__(self, other: "Error") -> "Error":
        return Error(self.values + other.values, self.white + other.white)

    def __sub__(self, other: "Error") -> "Error":
        return Error(self.values - other.values, self.white - other.white)


class Projection:
    """Looks at `ids` after each of `positions`. `ids` is one row for all, or a row for each."""

    def __init__(self, model: Emulator, positions: Integers, ids: Integers) -> None:
        self.positions, self.ids, self._known = positions, ids, ids >= 0
        self.counts = np.broadcast_to(self._known.sum(1), positions.shape)
        self.columns, inverse = np.unique(np.maximum(ids, 0), return_inverse=True)
        self._places = inverse.reshape(ids.shape)

        named = model.graph.named  # Some families scale or cap the product.
        head, norm = named.get("output", named["logits"]).op, named["output_norm"].op
        assert isinstance(head, MatMul)
        assert isinstance(norm, Norm)
        self._whole, self._gains = head.weights.tensor, norm.weight.floats()
        self._head = self._rows(self.columns)
        self._bias = head.bias and Tensor.from_floats("bias", head.bias.floats()[self.columns])
        self._whitening, self._typical = self._whiten(self._head.floats() * self._gains)

    def narrow(self, forward: Forward) -> Forward:
        """The pass with a head that computes only the ids in view."""

        graph, name, head = forward.graph, "logits", {"logits"}
        while not isinstance(graph.named[name].op, MatMul):  # The product's result may be rounded.
            head.add(name := graph.named[name].inputs[0])

        def cut(node: Node) -> list[Node]:
            if node.name not in head:
                return [node]
            op = node.op
            if isinstance(op, MatMul):
                op = replace(op, weights=replace(op.weights, tensor=self._head), bias=self._bias)
            return [replace(node, op=op, width=len(self.columns))]

        return forward.rewrite(cut)

    def pick(self, narrowed: Floats, start: int = 0, others: Floats | float = 0) -> Floats:
        """[rows, ids] from a narrowed pass's logits from `start` on, or else from `others`."""
        rows = (self.positions - start).clip(0, len(narrowed) - 1)
        picked = np.take_along_axis(narrowed[rows], self._places, 1)
        return np.where((rows + start == self.positions)[:, None], picked, others)

    def select(self, logits: Floats) -> Floats:
        """[rows, ids] from rows over the whole vocabulary."""
        return np.take_along_axis(logits, np.maximum(self.ids, 0), 1)

    def error(self, difference: Floats) -> Error:
        known = np.where(self._known, difference, 0)
        centred = known - known.sum(1, keepdims=True) / self.counts[:, None]
        values = np.where(self._known, centred, 0).astype(np.float32)
        if len(self._whitening) == 1:
            white, rows = np.zeros_like(values[:, : self._whitening.shape[2]]), values.any(1)
            white[rows] = values[rows] @ self._whitening[0]  # A glimpse has only a few.
            return Error(values, white)
        return Error(values, np.einsum("ri,rij->rj", values, self._whitening))

    def sizes(self, error: Error) -> Floats:
        """Each row's RMS."""
        return np.sqrt(np.square(error.values, dtype=np.float64).sum(1) / (self.counts - 1))

    def size(self, error: Error) -> float:
        return float(np.sqrt(np.square(self.sizes(error)).mean()))

    def implied(self, errors: Floats, ids: Integers) -> Floats:
        """The errors at `ids` that go with one row's `errors`, if all come from the head's input.

        For a projection with one row of ids.
        """
        (whitening,), (centred, mean) = self._whitening, self._centred_head
        source = (errors - errors.mean()) @ whitening @ whitening.T @ centred
        return (self._rows(ids).floats() * self._gains - mean) @ source / self._typical

    @cached_property
    def _centred_head(self) -> tuple[Floats, Floats]:
        """The head's rows in view less their mean, and that mean."""
        seen = self._head.floats() * self._gains
        mean = seen.mean(0)
        return seen - mean, mean

    @property
    def freedom(self) -> float:
        """The independent numbers in a row."""
        return float(min(self._whitening.shape[2], self.counts.mean() - 1))

    def _rows(self, ids: Integers) -> Tensor:
        whole = self._whole
        return Tensor(whole.name, whole.format, (len(ids), whole.columns), whole.data[ids])

    def _whiten(self, head: Floats) -> tuple[Floats, float]:
        """For each row of ids, the map to `Error.white`. And the last one's typical variance."""
        found = []
        for places, known in zip(self._places, self._known, strict=True):
            rows = (head[places] - head[places[known]].mean(0)) * known[:, None]
            variances, axes = np.linalg.eigh((rows @ rows.T).astype(np.float64))
            rank = min(head.shape[1], len(places) - 1)
            variances, axes = np.maximum(variances[-rank:], 0), axes[:, -rank:]
            typical = np.median(variances[-(known.sum() - 1) :]) or 1.0
            found.append(axes / np.sqrt(variances / typical + RIDGE))
        return np.array(found, np.float32), float(typical)


def sample_ids(usable: Integers) -> Integers:
    """One row of ids, the same for every run that has the same `usable` ones."""
    chosen = np.random.default_rng(0).permutation(usable)[:SAMPLED_IDS]
    return np.sort(chosen)[None]
