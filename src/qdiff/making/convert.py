"""Quantizes a model of float weights into a GGUF."""

from collections.abc import Iterator
from pathlib import Path

from qdiff.arrays import Bytes
from qdiff.files.formats import Format
from qdiff.files.model_file import ModelFile
from qdiff.files.tensor import Tensor
from qdiff.making.mixes import choose_format, labels
from qdiff.making.quantizers import quantize
from qdiff.making.writer import PlannedTensor, write_gguf
from qdiff.progress import Progress


def write_quantized(
    path: Path, model: ModelFile, quantization: str, progress: Progress | None = None
) -> Path:
    """`quantization` must need no format but those in `QUANTIZERS`."""
    metadata = {**model.metadata, **labels(quantization)}
    layers = model.integer(f"{model.text('general.architecture')}.block_count")
    tied = "output.weight" not in model.tensors
    tensors = []
    for name, tensor in model.tensors.items():
        format = choose_format(quantization, name, tensor.shape, layers, tied)
        tensors.append(PlannedTensor(name, format, tensor.shape, _quantized(tensor, format)))

    def report(done: int, total: int) -> None:
        if progress:
            progress(f"Writing {path.name}", done, total)

    return write_gguf(path, metadata, tensors, report)


def _quantized(tensor: Tensor, format: Format) -> Iterator[Bytes]:
    for _, slab in tensor.slabs():
        yield slab if format is tensor.format else quantize(tensor.format.decode(slab), format)
