import gguf
import numpy as np
import pytest
from support import peers

from qdiff.files.formats import FORMATS
from qdiff.making.quantizers import QUANTIZERS, quantize
from qdiff.making.seeded import Shape, write_seeded
from qdiff.sources import open_model


def awkward_rows():
    rows = np.random.default_rng(0).standard_t(4, (300, 256)).astype(np.float32) / 20
    rows[0] = 0
    rows[1] = 0.25
    rows[2] = np.tile([-1, 1, 0.5, 0], 64)  # The first of two equal peaks sets the sign.
    rows[3] = np.tile([127, 0.5, -1.5, np.nextafter(np.float32(0.5), np.float32(0))], 64)
    rows[4] = np.abs(rows[4])
    rows[5, 32:] = 0
    rows[6] = -0.25
    return rows


@pytest.mark.parametrize("name", ["F16", "BF16", "Q8_0", "Q4_0", "Q5_0"])
def test_plain_formats_have_the_gguf_packages_bytes(name):
    rows = awkward_rows()
    expected = gguf.quants.quantize(rows, gguf.GGMLQuantizationType[name])
    assert np.array_equal(quantize(rows, FORMATS[name]), expected.view(np.uint8))


@pytest.mark.parametrize("name", QUANTIZERS)
def test_every_row_decodes_near_its_source(name):
    rows = awkward_rows()
    decoded = gguf.quants.dequantize(quantize(rows, FORMATS[name]), gguf.GGMLQuantizationType[name])
    assert (np.abs(decoded - rows).max(axis=1) <= np.abs(rows).max(axis=1) / 7).all()


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K"])
def test_k_quants_are_as_close_as_llama_quantizes(tmp_path, name):
    source = write_seeded(tmp_path / "f32.gguf", Shape(layers=1), "F32")
    peers.run("llama-quantize", "--pure", source, tmp_path / "theirs.gguf", name, 1)
    weights = open_model(source).tensors["blk.0.ffn_up.weight"].floats()
    theirs = open_model(tmp_path / "theirs.gguf").tensors["blk.0.ffn_up.weight"]
    assert theirs.format.name == name
    ours = theirs.format.decode(quantize(weights, theirs.format))
    assert (ours - weights).std() <= 1.01 * (theirs.floats() - weights).std()
