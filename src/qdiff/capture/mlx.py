"""Records MLX, through the models of mlx-lm."""

import importlib
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qdiff.arrays import Floats
from qdiff.capture.local import LocalEngine
from qdiff.capture.transformers import DTYPES, ROTATED
from qdiff.errors import QdiffError
from qdiff.families.architecture import Architecture
from qdiff.files.model_file import ModelFile
from qdiff.making.names import gguf_name
from qdiff.numerics.rotation import Rotation

# The families that are built from a GGUF and can be tapped, with mlx-lm's name for each.
MODELS = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gemma3": "gemma3_text"}
INPUTS = {"attn_output": "attn", "ffn_norm": "ffn_input", "ffn_down": "ffn_act"}
KV_BITS = (2, 3, 4, 5, 6, 8)
KV_GROUP = 64  # mlx-lm's default.


class MLX(LocalEngine):
    """mlx-lm on the GGUF's weights, dequantized.

    `checkpoint` runs in their place: a hub name, or a folder that mlx-lm can load. `dtype` is by
    default a checkpoint's own, or else float32. `kv_bits` quantizes the KV cache after the prompt.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | ModelFile,
        *,
        dtype: str | None = None,
        device: str | None = None,
        kv_bits: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> None:
        for given, choices in (dtype, DTYPES), (device, ("cpu", "gpu")), (kv_bits, KV_BITS):
            if given is not None and given not in choices:
                raise QdiffError(
                    f"{given!r} is unknown. Choose from {', '.join(map(str, choices))}."
                )
        super().__init__(model)
        try:
            import mlx.core as mx
            from mlx_lm.models.cache import make_prompt_cache
        except ImportError as error:
            raise QdiffError(f"cannot import MLX: {error}. Install gguf-qdiff[mlx].") from None
        self._mx, self._new_cache, self._kv_bits = mx, make_prompt_cache, kv_bits
        self._device = getattr(mx, device) if device else mx.default_device()
        if not mx.is_available(self._device):
            raise QdiffError("MLX has no GPU here. Leave out --device.")
        self._values: dict[str, Any] | None = None  # The taps of the call that is running.
        self._cache: Any = None
        self._is_tapped, self._is_checkpoint = False, checkpoint is not None
        with mx.stream(self._device):
            self._model = _load(checkpoint) if checkpoint else self._build(dtype or "float32")
            if checkpoint and dtype:
                self._model.set_dtype(getattr(mx, dtype))
        about = [dtype or ("its checkpoint's types" if checkpoint else "float32")]
        about += ["cpu" if self._device == mx.cpu else "gpu"]
        about += [f"{kv_bits}-bit KV cache"] if kv_bits else []
        self.description = f"MLX {mx.__version__} ({', '.join(about)})"

    def close(self) -> None:
        self._model = self._cache = None

    def _dense(self, purpose: str) -> Architecture:
        model = self._architecture
        if model is None or model.name not in MODELS or any(x.experts for x in model.layers):
            raise QdiffError(f"in MLX, only dense {', '.join(MODELS)} models {purpose}.")
        return model

    def _build(self, dtype: str) -> Any:
        from mlx.utils import tree_flatten

        mx, tensors = self._mx, dict(self.file.tensors)
        model = self._dense("are built from a GGUF. Name a checkpoint with --checkpoint")
        code = importlib.import_module(f"mlx_lm.models.{MODELS[model.name]}")
        built = code.Model(code.ModelArgs.from_dict(_config(model, tensors)))
        if model.name == "gemma3" and "output.weight" not in tensors:
            built.sanitize({})  # It ties the embeddings.
        weights = []
        for path, wanted in tree_flatten(built.parameters()):
            module, _, kind = path.rpartition(".")
            tensor = tensors.pop(f"{gguf_name(module, model.name)}.{kind}", None)
            if tensor is None:
                raise QdiffError(f"mlx-lm needs {path}, which the GGUF lacks. Use --checkpoint.")
            # The converter has added the 1 that Gemma's norms add to their weights.
            offset = model.name == "gemma3" and module.endswith("norm")
            values = mx.array(tensor.floats().reshape(wanted.shape) - np.float32(offset))
            weights.append((path, values.astype(getattr(mx, dtype))))
            mx.eval(weights[-1][1])
        if unused := [n for n in tensors if n not in model.passed_over | {"rope_freqs.weight"}]:
            raise QdiffError(f"mlx-lm has no place for {unused[0]:.60}. Use --checkpoint.")
        built.load_weights(weights)
        for block, layer in zip(built.layers, model.layers, strict=True):
            block.self_attn.rope = _rope(layer.rotation, model.family.pairing == "neighbours")
        return built

    def _begin(self, capacity: int, taps: bool) -> None:
        if self._model is None:
            raise QdiffError("this model is closed. Make a new MLX.")
        if taps and not self._is_tapped:
            self._tap(self._dense("can be tapped. Leave out --taps"))
        self._cache, self._taps = self._new_cache(self._model), taps

    def _feed(self, ids: Sequence[int], start: int, wanted: int) -> dict[str, Floats]:
        mx = self._mx
        self._values = {} if self._taps else None
        try:
            with mx.stream(self._device):
                logits = self._model(mx.array([ids]), cache=self._cache)[0]
                if self._kv_bits and not start:
                    self._cache = [c.to_quantized(KV_GROUP, self._kv_bits) for c in self._cache]
                found = {**(self._values or {}), "logits": logits[len(ids) - wanted :]}
                arrays = {name: np.array(x.astype(mx.float32)) for name, x in found.items()}
        except (ValueError, RuntimeError, AttributeError) as error:
            raise QdiffError(f"MLX failed: {error!s:.300}. Check the options.") from error
        if logits.shape[1] != self._vocabulary:
            raise QdiffError(
                f"the checkpoint has a vocabulary of {logits.shape[1]:,}, and the GGUF "
                f"{self._vocabulary:,}. Give the checkpoint that the GGUF was made from."
            )
        return arrays

    def _tap(self, model: Architecture) -> None:
        is_permuted = self._is_checkpoint and model.family.pairing == "neighbours"

        def keep(name: str, value: Any) -> None:
            if self._values is None:
                return
            if "rope" in name or (value.ndim == 4 and model.name == "gemma3"):
                value = value.swapaxes(1, 2)  # It is [batch, heads, tokens, size] by now.
            count = value.shape[1]
            if is_permuted and name.endswith(ROTATED):  # The GGUF pairs neighbours, not halves.
                value = value.reshape(-1, 2, model.head_size // 2).swapaxes(1, 2)
            self._values[name] = value.reshape(count, -1)

        def tap(module: Any, outputs: Sequence[str], read: str | None = None) -> None:
            names = itertools.cycle(outputs)

            def observe(given: Any, output: Any) -> None:
                keep(next(names), output)
                if read:
                    keep(read, given)

            _observed(module, observe)

        tap(self._model.model.norm, ["output_norm"])
        for index, block in enumerate(self._model.layers):
            at = f"blk.{index}."
            tap(block, [at + "out"], None if index else "embed")
            tap(block.self_attn.rope, [at + "rope_q", at + "rope_k"])
            for path, module in block.named_modules():
                if path and (name := gguf_name(f"layers.{index}.{path}", model.name)):
                    read = INPUTS.get(name.removeprefix(at))
                    tap(module, [name], read and at + read)
        self._is_tapped = True


def _observed(module: Any, observe: Callable[[Any, Any], None]) -> None:
    """MLX's modules have no hooks, so this one gets a class of its own."""
    plain = type(module)

    def call(self: Any, given: Any, *more: Any, **named: Any) -> Any:
        output = plain.__call__(self, given, *more, **named)
        observe(given, output)
        return output

    object.__setattr__(module, "__class__", type(plain.__name__, (plain,), {"__call__": call}))


