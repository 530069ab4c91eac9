"""The commands on the newer architectures. These have the most kinds of layer between them."""

import numpy as np
import pytest
from support.backends import numpy_model
from support.command_line import qdiff as command
from support.texts import prose

import qdiff
from qdiff.numerics.presets import NUMERICS

pytestmark = pytest.mark.parametrize(
    "shape", ["qwen35moe", "gemma4", "deepseek2", "nemotron_h_moe"]
)
IDS = list(range(260, 330))
PROMPT = "--tokens", ",".join(map(str, IDS)), "-n", 3, "-t", 1


def test_check_finds_one_digest(seeded, shape):
    found = command("check", "-m", seeded(shape), *PROMPT, "--device", "cpu", "--json")
    assert found.json["verdict"] == "identical"
    assert {one["kind"] for one in found.json["variations"]} >= {"batch", "cache", "threads"}


def test_a_saved_run_verifies(seeded, shape, tmp_path):
    run, model = tmp_path / "run.safetensors", ("-m", seeded(shape))
    assert command("run", *model, *PROMPT, "--save", run).status == 0
    assert command("verify", run, *model, "-t", 1, "--json").json["verified"]


def test_inspect_gives_the_memory_that_a_model_takes(seeded, shape):
    memory = command("inspect", seeded(shape), "-c", 64, "--json").json["memory"][0]
    graph = qdiff.load(seeded(shape), threads=1).runner.graph()
    assert memory["cache_bytes"] == sum((*graph.page_bytes.values(), *graph.state_bytes.values()))
    assert memory["weight_bytes"] == pytest.approx(seeded(shape).stat().st_size, rel=0.3)


def test_quality_finds_the_arithmetics_share(seeded, shape):
    quality = qdiff.measure_quality(
        seeded(shape),
        ["exact", "llamacpp-cpu"],
        reference=seeded(shape),
        text=prose(300),
        context=32,
        chunks=2,
        threads=1,
        resume=False,
    )
    exact, emulated = (row.mean_kl.value for row in quality.rows)
    assert 0 < exact < emulated / 100


def test_every_preset_is_near_the_reference(seeded, shape):
    truth = numpy_model(seeded(shape), "reference").logits(IDS[:12])
    model = qdiff.load(seeded(shape), threads=1)
    for setup in *NUMERICS, "f32+deq16", "exact+deq":
        errors = np.abs(model.under(setup).logits(IDS[:12]) - truth).max(1)
        assert np.median(errors) < 0.3 * truth.std(), setup
