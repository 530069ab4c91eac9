import numpy as np
import pytest

from qdiff import graph as ops
from qdiff.backends import probe
from qdiff.backends.cases import operations
from qdiff.backends.numpy import NumpyBackend, NumpyProgram
from qdiff.errors import QdiffError
from qdiff.files.formats import FORMATS
from qdiff.numerics import exact


def backend_with(change):
    """NumPy's back end, but `change(op, segments, *inputs)` may give a node another value."""

    class Program(NumpyProgram):
        def evaluate(self, node, segments, *inputs):
            changed = change(node.op, segments, *inputs)
            return super().evaluate(node, segments, *inputs) if changed is None else changed

    class Device(NumpyBackend):
        description = "A device"

        def compile(self, graph):
            return Program(graph, self)

    return Device()


def fused_rotation(op, segments, x, *others):
    if isinstance(op, ops.Rope) and op.pairing == "neighbours":
        cos, sin = np.split(others[0][:, None], 2, axis=-1)
        a, b = np.moveaxis(x.reshape(len(x), -1, op.head_size // 2, 2), -1, 0)
        pairs = a.astype(np.float64) * cos - b * sin, a.astype(np.float64) * sin + b * cos
        return np.stack(pairs, -1).astype(np.float32).reshape(x.shape)


def reordered_norm(op, segments, x, *others):
    if isinstance(op, ops.Norm):
        runs = x.reshape(len(x), -1, op.weight.columns)
        mean = np.cumsum(runs * runs, -1)[..., -1:] / np.float32(op.weight.columns)
        return (runs * (1 / np.sqrt(mean + op.epsilon)) * op.weight.floats()).reshape(x.shape)


def division_by_reciprocal(op, segments, x, *others):
    if op == ops.Gate("silu"):
        return x * (1 / (1 + exact.exp2(-(x * exact.LOG2_E)))) * others[0]


def flushed_scales(op, segments, x, *others):
    if isinstance(op, ops.MatMul) and op.weights.format is FORMATS["Q6_K"]:
        data = op.weights.tensor.data.copy()
        scales = data.reshape(-1, 210)[:, 208:].view(np.uint16)
        scales[scales & 0x7C00 == 0] = 0
        y = exact.matmul(x.codes, x.scales, (op.weights.format.unpack(data),))
        return y + op.bias.floats() if op.bias else y


def wrong_in_decode_only(op, segments, x, *others):
    if isinstance(op, ops.Add) and segments[0].tokens == 1:
        return np.nextafter(x + others[0], np.float32(0))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (fused_rotation, r"Rope \(rope_q\) .* in prefill"),
        (reordered_norm, r"Norm \(attn_norm\)"),
        (division_by_reciprocal, r"Gate \(ffn_act\)"),
        (flushed_scales, r"MatMul \(attn_v\)"),
        (wrong_in_decode_only, r"Add \(ffn_input\) .* in decode"),
    ],
)
def test_the_probe_names_the_first_operation_that_differs(change, named):
    backend = backend_with(change)
    for _ in range(2):  # A failure is not remembered as a pass.
        with pytest.raises(QdiffError, match=f"A device failed the probe for exact: {named}"):
            probe.require_exact(backend)


def test_a_device_that_passes_is_probed_once():
    seen = []
    backend = backend_with(
        lambda op, segments, *inputs: seen.append((type(op), segments[0].tokens))
    )
    probe.require_exact(backend)
    probe.require_exact(backend, operations())
    kinds = set(operations()) - {ops.Input, ops.Round}
    assert set(seen) == {(kind, tokens) for kind in kinds for tokens, _ in probe.STEPS}
    seen.clear()
    probe.require_exact(backend, operations())
    assert not seen
