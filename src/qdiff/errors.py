"""The one error that qdiff raises on purpose."""


class QdiffError(Exception):
    """Bad input, or a machine that lacks something. The message names the cause and the cure."""
