"""The forward pass, written once for every family, numerics and device."""

from qdiff.errors import QdiffError
from qdiff.families.architecture import Architecture
from qdiff.files.model_file import ModelFile
from qdiff.files.tensor import Tensor
from qdiff.graph import Add, Attention, Gate, Graph, Last, Node, Norm, Rope
from qdiff.graph.builder import Builder
from qdiff.numerics.rotation import Rotation
from qdiff.numerics.setup import Setup


def angle_inputs(architecture: Architecture) -> dict[Rotation, str]:
    """The name of the graph's input for each rotation that the layers use."""
    rotations = dict.fromkeys(layer.rotation for layer in architecture.layers)
    return {rotation: f"angles.{index}" for index, rotation in enumerate(rotations)}


class ForwardPass(Builder):
    """Builds the graph for a call of `tokens` tokens that wants logits for `wanted` of them.

    The counts only choose the roundings, since engines switch kernels by them: the graph itself
    runs on any number of tokens. Nodes are named as the taps of a run file.
    """

    def __init__(
        self, file: ModelFile, architecture: Architecture, setup: Setup, tokens: int, wanted: int
    ) -> None:
        super().__init__(setup)
        self.tensors, self.model = file.tensors, architecture
        self.tokens, self.wanted = tokens, wanted
        self.angles = angle_inputs(architecture)
        self.unread = {name for name in file.tensors if name.startswith(("blk.", "output"))}

    def build(self) -> Graph:
        narrows_early = self.setup.numerics.narrows == "last-layer"
        x = self.input("embed", self.model.width)
        for index, layer in enumerate(self.model.layers):
            at = f"blk.{index}."
            mixed = self.attention(at, index, self.norm(at + "attn_norm", x))
            if index == len(self.model.layers) - 1:
                # From here on, no token's work is needed by another.
                x, mixed = (self.node(f"{y.name}~last", Last(), y) for y in (x, mixed))
                self.tokens = self.wanted if narrows_early else self.tokens
            y = self.linear(at + "attn_output", mixed, self.model.width)
            x = self.node(
                at + "ffn_input", Add(), x, self.extra_norm(at + "post_attention_norm", y)
            )
            y = self.feed_forward(at, layer.hidden, self.norm(at + "ffn_norm", x))
            x = self.node(at + "out", Add(), x, self.extra_norm(at + "post_ffw_norm", y))

        x = self.norm("output_norm", x)
        head = "output.weight" if "output.weight" in self.tensors else "token_embd.weight"
        weights = self.tensor(head, self.model.vocabulary, x.width)
        bias = self.bias("output", self.model.vocabulary)
        logits = self.matmul("logits", x, weights, bias, self.wanted if narrows_early else 1)
        if self.unread:  # To ignore it would give wrong logits in silence.
            raise QdiffError(
                f"the tensor {min(self.unread)!r:.60} has no place in a {self.model.name} of "
                f"{len(self.model.layers)} layers. Download or convert the model again."
            )
        return self.graph(logits)

    def attention(self, at: str, index: int, x: Node) -> Node:
        layer, size, numerics = self.model.layers[index], self.model.head_size, self.setup.numerics
        q = self.linear(at + "attn_q", x, layer.heads * size)
        k = self.linear(at + "attn_k", x, layer.kv_heads * size)
        v = self.linear(at + "attn_v", x, layer.kv_heads * size)
        q = self.extra_norm(at + "attn_q_norm", q, size)
        k = self.extra_norm(at + "attn_k_norm", k, size)

        angles = self.input(self.angles[layer.rotation], size)
        q = self.node(at + "rope_q", Rope(size, self.model.family.pairing), q, angles)
        k = self.node(at + "rope_k", Rope(size, self.model.family.pairing), k, angles)

        q = self.round(q, numerics.query_rounding)
        k, v = self.round(k, numerics.cache_rounding), self.round(v, numerics.cache_rounding)
        scale = self.model.attention_scale
        op = Attention(
            index, layer.heads, layer.kv_heads, size, scale, layer.window, numerics.cache
        )
        return self.node(at + "attn", op, q, k, v)

    def feed_forward(self, at: str, hidden: int, x: Node) -> Node:
        gate = self.linear(at + "ffn_gate", x, hidden)
        up = self.linear(at + "ffn_up", x, hidden)
        gated = self.node(at + "ffn_act", Gate(self.model.family.activation), gate, up)
        return self.linear(at + "ffn_down", gated, x.width)

    def linear(self, name: str, x: Node, rows: int) -> Node:
        weights = self.tensor(f"{name}.weight", rows, x.width)
        return self.matmul(name, x, weights, self.bias(name, rows), self.tokens)

    def norm(self, name: str, x: Node, size: int | None = None) -> Node:
        weight = self.tensor(f"{name}.weight", size or x.width)
        return self.node(name, Norm(weight, self.model.epsilon), x)

    def extra_norm(self, name: str, x: Node, size: int | None = None) -> Node:
        """A norm that only some families have."""
        return self.norm(name, x, size) if f"{name}.weight" in self.tensors else x

    def bias(self, name: str, rows: int) -> Tensor | None:
        return self.tensor(f"{name}.bias", rows) if f"{name}.bias" in self.tensors else None

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor = self.tensors.get(name)
        self.unread.discard(name)
        if tensor is None or tensor.shape != shape:
            found = "is missing" if tensor is None else f"has the shape {tensor.shape}"
            raise QdiffError(
                f"the tensor {name} {found}, where the header calls for {shape}. "
                "Download or convert the model again."
            )
        return tensor
