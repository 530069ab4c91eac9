"""What every block is built from: the file's tensors, each checked, as products and norms."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from qdiff.arrays import Array, Floats, Integers
from qdiff.errors import QdiffError
from qdiff.families.architecture import Architecture
from qdiff.families.dialects import standard
from qdiff.families.rope import FACTORS
from qdiff.files.model_file import ModelFile
from qdiff.files.tensor import Tensor
from qdiff.graph import Gather, Node, Norm, Scale, Shift
from qdiff.graph.builder import Builder
from qdiff.numerics.exact import BLOCK
from qdiff.numerics.setup import Setup

Shares = Sequence[tuple[str, Integers]]  # Taps, each with its rows of one fused matrix.


class Parts(Builder):
    def __init__(
        self, file: ModelFile, architecture: Architecture, setup: Setup, tokens: int
    ) -> None:
        super().__init__(setup)
        self.tensors, self.model, self.tokens = standard(file).tensors, architecture, tokens
        self.unread = set(self.tensors) - architecture.passed_over - set(FACTORS)
        # Other engines have one value for a fused matrix. By its name, the taps that it holds.
        self.fused: dict[str, Shares] = {}

    def has(self, name: str) -> bool:
        return name in self.tensors

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Converters differ in whether they keep an axis of length 1."""
        tensor = self.tensors.get(name)
        self.unread.discard(name)
        if tensor is None or [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            found = "is missing" if tensor is None else f"has the shape {tensor.shape}"
            raise QdiffError(
                f"the tensor {name} {found}, where the header calls for {shape}. "
                "Download or convert the model again."
            )
        return tensor

    def vector(self, name: str, *shape: int) -> Tensor:
        """A tensor of any shape as one row."""
        tensor = self.tensor(name, *shape)
        return tensor if len(tensor.shape) == 1 else constant(name, tensor.floats().ravel())

    def optional(self, name: str, *shape: int) -> Tensor | None:
        return self.vector(name, *shape) if self.has(name) else None

    def linear(self, name: str, x: Node, rows: int) -> Node:
        weights = self.tensor(f"{name}.weight", rows, x.width)
        return self.product(name, name, x, weights, self.optional(f"{name}.bias", rows))

    def split(self, name: str, x: Node, shares: Shares) -> list[Node]:
        """A product for each part of a fused matrix. A row's bits depend on no other row."""
        return [
            self.product(tap, name, x, weights, bias)
            for tap, weights, bias in self.cut(name, shares, x.width)
        ]

    def product(self, tap: str, name: str, x: Node, weights: Tensor, bias: Tensor | None) -> Node:
        if (scale := self.scales(name, 1)) is None:
            return self.matmul(tap, x, weights, bias, self.tokens)
        y = self.matmul(f"{tap}~unscaled", x, weights, None, self.tokens)
        y = self.node(f"{tap}~scaled" if bias else tap, Scale(float(scale[0])), y)
        return self.node(tap, Shift(bias), y) if bias else y

    def scales(self, name: str, count: int) -> Floats | None:
        """The factor of a whole matrix, or of each expert's, as NVFP4 files have them."""
        if name.endswith("ffn_gate_inp"):  # Gemma 4 keeps a norm's weights under that name.
            return None
        self.unread.discard(f"{name}.input_scale")  # For hardware that rounds inputs to 4 bits.
        scales = self.optional(f"{name}.scale", count)
        return scales.floats() if scales else None

    def cut(
        self, name: str, shares: Shares, columns: int, *experts: int
    ) -> Iterable[tuple[str, Tensor, Tensor | None]]:
        """Each part's name, matrix and bias. With `experts`, each of theirs is cut alike."""
        rows, self.fused[name] = sum(len(own) for _, own in shares), shares
        weights = self.tensor(f"{name}.weight", *experts, rows, columns)
        bias = self.optional(f"{name}.bias", *experts, rows)
        for tap, own in shares:
            picked = (np.arange(math.prod(experts))[:, None] * rows + own).ravel()
            own_bias = bias and constant(f"{tap}.bias", bias.floats()[picked])
            yield tap, weights.take(f"{tap}.weight", picked), own_bias

    def norm(self, name: str, x: Node, size: int | None = None) -> Node:
        return self.norm_by(name, x, self.vector(f"{name}.weight", size or x.width))

    def extra_norm(self, name: str, x: Node, size: int | None = None) -> Node:
        """A norm that only some families have."""
        return self.norm(name, x, size) if self.has(f"{name}.weight") else x

    def norm_by(self, name: str, x: Node, weight: Tensor) -> Node:
        size, epsilon = weight.columns, self.model.epsilon
        if (padded := in_blocks(size)) == size:
            return self.node(name, Norm(weight, epsilon), x)
        # The zeros lower the mean square by this share, which the weights and epsilon make good.
        share = size / padded
        weights = np.pad(weight.floats() * np.float32(math.sqrt(share)), (0, padded - size))
        op = Norm(constant(weight.name, weights), epsilon * share)
        y = self.node(f"{name}~padded", op, self.resize(f"{name}~input", x, size, padded))
        return self.resize(name, y, padded, size)

    def gather(self, name: str, columns: Array, *inputs: Node) -> Node:
        return self.node(name, Gather(tuple(columns.ravel().tolist())), *inputs)

    def resize(self, name: str, x: Node, size: int, wanted: int) -> Node:
        """Each head of `size` values, cut short or filled up with zeros."""
        if size == wanted:
            return x
        heads = by_head(x, size)[:, :wanted]
        filling = np.full((len(heads), wanted - heads.shape[1]), -1)
        return self.gather(name, np.hstack([heads, filling]), x)


def constant(name: str, values: Array) -> Tensor:
    return Tensor.from_floats(name, values)


def in_blocks(size: int) -> int:
    """The size that the kernels take."""
    return -(-size // BLOCK) * BLOCK


def by_head(x: Node, size: int) -> Integers:
    """The numbers of its columns: [heads, size]."""
    return np.arange(x.width).reshape(-1, size)


def runs(*sizes: int, groups: int = 1) -> list[Integers]:
    """The rows of each part, in a matrix that holds `groups` times one run of each size."""
    rows = np.arange(groups * sum(sizes)).reshape(groups, -1)
    return [part.ravel() for part in np.split(rows, np.cumsum(sizes)[:-1], axis=1)]
