import gguf
import numpy as np
import pytest

from qdiff.files.formats import FORMATS


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_every_format_decodes_to_the_gguf_packages_bits(format, rng):
    kind = gguf.GGMLQuantizationType[format.name]
    assert (format.id, format.block, format.block_bytes) == (kind, *gguf.GGML_QUANT_SIZES[kind])
    rows = rng.integers(0, 256, (64, format.row_bytes(1024)), np.uint8)
    with np.errstate(all="ignore"):
        ours, theirs = format.decode(rows), gguf.quants.dequantize(rows, kind)
    numbers = ~np.isnan(theirs)
    assert np.isnan(ours[~numbers]).all()
    np.testing.assert_array_equal(ours.view(np.uint32)[numbers], theirs.view(np.uint32)[numbers])


def test_every_format_that_the_gguf_package_decodes_is_declared():
    assert {kind.name for kind in gguf.quants._type_traits} <= set(FORMATS)
