from dataclasses import replace

import numpy as np
import pytest
from support.backends import numpy_model

from qdiff.errors import QdiffError
from qdiff.families.architecture import read_architecture
from qdiff.files.tensor import Tensor
from qdiff.making.seeded import write_seeded
from qdiff.sources import open_model


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return open_model(write_seeded(tmp_path_factory.mktemp("model") / "g.gguf", "gemma3", "Q4_0"))


def read(file, keys):
    changes = {f"gemma3.{key}": value for key, value in keys.items()}
    return read_architecture(replace(file, metadata={**file.metadata, **changes}))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("block_count", 0, "block_count.*1 to 1024"),
        ("block_count", 2**40, "block_count.*1 to 1024"),
        ("context_length", -1, "context_length"),
        ("embedding_length", 512, "token_embd.weight of width 512"),
        ("feed_forward_length", np.array([512] * 5 + [0]), "feed_forward_length"),
        ("attention.head_count", 0, "head_count'"),
        ("attention.head_count_kv", 3, "a divisor of 2"),
        ("attention.key_length", 101, "heads of size 101"),
        ("attention.key_length", 640, "heads of size 640"),
        ("attention.value_length", 128, "value_length 128"),
        ("attention.layer_norm_rms_epsilon", 0.0, "epsilon"),
        ("attention.layer_norm_rms_epsilon", float("nan"), "finite"),
        ("attention.sliding_window", -4, "sliding_window"),
        ("attention.sliding_window_pattern", np.array([True, False]), "each of 6 layers"),
        ("attention.causal", False, "both directions"),
        ("rope.dimension_count", 63, "dimension_count 63"),
        ("rope.freq_base", 1.0, "freq_base'"),
        ("rope.freq_base_swa", -1.0, "freq_base_swa"),
        ("rope.scaling.factor", -2.0, "factor"),
        ("rope.scaling.type", "longrope", "LongRoPE without"),
        ("rope.scaling.type", "dynamic", "scaling 'dynamic'"),
        ("rope.scaling.attn_factor", -1.0, "attn_factor"),
        ("expert_count", 8, "mixture of experts"),
        ("final_logit_softcapping", -30.0, "final_logit_softcapping"),
    ],
)
def test_a_bad_or_unsupported_value_is_named(gemma, key, value, message):
    with pytest.raises(QdiffError, match=message):
        read(gemma, {key: value})


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("rope_freqs.weight", np.ones(5)),
        ("rope_freqs.weight", np.zeros(128)),
        ("blk.0.attn_q.lora_a", np.ones(1)),
    ],
)
def test_a_tensor_that_cannot_be_honoured_is_named(gemma, name, values):
    tensors = {**gemma.tensors, name: Tensor.from_floats(name, values)}
    with pytest.raises(QdiffError, match=name):
        numpy_model(replace(gemma, tensors=tensors))


def test_an_unsupported_family_is_named_beside_the_supported_ones(gemma):
    with pytest.raises(QdiffError, match=r"'rwkv7'.*llama, qwen2, qwen3, "):
        read_architecture(replace(gemma, metadata={"general.architecture": "rwkv7"}))


@pytest.mark.parametrize("pattern", [3, np.array([True, True, False] * 2)])
def test_the_file_may_say_which_layers_slide(gemma, pattern):
    layers = read(gemma, {"attention.sliding_window_pattern": pattern}).layers
    assert [layer.window for layer in layers] == [40, 40, None] * 2
    assert [layer.rotation.base for layer in layers] == [1e4, 1e4, 1e6] * 2


def test_the_older_key_for_linear_scaling_counts_unless_scaling_is_off(gemma):
    older = {"rope.scale_linear": 4.0}
    assert read(gemma, older).layers[5].rotation.stretch == 4
    assert read(gemma, older | {"rope.scaling.type": "none"}).layers[5].rotation.stretch == 1
