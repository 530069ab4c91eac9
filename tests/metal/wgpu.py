"""Stands in for wgpu on a Mac: the calls that qdiff makes, over shaders that run on this CPU."""

import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import shaders

__version__ = "emulated"

# No more than any Apple-silicon Mac has, by Apple's "Metal feature set tables".
LIMITS = {
    "max-buffer-size": 256 << 20,
    "max-storage-buffer-binding-size": 256 << 20,
    "max-compute-workgroups-per-dimension": 65535,
    "max-storage-buffers-per-shader-stage": 31,
    "max-compute-invocations-per-workgroup": 1024,
    "max-compute-workgroup-storage-size": 32 << 10,
}


class GPUError(Exception):
    pass


class GPUOutOfMemoryError(GPUError, MemoryError):
    pass


def _require(limits, name, value):
    if value > limits[name]:
        raise GPUError(f"{value} is over {name}, which is {limits[name]}")


class Handle:
    """What wgpu's C functions take for an object."""

    @property
    def _internal(self):
        return self


class Group(Handle, dict):
    pass


class Pipeline(Handle, shaders.Shader):
    pass


class Buffer:
    def __init__(self, size):
        self.size = size
        padded = np.zeros(size + 256, np.uint8)
        self.bytes = padded[-padded.ctypes.data % 256 :][:size]
        self.address = self.bytes.ctypes.data

    def map_async(self, mode, offset, size):
        return SimpleNamespace(sync_wait=lambda: None)

    def read_mapped(self, copy):
        return self.bytes.data

    def unmap(self):
        pass


class Queue:
    def write_buffer(self, buffer, offset, data):
        _copy(np.frombuffer(data, np.uint8), buffer, offset)

    def read_buffer(self, buffer):
        return buffer.bytes.tobytes()

    def submit(self, command_buffers):
        for commands in command_buffers:
            for command in commands:
                command()

    def on_submitted_work_done_sync(self):
        pass


def _copy(data, buffer, offset):
    if offset % 4 or len(data) % 4 or offset + len(data) > buffer.size:
        raise GPUError(f"{len(data)} bytes at {offset} do not fit a buffer of {buffer.size}")
    buffer.bytes[offset : offset + len(data)] = data


class Encoder(Handle):
    """It is its own compute pass."""

    def __init__(self, limits):
        self._limits, self._commands, self._groups = limits, [], {}

    def clear_buffer(self, buffer):
        self._commands.append(partial(buffer.bytes.fill, 0))

    def copy_buffer_to_buffer(self, source, start, target, offset, size):
        self._commands.append(partial(_copy, source.bytes[start : start + size], target, offset))

    def begin_compute_pass(self):
        return self

    def set_pipeline(self, shader):
        self._shader = shader

    def set_bind_group(self, index, group, offset_count=0, offsets=None):
        self._groups[index] = group

    def dispatch_workgroups(self, x, y=1, z=1):
        _require(self._limits, "max-compute-workgroups-per-dimension", max(x, y, z))
        shader = self._shader
        buffers = [self._groups[group][index] for group, index in shader.bindings]
        self._commands.append(lambda: shader.dispatch([b.address for b in buffers], (x, y, z)))

    def end(self):
        pass

    def finish(self):
        return self._commands


class Device:
    def __init__(self, required_limits):
        for name, value in required_limits.items():
            _require(LIMITS, name, value)
        self.limits, self.queue = required_limits, Queue()

    def _poll_wait(self):
        pass

    def create_buffer(self, size, usage):
        _require(self.limits, "max-buffer-size", size)
        return Buffer(size)

    def create_shader_module(self, code):
        try:
            return Pipeline(code)
        except shaders.Refused as error:
            raise GPUError(error) from error

    def create_compute_pipeline(self, layout, compute):
        shader = compute["module"]
        _require(self.limits, "max-storage-buffers-per-shader-stage", shader.storage_buffers)
        _require(self.limits, "max-compute-invocations-per-workgroup", shader.threads)
        _require(self.limits, "max-compute-workgroup-storage-size", shader.threadgroup_bytes)
        return shader

    def create_bind_group_layout(self, entries):
        return entries

    def create_pipeline_layout(self, bind_group_layouts):
        return bind_group_layouts

    def create_bind_group(self, layout, entries):
        return Group({entry["binding"]: entry["resource"]["buffer"] for entry in entries})

    def create_command_encoder(self):
        return Encoder(self.limits)


class Adapter:
    # As a GPU, so that qdiff takes the kernels that it would take on a Mac.
    info = {  # noqa: RUF012
        "device": "An emulation on the CPU",
        "backend_type": "Metal",
        "adapter_type": "IntegratedGPU",
        "description": "",
    }
    limits = LIMITS
    request_device_sync = Device


gpu = SimpleNamespace(enumerate_adapters_sync=lambda: [Adapter()])
sys.modules["wgpu.backends.wgpu_native"] = SimpleNamespace(
    ffi=SimpleNamespace(NULL=None),
    lib=SimpleNamespace(
        wgpuComputePassEncoderSetPipeline=Encoder.set_pipeline,
        wgpuComputePassEncoderSetBindGroup=Encoder.set_bind_group,
        wgpuComputePassEncoderDispatchWorkgroups=Encoder.dispatch_workgroups,
    ),
)
sys.modules["wgpu.backends.wgpu_native.extras"] = SimpleNamespace(
    set_instance_extras=lambda backends: None
)
