from dataclasses import replace

import pytest
from support.diagnosis import judge_for

from qdiff.making.seeded import SHAPES


@pytest.fixture(scope="session")
def path(seeded):
    """Four layers, with `rope_freqs.weight`, and an epsilon that is large enough to matter."""
    return seeded(replace(SHAPES["llama3"], layers=4, epsilon=1e-4), "Q4_0")


@pytest.fixture
def judge(path):
    return judge_for(path)
