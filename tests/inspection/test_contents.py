import math
from collections import Counter

from support import peers

import qdiff
from qdiff.files.model_file import ModelFile
from qdiff.sources import open_model


def test_tensors_and_formats_are_those_that_the_gguf_package_reads(seeded):
    tensors = peers.package("gguf").GGUFReader(seeded()).tensors
    found = qdiff.inspect(seeded())
    assert [(one.name, one.format, one.shape, one.bytes) for one in found.tensors] == [
        (t.name, t.tensor_type.name, tuple(t.shape[::-1]), t.n_bytes) for t in tensors
    ]
    counts = Counter(t.tensor_type.name for t in tensors)
    assert {one.format: one.tensors for one in found.formats} == counts


def test_the_memory_counts_what_the_cpu_recodes(seeded):
    def packed(name):
        memory = qdiff.inspect(seeded("llama", name)).memory
        return next(one.weight_bytes for one in memory if one.setup == "exact")

    assert packed("TQ1_0") == packed("TQ2_0")


def test_the_memory_of_each_form_is_that_of_the_matrices(seeded):
    found = qdiff.inspect(seeded(), context=100)
    multiplied = [t for t in found.tensors if len(t.shape) == 2 and t.name != "token_embd.weight"]
    weights = sum(math.prod(one.shape) for one in multiplied)
    memory = {one.setup: one for one in found.memory}
    assert memory["exact"].weight_bytes == sum(one.bytes for one in multiplied)
    assert memory["f32+deq16"].weight_bytes == 2 * weights
    assert memory["f32+deq"].weight_bytes == 4 * weights
    assert memory["f32"].cache_bytes == 100 * 2 * 2 * 128 * 4  # Two layers of keys and values.


def test_each_engine_rounds_by_format_and_by_batch(seeded):
    def roundings(quantization):
        found = qdiff.inspect(seeded("llama", quantization)).roundings
        return {one.numerics: (one.decode, one.prefill, one.cache) for one in found}

    assert roundings("Q8_0")["candle-cpu"] == ("Q8_0 activations", "Q8_0 activations", "f32")
    assert roundings("Q4_K_M")["llamacpp-cpu"] == ("Q8_K activations", "Q8_K activations", "f16")
    assert roundings("Q8_0")["candle-metal"] == ("nothing", "f16 weights", "f32")


def test_a_family_that_cannot_run_is_still_described(seeded):
    file = open_model(seeded())
    other = ModelFile({**file.metadata, "general.architecture": "mamba"}, file.tensors)
    found = qdiff.inspect(other)
    assert (found.family, found.shape, len(found.tensors)) == ("mamba", None, len(file.tensors))
    assert "not supported" in found.problem


def test_the_prompt_is_shown_as_the_model_reads_it(seeded):
    prompt = qdiff.inspect(seeded(), "hi").prompt
    assert prompt.text == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    assert "".join(prompt.pieces) == prompt.text
    assert qdiff.inspect(seeded(), prompt.tokens).prompt == prompt
