"""`qdiff devices`: what this machine can run on."""

import importlib
from dataclasses import dataclass, replace
from functools import cache

from qdiff.backends import cpu, open_backend
from qdiff.errors import QdiffError
from qdiff.host import cpu_name
from qdiff.numerics.presets import EXACT
from qdiff.numerics.setup import Setup

GPU_BACKENDS = ("cuda", "webgpu")


@dataclass(frozen=True)
class Device:
    device: str  # As in a setup, after the "@".
    name: str | None  # None where there is no such device; `problem` then says why.
    isa: str | None = None
    driver: str | None = None
    software: bool = False  # A CPU behind a GPU's interface.
    exact: bool | None = None  # Whether it passed the probe; None if it was not probed.
    problem: str | None = None


def devices(probe: bool = True) -> tuple[Device, ...]:
    """Each instruction set of the CPU, best first, and each GPU back end's devices.

    With `probe`, those that a setup can name run a small layer and must give `exact`'s bits.
    """
    found = [Device("cpu", cpu_name(), isa) for isa in reversed(cpu.instruction_sets())]
    if probe:
        found = list(map(_probed, found))
    for backend in GPU_BACKENDS:
        first, *others = _gpus(backend)
        found += [_probed(first) if probe and first.name else first, *others]
    return tuple(found)


def real_gpu() -> tuple[str | None, list[str]]:
    """The first GPU that is hardware and passes the probe, and what is wrong with any before it."""
    problems: list[str] = []
    for backend in GPU_BACKENDS:
        gpu = _gpus(backend)[0]
        if gpu.name and not gpu.software:
            if (problem := _probed(gpu).problem) is None:
                return backend, problems
            problems.append(f"{backend} is left out: {problem}")
    return None, problems


@cache
def _gpus(backend: str) -> tuple[Device, ...]:
    """First the one that the back end opens."""
    try:
        listed = importlib.import_module(f"qdiff.backends.{backend}").list_devices()
    except QdiffError as error:
        return (Device(backend, None, problem=str(error)),)
    if backend == "cuda":
        found = [Device(backend, name) for name in listed]
    else:
        found = [Device(backend, a.name, driver=a.driver, software=a.software) for a in listed]
    return tuple(found) or (Device(backend, None, problem="no device was found."),)


@cache
def _probed(device: Device) -> Device:
    from qdiff.backends.cases import operations
    from qdiff.backends.probe import require_exact

    try:
        backend = open_backend(Setup(EXACT, device=device.device), isa=device.isa)
        require_exact(backend, operations())
    except QdiffError as error:
        return replace(device, exact=False, problem=str(error))
    return replace(device, exact=True)
