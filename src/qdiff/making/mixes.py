"""Which format each tensor gets under a quantization's name, as llama-quantize chooses."""

from qdiff.errors import QdiffError
from qdiff.files.formats import F16, F32, FORMATS, Format

# The format of most matrices. Any other name is a format, and applies to every matrix.
MIXES = {"Q4_0": "Q4_0", "Q3_K_M": "Q3_K", "Q4_K_M": "Q4_K", "Q5_K_M": "Q5_K"}
MIXES["MXFP4_MOE"] = "Q8_0"  # But for the experts.

# For rows that blocks of 256 do not divide.
NARROW = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}

# `general.file_type`: only a label, which tools print.
FILE_TYPES = {
    **{"F32": 0, "F16": 1, "Q4_0": 2, "Q4_1": 3, "Q8_0": 7, "Q5_0": 8, "Q5_1": 9, "Q2_K": 10},
    **{"Q3_K_M": 12, "Q4_K_M": 15, "Q5_K_M": 17, "Q6_K": 18, "IQ4_NL": 25, "IQ4_XS": 30},
    **{"BF16": 32, "MXFP4_MOE": 38},
}


def labels(quantization: str) -> dict[str, int]:
    """The metadata that names a file's quantization."""
    if quantization not in MIXES and quantization not in FORMATS:
        known = ", ".join(MIXES | FORMATS)
        raise QdiffError(f"unknown quantization {quantization!r}. Choose one of {known}.")
    file_type = FILE_TYPES.get(quantization)
    return {"general.quantization_version": 2} | (
        {} if file_type is None else {"general.file_type": file_type}
    )


def choose_format(
    quantization: str, name: str, shape: tuple[int, ...], layers: int, tied: bool
) -> Format:
    """The format of the tensor `name`, in a model whose head is its embeddings if `tied`."""
    if len(shape) == 1:
        return F32
    if quantization not in MIXES:
        wanted = quantization
    elif quantization == "MXFP4_MOE":
        wanted = "MXFP4" if len(shape) == 3 else MIXES[quantization]
    elif name == ("token_embd.weight" if tied else "output.weight"):
        wanted = "Q6_K"
    else:
        wanted = _upgrade(quantization, name, layers) or MIXES[quantization]
    for candidate in FORMATS[wanted], FORMATS[NARROW.get(wanted, "IQ4_NL")]:
        if shape[-1] % candidate.block == 0:
            return candidate
    return F16


def _upgrade(mix: str, name: str, layers: int) -> str | None:
    """The wider format that a mix spends on a sensitive matrix."""
    if mix == "Q4_0" or not name.startswith("blk."):
        return None
    _, number, matrix, *_ = name.split(".")
    matrix = matrix.removesuffix("_exps").removesuffix("_shexp").replace("attn_qkv", "attn_v")
    layer, eighth = int(number), layers // 8
    if mix == "Q3_K_M":
        early = {"attn_v": 2, "ffn_down": layers // 16, "attn_output": 0}
        return None if matrix not in early else "Q5_K" if layer < early[matrix] else "Q4_K"
    favoured = layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2
    return "Q6_K" if favoured and matrix in ("attn_v", "ffn_down") else None
