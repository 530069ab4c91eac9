"""The one error that qdiff raises on purpose."""

from numbers import Integral


class QdiffError(Exception):
    """Bad input, or a machine that lacks something. The message names the cause and the cure."""


class NotFinite(QdiffError):
    """A row of logits from which no token can be chosen."""


def require_count(name: str, value: object, least: int = 0, most: int | None = None) -> None:
    """Refuse anything but a whole number in range."""
    if not isinstance(value, Integral) or int(value) < least or (most and int(value) > most):
        wanted = f"from {least} to {most}" if most else f"of {least} or more"
        raise QdiffError(f"{name} is {value!r:.40}. It must be a whole number {wanted}.")
