"""A checkpoint's files, through the Hugging Face cache."""

import io
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from qdiff.errors import QdiffError
from qdiff.making.safetensors import INDEX, SINGLE, shard_names

Progress = Callable[[str, int, int], None]  # What is being done, how much is done, and the total.


def checkpoint_folder(source: str | os.PathLike[str], progress: Progress | None = None) -> Path:
    """A folder as it is. For a name on the hub, its folder in the cache, filled if need be."""
    name = os.fspath(source)
    if name and os.path.isdir(folder := os.path.expanduser(name)):  # noqa: PTH111, PTH112
        return Path(folder)
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or os.path.exists(name):  # noqa: PTH110
        raise QdiffError(
            f"{name!r} is neither a folder nor a name such as HuggingFaceTB/SmolLM2-135M-Instruct. "
            "Give the folder that holds config.json and the safetensors."
        )
    folder_in_cache = download(name, "config.json", progress).parent
    revision = folder_in_cache.name  # Every file must come from one commit.
    sharded = (folder_in_cache / INDEX).exists()
    if sharded or not _download_if_there(name, SINGLE, progress, revision):
        for shard in shard_names(download(name, INDEX, progress, revision)):
            download(name, shard, progress, revision)
    _download_if_there(name, "tokenizer.json", progress, revision)
    return folder_in_cache


class _NoSuchFile(QdiffError):
    pass


def _download_if_there(repo: str, name: str, progress: Progress | None, revision: str) -> bool:
    try:
        download(repo, name, progress, revision)
    except _NoSuchFile:
        return False
    return True


def download(
    repo: str, name: str, progress: Progress | None = None, revision: str | None = None
) -> Path:
    """One file. A cached one needs no network, and an interrupted one never enters the cache."""
    import huggingface_hub as hub
    from huggingface_hub import errors, logging

    absent = _NoSuchFile(f"{repo} has no {name}. Give a repository of safetensors weights.")
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # Its retries would print over the one line below.
    try:
        if cached := hub.try_to_load_from_cache(repo, name, revision=revision):
            if not isinstance(cached, str):
                raise absent
            return Path(cached)
        with suppress(errors.HfHubHTTPError):  # With no network, the download retries for 20 s.
            hub.get_hf_file_metadata(hub.hf_hub_url(repo, name, revision=revision))
        bar = _reporting_bar(f"Downloading {name}", progress)
        return Path(hub.hf_hub_download(repo, name, revision=revision, tqdm_class=bar))
    except QdiffError:
        raise
    except errors.GatedRepoError as error:
        raise QdiffError(
            f"{repo} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise QdiffError(
            f"there is no folder {repo}, nor a public model of that name on huggingface.co. "
            "Check the name."
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        raise absent from error
    except Exception as error:  # The HTTP client, and so its errors, varies with the version.
        cause = error.__cause__ or error
        reason = (str(cause).splitlines() or [type(cause).__name__])[0].rstrip(".")
        raise QdiffError(
            f"cannot download {name} of {repo} ({reason:.120}). "
            "Check the network and the disk, and try again."
        ) from error
    finally:
        logging.set_verbosity(verbosity)


def _reporting_bar(label: str, progress: Progress | None) -> Any:
    """huggingface_hub reports only to a tqdm. This one draws nothing, and tells `progress`."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, total: int | None = None, initial: int = 0, **_: Any) -> None:
            super().__init__(total=total, initial=initial, file=io.StringIO(), disable=False)

        def display(self, *_: Any, **__: Any) -> None:
            if progress and self.total:
                progress(label, int(self.n), int(self.total))

    return Bar
