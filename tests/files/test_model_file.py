import hashlib
import io
import re
import sys
import zipfile
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.numpy
from support import peers
from support.gguf_files import raw_gguf, some_tensors, write_gguf

from qdiff.errors import QdiffError
from qdiff.files.formats import FORMATS
from qdiff.files.model_file import ModelFile
from qdiff.files.tensor import Tensor
from qdiff.sources import open_model

Type = gguf.GGUFValueType


def assert_holds(file, tensors):
    assert list(file.tensors) == list(tensors)
    for name, values in tensors.items():
        np.testing.assert_array_equal(file.tensors[name].floats(), values, strict=True)


@pytest.fixture(params=[[], ["--no-tensor-first-split"]], ids=["usual", "header alone"])
def shards(request, tmp_path):
    whole = write_gguf(tmp_path / "whole.gguf", {"answer": 42}, some_tensors(5))
    peers.run("llama-gguf-split", "--split-max-tensors", 2, *request.param, whole, tmp_path / "a b")
    return sorted(tmp_path.glob("a b-*"))


def test_tensors_of_every_format_have_the_bytes_that_were_written(tmp_path):
    random = np.random.default_rng(0)
    tensors = {}
    for name in FORMATS:
        kind = gguf.GGMLQuantizationType[name]
        shape = gguf.quant_shape_to_byte_shape((2, 3, 256), kind)
        tensors[name] = (random.integers(0, 256, shape, np.uint8), kind)
    file = open_model(write_gguf(tmp_path / "m.gguf", {}, tensors))
    for name, (data, _) in tensors.items():
        tensor = file.tensors[name]
        assert (tensor.format.name, tensor.shape) == (name, (2, 3, 256))
        np.testing.assert_array_equal(tensor.data, data.reshape(6, -1))


