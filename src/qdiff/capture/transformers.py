"""Records Hugging Face transformers."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from qdiff.arrays import Floats
from qdiff.capture.local import LocalEngine
from qdiff.errors import QdiffError
from qdiff.families.architecture import Architecture
from qdiff.files.model_file import ModelFile
from qdiff.making.names import gguf_name

DTYPES = ("float32", "bfloat16", "float16")
ATTENTIONS = ("sdpa", "eager")

# The taps that are a module's input. The rest are outputs, and have the names of its weights.
INPUTS = {"attn_output": "attn", "ffn_down": "ffn_act", "ffn_down_shexp": "ffn_act_shexp"}
# The converter reorders or splits these, or their modules give more than the tap of that name.
UNLIKE = re.compile(
    r"\.(ssm_(?!out)|attn_(qkv|gate|q_b|kv_a_mqa|kv_b)$|ffn_\w+_exps|shortconv.conv)"
)
ROTATED = ("attn_q", "attn_k", "attn_q_norm", "attn_k_norm", "rope_q", "rope_k")
LAST_NORMS = ("norm", "norm_f", "embedding_norm")


class Transformers(LocalEngine):
    """transformers on the GGUF's weights, which it dequantizes itself.

    `checkpoint` runs in their place: a hub name, a folder, or a model that is already loaded.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | ModelFile,
        *,
        dtype: str = "float32",
        device: str = "cpu",
        attention: str = "sdpa",
        checkpoint: Any = None,
    ) -> None:
        for given, choices in ((dtype, DTYPES), (attention, ATTENTIONS)):
            if given not in choices:
                raise QdiffError(f"{given!r} is unknown. Choose from {', '.join(choices)}.")
        super().__init__(model)
        try:
            import torch
            import transformers
        except ImportError as error:
            raise QdiffError(
                f"{error.name} is not installed. Run `pip install torch transformers accelerate`."
            ) from None
        self._torch = torch
        if isinstance(checkpoint, str | os.PathLike | None):
            path = self.file.path
            source = {"use_safetensors": True} if checkpoint else {"gguf_file": path.name}
            try:
                checkpoint = transformers.AutoModelForCausalLM.from_pretrained(
                    checkpoint or path.parent,
                    dtype=getattr(torch, dtype),
                    attn_implementation=attention,
                    trust_remote_code=False,
                    **source,
                ).to(device)
            except Exception as error:  # It raises a dozen kinds, AssertionError among them.
                reason = str(error).strip().partition("\n")[0]
                raise QdiffError(
                    f"transformers could not load the model: {reason:.300} "
                    "Check the device, or name the model's safetensors with --checkpoint."
                ) from error
        self._model: Any = checkpoint
        is_renamed = "cache" in inspect.signature(checkpoint.forward).parameters
        self._cache_name = "cache" if is_renamed else "past_key_values"
        found = checkpoint.get_input_embeddings().weight.shape
        width = self._architecture.width if self._architecture else found[1]
        if found != (wanted := (self._vocabulary, width)):
            raise QdiffError(
                f"the checkpoint's embeddings are {tuple(found)}, and the GGUF's {wanted}. "
                "Give the checkpoint that the GGUF was made from."
            )
        precision = str(checkpoint.dtype).removeprefix("torch.")
        self.description = (
            f"transformers {transformers.__version__} ({precision}, {checkpoint.device})"
        )

    def close(self) -> None:
        self._model = self._cache = None

    def _begin(self, capacity: int, taps: bool) -> None:
        if self._model is None:
            raise QdiffError("this model is closed. Make a new Transformers.")
        self._cache, self._taps = None, taps

    def _feed(self, ids: Sequence[int], start: int, wanted: int) -> dict[str, Floats]:
        values: dict[str, Floats] = {}
        model = self._architecture

        def keep(name: str, tensor: Any) -> None:
            # Some values are [batch, heads, tokens, size] by now.
            assert model is not None
            is_by_head = "rope" in name or (tensor.ndim == 4 and model.name == "gemma3")
            rows = (tensor.transpose(1, 2) if is_by_head else tensor).float().cpu().numpy()
            if name.endswith(ROTATED) and model.family.pairing == "neighbours" and not model.latent:
                # transformers pairs a head's halves. The GGUF's rows are permuted to be neighbours.
                rows = rows.reshape(-1, 2, model.head_size // 2).swapaxes(1, 2)
            values[name] = rows.reshape(len(ids), -1).copy()

        with self._torch.inference_mode(), ExitStack() as stack:
            if self._taps and model:
                stack.enter_context(_tapped(self._model.get_decoder(), model, keep))
            tokens = self._torch.tensor([ids], device=self._model.device)
            cache = {self._cache_name: self._cache}
            output = self._model(tokens, **cache, use_cache=True, logits_to_keep=max(wanted, 1))
        self._cache = output["cache" if "cache" in output else "past_key_values"]
        logits = output.logits[0].float().cpu().numpy()
        return values | {"logits": logits[len(logits) - wanted :]}


@contextmanager
def _tapped(decoder: Any, model: Architecture, keep: Callable[[str, Any], None]) -> Iterator[None]:
    """Call `keep` with each tap during one forward pass."""
    code = sys.modules[type(decoder).__module__]
    rotate = getattr(code, "apply_rotary_pos_emb", None)
    layers = (index for index, layer in enumerate(model.layers) if layer.rotation)

    def rotate_and_keep(*arguments: Any, **named: Any) -> Any:
        assert rotate
        rotated = rotate(*arguments, **named)
        if isinstance(rotated, tuple):  # Some families rotate one tensor at a time.
            layer = next(layers)
            keep(f"blk.{layer}.rope_q", rotated[0])
            keep(f"blk.{layer}.rope_k", rotated[1])
        return rotated

    with ExitStack() as stack:

        def hook(module: Any, name: str, is_input: bool = False) -> None:
            def observe(_: Any, inputs: Any, named: Any, output: Any) -> None:
                value = (inputs or named["hidden_states"]) if is_input else output
                keep(name, value[0] if isinstance(value, tuple) else value)

            stack.enter_context(module.register_forward_hook(observe, with_kwargs=True))

        if rotate and not model.latent:  # It is a function and no module, so it has no hook.
            stack.enter_context(mock.patch.object(code, "apply_rotary_pos_emb", rotate_and_keep))
        hook(decoder.layers[0], "embed", is_input=True)
        last_norm = next(filter(None, (getattr(decoder, name, None) for name in LAST_NORMS)))
        hook(last_norm, "output_norm")
        for index, layer in enumerate(decoder.layers):
            hook(layer, f"blk.{index}.out")
            for path, module in layer.named_modules():
                name = gguf_name(f"layers.{index}.{path}", model.name)
                if name and not UNLIKE.search(name):
                    hook(module, name)
                    if (kind := name.rpartition(".")[2]) in INPUTS:
                        hook(module, f"blk.{index}.{INPUTS[kind]}", is_input=True)
        yield
