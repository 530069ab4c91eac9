"""A checkpoint of a newer family, under the header of a GGUF that was made from it.

The forward pass takes fused and reordered tensors, so most are used as the checkpoint has them.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from qdiff.arrays import Bytes, Integers
from qdiff.errors import QdiffError
from qdiff.families.architecture import Architecture, read_architecture
from qdiff.families.dialects import standard
from qdiff.families.forward import ForwardPass
from qdiff.families.rope import FACTORS
from qdiff.files.model_file import ModelFile
from qdiff.files.tensor import GatheredRows, Tensor
from qdiff.making.names import gguf_name
from qdiff.numerics.setup import Setup

BORROWED = "qdiff.header_from_gguf"

# By family, each `model_type` that converts to it, less any `_text`.
MODEL_TYPES = {
    **{name: (name,) for name in ("gemma2", "gemma4", "granite", "granitemoe", "lfm2", "phi3")},
    **dict.fromkeys(["nemotron_h", "nemotron_h_moe"], ("nemotron_h",)),
    "llama": ("mixtral",),
    "qwen3moe": ("qwen3_moe",),
    "qwen3next": ("qwen3_next",),
    "qwen35": ("qwen3_5",),
    "qwen35moe": ("qwen3_5_moe", "qwen3_next"),
    "granitehybrid": ("granitemoehybrid",),
    "gpt-oss": ("gpt_oss",),
    "lfm2moe": ("lfm2_moe",),
    "mistral3": ("mistral3", "ministral3"),
    "glm4moe": ("glm4_moe",),
    "deepseek2": ("deepseek_v2", "deepseek_v3", "glm4_moe_lite"),
}

# By the end of its name, the tensors that are not a module's plain `weight` or `bias`.
NAMES = {
    "A_log": "ssm_a",
    ".D": "ssm_d",
    "dt_bias": "ssm_dt.bias",
    "e_score_correction_bias": "exp_probs_b.bias",
    "expert_bias": "exp_probs_b.bias",
    "sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "block_sparse_moe.input_linear.weight": "ffn_gate_up_exps.weight",
    "shared_mlp.input_linear.weight": "ffn_gate_up_shexp.weight",
    "shared_mlp.output_linear.weight": "ffn_down_shexp.weight",
}
EXPERT = re.compile(r"\.experts\.(\d+)\.(\w+)\.weight")
EXPERT_MATRICES = {"w1": "gate", "w2": "down", "w3": "up"}
NOT_TEXT = re.compile(r"vision|visual|audio|multi_modal|inv_freq|(^|\.)mtp\.")
SHIFTED_NORMS = ("gemma2", "qwen35", "qwen35moe", "qwen3next")  # They multiply by 1 + weight.


def takes(config: dict[str, Any], like: ModelFile) -> bool:
    kind = str(config.get("model_type")).removesuffix("_text")
    return kind in MODEL_TYPES.get(standard(like).text("general.architecture"), ())


def like_gguf(
    weights: Iterable[Tensor], config: dict[str, Any], like: ModelFile, source: str
) -> ModelFile:
    model, like = read_architecture(like), standard(like)
    has_draft = bool(config.get("num_nextn_predict_layers"))
    tensors = {name: like.tensors[name] for name in FACTORS if name in like.tensors}
    for name, tensor in _named(weights, model, has_draft, source):
        tensors |= _converted(name, tensor, model, like)
    if "output.weight" not in like.tensors:
        tensors.pop("output.weight", None)
    metadata = {key: x for key, x in like.metadata.items() if key.startswith(f"{model.name}.")}
    metadata |= {"general.architecture": model.name, BORROWED: True}
    metadata[f"{model.name}.ssm.v_head_reordered"] = False
    file = ModelFile(metadata, tensors)
    try:
        ForwardPass(file, read_architecture(file), Setup.parse("f32"), 1, 1).build()
    except QdiffError as error:
        raise QdiffError(
            f"{source} does not fit {like.path}: {str(error).rpartition('. ')[0]}. "
            "Give the checkpoint that this GGUF was made from."
        ) from None
    return file


def _named(
    weights: Iterable[Tensor], model: Architecture, has_draft: bool, source: str
) -> Iterator[tuple[str, Tensor]]:
    """Each tensor of the text model under its GGUF name, with a layer's experts end to end."""
    experts: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for tensor in weights:
        layer = int(found[1]) if (found := re.search(r"layers\.(\d+)\.", tensor.name)) else -1
        if NOT_TEXT.search(tensor.name) or (has_draft and layer >= len(model.layers)):
            continue
        module, _, kind = tensor.name.rpartition(".")
        if found := EXPERT.search(tensor.name):
            matrix = EXPERT_MATRICES.get(found[2], found[2].removesuffix("_proj"))
            experts[f"blk.{layer}.ffn_{matrix}_exps.weight"][int(found[1])] = tensor
        elif ending := next(filter(tensor.name.endswith, NAMES), None):
            yield f"blk.{layer}.{NAMES[ending]}", tensor
        elif name := gguf_name(module, model.name):
            yield f"{name}.{kind}", tensor
        else:
            raise QdiffError(
                f"{source} has the tensor {tensor.name!r}, which no {model.name} model has. "
                "Give the original, unquantized checkpoint."
            )
    for name, by_id in experts.items():
        own = [by_id[index] for index in sorted(by_id)]
        if len({(tensor.format, tensor.shape) for tensor in own}) > 1:
            raise QdiffError(f"{source}'s experts differ in {name}. Download it again.")
        yield name, _stacked(own[0], (len(own), *own[0].shape), own.__getitem__)


