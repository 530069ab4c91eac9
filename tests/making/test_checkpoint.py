"""Logits are compared with transformers' in tests/families/test_families.py."""

import json
import shutil

import numpy as np
import pytest
from support import checkpoints, peers

import qdiff
from qdiff.errors import QdiffError
from qdiff.making.checkpoint import open_checkpoint

IDS = list(range(40))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    checkpoints.build("llama").save_pretrained(folder, max_shard_size="300KB")
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "модель one")


def assert_same_logits(folder, model):
    logits = qdiff.load(open_checkpoint(folder), "reference").logits(IDS)
    assert np.abs(logits - checkpoints.logits(model, IDS)).max() < 1e-3


def loaded(folder):
    torch, transformers = peers.package("torch"), peers.package("transformers")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize(("dtype", "format"), [("bfloat16", "BF16"), ("float16", "F16")])
def test_shards_of_halves_are_read_as_they_are(tmp_path, dtype, format):
    model = checkpoints.build("llama").to(getattr(peers.package("torch"), dtype))
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    file = open_checkpoint(tmp_path)
    assert len(file.paths) > 2
    assert file.tensors["blk.1.attn_q.weight"].format.name == format
    assert_same_logits(tmp_path, loaded(tmp_path))


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 2.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
        | {"attention_factor": 1.3, "beta_fast": 8.0, "beta_slow": 2.0},
    ],
)
def test_the_loose_rotation_keys_of_older_configs_count(folder, scaling):
    checkpoints.edit_config(folder, rope_parameters=..., rope_theta=300, rope_scaling=scaling)
    assert_same_logits(folder, loaded(folder))


def test_gemma_with_a_vision_tower_gives_its_text_model(tmp_path):
    transformers = peers.package("transformers")
    kinds = ["full_attention", "sliding_attention"]
    text = checkpoints.build("gemma3_text", head_dim=32, sliding_window=8, layer_types=kinds)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(), vision_config=sizes | {"num_hidden_layers": 1}
    )
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path)
    assert_same_logits(tmp_path, text)


def test_mistrals_window_caps_the_context(folder):
    checkpoints.edit_config(folder, model_type="mistral", sliding_window=64)
    assert qdiff.load(open_checkpoint(folder), "reference").context == 64


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2' model.*llama, mistral, qwen2"),
        ({"hidden_size": ...}, "lacks 'hidden_size'"),
        ({"num_attention_heads": "many"}, "bad value"),
        ({"head_dim": 96}, "does not fit its config"),
        ({"hidden_act": "relu"}, "activation 'relu'"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rotation scaling.*dynamic"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused(folder, changes, message):
    checkpoints.edit_config(folder, **changes)
    with pytest.raises(QdiffError, match=message):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("model-00002*", lambda data: data[:-100], "cut off"),
        ("model-00002*", lambda data: b"", "cut off"),
        ("model-00002*", lambda data: b"version https://git-lfs.github.com/spec/v1", "cut off"),
        ("model-00002*", lambda data: data.replace(b'"F32"', b'"I32"', 1), "'I32' tensors"),
        ("model-00002*", lambda data: data.replace(b".weight", b".scales", 1), "no llama model"),
        ("model-00002*", None, "cannot read .*model-00002"),
        ("*index.json", None, "has no model.safetensors"),
        ("*index.json", lambda _: json.dumps({"weight_map": {"a": "../b"}}).encode(), "beside it"),
        ("config.json", None, "cannot read .*config.json"),
        ("config.json", lambda data: b"<html>", "not a JSON object"),
    ],
)
def test_a_damaged_file_is_named(folder, pattern, damage, message):
    (path,) = folder.glob(pattern)
    data = path.read_bytes()
    path.unlink()
    if damage:
        path.write_bytes(damage(data))
    with pytest.raises(QdiffError, match=message):
        open_checkpoint(folder)


@pytest.mark.parametrize("name", ["", "/no/such/folder", "./model", "SmolLM2"])
def test_a_name_that_is_no_folder_or_repository_is_refused(name):
    with pytest.raises(QdiffError, match="neither a folder nor a name"):
        open_checkpoint(name)
