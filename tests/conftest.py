import functools

import numpy as np
import pytest

from qdiff.making.demo import demo_file
from qdiff.making.seeded import write_seeded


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
