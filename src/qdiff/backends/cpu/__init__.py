"""The tuned CPU back end. The kernels and their executor are in native/."""

from qdiff.backends.cpu.backend import CpuBackend
from qdiff.backends.cpu.options import COMPILER, instruction_sets

__all__ = ["COMPILER", "CpuBackend", "instruction_sets"]
