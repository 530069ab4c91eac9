"""The tuned CPU back end. The kernels and their executor are in native/."""

from qdiff.backends.cpu.backend import CpuBackend
from qdiff.backends.cpu.host import cpu_name, default_threads, instruction_sets

__all__ = ["CpuBackend", "cpu_name", "default_threads", "instruction_sets"]