def _converted(name: str, x: Tensor, model: Architecture, like: ModelFile) -> dict[str, Tensor]:
    role = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
    if role.endswith("_shexp") and not any(layer.experts for layer in model.layers):
        name = name.replace("_shexp", "")  # Granite's dense block is its shared expert alone.
    if role == "ffn_gate_up_shexp":
        halves = zip(("gate", "up"), np.array_split(np.arange(x.rows), 2), strict=True)
        return {name.replace("gate_up", half): x.pick(name, rows) for half, rows in halves}
    if model.name == "gpt-oss" and len(x.shape) == 3:
        return {name: _transposed(x)}

    order = None
    if role in ("attn_q", "attn_k") and model.family.pairing == "neighbours" and not model.latent:
        rows = np.arange(x.shape[0] - x.shape[0] % model.head_size)
        order = rows.reshape(-1, 2, model.head_size // 2).mT.ravel()
    if len(x.shape) > 1 and "conv" not in role:
        return {name: x if order is None else x.pick(name, order)}
    values = x.floats() if order is None else x.floats()[order]
    if role == "ssm_a":
        values = -np.exp(values)
    elif model.name in SHIFTED_NORMS and role.endswith("norm") and role != "ssm_norm":
        values = values + 1
    if (theirs := like.tensors.get(name)) and theirs.rows * theirs.columns == values.size:
        values = values.reshape(theirs.shape)
    return {name: Tensor.from_floats(name, values)}


def _stacked(first: Tensor, shape: tuple[int, ...], expert: Callable[[int], Tensor]) -> Tensor:
    def read(rows: Integers) -> Bytes:
        which, within = np.divmod(rows, shape[1])
        data = np.empty((len(rows), first.format.row_bytes(shape[2])), np.uint8)
        for index in np.unique(which).tolist():
            data[which == index] = expert(index).read(within[which == index])
        return data

    return GatheredRows(first.name, first.format, shape, read)


def _transposed(x: Tensor) -> Tensor:
    """gpt-oss keeps each expert as [inputs, outputs]."""
    count, inputs, outputs = x.shape

    def expert(index: int) -> Tensor:
        data = x.data[index * inputs : (index + 1) * inputs].reshape(inputs, outputs, -1)
        return replace(x, shape=(outputs, inputs), data=data.swapaxes(0, 1).reshape(outputs, -1))

    return _stacked(x, (count, outputs, inputs), expert)
