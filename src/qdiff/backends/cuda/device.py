"""One GPU through the driver's API: its memory, its kernels and its stream.

This uses `cuda.bindings` rather than `cuda.core`, whose interface differs between the releases for
CUDA 12 and 13 and which has no overlapping launches in all of them.
"""

import ctypes
import struct
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from qdiff.arrays import Array, Bytes
from qdiff.backends.cuda.compiler import Source, Target, build_all, nvrtc_version
from qdiff.backends.interface import OutOfMemory
from qdiff.errors import QdiffError

OLDEST_CAPABILITY = 75
OVERLAP_CAPABILITY, OVERLAP_DRIVER = 90, 12030  # For overlapping launches inside a CUDA graph.
FIRST_DRIVERS = {12: 525, 13: 580}  # By CUDA's major version.
DEFAULT_SHARED_BYTES = 32 << 10  # Kernels that want more dynamic shared memory must say so.


@dataclass(frozen=True)
class Launch:
    """A call of a kernel. An argument is an address or integer, a float, or a struct's bytes."""

    source: Source
    kernel: str
    grid: tuple[int, ...]
    threads: int
    arguments: tuple[int | float | bytes, ...]
    shared_bytes: int = 0


@dataclass(frozen=True)
class Buffer:
    """Memory that is freed with this object."""

    address: int
    size: int


def list_devices() -> list[str]:
    """The names of the CUDA devices. The first is the one that runs."""
    return [_name(_call(cu.cuDeviceGet, index)) for index in range(_count_devices())]


def driver_version() -> str:
    version = _call(cu.cuDriverGetVersion)
    return f"for CUDA {version // 1000}.{version % 1000 // 10}"


class Device:
    """The first CUDA device. Work is queued in order, and `synchronize` waits for it."""

    def __init__(self) -> None:
        _count_devices()
        self._handle = _call(cu.cuDeviceGet, 0)
        self.name = _name(self._handle)
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{p}") for p in ("MAJOR", "MINOR"))
        capability, driver = 10 * major + minor, _call(cu.cuDriverGetVersion)
        if capability < OLDEST_CAPABILITY:
            raise QdiffError(
                f"{self.name} has compute capability {major}.{minor}, and cuda needs 7.5. "
                "Try @webgpu."
            )
        if driver // 1000 < (needed := nvrtc_version()[0]):
            raise QdiffError(
                f"the NVIDIA driver is for CUDA {driver // 1000}, and NVRTC for CUDA {needed}. "
                f"Update the driver to {FIRST_DRIVERS.get(needed, 'the newest')}, or install "
                "the cuda12 extra in place of cuda."
            )
        self.target = Target(capability, capability)
        self.overlaps = capability >= OVERLAP_CAPABILITY and driver >= OVERLAP_DRIVER
        self.processors = self._attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")

        self._context = _call(cu.cuDevicePrimaryCtxRetain, self._handle)
        self.activate()
        self._stream = _call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._release_with(self, cu.cuStreamDestroy, self._stream)
        self._modules: dict[Source, Any] = {}
        self._functions: dict[tuple[Source, str], Any] = {}
        self._shares: dict[tuple[Source, str], int] = {}

    def activate(self) -> None:
        """Make this the calling thread's device."""
        _call(cu.cuCtxSetCurrent, self._context)

    def free_bytes(self) -> int:
        return _call(cu.cuMemGetInfo)[0]

    def allocate(self, size: int, purpose: str, cure: str) -> Buffer:
        status, address = cu.cuMemAlloc(max(size, 1))
        if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise OutOfMemory(
                f"too little GPU memory for {purpose}: {size / 1e9:.2f} GB needed, "
                f"{self.free_bytes() / 1e9:.2f} GB free on {self.name}. {cure}."
            )
        _check(status, "cuMemAlloc")
        return self._release_with(Buffer(int(address), size), cu.cuMemFree, address)

    def allocate_pinned(self, size: int) -> Bytes:
        """Host memory that kernels reach by the same address."""
        address = int(_call(cu.cuMemAllocHost, size))
        memory = (ctypes.c_uint8 * size).from_address(address)
        return np.frombuffer(self._release_with(memory, cu.cuMemFreeHost, address), np.uint8)

    def upload(self, address: int, values: Array) -> None:
        """Unless `values` is pinned, it is read before this returns."""
        values = np.ascontiguousarray(values)
        _call(cu.cuMemcpyHtoDAsync, address, values.ctypes.data, values.nbytes, self._stream)

    def download(self, values: Array, address: int) -> None:
        _call(cu.cuMemcpyDtoHAsync, values.ctypes.data, address, values.nbytes, self._stream)

    def copy(self, target: int, source: int, size: int) -> None:
        _call(cu.cuMemcpyDtoDAsync, target, source, size, self._stream)

    def clear(self, buffer: Buffer) -> None:
        _call(cu.cuMemsetD8Async, buffer.address, 0, buffer.size, self._stream)

    def synchronize(self) -> None:
        _call(cu.cuStreamSynchronize, self._stream)

    def mark(self) -> Callable[[], None]:
        """A function that waits for the work that is queued by now."""
        event = _call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        _call(cu.cuEventRecord, event, self._stream)

        def wait() -> None:
            _call(cu.cuEventSynchronize, event)

        return self._release_with(wait, cu.cuEventDestroy, event)

    def load(self, sources: Iterable[Source]) -> None:
        if missing := [source for source in sources if source not in self._modules]:
            for source, cubin in build_all(missing, self.target).items():
                module = self._modules[source] = _call(cu.cuModuleLoadData, cubin)
                self._release_with(self, cu.cuModuleUnload, module)

    def launch(self, launches: Sequence[Launch], overlap: int = 0) -> None:
        """With `overlap`, each kernel may start before the one before it ends, and waits itself.

        It is the percentage of L1 that they all take as shared memory. The rest holds the loads in
        flight. Left to the driver, a small kernel's share starves the products that follow it.
        """
        self.load(launch.source for launch in launches)
        overlap = overlap if self.overlaps else 0
        early = cu.CUlaunchAttribute()
        early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config = cu.CUlaunchConfig()
        config.hStream, config.blockDimY, config.blockDimZ = self._stream, 1, 1
        for index, launch in enumerate(launches):
            config.gridDimX, config.gridDimY, config.gridDimZ = (*launch.grid, 1, 1)[:3]
            config.blockDimX, config.sharedMemBytes = launch.threads, launch.shared_bytes
            if index == 1 and overlap:
                config.attrs, config.numAttrs = [early], 1
            values = [ctypes.c_char_p(_as_bytes(argument)) for argument in launch.arguments]
            pointers = (ctypes.c_char_p * len(values))(*values)
            function = self._function(launch, overlap)
            _call(cu.cuLaunchKernelEx, config, function, ctypes.addressof(pointers), 0)

    def record(self, queue: Callable[[], None]) -> Callable[[], None]:
        """Capture the work that `queue` queues as a CUDA graph, which the result launches."""
        # In the relaxed mode, the garbage collector may free memory meanwhile.
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _call(cu.cuStreamBeginCapture, self._stream, relaxed)
        try:
            queue()
        finally:
            graph = _call(cu.cuStreamEndCapture, self._stream)
        executable, stream = _call(cu.cuGraphInstantiate, graph, 0), self._stream
        _call(cu.cuGraphDestroy, graph)

        def replay() -> None:
            _call(cu.cuGraphLaunch, executable, stream)

        return self._release_with(replay, cu.cuGraphExecDestroy, executable)

    def _function(self, launch: Launch, overlap: int) -> Any:
        key = launch.source, launch.kernel
        if (function := self._functions.get(key)) is None:
            module = self._modules[launch.source]
            function = _call(cu.cuModuleGetFunction, module, launch.kernel.encode())
            if launch.shared_bytes > DEFAULT_SHARED_BYTES:
                _set(function, "MAX_DYNAMIC_SHARED_SIZE_BYTES", launch.shared_bytes)
            self._functions[key] = function
        if overlap != self._shares.get(key, 0):
            _set(function, "PREFERRED_SHARED_MEMORY_CARVEOUT", overlap or -1)
            self._shares[key] = overlap
        return function

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return _call(cu.cuDeviceGetAttribute, attribute, self._handle)

    def _release_with(self, owner: Any, release: Callable[[Any], Any], handle: Any) -> Any:
        # At exit the driver takes everything back by itself.
        weakref.finalize(owner, _release, self._context, release, handle).atexit = False
        return owner


