"""What a setup does with a file's matrices, without loading them."""

import re
from collections.abc import Iterable

from qdiff.backends.cpu import CpuBackend
from qdiff.families.architecture import TEXT_TENSORS, read_architecture
from qdiff.files.model_file import ModelFile
from qdiff.files.tensor import Tensor
from qdiff.graph.builder import matmul_plan
from qdiff.graph.weights import Weights
from qdiff.numerics.setup import Setup

# Tensors of more than one axis that no product reads.
NO_MATRIX = re.compile(r"per_layer_token_embd|(\.bias|ssm_a|ssm_d|(conv1d|conv|ssm_norm)\.weight)$")


def matrices(file: ModelFile) -> list[Tensor]:
    """Those that are multiplied. Embeddings are only looked up, unless they are the head too."""
    looked_up = "token_embd.weight" if "output.weight" in file.tensors else None
    own = (t for t in file.tensors.values() if t.name.startswith(TEXT_TENSORS))
    return [
        t for t in own if len(t.shape) > 1 and t.name != looked_up and not NO_MATRIX.search(t.name)
    ]


def weight_bytes(file: ModelFile, setup: Setup) -> int:
    return held_bytes([matmul_plan(tensor, setup, 1)[0] for tensor in matrices(file)], setup)


def held_bytes(held: Iterable[Weights], setup: Setup) -> int:
    """The matrices' bytes on the setup's device, less any padding."""
    if setup.device != "cpu" or setup.numerics.arithmetic == "float64":
        return sum(weights.bytes for weights in held)
    cpu = CpuBackend(threads=1, isa="scalar")  # It recodes some formats, alike on every CPU.
    return sum(weights.rows * cpu.row_bytes(weights) for weights in held)


def rounding_words(tensor: Tensor, setup: Setup, tokens: int) -> str:
    """What is rounded in this matrix's product, in a call of this many tokens."""
    weights, rule = matmul_plan(tensor, setup, tokens)
    rounded = {
        "activations": rule.activations and rule.activations.name,
        "weights": "f16" if rule.weights != "none" else None,
        "sums": "f16" if rule.half_total else None,
    }
    if setup.is_exact and weights.format != tensor.format:
        rounded["weights"] = "int16"
    return ", ".join(f"{kind} {what}" for what, kind in rounded.items() if kind) or "nothing"


def setup_notes(setup: Setup, file: ModelFile) -> list[str]:
    """What a user would not expect of this setup on this file."""
    notes = list(read_architecture(file).notes)
    if setup.switch:
        notes.append(f"{setup.switch} is set, so {setup.numerics.name} runs as {setup}.")
    if setup.is_exact and setup.form == "packed":
        widened = (t.format for t in matrices(file) if matmul_plan(t, setup, 1)[0].conversions)
        if names := sorted({format.name for format in widened if not format.is_float}):
            notes.append(
                f"{setup.numerics.name} widens {', '.join(names)} to 16 bits at load, which is "
                "slower and takes more memory. Plain exact keeps them packed."
            )
    return notes
