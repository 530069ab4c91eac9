"""The executors of graphs."""

from qdiff.backends.interface import Backend
from qdiff.graph import Graph
from qdiff.numerics.setup import Setup


def open_backend(setup: Setup, threads: int | None = None, isa: str | None = None) -> Backend:
    """A new back end for a setup. It is the one asked for, or an error: nothing falls back."""
    if setup.numerics.arithmetic == "float64":
        from qdiff.backends.numpy import NumpyBackend

        return NumpyBackend()
    if setup.device == "cpu":
        from qdiff.backends.cpu import CpuBackend

        return CpuBackend(threads, isa)

    from qdiff.backends.probe import require_exact

    backend: Backend
    if setup.device == "cuda":
        from qdiff.backends.cuda import CudaBackend

        backend = CudaBackend()
    else:
        from qdiff.backends.webgpu import WebGpuBackend

        backend = WebGpuBackend(None if setup.device == "webgpu" else setup.device)
    if setup.is_exact:
        require_exact(backend)
    return backend


def probe_operations(setup: Setup, backend: Backend, graph: Graph) -> None:
    """Before a GPU runs a graph under `exact`, it must pass the probe for each operation of it."""
    if setup.is_exact and setup.device != "cpu":
        from qdiff.backends.probe import require_exact

        gpu = getattr(backend, "gpu", backend)  # Of a split.
        require_exact(gpu, dict.fromkeys(type(node.op) for node in graph.nodes))
