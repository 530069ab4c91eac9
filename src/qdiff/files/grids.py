"""The codebooks of the IQ1, IQ2 and IQ3 formats, which ggml calls grids.

A block holds indices into its format's grid, whose entries are runs of four or eight codes.
"""

from functools import cache

import numpy as np

from qdiff.arrays import Array

GRID_FORMATS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")


@cache
def grid(name: str) -> Array:
    """int8 [entries, 4 or 8]. Only a file in such a format pays for importing `gguf`."""
    import gguf

    kind = getattr(gguf.quants, name)
    kind.init_grid()
    return np.array(kind.grid, np.int8).reshape(kind.grid_shape)


def grid_words(name: str) -> Array:
    """A grid for a GPU, with one uint32 for each entry.

    Four codes are its bytes. Eight codes take three values, whose ranks are its nibbles.
    """
    codes = grid(name)
    if codes.shape[1] == 8:
        ranks = np.searchsorted(np.unique(codes), codes).astype(np.uint8)
        codes = ranks[:, ::2] | ranks[:, 1::2] << 4
    return np.ascontiguousarray(codes).view(np.uint32).ravel()
