"""Files as people have them: Ollama's, fused ones, and those with more than a text model."""

from dataclasses import replace

import numpy as np
import pytest
from support.backends import numpy_model

import qdiff
from qdiff.errors import QdiffError
from qdiff.families.architecture import read_architecture
from qdiff.families.family import FAMILIES
from qdiff.files.tensor import Tensor
from qdiff.making.seeded import SHAPES
from qdiff.numerics.presets import NUMERICS
from qdiff.sources import open_model

IDS = list(range(260, 310))


@pytest.fixture(scope="module")
def tiny(seeded):
    return lambda shape: open_model(seeded(shape, "Q8_0"))


def edited(file, keys=(), tensors=(), name=None):
    """`keys` come after the family's name. None removes a key or a tensor."""
    old = file.text("general.architecture")
    name = name or old
    metadata = {key.replace(f"{old}.", f"{name}."): value for key, value in file.metadata.items()}
    metadata |= {f"{name}.{key}": value for key, value in dict(keys).items()}
    metadata["general.architecture"] = name
    changed = metadata, {**file.tensors, **dict(tensors)}
    kept = ({key: value for key, value in x.items() if value is not None} for x in changed)
    return replace(file, **dict(zip(("metadata", "tensors"), kept, strict=True)))


def renamed(file, **endings):
    tensors = dict(file.tensors)
    for old, new in endings.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    assert set(tensors) != set(file.tensors)
    return replace(file, tensors=tensors)


def fused(file, whole, parts, groups=1):
    """Each layer's `parts` in one tensor, which holds `groups` times a share of each in turn."""
    tensors = dict(file.tensors)
    for name in [name for name in tensors if f".{parts[0]}." in name]:
        own = [tensors.pop(name.replace(parts[0], part)) for part in parts]
        axis = -1 if name.endswith("bias") else -2
        shape = list(own[0].shape)
        shape[axis] = sum(tensor.shape[axis] for tensor in own)
        data = np.hstack([tensor.data.reshape(groups, -1) for tensor in own])
        rows = data.reshape(int(np.prod(shape[:-1])), -1)
        tensors[name.replace(parts[0], whole)] = Tensor(whole, own[0].format, tuple(shape), rows)
    return replace(file, tensors=tensors)


def logits(file, setup="exact"):
    return numpy_model(file, setup).logits(IDS, last=2)


def assert_same(first, second):
    np.testing.assert_array_equal(logits(first), logits(second))


def test_ollamas_gpt_oss(tiny):
    file = tiny("gpt-oss")
    theirs = fused(file, "attn_qkv", ["attn_q", "attn_k", "attn_v"])
    theirs = fused(theirs, "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"], groups=8 * 96)
    names = {"attn_output": "attn_out", "post_attention_norm": "ffn_norm", "sinks.weight": "sinks"}
    keys = {"rope.scaling.type": None, "expert_feed_forward_length": None}
    assert_same(edited(renamed(theirs, **names), keys, name="gptoss"), file)


def test_ollamas_glm_flash(tiny):
    keys = {"attention.key_length": 128, "attention.value_length": 64, "attention.head_count_kv": 3}
    keys |= {"attention.key_length_mla": 576, "attention.value_length_mla": 512}
    assert_same(edited(tiny("deepseek2"), keys, name="glm4moelite"), tiny("deepseek2"))


def test_ollamas_qwen35(tiny):
    keys = {"attention.head_count_kv": np.array([0, 1]), "full_attention_interval": None}
    keys |= {"rope.mrope_interleaved": True, "vision.block_count": 27, "image_token_id": 5}
    other = dict.fromkeys(
        ["v.blk.0.ln1.weight", "mtp.fc.weight"], Tensor.from_floats("", np.ones(4))
    )
    theirs = edited(renamed(tiny("qwen35"), **{"ssm_dt.bias": "ssm_dt"}), keys, other)
    assert_same(theirs, tiny("qwen35"))
    draft, vision = qdiff.inspect(theirs).notes
    assert "draft block" in draft
    assert "v.blk.0.ln1.weight" in vision


