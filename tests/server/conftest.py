import json

import pytest
from support.server.loads import TEMPLATE
from support.server.serving import serving

import qdiff


@pytest.fixture(scope="session")
def template():
    return TEMPLATE


@pytest.fixture(scope="session")
def path(seeded):
    return seeded("llama", "Q8_0")


@pytest.fixture(scope="module")
def model(path):
    """Not the one that is served."""
    return qdiff.load(path, threads=1)


@pytest.fixture(scope="module")
def server(path, template):
    served = qdiff.load(path, threads=1, context=1024)
    with serving(served, template=template, pooling="mean", alias="tiny") as client:
        yield client


@pytest.fixture(scope="session")
def saying():
    """The fields that make a model of random weights say just this."""
    return lambda text: {"grammar": f"root ::= {json.dumps(text, ensure_ascii=False)}"}
