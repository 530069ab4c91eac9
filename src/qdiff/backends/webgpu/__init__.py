"""The WebGPU back end: Metal on a Mac and Vulkan elsewhere, through `wgpu`."""

import numpy as np

from qdiff.backends.webgpu.device import Adapter, Buffer, adapters, open_device
from qdiff.backends.webgpu.layout import Cache, Matrix, upload
from qdiff.backends.webgpu.plan import HARDWARE, SOFTWARE, Planner
from qdiff.backends.webgpu.program import WebGpuProgram
from qdiff.errors import QdiffError
from qdiff.files.tensor import Tensor
from qdiff.graph import Graph, MatMul, Norm
from qdiff.graph.weights import Weights

__all__ = ["WebGpuBackend", "list_devices"]


def list_devices() -> list[Adapter]:
    """The adapters, starting with the one that a back end takes. Having none is an error."""
    return adapters(None)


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

    def compile(self, graph: Graph) -> WebGpuProgram:
        if graph.arithmetic == "float64":
            raise QdiffError("WebGPU has no float64. Run reference on the CPU.")
        ops = [node.op for node in graph.nodes]
        products = [op for op in ops if isinstance(op, MatMul)]
        matrices = dict.fromkeys(op.weights for op in products)
        vectors = [op.weight for op in ops if isinstance(op, Norm)]
        vectors += [op.bias for op in products if op.bias]
        size = sum(weights.bytes for weights in {*matrices, *self._matrices})
        with self.device.allocating(size, "the weights", "Use a smaller file, or run on the CPU."):
            for weights in matrices:
                if weights not in self._matrices:
                    self._matrices[weights] = upload(self.device, weights)
            for tensor in vectors:
                if tensor not in self._vectors:
                    self._vectors[tensor] = self._upload_vector(tensor)
            planner = Planner(graph, self.tuning, self._matrices, self._vectors)
            return WebGpuProgram(self.device, planner)

    def new_cache(self, graph: Graph, capacity: int) -> Cache:
        return Cache(self.device, graph, capacity)

    def _upload_vector(self, tensor: Tensor) -> Buffer:
        values = np.ascontiguousarray(tensor.floats())
        buffer = self.device.buffer(values.nbytes)
        self.device.queue.write_buffer(buffer, 0, values)
        return buffer
