"""The `expected_output` fixture. pytest imports this at every start, so it imports no more."""

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from qdiff.testing.expected import ExpectedOutput


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("qdiff").addoption(
        "--qdiff-update", action="store_true", help="store this device's outputs as expected"
    )


@pytest.fixture
def expected_output(request: pytest.FixtureRequest) -> "ExpectedOutput":
    """expected_output(output, device=None) asserts that this device's output has not changed."""
    from qdiff.testing.expected import ExpectedOutput

    folder = request.path.parent / "expected" / request.path.stem
    test = request.node.nodeid.partition("::")[2]
    return ExpectedOutput(folder, test, request.config.getoption("--qdiff-update"))
