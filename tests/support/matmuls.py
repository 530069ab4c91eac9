"""Repeats each matrix product of a tapped run on the engine's own input."""

import numpy as np

from qdiff import QMatMul

INPUTS = {
    "attn_q": "attn_norm",
    "attn_k": "attn_norm",
    "attn_v": "attn_norm",
    "attn_output": "attn",
    "ffn_gate": "ffn_norm",
    "ffn_up": "ffn_norm",
    "ffn_down": "ffn_act",
}


def relative_error(got, wanted):
    return float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))


def product_errors(file, run, setup):
    """The relative error of each product, by its weights' name and the call's size."""
    head = "output.weight" if "output.weight" in file.tensors else "token_embd.weight"
    products = {head: (run.taps["output_norm"], run.logits)}
    for name, output in run.taps.items():
        layer, _, op = name.rpartition(".")
        if op in INPUTS:
            products[f"{name}.weight"] = run.taps[f"{layer}.{INPUTS[op]}"], output

    errors, ends = {}, np.cumsum(run.calls)
    for name, (x, y) in products.items():
        matmul = QMatMul.from_gguf(file, name, setup, threads=1)
        for size, end in zip(run.calls, ends, strict=True):
            error = relative_error(matmul(x[end - size : end]), y[end - size : end])
            errors[name, size] = max(error, errors.get((name, size), 0))
    return errors
