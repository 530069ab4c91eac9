"""A mixture of experts: choose a few for each token, multiply by them, and sum their results.

A token's `used` experts are its slots, in order of rank. Its routes are a row of `2 * used` floats:
the slots' experts, then their weights. No token has an expert twice. Routes can be given from
outside, so a kernel clamps each id to the experts that there are.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from qdiff.arrays import Floats
from qdiff.files.tensor import Tensor
from qdiff.graph.operation import Case, Op, Seeded, require, whole_blocks
from qdiff.graph.products import MatMul, Quantize, Round
from qdiff.graph.rows import Gather, RowOp
from qdiff.graph.weights import Weights
from qdiff.numerics import routing
from qdiff.numerics.exact import flush
from qdiff.numerics.rounding import INT16

MAX_EXPERTS = 512
MAX_ROUTED = 32  # The most that a router chooses. Given routes may use every expert.


@dataclass(frozen=True)
class Route(RowOp):
    """From a logit for each expert to a token's routes. Ties go to the lowest id.

    A softmax over the chosen logits is the same as a normalized softmax over all.
    """

    used: int
    scoring: routing.Scoring
    normalizes: bool  # Whether the chosen weights are divided by their sum.
    scales: Tensor  # Last, each weight is multiplied by its expert's.
    bias: Tensor | None = None  # Added to each sigmoid for choosing, but not for weighing.
    groups: int = 1  # Equal runs of experts. Only the best `groups_used` are chosen from.
    groups_used: int = 1

    @property
    def experts(self) -> int:
        return self.scales.columns

    @property
    def leaders(self) -> int:
        """A group is ranked by the sum of this many of its best merits."""
        return 2 if self.scoring == "sigmoid" else 1

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        return (self.scales,) if self.bias is None else (self.scales, self.bias)

    def width(self, *inputs: int) -> int:
        require(inputs == (self.experts,), "it takes a logit for each expert")
        require(self.experts <= MAX_EXPERTS, f"there can be {MAX_EXPERTS} experts at most")
        require(self.bias is None or self.scoring == "sigmoid", "only sigmoids take a bias")
        size, rest = divmod(self.experts, self.groups)
        require(not rest and (self.groups == 1 or size > 1), "the groups must divide the experts")
        require(self.groups_used <= self.groups, "it cannot use more groups than there are")
        most = min(MAX_ROUTED, size * self.groups_used)
        require(self.used <= most, f"it can choose {most} experts at most")
        return 2 * self.used

    def ideal(self, x: Floats, /, *others: Floats) -> Floats:
        if self.scoring == "sigmoid":
            odds = 1 / (1 + np.exp(-x))
        else:
            odds = np.exp(x - x.max(-1, keepdims=True))
        return self._choose(x, odds, *(vector.floats() for vector in self.vectors))

    def exact(self, x: Floats, /, *others: Floats) -> Floats:
        odds = routing.odds(x, self.scoring)
        return self._choose(x, odds, *(flush(vector.floats()) for vector in self.vectors))

    def merits(self, logits: Floats, odds: Floats, bias: Floats | None) -> Floats:
        """What the experts are ranked by."""
        merits = logits if self.scoring == "softmax" else odds if bias is None else odds + bias
        if self.groups == 1:
            return merits
        return routing.in_best_groups(merits, self.groups, self.groups_used, self.leaders)

    def _choose(
        self, logits: Floats, odds: Floats, scales: Floats, bias: Floats | None = None
    ) -> Floats:
        ids = routing.best(self.merits(logits, odds, bias), self.used)
        weights = np.take_along_axis(odds, ids, -1)
        if self.normalizes:
            weights = weights / routing.sum_in_order(weights)
        elif self.scoring == "softmax":
            weights = weights / routing.sum_in_order(odds)
        return np.hstack([ids.astype(logits.dtype), weights * scales[ids]])

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        def ramp(count: int, low: float, high: float) -> Tensor:
            return Tensor.from_floats("ramp", np.linspace(low, high, count))

        def tied(count: int) -> Case:
            return Case(Gather(tuple(5 * expert % 7 for expert in range(count))), (32,))

        yield Case(cls(8, "softmax", True, ramp(32, 0.5, 2)), (32,))
        yield Case(cls(10, "softmax", True, ramp(512, 1, 1)), (tied(512),))
        yield Case(cls(6, "softmax", False, ramp(160, 16, 16), None, 8, 3), (160,))
        yield Case(cls(22, "sigmoid", False, ramp(100, 1, 2)), (tied(100),))
        yield Case(cls(4, "sigmoid", True, ramp(6, 1, 2), ramp(6, 0.2, -0.6)), (6,))
        yield Case(cls(8, "sigmoid", True, ramp(256, 2, 3), ramp(256, 0.1, -0.1), 8, 4), (256,))
        yield Case(cls(3, "sigmoid", True, ramp(28, 1, 1), None, 4, 2), (tied(28),))


@dataclass(frozen=True)
class ExpertMatMul(Op):
    """Each slot's input times its expert's matrix: [tokens, used * rows].

    Inputs: floats, which are one row for all of a token's slots or one for each; and the routes.
    By definition a slot's result is what `rounding` and then `expert(id)` give for its row alone.
    """

    product: MatMul  # All the experts' rows, and their biases, end to end.
    experts: int
    rounding: Quantize | Round | None  # No node, so that a back end may sort the slots first.

    @property
    def rows(self) -> int:
        return self.product.weights.rows // self.experts

    @property
    def columns(self) -> int:
        return self.product.weights.columns

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        return self.product.vectors

    @property
    def matrices(self) -> tuple[Weights, ...]:
        return self.product.matrices

    def expert(self, index: int) -> MatMul:
        weights, bias = self.product.weights, self.product.bias
        rows = np.arange(index * self.rows, (index + 1) * self.rows)
        if bias is not None:
            bias = Tensor.from_floats(bias.name, bias.floats()[rows])
        weights = replace(weights, tensor=weights.tensor.pick(weights.tensor.name, rows))
        return replace(self.product, weights=weights, bias=bias)

    def width(self, *inputs: int) -> int:
        floats, routes = inputs
        whole_blocks(self.rows, self.columns)
        require(self.rows * self.experts == self.product.weights.rows, "experts are of one size")
        require(self.experts <= MAX_EXPERTS, f"there can be {MAX_EXPERTS} experts at most")
        used, is_odd = divmod(routes, 2)
        require(not is_odd and used <= self.experts, "routes are experts and their weights")
        require(floats in (self.columns, used * self.columns), "it takes a row, or one a slot")
        if self.rounding:
            self.rounding.width(self.columns)
        return used * self.rows

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        def case(
            format: str, experts: int, used: int, shape: tuple[int, int], own_rows: bool
        ) -> Case:
            rows, columns = shape
            bias = Tensor.from_floats("bias", np.linspace(-1, 1, experts * rows))
            weights = Weights(seeded(format, (experts * rows, columns)))
            op = cls(MatMul(weights, bias if own_rows else None), experts, Quantize(INT16))
            return Case(op, (columns * used if own_rows else columns, _routes(experts, used)))

        yield case("Q8_0", 6, 2, (96, 288), own_rows=False)
        yield case("Q4_K", 5, 3, (32, 512), own_rows=True)
        yield case("Q6_K", 40, 8, (64, 256), own_rows=False)
        yield case("Q4_0", 3, 3, (160, 96), own_rows=True)  # Every token uses every expert.
        yield case("Q8_0", 4, 1, (32, 32), own_rows=True)


def _routes(experts: int, used: int) -> Case:
    """The bias keeps every token from expert 1, if there are others enough."""
    scales = Tensor.from_floats("scales", np.ones(experts))
    bias = Tensor.from_floats("bias", -2.0 * (np.arange(experts) == 1))
    return Case(Route(used, "sigmoid", True, scales, bias), (experts,))


@dataclass(frozen=True)
class Combine(RowOp):
    """The sum of `weight * slot`, in order of rank. Inputs: the slots' results, and the routes.

    A third input, a shared expert's result, is added last. With a fourth, of one logit for each
    token, it is first multiplied by that logit's sigmoid.
    """

    def width(self, *inputs: int) -> int:
        slots, routes, *shared = inputs
        require(routes % 2 == 0 and slots % (routes // 2) == 0, "it takes a row for each slot")
        width = slots // (routes // 2)
        whole_blocks(width)
        require(shared in ([], [width], [width, 1]), "a shared expert is as wide as the others")
        return width

    def ideal(self, x: Floats, /, *others: Floats) -> Floats:
        return self._sum(x, *others[:2], *(1 / (1 + np.exp(-logit)) for logit in others[2:]))

    def exact(self, x: Floats, /, *others: Floats) -> Floats:
        return self._sum(x, *others[:2], *map(routing.SIGMOID, others[2:]))

    def _sum(
        self, x: Floats, routes: Floats, shared: Floats | None = None, gate: Floats | None = None
    ) -> Floats:
        weights = routes[:, routes.shape[1] // 2 :, None]
        terms = weights * x.reshape(*weights.shape[:2], -1)
        total = np.cumsum(terms, axis=1)[:, -1]
        if shared is None:
            return total
        return total + (shared if gate is None else shared * gate)

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        yield Case(cls(), (8 * 96, _routes(12, 8), 96, 1))
        yield Case(cls(), (3 * 288, _routes(5, 3), 288))
        yield Case(cls(), (4 * 32, _routes(6, 4)))
        yield Case(cls(), (64, _routes(4, 1)))
