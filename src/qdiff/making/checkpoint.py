"""Opens a Hugging Face checkpoint as if it were a GGUF of float weights. No torch is needed."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.files.tensor import Tensor
from qdiff.making.config import Config, read_config
from qdiff.making.download import checkpoint_folder
from qdiff.making.folder import read_json, read_weights, weight_files
from qdiff.making.like_gguf import like_gguf, takes
from qdiff.making.names import gguf_name
from qdiff.making.vocabulary import read_vocabulary
from qdiff.progress import Progress

_NOT_TEXT_WEIGHTS = re.compile(r"vision_tower|multi_modal_projector|rotary_emb\.inv_freq")


def open_checkpoint(
    source: str | os.PathLike[str], progress: Progress | None = None, like: ModelFile | None = None
) -> ModelFile:
    """Map the safetensors in a folder, or those of a model on the hub.

    A family whose config.json qdiff does not read takes its header from the GGUF `like`.
    The result lists its tokens but cannot tokenize: tokenizer.json does not name its pre-tokenizer.
    """
    folder, label = checkpoint_folder(source, progress), os.fspath(source)
    written = read_json(folder / "config.json")
    if like and takes(written, like):
        paths = weight_files(folder)
        weights = [_aligned(tensor) for path in paths for tensor in read_weights(path)]
        file = like_gguf(weights, written, like, label)
        return _whole(folder, {**file.metadata}, {**file.tensors}, paths)
    config = read_config(written, label)
    paths = weight_files(folder)
    tensors = {}
    for path in paths:
        for tensor in read_weights(path):
            if not _NOT_TEXT_WEIGHTS.search(tensor.name):
                converted = _convert(tensor, config, label)
                tensors[converted.name] = converted
    if config.tied:
        tensors.pop("output.weight", None)
    for needed in "token_embd.weight", *([] if config.tied else ["output.weight"]):
        if needed not in tensors:
            raise QdiffError(f"{label} has no weights for {needed}. Give a whole language model.")
    if config.rope_divisors is not None:
        tensors["rope_freqs.weight"] = Tensor.from_floats("rope_freqs.weight", config.rope_divisors)

    return _whole(folder, config.metadata, tensors, paths)


def _whole(
    folder: Path, metadata: dict[str, Any], tensors: dict[str, Tensor], paths: list[Path]
) -> ModelFile:
    size = tensors["token_embd.weight"].rows
    metadata = metadata | {f"{metadata['general.architecture']}.vocab_size": size}
    if (folder / "tokenizer.json").exists():
        metadata |= read_vocabulary(folder / "tokenizer.json", size)
    return ModelFile(metadata, tensors, tuple(paths))


def _convert(tensor: Tensor, config: Config, source: str) -> Tensor:
    module, _, kind = tensor.name.rpartition(".")
    renamed = gguf_name(module, config.family)
    if not renamed or kind not in ("weight", "bias"):
        raise QdiffError(
            f"{source} has the tensor {tensor.name!r}, which no {config.family} model has. "
            "Give the original, unquantized checkpoint."
        )
    name, role = f"{renamed}.{kind}", renamed.rpartition(".")[2]
    # llama's GGUFs rotate neighbours, where transformers rotates the two halves of a head.
    order = None
    if config.family == "llama" and role in ("attn_q", "attn_k"):
        if tensor.shape[0] % config.head_size or config.head_size % 2:
            raise QdiffError(f"{source}'s {tensor.name} does not fit its config.json. Check both.")
        order = np.arange(tensor.shape[0]).reshape(-1, 2, config.head_size // 2).mT.reshape(-1)

    if len(tensor.shape) == 1:
        values = tensor.floats() if order is None else tensor.floats()[order]
        # Gemma multiplies by one plus a norm's weight. Its GGUFs hold that sum.
        shifted = config.family == "gemma3" and role.endswith("norm")
        return Tensor.from_floats(name, values + 1 if shifted else values)
    if order is None:
        return replace(_aligned(tensor), name=name)
    return Tensor(name, tensor.format, tensor.shape, tensor.read(order))


def _aligned(tensor: Tensor) -> Tensor:
    if not tensor.data.ctypes.data % tensor.format.block_bytes:
        return tensor
    return Tensor(tensor.name, tensor.format, tensor.shape, tensor.read(np.arange(tensor.rows)))
