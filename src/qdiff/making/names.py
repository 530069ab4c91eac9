"""The GGUF's name for each module of transformers: of its weights, and of its tap."""

import re
from functools import cache


def gguf_name(module: str, architecture: str) -> str | None:
    """`blk.3.attn_q` for `model.layers.3.self_attn.q_proj`. None if the family has no such part."""
    # A model with a vision tower nests its text model, and a bare decoder has no prefix at all.
    path = re.sub(r"\A((language_)?model\.|backbone\.)*", "", module)
    layer = re.match(r"layers\.(\d+)\.", path)
    if layer:
        path = "layers.0." + path[layer.end() :]
    names = _names(architecture)
    name = names.get(f"model.{path}") or names.get(path) or names.get(f"backbone.{path}")
    return name.replace("blk.0.", f"blk.{layer[1]}.") if name and layer else name


@cache
def _names(architecture: str) -> dict[str, str]:
    """The table of llama.cpp's converter, for the first layer."""
    import gguf

    known = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    if architecture not in known:
        return {}
    table = gguf.TensorNameMap(known[architecture], 1)
    return {module: name for module, (_, name) in table.mapping.items()}
