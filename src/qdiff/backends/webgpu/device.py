"""An adapter, opened once per process: its limits, its buffers and its compiled kernels."""

import contextlib
import functools
import os
import re
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qdiff.backends.interface import OutOfMemory
from qdiff.errors import QdiffError
from qdiff.files.formats import IQ4_LEVELS
from qdiff.graph.experts import MAX_EXPERTS
from qdiff.host import physical_memory
from qdiff.numerics import exact

Buffer = Any  # wgpu's objects. The package is optional, so its types are not imported.

ROW_TILE = 16  # Rows of weights that are interleaved.
QUERIES = 8  # Queries in one of attention's workgroups.

DRIVERS = {"metal": "Metal", "vulkan": "Vulkan"}
PREFERENCE = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")
LIMITS = (
    "max-buffer-size",
    "max-storage-buffer-binding-size",
    "max-compute-workgroups-per-dimension",
)
# What every WebGPU device has. Asking for no more holds the kernels to it, on any device.
STORAGE_BUFFERS = 8
PORTABLE_LIMITS = {
    "max-storage-buffers-per-shader-stage": STORAGE_BUFFERS,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-storage-size": 16384,
}
# These belong to a pool, so they are bound apart from what belongs to the model.
CACHE_BINDINGS = ("cache", "cache_vectors")
_BINDING = re.compile(r"^var<(uniform|storage, read|storage, read_write)> (\w+):", re.MULTILINE)
_DECLARED = re.compile(r"^(?:fn|struct|const|alias|var<storage[^>]*>) (\w+)", re.MULTILINE)
_BINDING_TYPES = {
    "uniform": "uniform",
    "storage, read": "read-only-storage",
    "storage, read_write": "storage",
}


@dataclass(frozen=True)
class Adapter:
    name: str
    driver: str  # A key of `DRIVERS`.
    kind: str  # One of `PREFERENCE`.
    handle: Any = field(repr=False)

    @property
    def software(self) -> bool:
        return self.kind == "CPU"

    def __str__(self) -> str:
        software = ", in software" if self.software else ""
        return f"{self.name} through {DRIVERS[self.driver]}{software}"


@dataclass(frozen=True, eq=False)
class Kernel:
    pipeline: Any
    groups: tuple[tuple[Any, tuple[str, ...]], ...]  # Each bind group's layout and names.
    shape: tuple[tuple[str, str], ...]  # The fields of its `struct Shape`, with their types.


