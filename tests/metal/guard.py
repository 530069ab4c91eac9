"""The emulation can fail. Run as `.ci/variant metal -m pytest tests/metal/guard.py`."""

import numpy as np
import pytest

from qdiff.backends.probe import require_exact
from qdiff.backends.webgpu import WebGpuBackend, device
from qdiff.errors import QdiffError


@pytest.fixture
def backend():
    backend = WebGpuBackend("metal")
    backend.device = device.Device(device.adapters("metal")[0])  # Its own, to tamper with.
    return backend


def test_the_probe_passes_with_the_guard_against_fast_math(backend):
    require_exact(backend)
    assert np.float32(1e-38) / np.float32(4) > 0  # Only kernels flush their subnormals.


def test_and_fails_without_it(backend):
    compile_source = backend.device.compile
    backend.device.compile = lambda source: compile_source(source.replace("(now.zero)", "(0u)"))
    backend.description += ", unguarded"
    with pytest.raises(QdiffError, match=r"failed the probe for exact: \w+ \(\w+\) differs"):
        require_exact(backend)


def test_a_kernel_with_too_much_threadgroup_memory_is_refused(backend):
    source = """var<workgroup> a: array<f32, 4095>;
var<workgroup> b: f32;
@compute @workgroup_size(1)
fn main() { a[0] = b; }"""  # 16 KiB, until Metal rounds each variable up.
    with pytest.raises(device._wgpu().GPUError, match="16400 is over"):
        backend.device.compile(source)
