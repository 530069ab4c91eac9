"""Hugging Face's files and its cache, with every failure as one line."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging import ERROR
from pathlib import Path
from typing import Any

from qdiff.errors import QdiffError
from qdiff.progress import Progress

_LISTING_TIMEOUT = 10


class NoSuchFile(QdiffError):
    """The repository is there, and the file is not."""


class Unreachable(QdiffError):
    """The hub gave no answer, or its answer did not reach the disk."""


@contextmanager
def _asking(repo: str, action: str) -> Iterator[None]:
    from huggingface_hub import errors, logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity(ERROR)  # Its retries would print over the one line below.
    try:
        yield
    except errors.GatedRepoError as error:
        raise QdiffError(
            f"{repo} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise QdiffError(
            f"huggingface.co shows no repository {repo}. "
            "Check the name; if it is private, run `hf auth login`."
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        raise NoSuchFile(f"cannot {action}: there is no such file. Check the name.") from error
    except Exception as error:  # The HTTP client, and so its errors, varies with the version.
        cause = error.__cause__ or error
        reason = (str(cause).splitlines() or [type(cause).__name__])[0].rstrip(".")
        raise Unreachable(
            f"cannot {action} ({reason:.120}). Check the network and the disk, and try again."
        ) from error
    finally:
        logging.set_verbosity(verbosity)


def file_names(repo: str) -> list[str]:
    from huggingface_hub import HfApi

    with _asking(repo, f"list the files of {repo}"):
        siblings = HfApi().model_info(repo, timeout=_LISTING_TIMEOUT).siblings
    return [sibling.rfilename for sibling in siblings or ()]


def download(
    repo: str, name: str, progress: Progress | None = None, revision: str | None = None
) -> Path:
    """One file. A cached one needs no network, and an interrupted one never enters the cache."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    action = f"download {name} of {repo}"
    with _asking(repo, action):
        found = hub.try_to_load_from_cache(repo, name, revision=revision)
        if found is None:
            with suppress(errors.HfHubHTTPError):  # With no network, the download retries for 20 s.
                hub.get_hf_file_metadata(hub.hf_hub_url(repo, name, revision=revision))
            bar = _reporting_bar(f"Downloading {name}", progress)
            found = hub.hf_hub_download(repo, name, revision=revision, tqdm_class=bar)
    if not isinstance(found, str):  # The cache remembers that it is absent.
        raise NoSuchFile(f"cannot {action}: there is no such file. Check the name.")
    return Path(found)


def snapshots(repo: str) -> list[Path]:
    """The cache's folder for each commit of `repo`, the main branch's last."""
    from huggingface_hub import constants

    # `scan_cache_dir` would visit every file of every repository.
    folder = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    main = folder / "refs" / "main"
    try:
        latest = main.read_text(errors="replace").strip() if main.is_file() else ""
        found = folder.glob("snapshots/*")
        return sorted(found, key=lambda path: (path.name == latest, path.stat().st_mtime))
    except OSError as error:
        raise QdiffError(f"cannot read {folder}: {error.strerror}. Check HF_HOME.") from error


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
