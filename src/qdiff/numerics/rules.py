"""What a set of numerics decides."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from qdiff.files.formats import Format
from qdiff.numerics.rounding import Rounding

Arithmetic = Literal["exact", "float32", "float64"]
# "f16-nibbles" is f16, after the scale of the high nibbles was divided by 16 in half precision.
WeightRounding = Literal["none", "f16", "f16-nibbles"]
CacheType = Literal["f32", "f16"]


@dataclass(frozen=True)
class MatMulRule:
    """Where one matrix product rounds."""

    activations: Rounding | None = None
    weights: WeightRounding = "none"
    # The engine takes the format's zero point as a minimum, to multiply by the activations' total.
    uncentred: bool = False
    # With float activations: the columns summed before they join the total (up to 256), and
    # whether that total is kept in half precision.
    span: int = 256
    half_total: bool = False
    result: Rounding | None = None


@dataclass(frozen=True)
class Numerics:
    """Where an engine rounds. One immutable value, chosen at load."""

    name: str
    summary: str
    # The rule for weights in this format, in a call of this many tokens.
    matmul: Callable[[Format, int], MatMulRule] = field(repr=False)
    arithmetic: Arithmetic = "float32"
    emulates: str | None = None  # The engine and its version, for a preset.
    cache: CacheType = "f32"
    cache_rounding: Rounding | None = None  # Before the cache's own type.
    query_rounding: Rounding | None = None
    # What runs on the wanted rows alone: the head, a row at a time; or everything after the last
    # attention, as a batch of its own.
    narrows: Literal["head", "last-layer"] = "head"
    version: int | None = None  # Of `exact`.
