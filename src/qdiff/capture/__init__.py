"""Records other engines as runs. docs/capture.md is the manual."""

from qdiff.capture.llamacpp.engine import LlamaCpp
from qdiff.capture.mlx import MLX
from qdiff.capture.server import Server
from qdiff.capture.transformers import Transformers

__all__ = ["MLX", "LlamaCpp", "Server", "Transformers"]
