"""What the launches of one step are made from."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field

from qdiff import graph as ops
from qdiff.backends.cuda.device import Device
from qdiff.backends.cuda.weights import WeightStore
from qdiff.files.tensor import Tensor


@dataclass(frozen=True)
class Frame:
    device: Device
    weights: WeightStore
    is_exact: bool
    rows: Mapping[str, int]  # Of each value, with those that pad.
    widths: Mapping[str, int]
    addresses: Mapping[str, int]
    places: int  # The address of each token's `Place`.
    wanted: int  # Of each wanted row's token.
    runs: int  # Of each `Run`.
    run_count: int  # 0 if each sequence has one token.
    layers: Mapping[int, int]  # Where each starts in a page.
    states: Mapping[int, int]  # Where each starts in `Place.state`.
    scratch: int  # Of memory that lasts for one task.
    failed: int  # Of the word that a kernel sets when it meets an infinity or a NaN.
    awaited: set[str] = field(default_factory=set)  # Routes that an earlier launch waited for.

    def address(self, name: str | None) -> int:
        return 0 if name is None else self.addresses[name]

    def vector(self, tensor: Tensor | None) -> int:
        return self.weights.vector(tensor, self.is_exact)

    def norm(self, op: ops.Norm | None) -> bytes:
        """A `Norm` struct."""
        weight, epsilon = (op.weight, op.epsilon) if op else (None, 0)
        return struct.pack("<Qf4x", self.vector(weight), epsilon)
