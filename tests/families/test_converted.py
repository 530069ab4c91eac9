"""The newer architectures against transformers and llama.cpp, on files that qdiff did not make."""

import json
import shutil

import numpy as np
import pytest
from support import checkpoints, llama_cpp, ollama, peers
from support.backends import numpy_model
from support.family_models import IDS, RECIPES, make

import qdiff
from qdiff.capture import Transformers
from qdiff.errors import QdiffError
from qdiff.families.family import FAMILIES
from qdiff.quality.reference import check_origin, open_reference
from qdiff.sources import open_model

# llama.cpp looks GELU up in a table of halves, and rounds the ends of gpt-oss's YaRN.
LOOSE = ("gemma2", "gemma4", "gpt-oss")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return make(tmp_path_factory.mktemp("families"))


def median_gap(ours, theirs):
    """Of each row's largest difference. A router's near tie can change some rows by far more."""
    return float(np.median(np.abs(ours - theirs).max(1)))


def worst_tap(run, path):
    ours = numpy_model(path, "reference").taps(run.tokens, run.taps)
    theirs = run.taps | {"logits": run.logits}
    return max((np.linalg.norm(theirs[n] - x) / np.linalg.norm(x), n) for n, x in ours.items())


def test_every_family_has_a_model():
    older = {"llama", "qwen2", "qwen3", "gemma3"}  # See test_families.py.
    assert {recipe.architecture for recipe in RECIPES.values()} | older == set(FAMILIES)


@pytest.mark.parametrize("name", RECIPES)
def test_the_reference_gives_transformers_logits(made, name):
    model = numpy_model(made / name / "f32.gguf", "reference")
    assert model.runner.architecture.name == RECIPES[name].architecture
    assert median_gap(model.logits(IDS), np.load(made / name / "logits.npy")) < 3e-4


@pytest.mark.parametrize("name", RECIPES)
def test_the_checkpoint_is_a_reference_with_transformers_logits(made, name, tmp_path):
    folder, file = (
        shutil.copytree(made / name, tmp_path / name),
        open_model(made / name / "q8_0.gguf"),
    )
    checkpoints.edit_config(folder, model_type=RECIPES[name].model_type)
    check_origin(file, name, reference := open_reference(str(folder), file), name)
    logits = numpy_model(reference, "f32").logits(IDS)
    assert median_gap(logits, np.load(folder / "logits.npy")) < 3e-4


def test_another_models_checkpoint_is_no_reference(made):
    with pytest.raises(QdiffError, match=r"does not fit .*: the tensor .* was made from"):
        open_reference(str(made / "gemma4"), open_model(made / "gemma4-experts" / "q8_0.gguf"))


@pytest.mark.parametrize("name", RECIPES)
def test_exact_is_near_the_reference(made, name):
    # Two texts, since a recurrent state carries one flipped router to the end of its text.
    found, truth = (
        np.vstack(
            qdiff.load(made / name / "q8_0.gguf", setup, threads=1).logits_batch([IDS, IDS[::-1]])
        )
        for setup in ("exact", "reference")
    )
    assert median_gap(found, truth) < 5e-3


@pytest.mark.parametrize("name", RECIPES)
def test_llama_cpps_taps_and_logits_are_the_references(made, name):
    with llama_cpp.engine(path := made / name / "f32.gguf", "-ctk f32 -ctv f32 -fa off") as engine:
        run = engine.run(IDS[:70], 3, taps=True)
    error, tap = worst_tap(run, path)
    assert error < (2e-2 if RECIPES[name].architecture in LOOSE else 1e-4), tap
    layers = numpy_model(path, "reference").runner.architecture.layers
    for index, layer in enumerate(layers):
        assert f"blk.{index}.attn_norm" in run.taps
        assert (f"blk.{index}.ffn_routes" in run.taps) == bool(layer.experts)


@pytest.mark.parametrize("name", RECIPES)
def test_transformers_taps_are_the_references(made, name):
    path, recipe = made / name / "f32.gguf", RECIPES[name]
    checkpoint = checkpoints.build(recipe.model_type, **recipe.settings)
    run = Transformers(path, checkpoint=checkpoint).run(IDS[:70], 3, taps=True)
    error, tap = worst_tap(run, path)
    assert error < 1e-4, tap
    assert {"embed", "blk.0.attn_norm", "blk.1.out", "output_norm"} < set(run.taps)


def test_llama_cpps_presets_round_yarn_as_llama_cpp_does(made):
    with llama_cpp.engine(path := made / "gpt-oss" / "f32.gguf", "-fa off") as engine:
        run = engine.run(IDS, 0)
    emulated, truth = (
        median_gap(numpy_model(path, setup).logits(IDS, len(run.logits)), run.logits)
        for setup in ("llamacpp-cpu", "reference")
    )
    assert emulated < truth / 4


def as_published(source, folder):
    """The checkpoint in the older layout, which is all that Ollama's converter reads."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.gguf", "*.npy"))
    config = json.loads((folder / "config.json").read_text())
    rope, (kind,) = config.get("rope_parameters", {}), config["architectures"]
    config |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if kind.startswith("Nemotron"):
        config |= {"hybrid_override_pattern": "ME*ME", "num_hidden_layers": 5}
    if kind.startswith("Gemma4"):
        safetensors, path = peers.package("safetensors.numpy"), folder / "model.safetensors"
        tensors = safetensors.load_file(path).items()
        nested = {name.replace("model.", "model.language_model."): x for name, x in tensors}
        safetensors.save_file(nested, path)
        text = config | {"global_head_dim": 64, "expert_intermediate_size": 64}
        config = {"text_config": text, "vocab_size": checkpoints.VOCABULARY}
    if kind.startswith(("Gemma4", "Qwen3_5")):
        config["architectures"] = [kind.replace("CausalLM", "ConditionalGeneration")]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_what_real_ollama_converts_gives_transformers_logits(made, tmp_path, monkeypatch):
    names = "qwen35", "qwen3next", "gemma4-embeddings", "gemma4-experts", "lfm2moe", "mistral3"
    with ollama.serving(tmp_path) as server:
        monkeypatch.setenv("OLLAMA_MODELS", str(server.store))
        for name in *names, "glm4-moe-lite", "nemotron_h_moe":
            server.create(name, as_published(made / name, tmp_path / name))
            logits = numpy_model(name, "f32").logits(IDS)
            assert median_gap(logits, np.load(made / name / "logits.npy")) < 0.03, name  # In F16.
