import hashlib
from dataclasses import replace

import gguf
import numpy as np
import pytest
from support import peers

from qdiff.errors import QdiffError
from qdiff.files.formats import FORMATS
from qdiff.making.seeded import SHAPES, Shape, seeded_tensor, write_seeded
from qdiff.sources import open_model

TINY = ["llama", "llama3", "qwen2", "qwen3", "gemma3"]


def formats(path):
    return {name: tensor.format.name for name, tensor in open_model(path).tensors.items()}


@pytest.mark.parametrize("name", FORMATS)
def test_weights_are_centred_with_the_spread_asked_for(name):
    tensor = seeded_tensor("weights", name, (300, 1024), gain=2)
    weights = gguf.quants.dequantize(tensor.data, gguf.GGMLQuantizationType[name])
    assert weights.std() * 32 == pytest.approx(2, rel=0.35)
    assert abs(weights.mean()) < 0.02 * weights.std()


def test_weights_depend_on_the_name_and_the_seed():
    drawn = [("a", 0), ("a", 1), ("b", 0), ("a", 0)]
    data = [seeded_tensor(name, "Q4_K", (4, 256), seed).data.tobytes() for name, seed in drawn]
    assert len(set(data)) == 3


def test_the_bytes_never_change(tmp_path):
    """Digests of runs are pinned on these files."""
    digest = hashlib.sha256()
    for shape, quantization in [(s, "Q4_K_M") for s in TINY] + [("llama", f) for f in FORMATS]:
        digest.update(write_seeded(tmp_path / "model.gguf", shape, quantization).read_bytes())
    assert digest.hexdigest() == "665c40ff56488d471f23494cd2a9d28eae070ae89c0776d17ed9f6969e666b8c"


def test_the_gguf_package_reads_what_was_written(tmp_path):
    shape = Shape(metadata={"llama.context_length": 99})
    reader = gguf.GGUFReader(write_seeded(tmp_path / "model.gguf", shape, "Q5_1", seed=3))
    assert reader.fields["llama.context_length"].contents() == 99
    found = next(tensor for tensor in reader.tensors if tensor.name == "blk.1.ffn_down.weight")
    assert np.array_equal(found.data, seeded_tensor(found.name, "Q5_1", (256, 768), 3).data)


@pytest.mark.parametrize("mix", ["Q4_0", "Q3_K_M", "Q4_K_M", "Q5_K_M"])
@pytest.mark.parametrize("tied", [False, True])
def test_mixes_are_laid_out_as_by_llama_quantize(tmp_path, mix, tied):
    # One kind of row that blocks of 256 divide, and one that they do not.
    widths = {"width": 32, "ffn_width": 256} if tied else {"width": 256, "ffn_width": 32}
    shape = Shape(layers=17, heads=1, kv_heads=1, head_size=32, tied=tied, **widths)
    source = write_seeded(tmp_path / "f16.gguf", shape, "F16")
    peers.run("llama-quantize", source, tmp_path / "theirs.gguf", mix, 1)
    ours = write_seeded(tmp_path / "ours.gguf", shape, mix)
    assert formats(ours) == formats(tmp_path / "theirs.gguf")


def test_llama_cpp_tokenizes_with_the_merges(tmp_path):
    path = write_seeded(tmp_path / "model.gguf", "llama", "Q8_0")
    printed = peers.run("llama-tokenize", "-m", path, "-p", "<|im_start|>at é").stdout
    assert "'<|im_start|>'" in printed
    assert "'at'" in printed


def test_bad_names_are_refused(tmp_path):
    with pytest.raises(QdiffError, match=r"unknown shape '70b'.*8b"):
        write_seeded(tmp_path / "model.gguf", "70b", "Q8_0")
    with pytest.raises(QdiffError, match=r"unknown quantization 'Q9'.*Q4_K_M"):
        write_seeded(tmp_path / "model.gguf", "llama", "Q9")
    with pytest.raises(QdiffError, match="every byte"):
        write_seeded(tmp_path / "model.gguf", replace(SHAPES["llama"], vocabulary=200), "Q8_0")
    assert not list(tmp_path.iterdir())