def _release(context: Any, release: Callable[[Any], Any], handle: Any) -> None:
    """Finalizers run on any thread, which may be working with another device."""
    cu.cuCtxPushCurrent(context)
    release(handle)
    cu.cuCtxPopCurrent()


def _set(function: Any, name: str, value: int) -> None:
    attribute = getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
    _call(cu.cuFuncSetAttribute, function, attribute, value)


def _as_bytes(argument: int | float | bytes) -> bytes:
    """The driver reads as many bytes as the parameter has, so every integer can take eight."""
    if isinstance(argument, bytes):
        return argument
    return struct.pack("<f" if isinstance(argument, float) else "<Q", argument)


def _count_devices() -> int:
    try:
        (status,) = cu.cuInit(0)
    except RuntimeError as error:
        raise QdiffError(
            "no NVIDIA driver was found. Install one, or run on another device."
        ) from error
    if status != cu.CUresult.CUDA_ERROR_NO_DEVICE:
        _check(status, "cuInit")
        if count := _call(cu.cuDeviceGetCount):
            return count
    raise QdiffError("the NVIDIA driver sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES.")


def _name(handle: Any) -> str:
    return _call(cu.cuDeviceGetName, 256, handle).split(b"\0")[0].decode(errors="replace")


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    status, *results = function(*arguments)
    _check(status, function.__name__)
    return results[0] if len(results) == 1 else results


def _check(status: Any, call: str) -> None:
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise QdiffError(f"too little GPU memory ({call}). Stop other programs that use the GPU.")
    if status != cu.CUresult.CUDA_SUCCESS:
        raise QdiffError(
            f"CUDA failed with {status.name} in {call}. Check nvidia-smi, or run on another device."
        )
