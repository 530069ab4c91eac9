import numpy as np
import pytest
from support import peers

import qdiff
from qdiff.capture import Transformers
from qdiff.cli import main
from qdiff.runs import load_run


@pytest.fixture(autouse=True)
def _needs_transformers():
    peers.package("transformers")
    peers.package("accelerate")


@pytest.mark.parametrize("shape", ["llama", "qwen2", "qwen3", "gemma3"])
def test_every_tap_is_the_value_of_that_name_in_the_ggufs_order(seeded, shape):
    path = seeded(shape, "Q8_0")
    with Transformers(path) as engine:
        run = engine.run(range(100, 150), 3, taps=True)
        assert not engine.run([5], 1).taps
    assert {"embed", "blk.1.rope_k", "blk.1.attn", "blk.1.out", "output_norm"} <= run.taps.keys()
    wanted = qdiff.load(path, "reference").taps(run.tokens, run.taps)
    for name, got in {**run.taps, "logits": run.logits}.items():
        assert np.abs(got - wanted[name]).max() < 1e-4 * np.abs(wanted[name]).max(), name


def test_its_loader_of_ggufs_drops_llama_3s_rotation_scaling(seeded):
    """A real bug, in transformers 5.27. Should they mend it, the run is honest."""
    path = seeded("llama3", "Q8_0")
    run = Transformers(path).run(range(100, 150), 1)
    is_wrong = np.abs(run.logits - qdiff.load(path, "f32").logits(run.tokens)).max() > 1e-2
    found = qdiff.diagnose(run, path, threads=1)
    assert (found.verdict == "bug", "rope-scaling" in found.causes) == (is_wrong, is_wrong)


def test_the_command_records_bfloat16_as_an_honest_rounding(seeded, tmp_path):
    model, output = ["-m", str(seeded("llama", "Q8_0"))], str(tmp_path / "run.npz")
    command = ["capture", "transformers", *model, "-p", "What is Rust?", "-n", "4", "-o", output]
    assert main([*command, "--dtype", "bfloat16", "--attention", "eager"]) == 0
    assert "bfloat16" in load_run(output).engine
    found = qdiff.diagnose(output, model[1], threads=1)
    assert (found.verdict, found.causes[0]) == ("expected", "half-precision")


def test_a_checkpoint_runs_in_the_ggufs_place_if_it_is_that_models(seeded, tmp_path):
    with Transformers(seeded("llama", "F32")) as engine:
        first, config = engine.run([5, 6, 7], 2), engine._model.config
        plain = peers.package("transformers").AutoModelForCausalLM.from_config(config)
        plain.load_state_dict(engine._model.state_dict())
        plain.save_pretrained(tmp_path)
    again = Transformers(seeded("llama", "Q8_0"), checkpoint=tmp_path).run([5, 6, 7], 2)
    np.testing.assert_allclose(again.logits, first.logits, atol=1e-4)
    with pytest.raises(qdiff.QdiffError, match="the checkpoint's embeddings"):
        Transformers(seeded("qwen2", "Q8_0"), checkpoint=tmp_path)
    with pytest.raises(qdiff.QdiffError, match="could not load"):
        Transformers(seeded(), device="no-such-device")
