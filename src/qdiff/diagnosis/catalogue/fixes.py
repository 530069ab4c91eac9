"""What to change, in general and in the terms of each engine."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Fix:
    general: str
    llama_cpp: str = ""
    ollama: str = ""
    candle: str = ""
    mlx: str = ""
    transformers: str = ""

    def words(self, engine: str | None) -> str:
        """For the engine that a run names, or else for all."""
        lines = {
            "Ollama": self.ollama,
            "llama.cpp": self.llama_cpp,
            "candle": self.candle,
            "MLX": self.mlx,
            "transformers": self.transformers,
        }
        said = re.sub(
            "llama(cpp|-)", "llama.cpp ", (engine or "").lower()
        )  # A preset, or llama-cli.
        named = [name for name in lines if name.lower() in said][:1] or lines
        return " ".join([self.general, *(f"In {n}, {lines[n]}." for n in named if lines[n])])


# A bug in a kernel has no setting that is wrong, but most engines have other kernels.
OTHER_KERNELS = {
    "llama_cpp": "try `-fa off`, then `-ub 1`, then `-dev none`, and report which one helps",
    "ollama": "try `OLLAMA_FLASH_ATTENTION=0` for the server, then `PARAMETER num_gpu 0`",
}
RECORD_TAPS = Fix(
    "Record taps and diagnose them: replaying each operation shows the first bad one.",
    llama_cpp="run `qdiff capture llama.cpp -m MODEL -p PROMPT --taps -o taps.npz -- FLAGS`",
    ollama="there are none, so record llama.cpp on the same file with `qdiff capture --taps`",
    candle="save each layer's output in the run file, as `blk.0.out` and so on",
    mlx="run `qdiff capture mlx -m MODEL -p PROMPT --taps -o taps.npz`",
)
WIDER_CACHE = Fix(
    "Keep the KV cache in 16 bits.",
    llama_cpp="pass `-ctk f16 -ctv f16`",
    ollama="start the server with `OLLAMA_KV_CACHE_TYPE=f16`",
    mlx="leave out `--kv-bits`",
)
WIDER_ACTIVATIONS = Fix(
    "Keep activations in floats, or scale them by small groups.",
    llama_cpp="use an F16 or BF16 file",
    ollama="use an fp16 tag of the model",
    candle="set `CANDLE_DEQUANTIZE_ALL=1`",
)
WIDER_FLOATS = Fix(
    "Compute in float32.",
    llama_cpp="pass `-fa off -ctk f32 -ctv f32`, or `-dev none`",
    ollama="start the server with `OLLAMA_FLASH_ATTENTION=0`",
    candle="use `DType::F32`",
    mlx="call `model.set_dtype(mx.float32)`",
    transformers="load with `dtype=torch.float32`",
)
