"""Is an engine's output expected or a bug, and where."""
