"""Each family against transformers and llama.cpp, on weights and files that qdiff did not make."""

import gguf
import numpy as np
import pytest
from support import checkpoints, peers
from support.texts import prose

import qdiff
from qdiff.making.checkpoint import open_checkpoint
from qdiff.making.demo import REPO, demo_file
from qdiff.making.seeded import write_seeded
from qdiff.sources import open_model
from qdiff.text.tokenizer import Tokenizer


def rope(kind, base=10_000.0, **settings):
    return {"rope_type": kind, "rope_theta": base, **settings}


SHORT = {"factor": 8.0, "original_max_position_embeddings": 128}
GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 24}
VARIANTS = {
    "llama": ("llama", {"num_key_value_heads": 4}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-linear": ("llama", {"rope_parameters": rope("linear", factor=4.0)}),
    "llama3": (
        "llama",
        {
            "tie_word_embeddings": True,
            "rope_parameters": rope("llama3", 5e5, low_freq_factor=1, high_freq_factor=4, **SHORT),
        },
    ),
    "mistral": ("mistral", {"head_dim": 64, "sliding_window": None}),
    "qwen2": ("qwen2", {"rope_parameters": rope("default", 1e6)}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": rope("yarn", 1e6, **SHORT)}),
    "qwen3": ("qwen3", {"head_dim": 128, "tie_word_embeddings": True}),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {
            "num_hidden_layers": 7,
            "rope_parameters": {
                "full_attention": rope("linear", 1e6, factor=8.0),
                "sliding_attention": rope("default"),
            },
        },
    ),
    # Known by its depth alone, it scales attention by another size than the head's.
    "gemma3-27b": (
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 62, "query_pre_attn_scalar": 32, "intermediate_size": 32},
    ),
}
IDS = np.random.default_rng(0).integers(checkpoints.VOCABULARY, size=160).tolist()


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Each variant's folder, with the converter's GGUF in it, and transformers' logits."""
    made = {}
    for name, (model_type, settings) in VARIANTS.items():
        folder, model = tmp_path_factory.mktemp(name), checkpoints.build(model_type, **settings)
        model.save_pretrained(folder)
        checkpoints.add_tokenizer(folder)
        made[name] = folder, checkpoints.logits(model, IDS)
    checkpoints.convert((folder, "f32", "model.gguf") for folder, _ in made.values())
    return made


def llama_cpp(path, text, output, *flags):
    """The tokens of `text`, and real llama.cpp's logits for each."""
    # llama-results forgets to pad its buffer, and aborts unless the tokens come in fours.
    tokenizer = Tokenizer(open_model(path))
    while (tokenizer.adds_bos + len(tokenizer.encode(text))) % 4:
        text = text[:-1]
    flags = "-t", 1, "-c", 512, "--flash-attn", "off", *flags
    peers.run("llama-results", "-m", path, "-p", text, "--output", output, *flags)
    found = {tensor.name: tensor.data for tensor in gguf.GGUFReader(output).tensors}
    return found["tokens"].tolist(), found["logits"].reshape(len(found["tokens"]), -1)


def gap(ours, theirs, record_property):
    record_property("max_abs_diff", largest := float(np.abs(ours - theirs).max()))
    return largest


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_converted_file_gives_transformers_logits(made, variant, record_property):
    folder, expected = made[variant]
    logits = qdiff.load(folder / "model.gguf", "reference").logits(IDS)
    assert gap(logits, expected, record_property) < 1e-3


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_checkpoint_gives_transformers_logits(made, variant, record_property):
    folder, expected = made[variant]
    logits = qdiff.load(open_checkpoint(folder), "f32", threads=1).logits(IDS)
    assert gap(logits, expected, record_property) < 1e-3


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_converted_file_gives_llama_cpps_logits(made, variant, tmp_path, record_property):
    path = made[variant][0] / "model.gguf"
    ids, expected = llama_cpp(path, prose(300), tmp_path / "out.gguf", "-ctk", "f32", "-ctv", "f32")
    assert len(ids) > 128
    # llama.cpp looks GELU up in a table of halves. Nothing else is rounded here.
    limit = 0.03 if "gemma3" in variant else 1e-3
    assert gap(qdiff.load(path, "reference").logits(ids), expected, record_property) < limit


@pytest.mark.parametrize("shape", ["llama", "llama3", "qwen2", "qwen3", "gemma3"])
def test_quantized_llama_cpp_is_as_far_off_as_its_roundings(shape, tmp_path, record_property):
    path = write_seeded(tmp_path / "model.gguf", shape, "Q8_0")
    ids, real = llama_cpp(path, prose(150), tmp_path / "out.gguf", "-ub", 16)  # Too few for BLAS.
    truth = qdiff.load(path, "reference").logits(ids)
    emulated = qdiff.load(path, "llamacpp-cpu", threads=1).logits(ids)
    record_property("ratio", ratio := float((real - truth).std() / (emulated - truth).std()))
    assert len(ids) > 80
    assert ratio == pytest.approx(1, abs=0.15)


def test_smollm2_gives_transformers_logits_at_every_position(record_property):
    torch, transformers = peers.package("torch"), peers.package("transformers")
    reference = qdiff.load(demo_file("BF16"), "reference")
    ids = reference.tokenizer.encode(prose(4000))[:512]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(REPO, dtype=torch.float32)
    expected = checkpoints.logits(theirs, ids)
    assert len(expected) == 512
    assert gap(reference.logits(ids), expected, record_property) < 1e-3
    safetensors = qdiff.load(open_checkpoint(REPO), "f32")
    assert gap(safetensors.logits(ids), expected, record_property) < 1e-3
