"""Records other engines as runs. docs/capture.md is the manual."""

from qdiff.capture.llamacpp.engine import LlamaCpp

__all__ = ["LlamaCpp"]
