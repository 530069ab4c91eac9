"""Where qdiff keeps files, and how it writes them."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qdiff.errors import QdiffError


def cache_folder() -> Path:
    """The user's cache for qdiff, or `QDIFF_CACHE`."""
    if folder := os.environ.get("QDIFF_CACHE"):
        return Path(folder)
    import platformdirs

    return platformdirs.user_cache_path("qdiff")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes `path`'s place only if the block ends without an error."""
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        reason = error.strerror or error
        raise QdiffError(f"cannot write {path}: {reason}. Choose another place.") from error
