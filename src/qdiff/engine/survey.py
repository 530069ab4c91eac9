"""`qdiff devices --report`: what a maintainer needs to know of a machine where `exact` fails."""

import getpass
import importlib
import platform
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import metadata
from pathlib import Path

from qdiff.backends import cpu, open_backend, probe
from qdiff.backends.cases import operations
from qdiff.backends.interface import Backend
from qdiff.backends.numpy import NumpyBackend
from qdiff.engine.devices import GPU_BACKENDS, Device, devices
from qdiff.engine.model import Model
from qdiff.engine.runner import Runner
from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile, open_gguf
from qdiff.host import physical_memory
from qdiff.making.seeded import write_seeded
from qdiff.numerics.sampling import Sampling
from qdiff.numerics.setup import Setup
from qdiff.progress import Progress
from qdiff.version import __version__

PACKAGES = ("numpy", "wgpu", "cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")
# A seeded model needs no download. Its digest is among those that never change.
DIGEST = "78979fecc7ae2b199dac3e794bea1695"
IDS = [(7 * i * i + 3 * i + 11) % 517 for i in range(66)]
SAMPLING = Sampling(temperature=1.3, top_k=100, top_p=0.95, min_p=0.01, seed=5)
PASSES = "passes"
_PATH = re.compile(r"(?:\b[A-Za-z]:[\\/]|\\\\|(?<![\w/])~?/(?=\S))[^:'\"\n]*")


@dataclass(frozen=True)
class Trial:
    device: Device
    driver_version: str | None = None
    probe: tuple[tuple[str, str], ...] = ()  # Each operation, with `PASSES` or what went wrong.
    digest: str | None = None  # Or what went wrong.


@dataclass(frozen=True)
class Survey:
    versions: dict[str, str]
    definition: str  # The digest in NumPy alone, which tells this machine's from its kernels'.
    trials: tuple[Trial, ...]


def survey(progress: Progress) -> Survey:
    """No failure stops it, and no text in it has a path or the user's name."""
    listed = devices(probe=False)
    opened = [one for one in listed if one.isa]
    opened += [next(one for one in listed if one.device == name) for name in GPU_BACKENDS]
    # Windows cannot delete the file while anything still maps it.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        file = open_gguf(write_seeded(Path(folder, "model.gguf"), "llama3", "Q4_K_M"))
        trials = []
        for device in listed:
            progress(f"Probing {device.isa or device.device}", 0, 0)
            if device.name and any(device is one for one in opened):
                trials.append(_trial(device, file))
            else:
                problem = device.problem and anonymous(device.problem)
                trials.append(Trial(replace(device, problem=problem)))
        found = Survey(_versions(), _digest(NumpyBackend, file), tuple(trials))
        del file
    return found


def _versions() -> dict[str, str]:
    system = platform.platform().partition("-with-")[0]
    versions = {
        "qdiff": f"{__version__}, built with {cpu.COMPILER}",
        "Python": f"{platform.python_version()}, {platform.python_implementation()}",
        "system": f"{system}, {platform.machine()}, {physical_memory() / 2**30:.0f} GiB",
    }
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {name: anonymous(version) for name, version in versions.items()}


def _trial(device: Device, file: ModelFile) -> Trial:
    # As `f32`, a GPU opens without the probe, which would stop at the first failure.
    setup = Setup.parse(f"f32@{device.device}")
    backend = cache(partial(open_backend, setup, isa=device.isa))

    def outcome(kind: probe.Kind) -> str:
        graph = probe.graph_for(backend(), kind)
        return (probe.difference(backend(), graph) or PASSES) if graph else ""

    kinds = {"a whole layer": None} | {kind.__name__: kind for kind in operations()}
    outcomes = {name: _attempt(partial(outcome, kind)) for name, kind in kinds.items()}
    results = tuple((name, result) for name, result in outcomes.items() if result)
    version = None
    if device.device in GPU_BACKENDS:
        package = importlib.import_module(f"qdiff.backends.{device.device}")
        version = _attempt(package.driver_version)
    digest = _attempt(partial(_digest, backend, file))
    is_exact = digest == DIGEST and all(result == PASSES for _, result in results)
    return Trial(replace(device, exact=is_exact), version, results, digest)


def _digest(backend: Callable[[], Backend], file: ModelFile) -> str:
    model = Model(Runner(file, Setup.parse("exact:1"), backend()))
    return str(model.generate(IDS, 3, sampling=SAMPLING, ignore_eos=True, digest=True).digest)


def _attempt(work: Callable[[], str]) -> str:
    try:
        return anonymous(work())
    except Exception as error:  # On an untried driver, anything may be raised.
        kind = "" if isinstance(error, QdiffError) else f"{type(error).__name__}: "
        return " ".join(anonymous(f"{kind}{error}").split())[:400]


def anonymous(text: str) -> str:
    text = _PATH.sub("PATH", text)
    with suppress(OSError, KeyError, ImportError):  # The user has no name.
        text = re.sub(rf"\b{re.escape(getpass.getuser())}\b", "USER", text)
    return text
