"""Turns the forward pass into nodes, with the roundings that the numerics ask for."""

from qdiff.errors import QdiffError
from qdiff.files.formats import F16, F32
from qdiff.files.tensor import Tensor
from qdiff.graph.experts import ExpertMatMul
from qdiff.graph.nodes import Graph, Input, Node, result_width
from qdiff.graph.operation import Op
from qdiff.graph.products import MatMul, Quantize, Round
from qdiff.graph.weights import UNCENTRED, WIDE, Weights
from qdiff.numerics.exact import OWN_INTEGERS
from qdiff.numerics.rounding import HALF, BlockRounding, Rounding
from qdiff.numerics.rules import MatMulRule
from qdiff.numerics.setup import Setup


def matmul_plan(tensor: Tensor, setup: Setup, tokens: int) -> tuple[Weights, MatMulRule]:
    """The form in which a setup holds a matrix, and its rule in a call of this many tokens."""
    weights = Weights(tensor)
    if setup.form == "deq":
        weights = weights.to(F32)
    elif setup.form == "deq16" and not tensor.format.is_float:
        weights = weights.to(F16)
    rule = setup.numerics.matmul(weights.format, tokens)
    if version := setup.numerics.version:
        return weights if weights.format.name in OWN_INTEGERS[version] else weights.to(WIDE), rule
    if setup.form == "deq16" and not tensor.format.is_float:
        # A product of half tensors: its input and its result are in half too.
        return weights, MatMulRule(HALF, span=rule.span, result=HALF)
    if rule.uncentred:
        weights = weights.to(UNCENTRED[weights.format.name][0])
    return weights, rule


class Builder:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._nodes: dict[str, Node] = {}
        self._roundings: dict[tuple[str, Op], Node] = {}

    def graph(self, *outputs: Node) -> Graph:
        names, numerics = tuple(node.name for node in outputs), self.setup.numerics
        return Graph(tuple(self._nodes.values()), names, numerics.arithmetic, numerics.version)

    def input(self, name: str, width: int) -> Node:
        return self._nodes.setdefault(name, Node(name, Input(), (), width))

    def node(self, name: str, op: Op, *inputs: Node) -> Node:
        width = result_width(name, op, [x.width for x in inputs])
        node = Node(name, op, tuple(x.name for x in inputs), width)
        self._nodes[name] = node
        return node

    def round(self, x: Node, rounding: Rounding | None, integers: bool = False) -> Node:
        """`x` after a rounding. Products that round the same input alike share the node."""
        if rounding is None:
            return x
        op = _rounding(x.name, x.width, rounding, integers)
        if (x.name, op) not in self._roundings:
            name = f"{x.name}~{rounding.name}"
            while name in self._nodes:
                name += "'"
            self._roundings[x.name, op] = self.node(name, op, x)
        return self._roundings[x.name, op]

    def matmul(self, name: str, x: Node, tensor: Tensor, bias: Tensor | None, tokens: int) -> Node:
        op, rule = self._product(tensor, bias, tokens)
        x = self.round(x, rule.activations, integers=not op.weights.format.is_float)
        return self._rounded(name, rule, op, x)

    def expert_matmul(
        self,
        name: str,
        x: Node,
        routes: Node,
        experts: int,
        tensor: Tensor,
        bias: Tensor | None,
        tokens: int,
    ) -> Node:
        product, rule = self._product(tensor, bias, tokens)
        rounding, integers = None, not product.weights.format.is_float
        if rule.activations:
            rounding = _rounding(x.name, tensor.columns, rule.activations, integers)
        return self._rounded(name, rule, ExpertMatMul(product, experts, rounding), x, routes)

    def _product(
        self, tensor: Tensor, bias: Tensor | None, tokens: int
    ) -> tuple[MatMul, MatMulRule]:
        if tensor.columns % 32:
            raise QdiffError(
                f"{tensor.name} has {tensor.columns} columns. qdiff needs a multiple of 32."
            )
        weights, rule = matmul_plan(tensor, self.setup, tokens)
        return MatMul(weights, bias, rule.weights, rule.span, rule.half_total), rule

    def _rounded(self, name: str, rule: MatMulRule, op: Op, *inputs: Node) -> Node:
        if rule.result is None:
            return self.node(name, op, *inputs)
        return self.node(name, Round(rule.result), self.node(f"{name}~unrounded", op, *inputs))


def _rounding(name: str, width: int, rounding: Rounding, integers: bool) -> Quantize | Round:
    if not isinstance(rounding, BlockRounding):
        return Round(rounding)
    if width % rounding.block:
        raise QdiffError(
            f"{name} is {width} wide, which {rounding.name} blocks of {rounding.block} do not "
            "divide. Use other numerics."
        )
    return Quantize(rounding) if integers else Round(rounding)