@pytest.mark.parametrize("alignment", [1, 8, 64, 4096])
def test_any_alignment_and_padding_at_the_end_load(alignment, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", {"odd": "xx"}, some_tensors(), alignment=alignment)
    path.write_bytes(path.read_bytes() + bytes(1001))
    file = open_model(path)
    assert_holds(file, some_tensors())
    assert all(tensor.floats().flags.aligned for tensor in file.tensors.values())


def test_version_2_loads_under_any_name(tmp_path):
    data = write_gguf(tmp_path / "m.gguf", {}, some_tensors()).read_bytes()
    path = tmp_path / "мои 模型 sha256-0a"
    path.write_bytes(data[:4] + b"\2" + data[5:])
    assert_holds(open_model(str(path)), some_tensors())


def test_any_shard_opens_the_whole_model(shards):
    joined = b"".join(shard.read_bytes() for shard in shards)
    assert len(shards) >= 3
    for shard in shards:
        file = open_model(shard)
        assert_holds(file, some_tensors(5))
        assert (file.integer("answer"), file.path, file.size) == (42, shards[0], len(joined))
        assert file.sha256() == hashlib.sha256(joined).hexdigest()


def test_a_wrong_missing_or_renamed_shard_is_named(shards):
    shards[2].write_bytes(shards[1].read_bytes())
    with pytest.raises(QdiffError, match="do not make one model"):
        open_model(shards[0])
    renamed = shards[1].rename(shards[1].with_name("renamed.gguf"))
    with pytest.raises(QdiffError, match=f"{re.escape(shards[1].name)} is missing"):
        open_model(shards[0])
    with pytest.raises(QdiffError, match=f"one of {len(shards)} shards"):
        open_model(renamed)


def zipped():
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("data.pkl", "")
    return stream.getvalue()


NOT_MODELS = {
    "is empty": b"",
    "Git LFS pointer.*git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "HTML": b"\n<!DOCTYPE html>\n<html><title>404</title>",
    "starts with b'Entry not found'": b"Entry not found",
    "version 1.*convert_hf_to_gguf": raw_gguf(version=1),
    "version 4.*Upgrade": raw_gguf(version=4),
    "GGML container.*convert_llama_ggml_to_gguf": b"lmgg" + bytes(40),
    "GGMF container": b"fmgg\1" + bytes(40),
    "GGJT container": b"tjgg\3" + bytes(40),
    "LoRA.*GGLA": b"algg\1" + bytes(40),
    "safetensors.*convert_hf_to_gguf": safetensors.numpy.save(some_tensors()),
    "PyTorch": zipped(),
    "big-endian.*convert": {"endianess": gguf.GGUFEndian.BIG},
    "LoRA adapter.*llama-export-lora": {"metadata": {"general.type": "adapter"}},
    "projector": {"architecture": "clip"},
    "importance matrix": {"metadata": {"general.type": "imatrix"}},
}


@pytest.mark.parametrize("cause", NOT_MODELS)
def test_a_file_that_is_no_model_is_called_what_it_is(cause, tmp_path_factory):
    path, contents = tmp_path_factory.mktemp("files") / "m.gguf", NOT_MODELS[cause]
    if isinstance(contents, bytes):
        path.write_bytes(contents)
    else:
        write_gguf(path, tensors=some_tensors(), **contents)
    with pytest.raises(QdiffError, match=f"^{re.escape(str(path))} .*{cause}.*$"):
        open_model(path)


@pytest.mark.parametrize("kind", [kind for kind in Type if "INT" in kind.name], ids=str)
def test_integers_of_any_width_and_arrays_by_layer_load(kind, tmp_path):
    metadata = {"one": (4, kind), "same": ([4, 4, 4], kind), "varied": ([4, 2, 4], kind)}
    file = open_model(write_gguf(tmp_path / "m.gguf", metadata))
    assert [file.integer("one"), file.integer("same"), file.number("one")] == [4, 4, 4.0]
    assert file.per_layer("one", 3) == file.per_layer("same", 3) == (4, 4, 4)
    assert file.per_layer("varied", 3) == (4, 2, 4)
    assert {type(file.integer("same")), type(file.per_layer("varied", 3)[0])} == {int}


def test_a_missing_key_gives_the_default():
    file = ModelFile({}, {})
    assert (file.integer("k", None), file.number("k", 0.5), file.text("k", "")) == (None, 0.5, "")
    assert (file.per_layer("k", 2, 7), file.per_layer("k", 2, (1, 2))) == ((7, 7), (1, 2))


@pytest.mark.parametrize(
    ("get", "cause"),
    [
        (lambda file: file.integer("absent"), "lacks the key 'absent'"),
        (lambda file: file.per_layer("absent", 2), "lacks the key 'absent'"),
        (lambda file: file.integer("text", 1), r"'a\\nb' for 'text'.* an integer"),
        (lambda file: file.integer("varied"), "an array of 2 for 'varied'"),
        (lambda file: file.number("nan"), "a finite number"),
        (lambda file: file.text("nan"), "a string"),
        (lambda file: file.strings("text"), "an array of strings"),
        (lambda file: file.per_layer("varied", 3), "each of 3 layers"),
    ],
)
def test_a_missing_or_mistyped_key_is_named(get, cause):
    with pytest.raises(QdiffError, match=cause):
        get(ModelFile({"text": "a\nb", "varied": np.array([1, 2]), "nan": np.nan}, {}))


def test_a_model_in_memory_is_hashed_by_its_tensors():
    def made(value):
        return ModelFile({}, {"t": Tensor.from_floats("t", np.full(4, value))})

    assert made(1).sha256() == made(1).sha256() != made(2).sha256()
    assert made(1).size == 16


def resident_kilobytes(path):
    mappings = Path("/proc/self/smaps").read_text()
    return int(re.search(rf"{re.escape(str(path))}\n.*?Rss: +(\d+)", mappings, re.DOTALL)[1])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_released_pages_leave_memory_and_come_back(tmp_path):
    values = np.ones((4096, 1024), np.float32)
    file = open_model(write_gguf(tmp_path / "m.gguf", {}, {"t": values}))
    tensor = file.tensors["t"]
    file.sha256()
    assert resident_kilobytes(file.path) <= 4096
    assert_holds(file, {"t": values})
    assert resident_kilobytes(file.path) >= 16384
    tensor.release(tensor.data)
    assert resident_kilobytes(file.path) <= 4096
    assert_holds(file, {"t": values})
