import numpy as np
import pytest
from support import peers
from support.command_line import qdiff as command

import qdiff
from qdiff.capture import MLX, Transformers


@pytest.fixture(autouse=True)
def _needs_mlx():
    peers.package("mlx_lm")
    peers.package("mlx.core").disable_compile()  # On a CPU, that would run a C++ compiler.


def assert_is_the_reference(run, path):
    names = {"embed", "blk.1.rope_k", "blk.1.attn", "blk.1.ffn_input", "blk.1.out", "output_norm"}
    assert names <= run.taps.keys()
    wanted = qdiff.load(path, "reference").taps(run.tokens, run.taps)
    for name, got in {**run.taps, "logits": run.logits}.items():
        assert np.abs(got - wanted[name]).max() < 1e-4 * np.abs(wanted[name]).max(), name


@pytest.mark.parametrize("shape", ["llama", "llama3", "qwen2", "qwen3", "gemma3"])
def test_every_tap_is_the_value_of_that_name_in_the_ggufs_order(seeded, shape):
    with MLX(seeded(shape, "Q8_0")) as engine:
        run = engine.run(range(100, 150), 3, taps=True)
        assert not engine.run([5], 1).taps
    assert_is_the_reference(run, seeded(shape, "Q8_0"))


def test_a_checkpoint_runs_in_the_ggufs_place(seeded, tmp_path):
    path, transformers = seeded("llama", "F32"), peers.package("transformers")
    loaded = Transformers(path)._model
    plain = transformers.AutoModelForCausalLM.from_config(loaded.config)
    plain.load_state_dict(loaded.state_dict())
    plain.save_pretrained(tmp_path)
    assert_is_the_reference(MLX(path, checkpoint=tmp_path).run([5, 6, 7], 2, taps=True), path)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(qdiff.QdiffError, match="could not load"):
        MLX(path, checkpoint=tmp_path)


def test_the_command_records_bfloat16_as_an_honest_rounding(seeded, tmp_path):
    path, output = seeded("llama", "Q8_0"), tmp_path / "run"
    words = "capture", "mlx", "-m", path, "-p", "What is Rust?", "-n", 4, "-o", output
    assert command(*words, "--dtype", "bfloat16").status == 0
    found = qdiff.diagnose(output, path, threads=1)
    assert (found.verdict, found.causes[0]) == ("expected", "half-precision")


def test_the_cache_is_quantized_after_the_prompt(seeded):
    path = seeded("llama", "Q8_0")
    plain = MLX(path).run(range(100, 110), 3)
    errors = np.abs(MLX(path, kv_bits=4).run(plain).logits - plain.logits).max(1)
    assert (errors > 1e-3).tolist() == [False] * 10 + [True] * 2
