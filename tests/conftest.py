import functools
import os

import numpy as np
import pytest
from support.skips import pytest_unconfigure  # noqa: F401

from qdiff.host import default_threads
from qdiff.making.demo import demo_file
from qdiff.making.seeded import write_seeded


def pytest_configure(config):
    """xdist's workers share the cores: idle threads of BLAS and torch spin, and starve the rest."""
    if workers := config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, default_threads() // workers)))


@pytest.fixture(scope="session", autouse=True)
def _one_terminal():
    """Reports and help wrap and colour alike in every terminal, in child processes too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLUMNS", "100")
        for name in "FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE":
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def seeded(tmp_path_factory):
    """seeded(shape, quantization): the path of a tiny model, written once."""

    @functools.cache
    def path(shape="llama", quantization="Q4_K_M"):
        return write_seeded(tmp_path_factory.mktemp("seeded") / "model.gguf", shape, quantization)

    return path


@pytest.fixture(scope="session")
def smol():
    """smol(quantization): the path of SmolLM2-135M-Instruct, from the user's cache."""
    return demo_file


@pytest.fixture
def rng():
    return np.random.default_rng(0)
