"""Fits the values that an engine shows to the taps of qdiff's forward pass."""

from collections.abc import Mapping

import numpy as np

from qdiff.arrays import Floats
from qdiff.families.architecture import Architecture
from qdiff.families.forward import ForwardPass
from qdiff.files.model_file import ModelFile
from qdiff.numerics.setup import Setup


class Taps:
    def __init__(self, file: ModelFile, architecture: Architecture) -> None:
        self._forward = ForwardPass(file, architecture, Setup.parse("f32"), 1, 1)
        self._widths = {node.name: node.width for node in self._forward.build().nodes}
        for name in [name for name in self._widths if name.endswith("~unscaled")]:
            if not name.startswith("logits"):  # Engines show such a product before its scale.
                del self._widths[name.removesuffix("~unscaled")]
        for index, layer in enumerate(architecture.layers):
            if layer.query_rotation:  # Engines scale the queries after RoPE, and qdiff within it.
                del self._widths[f"blk.{index}.rope_q"]

    def fit(self, values: Mapping[str, Floats]) -> dict[str, Floats]:
        """Cut the products of fused matrices into their taps, and drop what is no tap."""
        found = dict(values)
        for name, shares in self._forward.fused.items():
            rows = sum(len(own) for _, own in shares)
            if name in values and values[name].shape[1] % rows == 0:
                slots = found.pop(name).reshape(len(values[name]), -1, rows)
                found |= {tap: slots[..., own].reshape(len(slots), -1) for tap, own in shares}
        for name, ids in values.items():
            at = name.removesuffix("ffn_routes.ids")
            if at != name and (weights := values.get(at + "ffn_routes.weights")) is not None:
                if scales := self._forward.tensors.get(at + "ffn_down_exps.scale"):
                    weights = weights * scales.floats()[ids.astype(np.int64)]
                found[at + "ffn_routes"] = np.hstack([ids, weights])
        return {name: x for name, x in found.items() if self._widths.get(name) == x.shape[1]}
