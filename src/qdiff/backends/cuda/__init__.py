"""The CUDA back end. docs/cuda.md describes its kernels."""

from qdiff.errors import QdiffError

try:
    from cuda.bindings import driver as _  # noqa: F401
except ImportError as error:
    raise QdiffError(
        "the cuda extra is not installed. In qdiff's folder, run pip install '.[cuda]' "
        "('.[cuda12]' for an NVIDIA driver older than 580)."
    ) from error

from qdiff.backends.cuda.backend import CudaBackend
from qdiff.backends.cuda.device import driver_version, list_devices

__all__ = ["CudaBackend", "driver_version", "list_devices"]