def test_ollamas_lfm2_and_mistral(tiny):
    lfm2 = renamed(tiny("lfm2"), token_embd_norm="output_norm")
    assert_same(edited(lfm2, {"feed_forward_length": 384}), tiny("lfm2"))
    keys = {"attention.temperature_scale": None, "rope.scaling.yarn_log_multiplier": None}
    keys |= {
        "rope.scaling_beta": 0.1,
        "rope.scaling.mscale_all_dim": 1.0,
        "rope.scaling.mscale": 1.0,
    }
    assert_same(edited(tiny("mistral3"), keys), tiny("mistral3"))


def test_ollamas_gemma3_has_nested_bases_or_none(tiny):
    file, linear = tiny("gemma3"), {"context_length": 131_072, "rope.scaling.factor": 8.0}
    nested = {"rope.freq_base": None, "rope.global.freq_base": 5e5, "rope.local.freq_base": 500.0}
    flat = {"rope.freq_base": 5e5, "rope.freq_base_swa": 500.0}
    assert read_architecture(edited(file, nested)) == read_architecture(edited(file, flat))
    bare = dict.fromkeys(["rope.freq_base", "attention.layer_norm_rms_epsilon"])
    assert_same(edited(file, bare | {"context_length": 131_072}), edited(file, linear))


def test_the_first_files_of_qwen3next_are_fused_by_group(tiny):
    file = tiny("qwen3next")
    qkv, rows = file.tensors["blk.0.attn_qkv.weight"], np.split(np.arange(512), [128, 256])
    parts = {f"blk.0.part_{n}.weight": qkv.pick(n, own) for n, own in zip("qkv", rows, strict=True)}
    apart = edited(file, tensors=parts | {"blk.0.attn_qkv.weight": None})
    assert_same(fused(apart, "ssm_in", ["part_q", "part_k", "part_v", "attn_gate"], groups=2), file)


def test_older_latent_attention_has_one_matrix_for_keys_and_values(tiny):
    file, tensors = tiny("deepseek2"), {}
    for at in "blk.0.attn_", "blk.1.attn_":
        k, v = (file.tensors[f"{at}{name}_b.weight"].floats() for name in "kv")
        both = np.concatenate([k.swapaxes(1, 2), v], 1).reshape(-1, 512)
        tensors |= {f"{at}kv_b.weight": Tensor.from_floats("kv_b", both)}
        tensors |= dict.fromkeys([f"{at}k_b.weight", f"{at}v_b.weight"])
    keys = {"attention.key_length": 128, "attention.value_length": 64, "attention.head_count_kv": 3}
    keys |= dict.fromkeys(["attention.key_length_mla", "attention.value_length_mla"])
    older = logits(edited(file, keys, tensors), "reference")
    np.testing.assert_allclose(older, logits(file, "reference"), atol=1e-5)


@pytest.mark.parametrize("shape", ["qwen2", "phi3", "qwen35moe"])
def test_a_matrix_may_have_a_scale_of_its_own_as_in_nvfp4_files(tiny, shape):
    file, apart, folded = tiny(shape), {}, {}
    for name, tensor in file.tensors.items():
        if tensor.format.name == "Q8_0" and name != "token_embd.weight":
            scales = np.linspace(0.7, 1.5, tensor.shape[0] if len(tensor.shape) == 3 else 1)
            for kind in "scale", "input_scale":
                apart[name.replace("weight", kind)] = Tensor.from_floats(kind, scales)
            folded[name] = Tensor.from_floats(name, (tensor.floats().T * scales).T)
    found, expected = (logits(edited(file, tensors=x), "reference") for x in (apart, folded))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert np.abs(found - logits(file, "reference")).max() > 0.1


def test_a_trailing_draft_block_is_passed_over_and_one_alone_refused(tiny):
    file, keys = tiny("glm4moe"), {"block_count": 3, "nextn_predict_layers": 1}
    draft = {"blk.2.nextn.enorm.weight": Tensor.from_floats("", np.ones(256))}
    assert_same(whole := edited(file, keys, draft), file)
    assert "draft block" in qdiff.inspect(whole).notes[0]
    layers = dict.fromkeys(name for name in file.tensors if name.startswith("blk."))
    with pytest.raises(QdiffError, match="only a model's draft block"):
        logits(edited(file, keys, layers | draft))


