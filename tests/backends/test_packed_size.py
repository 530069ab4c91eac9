"""What each back end really allocates for a quantized matrix, against its bytes in the file."""

import pytest
from support.backends import TARGETS, backend_for

from qdiff.backends.cpu import CpuBackend
from qdiff.backends.webgpu.layout import upload
from qdiff.files.formats import FORMATS
from qdiff.graph.builder import matmul_plan
from qdiff.graph.weights import Weights
from qdiff.making.random_weights import seeded_tensor
from qdiff.numerics.setup import Setup

MOST = 1.25
QUANTIZED = [format for format in FORMATS.values() if not format.is_float]


def matrices():
    """The weights that each kind of setup holds. 2880 is gpt-oss's width: it ends in mid-chunk."""
    for format in QUANTIZED:
        tensor = seeded_tensor(format.name, format, (96, 2880 // format.block * format.block))
        yield from {matmul_plan(tensor, Setup.parse(name), 1)[0] for name in ("exact", "f32")}


@pytest.mark.parametrize("target", [target for target in TARGETS if target != "cuda"])
def test_a_quantized_matrix_stays_packed(target):
    backend = backend_for(target, threads=1)
    for weights in matrices():
        if isinstance(backend, CpuBackend):
            held = backend.held_bytes(weights)
        else:
            held = sum(buffer.size for _, buffer in upload(backend.device, weights).pieces)
        assert 1 <= held / weights.tensor.data.nbytes <= MOST, weights


def test_so_it_does_in_cudas_tiles():
    tiles = pytest.importorskip("qdiff.backends.cuda.weights", reason="there is no CUDA for macOS")
    for weights in matrices():
        held = tiles.tiled_bytes(weights.format, weights.rows, weights.columns)
        assert 1 <= held / weights.tensor.data.nbytes <= MOST, weights


@pytest.mark.parametrize("name", ["F32", "F16", "BF16"])
def test_floats_take_their_own_bytes_on_the_cpu(name):
    tensor = seeded_tensor("w", name, (64, 96))
    assert CpuBackend(threads=1).held_bytes(Weights(tensor)) == tensor.data.nbytes
