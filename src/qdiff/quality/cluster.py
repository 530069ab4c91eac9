"""Spreads a job's tasks over a Ray cluster. Ray runs a lost worker's task again elsewhere."""

import functools
import importlib
import itertools
import logging
import os
import socket
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from qdiff.arrays import Floats
from qdiff.errors import QdiffError
from qdiff.numerics.setup import Setup
from qdiff.quality.job import Job, Task, fingerprint
from qdiff.quality.reference import open_reference
from qdiff.quality.worker import Worker
from qdiff.sources import open_model

CONNECT_SECONDS = 3
RETRIES = 5
_SETTINGS_FRAME = 4  # What each side of HTTP/2 sends first, after three bytes of length.
_HTTP2_HELLO = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes(
    [0, 0, 0, _SETTINGS_FRAME, 0, 0, 0, 0, 0]
)


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Join a running cluster, unless this process is in one already. None is ever started."""
    if address == "auto":  # Ray would read this itself, and start a cluster if it said "local".
        address = os.environ.get("RAY_ADDRESS") or address
    if address != "auto":
        _knock(address)
    ray = _ray()
    if ray.is_initialized():
        yield
        return
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise _unreachable(address, _gist(error)) from error
    try:
        yield
    finally:
        ray.shutdown()


def spread(
    job: Job, tasks: Iterable[Task], threads: int | None
) -> Generator[tuple[int, Floats], None, None]:
    """Each task's number and result, in the order in which they finish."""
    ray = _ray()
    resources, workers = _plan(job, threads, [n["Resources"] for n in ray.nodes() if n["Alive"]])
    # Ray would give each GPU task a new process, which would load every model again.
    remote = ray.remote(max_retries=RETRIES, max_calls=0, **resources)(_do)
    waiting, running = iter(tasks), dict[Any, int]()
    try:
        while True:
            for task in itertools.islice(waiting, 2 * workers - len(running)):
                running[remote.remote(job, task, resources["num_cpus"])] = task.number
            if not running:
                return
            (finished,), _ = ray.wait(list(running))
            yield running.pop(finished), ray.get(finished)
    except ray.exceptions.RayError as error:
        raise QdiffError(
            f"a Ray worker failed: {_gist(getattr(error, 'cause', error))}. "
            "Each needs this qdiff, and the files at the same paths. Run again to resume."
        ) from error
    finally:
        for reference in running:
            ray.cancel(reference)


def _ray() -> Any:
    try:
        return importlib.import_module("ray")
    except ImportError:
        raise QdiffError("Ray is not installed. Install qdiff with its [ray] extra.") from None


def _plan(
    job: Job, threads: int | None, nodes: list[dict[str, float]]
) -> tuple[dict[str, int], int]:
    """What a task reserves, and how many fit. A worker holds every model, so few is best."""
    gpus = int(
        any(Setup.parse(name).device != "cpu" for name in (job.reference_setup, *job.setups))
    )
    cores = [int(node.get("CPU", 0)) for node in nodes if node.get("GPU", 0) >= gpus]
    threads = threads or min(filter(None, cores), default=1)
    if not (workers := sum(count // threads for count in cores)):
        wanted = f"{threads} CPUs" + " and a GPU" * gpus
        raise QdiffError(f"no node of the Ray cluster has {wanted}. Lower -t, or add such a node.")
    return {"num_cpus": threads, "num_gpus": gpus}, workers


def _do(job: Job, task: Task, threads: int) -> Floats:
    return _worker(job, threads).do(task)


@functools.lru_cache(maxsize=1)
def _worker(job: Job, threads: int) -> Worker:
    files = list(map(open_model, job.models))
    files.insert(0, open_reference(job.reference, files[0]))
    if fingerprint(files, (job.reference_setup, *job.setups)) != job.fingerprint:
        raise QdiffError(f"{socket.gethostname()} has other files or another version of qdiff.")
    return Worker(job, files, threads)


def _knock(address: str) -> None:
    """Ray retries an address for minutes, so first see that something there speaks gRPC."""
    try:
        parts = urlsplit(address if "://" in address else f"ray://{address}")
        place = parts.hostname, parts.port
    except ValueError:
        place = None, None
    if not place[0] or not place[1] or parts.scheme != "ray":
        raise QdiffError(f"{address!r} is no Ray address. Give HOST:PORT, ray://HOST:PORT or auto.")
    try:
        with socket.create_connection((place[0], place[1]), CONNECT_SECONDS) as connection:
            connection.sendall(_HTTP2_HELLO)
            reply = connection.recv(4, socket.MSG_WAITALL)
    except (OSError, UnicodeError) as error:
        raise _unreachable(address, getattr(error, "strerror", None) or str(error)) from error
    if reply[3:] != bytes([_SETTINGS_FRAME]):
        raise _unreachable(address, "something else answers there, perhaps Ray's dashboard")


def _unreachable(address: str, reason: str) -> QdiffError:
    return QdiffError(
        f"cannot reach a Ray cluster at {address}: {reason}. "
        "Give the address of a running cluster's head node, or drop --ray."
    )


def _gist(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")[:300]
