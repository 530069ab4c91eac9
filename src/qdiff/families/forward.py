"""The forward pass, written once for every family, numerics and device."""

import math

import numpy as np

from qdiff.errors import QdiffError
from qdiff.families import recurrent
from qdiff.families.architecture import Architecture, Layer
from qdiff.families.attention import Attentions, angle_inputs
from qdiff.families.feed_forward import feed_forward
from qdiff.families.parts import Parts
from qdiff.files.model_file import ModelFile
from qdiff.graph import Add, AddScaled, Gate, Graph, Last, Node, Pointwise, Scale, SoftCap
from qdiff.numerics.setup import Setup

__all__ = ["ForwardPass", "angle_inputs", "embedding_inputs"]

LAYER_TABLE = "per_layer_token_embd.weight"


def embedding_inputs(architecture: Architecture) -> dict[str, tuple[str, float]]:
    """By the name of the graph's input: the table to look tokens up in, and the rows' factor."""
    tables = {"embed": ("token_embd.weight", architecture.embedding_scale)}
    if architecture.layer_input:
        tables["layer_embed"] = LAYER_TABLE, math.sqrt(architecture.layer_input)
    return tables


class ForwardPass(Parts):
    """Builds the graph for a call of `tokens` tokens that wants logits for `wanted` of them.

    The counts only choose the roundings, since engines switch kernels by them: the graph itself
    runs on any number of tokens. Nodes are named as the taps of a run file.
    """

    def __init__(
        self, file: ModelFile, architecture: Architecture, setup: Setup, tokens: int, wanted: int
    ) -> None:
        super().__init__(file, architecture, setup, tokens)
        self.wanted, self.attentions = wanted, Attentions(self)
        self.narrows_early = setup.numerics.narrows == "last-layer"

    def build(self) -> Graph:
        self.tensor("token_embd.weight", self.model.vocabulary, self.model.width)
        x = self.input("embed", self.model.width)
        layer_inputs = self.layer_inputs(x) if self.model.layer_input else None
        for index, layer in enumerate(self.model.layers):
            x = self.layer(f"blk.{index}.", index, layer, x, layer_inputs)
        logits = self.head(self.norm("output_norm", x))
        if self.unread:  # To ignore it would give wrong logits in silence.
            raise QdiffError(
                f"the tensor {min(self.unread)!r:.60} has no place in a {self.model.name} of "
                f"{len(self.model.layers)} layers. Download or convert the model again."
            )
        return self.graph(logits)

    def layer(self, at: str, index: int, layer: Layer, x: Node, inputs: Node | None) -> Node:
        family = self.model.family
        if layer.mixer is None:
            (x,) = self.narrow(index, x)
            return self.add(at + "out", x, feed_forward(self, at, layer, x, "attn_norm"))

        mixed, projection = self.mix(at, index, layer, self.norm(at + "attn_norm", x))
        x, mixed = self.narrow(index, x, mixed)
        y = self.linear(at + projection, mixed, self.model.width)
        if family.one_block_a_layer:
            return self.add(at + "out", x, y)
        if family.ffn_norm != "post_attention_norm":
            y = self.extra_norm(at + "post_attention_norm", y)
        x = self.add(at + "ffn_input", x, y)
        y = self.extra_norm(at + "post_ffw_norm", feed_forward(self, at, layer, x, family.ffn_norm))
        if inputs is not None:
            x = self.add(at + "ffn_output", x, y)
            y = self.own_embedding(at, index, x, inputs)
        scale = self.optional(at + "layer_output_scale.weight", 1)
        return self.add(at + "out", x, y, float(scale.floats()[0]) if scale else 1.0)

    def mix(self, at: str, index: int, layer: Layer, x: Node) -> tuple[Node, str]:
        """What the layer takes from other tokens, and the name of the matrix that projects it."""
        if layer.mixer in ("attention", "latent"):
            attend = self.attentions.plain if layer.mixer == "attention" else self.attentions.latent
            return attend(at, index, x), "attn_output"
        state = self.model.state
        assert state
        if layer.mixer == "convolution":
            return recurrent.short_convolution(self, at, index, x, state), "shortconv.out_proj"
        scan = recurrent.delta_rule if layer.mixer == "delta" else recurrent.mamba2
        return scan(self, at, index, x, state), "ssm_out"

    def narrow(self, index: int, *values: Node) -> list[Node]:
        """After the last layer's mixer, no token's work is needed by another."""
        if index < len(self.model.layers) - 1:
            return list(values)
        self.tokens = self.wanted if self.narrows_early else self.tokens
        return [self.node(f"{x.name}~last", Last(), x) for x in values]

    def add(self, name: str, x: Node, y: Node, outer: float = 1.0) -> Node:
        inner = self.model.residual_scale
        return self.node(name, Add() if inner == outer == 1 else AddScaled(inner, outer), x, y)

    def layer_inputs(self, x: Node) -> Node:
        """Gemma 4's embedding for each layer, side by side: looked up, and projected from `x`."""
        size = self.model.layer_input
        width = size * len(self.model.layers)
        self.tensor(LAYER_TABLE, self.model.vocabulary, width)
        y = self.linear("per_layer_model_proj", x, width)
        y = self.node("per_layer_proj_norm~input", Scale(1 / math.sqrt(x.width)), y)
        y = self.norm("per_layer_proj_norm", y, size)
        mean = AddScaled(outer=math.sqrt(0.5))
        return self.node("layer_inputs", mean, y, self.input("layer_embed", width))

    def own_embedding(self, at: str, index: int, x: Node, inputs: Node) -> Node:
        size = self.model.layer_input
        own = self.gather(at + "layer_input", index * size + np.arange(size), inputs)
        (own,) = self.narrow(index, own)
        y = self.node(at + "inp_act", Gate("gelu"), self.linear(at + "inp_gate", x, size), own)
        return self.norm(at + "post_norm", self.linear(at + "proj", y, x.width))

    def head(self, x: Node) -> Node:
        model = self.model
        name = "output.weight" if self.has("output.weight") else "token_embd.weight"
        weights = self.tensor(name, model.vocabulary, x.width)
        bias = self.optional("output.bias", model.vocabulary)
        last: Pointwise | None = SoftCap(model.logit_cap) if model.logit_cap else None
        if model.logit_divisor != 1:  # No family has both.
            last = Scale(1 / model.logit_divisor)
        self.tokens = self.wanted if self.narrows_early else 1
        y = self.product("output" if last else "logits", "output", x, weights, bias)
        return self.node("logits", last, y) if last else y
