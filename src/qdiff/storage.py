"""Where qdiff keeps files, and how it writes them."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qdiff.errors import QdiffError
from qdiff.host import replace_file


def cache_folder() -> Path:
    """The user's cache for qdiff, or `QDIFF_CACHE`."""
    if folder := os.environ.get("QDIFF_CACHE"):
        return Path(folder)
    import platformdirs

    return platformdirs.user_cache_path("qdiff")


def require_output(path: Path, inputs: Iterable[Path]) -> None:
    """Refuse, before any work, a place that cannot be written or that holds one of `inputs`."""
    place = Path(os.path.realpath(path))  # Also where a folder on the way is still to be made.
    for source in inputs:
        with suppress(OSError, ValueError):
            if place.samefile(source):
                what = "an input" if path == source else f"the input {source}"
                raise QdiffError(f"{path} is {what}, and would be lost. Choose another name.")
    folder = next(filter(os.path.exists, place.parents), place)
    # A device or a pipe would be replaced by a file, not written to.
    is_special = os.path.exists(place) and not place.is_file()  # noqa: PTH110 (never raises)
    if is_special or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise QdiffError(f"cannot write {path}. Name a file in a folder that you may write to.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes `path`'s place only if the block ends without an error."""
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            replace_file(scratch, path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        reason = error.strerror or error
        raise QdiffError(f"cannot write {path}: {reason}. Choose another place.") from error
