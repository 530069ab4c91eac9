"""Every back end that this machine has, for suites that run on each."""

import os

import pytest
from support import peers

from qdiff.backends import open_backend
from qdiff.backends.cpu import instruction_sets
from qdiff.backends.numpy import NumpyBackend
from qdiff.engine.model import Model
from qdiff.engine.runner import Runner
from qdiff.errors import QdiffError
from qdiff.numerics.setup import Setup
from qdiff.sources import open_model

ISAS = instruction_sets()
# QDIFF_TEST_TARGETS narrows the suites, as in "cuda" or "avx2,webgpu". "cpu" is every ISA here.
_WANTED = os.environ.get("QDIFF_TEST_TARGETS", "cpu,cuda,webgpu").split(",")
TARGETS = [target for name in _WANTED for target in (ISAS if name == "cpu" else [name])]
# One instruction set stands for the CPU: they share the pool and the executor.
DEVICES = [t for t in TARGETS if t in ("cuda", "webgpu")]
DEVICES += [t for t in TARGETS if t not in DEVICES][-1:]


def backend_for(target, threads=2):
    """`target` is an instruction set or a device. The probe is left out, so that tests see why."""
    if target not in ("cuda", "webgpu"):
        return open_backend(Setup.parse("f32"), threads, target)
    try:
        return open_backend(Setup.parse(f"f32@{target}"))
    except QdiffError as error:
        if target == "cuda":
            pytest.skip(f"needs a real GPU: {error}")
        return peers.missing(f"a WebGPU driver ({error})")


def model_on(backend, path, setup="exact"):
    return Model(Runner(open_model(path), Setup.parse(setup), backend))


def numpy_model(path, setup="exact"):
    return model_on(NumpyBackend(), path, setup)