class Device:
    def __init__(self, adapter: Adapter) -> None:
        self.description = str(adapter)
        self.shares_memory = adapter.kind in ("CPU", "IntegratedGPU")
        limits = {name: adapter.handle.limits[name] for name in LIMITS}
        # The kernels compute offsets in 32 bits.
        self.buffer_limit: int = min(limits[LIMITS[0]], limits[LIMITS[1]], 2**31 - 256)
        self.grid_limit: int = limits[LIMITS[2]]
        try:
            self.gpu = adapter.handle.request_device_sync(required_limits=limits | PORTABLE_LIMITS)
        except (RuntimeError, _wgpu().GPUError) as error:
            raise QdiffError(
                f"{self.description} cannot be opened: {_cause(error)}. Update its driver."
            ) from error
        self.queue = self.gpu.queue
        self._kernels: dict[object, Kernel] = {}
        self._uniforms: dict[bytes, Buffer] = {}

    def buffer(self, size: int, usage: str = "STORAGE|COPY_SRC|COPY_DST") -> Buffer:
        """A buffer of zeros. Call it inside `allocating`."""
        return self.gpu.create_buffer(size=size, usage=usage)

    def uniform(self, data: bytes) -> Buffer:
        if data not in self._uniforms:
            self._uniforms[data] = self.buffer(-(-len(data) // 16) * 16, "UNIFORM|COPY_DST")
            self.queue.write_buffer(self._uniforms[data], 0, data)
        return self._uniforms[data]

    def finish(self) -> None:
        """Wait for the queue. Until then every upload keeps a second copy of itself."""
        self.queue.submit([])
        self.queue.on_submitted_work_done_sync()

    def mapped(self, buffer: Buffer, size: int) -> memoryview:
        """Wait for the queue, and view the start of a buffer until its `unmap`."""
        try:
            promise = buffer.map_async("READ_NOSYNC", 0, size)
            self.gpu._poll_wait()  # Else another thread does, and has to wake this one.
            promise.sync_wait()
        except (RuntimeError, _wgpu().GPUError) as error:
            raise QdiffError(
                f"{self.description} stopped answering. Run on the CPU, or try again."
            ) from error
        return memoryview(buffer.read_mapped(copy=False))

    @contextlib.contextmanager
    def allocating(self, size: int, what: str, cure: str) -> Iterator[None]:
        """Turn a lack of memory into one line."""
        problem = OutOfMemory(
            f"{self.description} has too little memory for {what} ({size / 2**30:.2f} GiB). {cure}"
        )
        # Shared memory is granted whether or not it exists, and the process killed on first use.
        if self.shares_memory and size > physical_memory():
            raise problem
        try:
            yield
        except (MemoryError, _wgpu().GPUError) as error:
            if isinstance(error, MemoryError) or "memory" in str(error).lower():
                raise problem from error
            raise

    def kernel(self, name: str, /, **options: object) -> Kernel:
        """The template `name`, rendered with `options` and compiled."""
        key = name, *sorted(options.items())
        if key not in self._kernels:
            source = _templates().get_template(f"{name}.wgsl").render(options)
            try:
                self._kernels[key] = self.compile(source)
            except _wgpu().GPUError as error:
                raise QdiffError(
                    f"{self.description} cannot compile the kernel {name}: {_cause(error)}. "
                    "Update its driver and wgpu, or run on the CPU."
                ) from error
        return self._kernels[key]

    def compile(self, source: str) -> Kernel:
        """Number the bindings that `source` declares, and compile its `main`."""
        declared: tuple[dict[str, str], dict[str, str]] = {}, {}

        def number(match: re.Match[str]) -> str:
            group = int(match[2] in CACHE_BINDINGS)
            declared[group][match[2]] = _BINDING_TYPES[match[1]]
            return f"@group({group}) @binding({len(declared[group]) - 1}) {match[0]}"

        module = self.gpu.create_shader_module(code=_BINDING.sub(number, source))
        groups = tuple((self._layout(*types.values()), tuple(types)) for types in declared if types)
        layout = self.gpu.create_pipeline_layout(bind_group_layouts=[group[0] for group in groups])
        pipeline = self.gpu.create_compute_pipeline(
            layout=layout, compute={"module": module, "entry_point": "main"}
        )
        fields = source.partition("struct Shape {")[2].partition("}")[0]
        return Kernel(pipeline, groups, tuple(re.findall(r"(\w+): ([uf]32)", fields)))

    def shape(self, kernel: Kernel, values: Mapping[str, float]) -> Buffer:
        """A kernel's `struct Shape`, filled in."""
        codes = "".join("f" if kind == "f32" else "I" for _, kind in kernel.shape)
        return self.uniform(struct.pack(codes, *(values[name] for name, _ in kernel.shape)))

    def bind(self, kernel: Kernel, group: int, buffers: Mapping[str, Buffer]) -> Any:
        layout, names = kernel.groups[group]
        entries = [
            {"binding": index, "resource": {"buffer": buffers[name]}}
            for index, name in enumerate(names)
        ]
        return self.gpu.create_bind_group(layout=layout, entries=entries)

    def _layout(self, *types: str) -> Any:
        entries = [
            {"binding": index, "visibility": "COMPUTE", "buffer": {"type": kind}}
            for index, kind in enumerate(types)
        ]
        return self.gpu.create_bind_group_layout(entries=entries)


def adapters(driver: str | None) -> list[Adapter]:
    """The adapters that a driver reaches, real GPUs first. Having none is an error."""
    names = [DRIVERS[driver]] if driver else list(DRIVERS.values())
    found = [adapter for adapter in _adapters() if driver in (None, adapter.driver)]
    if not found:
        cure = (
            "Metal needs a Mac; elsewhere use @webgpu."
            if driver == "metal"
            else "On a Mac use @webgpu; elsewhere install the GPU's Vulkan driver and the Vulkan "
            "loader (Debian: libvulkan1, and mesa-vulkan-drivers for a software device)."
        )
        raise QdiffError(f"WebGPU finds no {' or '.join(names)} device. {cure}")
    return sorted(found, key=lambda adapter: PREFERENCE.index(adapter.kind))


open_device = functools.cache(Device)


@functools.cache
def native_calls() -> tuple[Any, Any, Any, Any]:
    """The three C calls that record a dispatch, and a null pointer.

    wgpu's wrappers around them take longer than a fast GPU does over the dispatch. Nothing is lost
    without them, since a pass's errors come out when its encoder is finished.
    """
    from wgpu.backends.wgpu_native import ffi, lib

    return (
        lib.wgpuComputePassEncoderSetPipeline,
        lib.wgpuComputePassEncoderSetBindGroup,
        lib.wgpuComputePassEncoderDispatchWorkgroups,
        ffi.NULL,
    )


def _wgpu() -> Any:
    try:
        import wgpu
    except ImportError:
        raise QdiffError(
            "WebGPU needs the webgpu extra. Install qdiff with [webgpu], or run: pip install wgpu"
        ) from None
    return wgpu


@functools.cache
def _adapters() -> list[Adapter]:
    wgpu = _wgpu()
    from wgpu.backends.wgpu_native.extras import set_instance_extras

    # Without a desktop, Mesa's device chooser and OpenGL both print errors about having none.
    if "XDG_RUNTIME_DIR" not in os.environ:
        os.environ.setdefault("NODEVICE_SELECT", "1")
    with contextlib.suppress(RuntimeError):  # The caller has started wgpu already.
        set_instance_extras(backends=list(DRIVERS.values()))
    return [
        Adapter(x.info["device"], x.info["backend_type"].lower(), x.info["adapter_type"], x)
        for x in wgpu.gpu.enumerate_adapters_sync()
        if x.info["backend_type"] in DRIVERS.values()
    ]


@functools.cache
def _templates() -> Any:
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "kernels"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["numbered"] = _numbered
    for name in ("LIMIT", "FLOOR", "SCALE_FLOOR", "LOG2_E", "EXP2"):
        templates.globals[name] = getattr(exact, name).tolist()
    templates.globals.update(
        TILE=exact.TILE,
        ROW_TILE=ROW_TILE,
        QUERIES=QUERIES,
        MAX_EXPERTS=MAX_EXPERTS,
        IQ4_WORDS=IQ4_LEVELS.view(np.uint32).tolist(),
    )
    return templates


def _numbered(source: str, number: int) -> str:
    """WGSL has no generics, so a kernel repeats a file, and numbers what each copy declares."""
    return re.sub(rf"(?<![.\w])({'|'.join(_DECLARED.findall(source))})\b", rf"\1_{number}", source)


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:200].rstrip(".")
