"""Reads each operation's output through llama.cpp's evaluation callback.

Its names for nodes vary by family and version, and several nodes share one. A node is therefore
known by the weight that it reads, whose name the file fixes.
"""

import ctypes
import re
from collections.abc import Iterator
from types import SimpleNamespace

import numpy as np

from qdiff.arrays import Floats
from qdiff.capture.llamacpp.layout import Tensor, check_tensor

Callback = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_bool, ctypes.c_void_p)

# A weight's copy on another device is named like "CUDA0#blk.0.attn_q.weight#0".
WEIGHT = re.compile(r"(blk\.\d+\.(?:shortconv\.)?\w+|output_norm|token_embd_norm)\.(?:weight|bias)")
WEIGHT_SLOTS = {b"MUL_MAT": 0, b"MUL_MAT_ID": 0, b"MUL": 1, b"ADD": 1, b"ADD_ID": 1}
# Nodes that read these weights hold another value than the tap of that name, or in another order.
UNLIKE = ("ssm_dt", "ssm_conv1d", "attn_k_b")
# Values that are best read as the input of a product: a quantized cache rotates `attn` last.
INPUTS = {
    "attn_output": "attn",
    "ffn_down": "ffn_act",
    "ffn_down_exps": "ffn_act_exps",
    "ffn_down_shexp": "ffn_act_shexp",
    "out_proj": "gated",
}
# Values that read no weight.
NAMED = {
    **dict.fromkeys(["ffn_inp", "sa_out", "attn_residual"], "ffn_input"),
    **dict.fromkeys(["l_out", "nemotron_h_block_out"], "out"),
    "conv_output_silu": "ssm_conv1d",
    "final_output": "ssm_gated",
}


class TapReader:
    def __init__(self, library: SimpleNamespace) -> None:
        self._library = library
        self._values: dict[str, Floats] = {}
        self._failure: Exception | None = None
        self.callback = Callback(self._observe)

    def take(self) -> dict[str, Floats]:
        """The values since the last call, each flat."""
        if self._failure:
            raise self._failure
        values, self._values = self._values, {}
        return values

    def _observe(self, node: int, asking: bool, _: object) -> bool:
        try:
            check_tensor(node, self._library.ggml_get_name(node))
            if asking:
                return any(self._taps(node))
            for name, address in self._taps(node):
                if (values := self._read(address)) is not None:
                    self._values[name] = values  # A bias comes later, and replaces the product.
        except Exception as error:  # It cannot cross llama.cpp's frames.
            self._failure = error
        return not asking

    def _taps(self, node: int) -> Iterator[tuple[str, int]]:
        """The taps that can be read once `node` has run, and where each is."""
        tensor = Tensor.from_address(node)
        kind, _, layer = tensor.name.decode(errors="replace").partition("-")
        if kind in NAMED and layer.isdigit():
            yield f"blk.{layer}.{NAMED[kind]}", node
        elif kind == "ffn_moe_weighted" and layer.isdigit():
            yield f"blk.{layer}.ffn_routes.weights", tensor.src[1]
        elif name := self._weight(node):
            at, _, op = name.rpartition(".")
            if op not in UNLIKE:
                yield name.replace("token_embd_norm", "output_norm"), node
            if op in INPUTS and self._library.ggml_op_desc(node).startswith(b"MUL_MAT"):
                yield f"{at}.{INPUTS[op]}", tensor.src[1]
                if op == "ffn_down_exps":
                    yield f"{at}.ffn_routes.ids", tensor.src[2]
            if name == "blk.0.attn_norm":  # The norm's input lives on in the residual stream.
                yield "embed", Tensor.from_address(tensor.src[0]).src[0]
        elif self._library.ggml_op_desc(node) == b"ROPE":
            source = tensor.src[0]
            while source and not (name := self._weight(source)):
                source = Tensor.from_address(source).src[0]
            if found := re.match(r"(blk\.\d+)\.attn_([qk])(_norm|_b)?$", name or ""):
                yield f"{found[1]}.rope_{found[2]}", node

    def _weight(self, node: int) -> str | None:
        slot = WEIGHT_SLOTS.get(self._library.ggml_op_desc(node))
        if slot is None:
            return None
        name = Tensor.from_address(Tensor.from_address(node).src[slot]).name
        found = WEIGHT.search(name.decode(errors="replace"))
        return found[1] if found else None

    def _read(self, address: int) -> Floats | None:
        tensor = Tensor.from_address(address)
        dtype = {0: np.float32, 1: np.float16, 26: np.int32}.get(tensor.type)
        if dtype is None:
            return None
        data = np.empty(self._library.ggml_nbytes(address), np.uint8)
        self._library.ggml_backend_tensor_get(address, data.ctypes.data, 0, data.nbytes)
        strided = np.ndarray(tensor.ne[::-1], dtype, data, strides=tensor.nb[::-1])
        return np.asarray(strided, np.float32).ravel()
