"""Which layers go to the GPU, and how many would fit there."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from qdiff.backends import open_backend
from qdiff.backends.cpu import CpuBackend
from qdiff.backends.interface import Backend, OutOfMemory, pages_for
from qdiff.backends.split import EXPERTS, Split, SplitBackend, layers_of
from qdiff.engine.runner import Runner
from qdiff.errors import QdiffError, require_count
from qdiff.families.architecture import read_architecture
from qdiff.files.model_file import ModelFile
from qdiff.graph import Graph
from qdiff.numerics.setup import Setup
from qdiff.wording import size

CACHE_TOKENS = 4096  # Advice leaves room for so many, unless the caller has said how many.
STEP_BYTES = 768 << 20  # And this for the kernels, and for the values of a step.


def split_of(setup: Setup, gpu_layers: int | None, cpu_moe: bool) -> Split:
    if gpu_layers is not None:
        require_count("gpu_layers", gpu_layers)
    if gpu_layers and setup.device == "cpu":
        raise QdiffError(
            f"-ngl {gpu_layers} puts layers on a GPU, but {setup} runs on the CPU. "
            "Name the device, as in exact@cuda or exact@webgpu."
        )
    return Split(gpu_layers, cpu_moe)


def open_split(
    setup: Setup, split: Split, file: ModelFile, threads: int | None, isa: str | None
) -> Backend:
    """The setup's own back end, unless the split leaves some of the model to the CPU."""
    backend = open_backend(setup, threads, isa)
    if setup.device == "cpu" or split == Split():
        return backend
    layers = read_architecture(file, setup.numerics).layers
    has_all = split.gpu_layers is None or split.gpu_layers > len(layers)
    if has_all and not (split.cpu_moe and any(layer.experts for layer in layers)):
        return backend
    return SplitBackend(CpuBackend(threads, isa), backend, split)


def load_weights(runners: Sequence[Runner], split: Split, tokens: int | None) -> None:
    """Of a model, and of its draft if it has one. If the GPU is too small, say what would fit."""
    model = runners[0]
    try:
        for runner in runners:
            runner.program(runner.graph())
    except OutOfMemory:
        gpu: Any = getattr(model.backend, "gpu", model.backend)
        graphs = [runner.graph() for runner in runners]
        tokens = tokens or min(model.architecture.context, CACHE_TOKENS)
        if model.setup.device == "cpu" or not (cures := _fitting(gpu, split, graphs, tokens)):
            raise
        raise OutOfMemory(
            f"{gpu.description} has room for {size(gpu.room())} of weights, and these need "
            f"{size(_weights(gpu, split, graphs))}. Use {' or '.join(map(str, cures))}, which "
            f"leaves room for a KV cache of {tokens:,} tokens."
        ) from None


def _fitting(gpu: Any, split: Split, graphs: Sequence[Graph], tokens: int) -> list[Split]:
    """The split with the most layers that fit, and the one with no experts if that fits."""
    room = gpu.room() - STEP_BYTES

    def fits(split: Split) -> bool:
        cache = sum(
            pages_for(tokens) * sum(part.page_bytes.values()) + sum(part.state_bytes.values())
            for part in map(split.part, graphs)
        )
        return bool(_weights(gpu, split, graphs) + cache <= room)

    layers = max(layers_of(graphs[0]).values()) + 1
    counts = range(min(layers, split.gpu_layers or layers) - 1, 0, -1)
    cures = list(islice(filter(fits, (replace(split, gpu_layers=n) for n in counts)), 1))
    if not split.cpu_moe and any(map(EXPERTS.match, graphs[0].named)):
        cures += filter(fits, [replace(split, cpu_moe=True)])
    return cures


def _weights(gpu: Any, split: Split, graphs: Sequence[Graph]) -> int:
    parts = [split.part(graph) for graph in graphs]
    matrices = sum(gpu.held_bytes(weights) for part in parts for weights in part.matrices)
    return int(matrices) + sum(4 * x.rows * x.columns for part in parts for x in part.vectors)