def _load(checkpoint: str | os.PathLike[str]) -> Any:
    from huggingface_hub import snapshot_download
    from mlx_lm.utils import load_config, load_model

    try:
        folder = Path(checkpoint)
        if not folder.is_dir():
            wanted = ["*.json", "model*.safetensors"]
            folder = Path(snapshot_download(str(checkpoint), allow_patterns=wanted))
        if "model_file" in load_config(folder):
            raise ValueError("it brings code of its own, which qdiff never runs.")
        return load_model(folder)[0]
    except Exception as error:  # The hub and mlx-lm raise a dozen kinds.
        reason = str(error).strip().partition("\n")[0]
        raise QdiffError(f"mlx-lm could not load {checkpoint}: {reason:.300}") from error


def _config(model: Architecture, tensors: dict[str, Any]) -> dict[str, Any]:
    first, windows = model.layers[0], [layer.window for layer in model.layers]
    period = windows.index(None) + 1 if None in windows else len(windows) + 1
    pattern = [None if (i + 1) % period == 0 else first.window for i in range(len(windows))]
    if windows != pattern or (first.window and model.name != "gemma3"):
        raise QdiffError("mlx-lm cannot be given this GGUF's sliding windows. Use --checkpoint.")
    return {
        "model_type": MODELS[model.name],
        "vocab_size": model.vocabulary,
        "hidden_size": model.width,
        "intermediate_size": first.hidden,
        "num_hidden_layers": len(model.layers),
        "num_attention_heads": first.heads,
        "num_key_value_heads": first.kv_heads,
        "head_dim": model.head_size,
        "rms_norm_eps": model.epsilon,
        "max_position_embeddings": model.context,
        "rope_theta": 10_000.0,  # Each layer's RoPE is replaced.
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "query_pre_attn_scalar": model.attention_scale**-2,
        "sliding_window": first.window,
        "sliding_window_pattern": period,
    }


def _rope(rotation: Rotation | None, neighbours: bool) -> Any:
    """MLX's own kernel. A GGUF keeps Llama 3's scaling as factors, and not as its settings."""
    import mlx.core as mx
    import mlx.nn as nn

    if rotation is None or rotation != Rotation(
        rotation.head_size, rotation.base, rotation.stretch, rotation.divisors
    ):
        raise QdiffError("mlx-lm cannot be given this GGUF's RoPE scaling. Use --checkpoint.")
    size, scale = rotation.head_size, 1 / rotation.stretch
    if not rotation.divisors:
        return nn.RoPE(size, neighbours, rotation.base, scale)
    periods = rotation.base ** (np.arange(0, size, 2) / size) * np.array(rotation.divisors)
    settings = {"traditional": neighbours, "base": None, "scale": scale}

    class Scaled:
        def __call__(self, x: Any, offset: int = 0) -> Any:
            freqs = mx.array(periods.astype(np.float32))
            return mx.fast.rope(x, size, **settings, offset=offset, freqs=freqs)

    return Scaled()