@pytest.mark.parametrize(
    ("shape", "key", "value"),
    [
        ("llama", "attention.clamp_kqv", 8.0),
        ("llama", "attention.max_alibi_bias", 8.0),
        ("llama", "attention.sliding_window", 24),
        ("llama", "logit_scale", 2.0),
        ("llama", "rope.dimension_count", 32),
        ("llama", "final_logit_softcapping", 30.0),
        ("qwen3", "expert_count", 8),
        ("qwen3moe", "swiglu_clamp_exp", np.ones(2)),
        ("qwen3moe", "expert_gating_func", 4),
        ("qwen3moe", "expert_used_count", 17),
        ("qwen35", "ssm.group_count", 3),
        ("gpt-oss", "rope.scaling.yarn_ext_factor", 0.5),
        ("gemma4", "attention.shared_kv_layers", 3),
        ("deepseek2", "attention.temperature_scale", 0.1),
        ("deepseek2", "attention.key_length_mla", 64),
    ],
)
def test_a_key_that_cannot_be_applied_is_refused_by_name(tiny, shape, key, value):
    with pytest.raises(QdiffError, match="mixture" if key == "expert_count" else key):
        logits(edited(tiny(shape), {key: value}))


@pytest.mark.parametrize(
    ("shape", "key", "value"),
    [
        ("qwen2", "rope.dimension_count", 32),
        ("llama", "rope.scaling.attn_factor", 1.2),
        ("gemma3", "final_logit_softcapping", 30.0),
        ("qwen3moe", "norm_top_k_prob", False),
        ("qwen3moe", "expert_weights_scale", 2.0),
        ("qwen35", "ssm.v_head_reordered", False),
        ("mistral3", "rope.scaling.yarn_attn_factor", 1.5),
        ("granite", "rope.scaling.finetuned", False),
        ("lfm2", "attention.sliding_window", 24),
        ("phi3", "attention.sliding_window", 24),
    ],
)
def test_a_key_that_can_be_applied_changes_the_logits(tiny, shape, key, value):
    plain, changed = (logits(edited(tiny(shape), keys), "f32") for keys in ({}, {key: value}))
    assert np.abs(plain - changed).max() > 1e-3


def test_a_key_that_changes_nothing_passes_and_an_unknown_one_gets_a_note(tiny):
    keys = {"attention.clamp_kqv": 0.0, "logit_scale": 1.0, "pooling_type": 3, "colour": "red"}
    assert_same(file := edited(tiny("llama"), keys), tiny("llama"))
    assert qdiff.inspect(file).notes == ("qdiff does not know, and passed over, 'llama.colour'.",)


def test_llama_cpps_presets_leave_out_phis_window(tiny):
    file = edited(tiny("phi3"), {"attention.sliding_window": 24})
    assert read_architecture(file).layers[0].window == 24
    assert read_architecture(file, NUMERICS["llamacpp-cpu"]).layers[0].window is None


@pytest.mark.parametrize("shape", [name for name in SHAPES if name in FAMILIES])
def test_any_number_in_a_header_runs_or_is_refused_in_one_line(tiny, shape):
    file = tiny(shape)
    for key, value in file.metadata.items():
        for bad in (0, 3) if key.startswith(f"{shape}.") else ():
            other = np.full(value.shape, bad) if isinstance(value, np.ndarray) else bad
            found = qdiff.inspect(replace(file, metadata={**file.metadata, key: other}))
            assert (found.shape is None) == bool(found.problem), key
    assert qdiff.inspect(file).problem is None


def test_every_graph_of_a_file_shares_the_parts_of_a_fused_matrix(tiny):
    runner = numpy_model(tiny("phi3"), "llamacpp-metal").runner
    assert runner.graph(1, 1) is not runner.graph(50, 50)
    assert runner.graph(1, 1).matrices == runner.graph(50, 50).matrices


def test_the_reference_keeps_no_expert_in_floats(tiny):
    model = numpy_model(tiny("qwen3moe"), "reference")
    model.logits(IDS)
    kept = [weights.tensor.name for weights, _ in model.runner.backend._kept]
    assert "blk.0.attn_q.weight" in kept
    assert not [name for name in kept if "_exps" in name]
