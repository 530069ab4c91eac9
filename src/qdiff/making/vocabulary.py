"""A checkpoint's tokenizer.json, as GGUF metadata."""

from pathlib import Path
from typing import Any

import numpy as np

from qdiff.errors import QdiffError
from qdiff.making.folder import read_json

NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5


def read_vocabulary(path: Path, size: int) -> dict[str, Any]:
    """The first `size` tokens, their types and the merges. Ids with no token are padding."""
    tokens, types = [f"[PAD{id}]" for id in range(size)], np.full(size, UNUSED, np.int32)
    tokenizer = read_json(path)
    try:
        entries = [(id, text, NORMAL) for text, id in tokenizer["model"]["vocab"].items()]
        for added in tokenizer.get("added_tokens", ()):
            kind = CONTROL if added["special"] else USER_DEFINED
            entries.append((added["id"], added["content"], kind))
        for id, text, kind in entries:
            if 0 <= id < size:
                tokens[id], types[id] = text, kind
        merges = tokenizer["model"]["merges"]
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
    except (KeyError, TypeError, AttributeError) as error:
        raise QdiffError(f"{path} is not a BPE tokenizer. Download it again.") from error
    return {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": merges,
    }
