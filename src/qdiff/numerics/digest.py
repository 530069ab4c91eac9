"""Digests, which cover every bit of a run's logits. docs/exact.md gives the format."""

from collections.abc import Sequence

import numpy as np
from blake3 import blake3

from qdiff.arrays import Floats

STEP_HASH_BYTES = 8
DIGEST_BYTES = 16


def step_hash(logits: Floats) -> bytes:
    """The short hash of one row of logits."""
    row = np.ascontiguousarray(logits, "<f4")
    return blake3(row.view(np.uint8).data).digest(STEP_HASH_BYTES)


def run_digest(prompt: Sequence[int], generated: Sequence[int], hashes: Sequence[bytes]) -> str:
    """The digest of a run, from its tokens and the hash of the logits that chose each new one."""
    ids = np.array([len(prompt), len(generated), *prompt, *generated], "<u4")
    return blake3(b"qdiff digest 1" + ids.tobytes() + b"".join(hashes)).hexdigest(DIGEST_BYTES)
