"""Attention over the KV cache."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qdiff.files.tensor import Tensor
from qdiff.graph.operation import Case, KeysAndValues, Op, Seeded, require, whole_blocks
from qdiff.graph.rows import MAX_HEAD_SIZE
from qdiff.numerics.activations import soft_cap
from qdiff.numerics.exact import LOG2_E
from qdiff.numerics.formula import Formula
from qdiff.numerics.rules import CacheType


@dataclass(frozen=True)
class Attention(Op):
    """Store keys and values in the layer's cache, then attend. Inputs: queries, keys, values.

    A layer that shares another's cache has its `layer`, and stores the same keys and values again.
    """

    layer: int
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None  # A query sees this many positions, its own included.
    cache: CacheType = "f32"  # `exact` keeps integers, whatever this says.
    sinks: Tensor | None = None  # For each head, the score of a key that has no value.
    cap: float | None = None  # Scores, but not sinks, become `cap * tanh(score / cap)`.

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        return () if self.sinks is None else (self.sinks,)

    @property
    def capping(self) -> Formula:
        """The cap under `exact`, whose scores are in powers of two."""
        cap = self.cap
        return Formula.trace(lambda x: soft_cap(x, cap * float(LOG2_E)) if cap else x, 1)

    @property
    def state(self) -> KeysAndValues:
        return KeysAndValues(self.layer, self.kv_heads, self.head_size, self.cache)

    def width(self, *inputs: int) -> int:
        whole_blocks(self.head_size)
        require(self.head_size <= MAX_HEAD_SIZE, f"a head holds at most {MAX_HEAD_SIZE} values")
        require(self.heads % self.kv_heads == 0, "the key/value heads must divide the heads")
        heads = self.heads, self.kv_heads, self.kv_heads
        require(inputs == tuple(n * self.head_size for n in heads), "it takes whole heads")
        require(not self.sinks or self.sinks.columns == self.heads, "each head has one sink")
        return inputs[0]

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        for size, window in (64, None), (96, 70), (256, None):
            yield Case(cls(0, 3, 1, size, size**-0.5, window), (3 * size, size, size))
        sinks = Tensor.from_floats("sinks", np.array([-60, 0.3, 7, 2.5]))
        yield Case(cls(0, 4, 2, 64, 0.125, 20, sinks=sinks), (256, 128, 128))
        yield Case(cls(0, 2, 1, 128, 0.09, cap=5.0), (256, 128, 128))
        yield Case(cls(0, 4, 2, 512, 0.04), (2048, 1024, 1024))
        yield Case(cls(0, 5, 1, 576, 0.04), (2880, 576, 576))
