"""The WebGPU back end: Metal on a Mac and Vulkan elsewhere, through `wgpu`."""

from weakref import WeakValueDictionary

import numpy as np

from qdiff.backends.interface import Pool, require_kernels
from qdiff.backends.webgpu.blocks import WebGpuBlocks
from qdiff.backends.webgpu.device import LIMITS, Adapter, Buffer, adapters, open_device
from qdiff.backends.webgpu.layout import Matrix, pitch, upload
from qdiff.backends.webgpu.lowering import can_run
from qdiff.backends.webgpu.plan import Planner
from qdiff.backends.webgpu.program import WebGpuProgram, Workspace
from qdiff.backends.webgpu.sampler import DrawingProgram, can_draw
from qdiff.backends.webgpu.tuning import HARDWARE, SOFTWARE
from qdiff.errors import QdiffError
from qdiff.files.tensor import Tensor
from qdiff.graph import Graph, Node
from qdiff.graph.weights import Weights

__all__ = ["WebGpuBackend", "driver_version", "list_devices"]


def list_devices() -> list[Adapter]:
    """The adapters, starting with the one that a back end takes. Having none is an error."""
    return adapters(None)


def driver_version() -> str:
    """With the limits that decide how a model is split."""
    adapter = adapters(None)[0].handle
    limits = [f"{name} {adapter.limits[name]}" for name in LIMITS]
    return ", ".join(filter(None, [adapter.info.get("description"), *limits]))


class WebGpuBackend:
    step_tokens = 512
    unpacks_inputs = False

    def __init__(self, driver: str | None = None) -> None:
        """`driver` is "metal" or "vulkan" to insist on one."""
        adapter = adapters(driver)[0]
        self.device, self.description = open_device(adapter), str(adapter)
        self.tuning = SOFTWARE if adapter.software else HARDWARE
        self._matrices: dict[Weights, Matrix] = {}
        self._vectors: dict[Tensor, Buffer] = {}
        self._workspace: Workspace = WeakValueDictionary()

    def has_kernel(self, graph: Graph, node: Node) -> bool:
        return can_run(node.op, graph.arithmetic == "exact")

    def compile(self, graph: Graph) -> WebGpuProgram:
        if graph.arithmetic == "float64":
            raise QdiffError("WebGPU has no float64. Run reference on the CPU.")
        require_kernels(graph, "WebGPU", self.has_kernel)
        size = sum(weights.bytes for weights in {*graph.matrices, *self._matrices})
        with self.device.allocating(size, "the weights", "Use a smaller file, or run on the CPU."):
            for weights in graph.matrices:
                if weights not in self._matrices:
                    self._matrices[weights] = upload(self.device, weights)
            for tensor in graph.vectors:
                if tensor not in self._vectors:
                    self._vectors[tensor] = self._upload_vector(tensor)
            planner = Planner(graph, self.tuning, self._matrices, self._vectors)
            kind = DrawingProgram if can_draw(graph) else WebGpuProgram
            return kind(self.device, planner, self._workspace)

    def new_pool(self, graph: Graph) -> Pool:
        return Pool(*(WebGpuBlocks(self.device, x) for x in (graph.page_bytes, graph.state_bytes)))

    def held_bytes(self, weights: Weights) -> int:
        return weights.bytes

    def room(self) -> int:
        """For weights, once a load has failed: what it took until then. WebGPU tells no more."""
        return sum(weights.bytes for weights in self._matrices)

    def _upload_vector(self, tensor: Tensor) -> Buffer:
        values = np.ascontiguousarray(tensor.floats())
        buffer = self.device.buffer(4 * pitch(values.size))
        self.device.queue.write_buffer(buffer, 0, values)
        return buffer
