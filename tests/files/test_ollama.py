import hashlib
import json
import shutil

import pytest
from support.ollama import serving

from qdiff.errors import QdiffError
from qdiff.making.seeded import SHAPES, write_seeded
from qdiff.sources import open_model

MODELS = {"tiny": "llama", "tiny:q8": "qwen2", "me/Tiny:v1.0": "qwen3", "hf.co/a/b:Q8_0": "gemma3"}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The folder where real Ollama imported the models, and what `ollama list` calls them."""
    home = tmp_path_factory.mktemp("ollama")
    with serving(home) as ollama:
        for name, family in MODELS.items():
            write_seeded(home / f"{family}.gguf", SHAPES[family], "Q8_0")
            ollama.create(name, home / f"{family}.gguf", "SYSTEM Be brief.")
        return home, [line.split()[0] for line in ollama.run("list").splitlines()[1:]]


@pytest.fixture
def store(written, tmp_path, monkeypatch):
    store = shutil.copytree(written[0] / "models", tmp_path / ".ollama" / "models")
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    return store


def test_each_name_finds_its_model(written, store):
    also = {"tiny:latest": "llama", "registry.ollama.ai/library/TINY:Q8": "qwen2"}
    for name, family in (MODELS | also).items():
        file = open_model(name)
        assert file.text("general.architecture") == family
        assert file.path.name == f"sha256-{file.sha256()}"
        assert file.sha256() == hashlib.sha256(file.path.read_bytes()).hexdigest()
    assert len({open_model(name).path for name in written[1]}) == len(MODELS)


def test_the_store_is_in_the_home_folder_unless_told(store, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setenv("HOME", str(store.parents[1]))
    assert open_model("tiny").path.parent == store / "blobs"


def test_a_file_comes_before_a_model_of_the_same_name(written, store, monkeypatch):
    monkeypatch.chdir(store)
    shutil.copy(written[0] / "qwen3.gguf", "tiny")
    assert open_model("tiny").text("general.architecture") == "qwen3"


def test_an_unknown_name_lists_the_store(written, store):
    with pytest.raises(QdiffError, match="neither a file nor") as caught:
        open_model("tiny:q4")
    assert all(name in str(caught.value) for name in written[1])


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        (None, "keeps no GGUF"),
        ("text", "damaged"),
        ([("model", "../../secret")], "damaged"),
        ([("model", "sha256:" + "0" * 64)], "missing.*ollama pull tiny:latest"),
        ([("model", "sha256:" + "0" * 64), ("adapter", "sha256:" + "1" * 64)], "LoRA adapter"),
    ],
)
def test_a_model_that_cannot_be_run_as_stored_is_named(layers, cause, store):
    if isinstance(layers, list):
        layers = [
            {"mediaType": f"application/vnd.ollama.image.{k}", "digest": d} for k, d in layers
        ]
    manifest = store / "manifests/registry.ollama.ai/library/tiny/latest"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"layers": layers}))
    with pytest.raises(QdiffError, match=cause):
        open_model("tiny")
