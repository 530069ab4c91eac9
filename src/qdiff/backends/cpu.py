"""The tuned CPU back end."""

from qdiff.backends.numpy import NumpyBackend


class CpuBackend(NumpyBackend):
    def __init__(self, threads: int | None = None, isa: str | None = None) -> None:
        super().__init__()
