"""Attention over the KV cache."""

from collections.abc import Iterator
from dataclasses import dataclass

from qdiff.graph.operation import Case, KeysAndValues, Op, Seeded, require, whole_blocks
from qdiff.graph.rows import MAX_HEAD_SIZE
from qdiff.numerics.rules import CacheType


@dataclass(frozen=True)
class Attention(Op):
    """Store keys and values in the layer's cache, then attend. Inputs: queries, keys, values."""

    layer: int
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None  # A query sees this many positions, its own included.
    cache: CacheType = "f32"  # `exact` keeps integers, whatever this says.

    @property
    def state(self) -> KeysAndValues:
        return KeysAndValues(self.layer, self.kv_heads, self.head_size, self.cache)

    def width(self, *inputs: int) -> int:
        whole_blocks(self.head_size)
        require(self.head_size <= MAX_HEAD_SIZE, f"a head holds at most {MAX_HEAD_SIZE} values")
        require(self.heads % self.kv_heads == 0, "the key/value heads must divide the heads")
        heads = self.heads, self.kv_heads, self.kv_heads
        require(inputs == tuple(n * self.head_size for n in heads), "it takes whole heads")
        return inputs[0]

    @classmethod
    def cases(cls, seeded: Seeded) -> Iterator[Case]:
        for size, window in (64, None), (96, 70), (256, None):
            yield Case(cls(0, 3, 1, size, size**-0.5, window), (3 * size, size, size))
