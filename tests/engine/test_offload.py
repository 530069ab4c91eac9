"""-ngl and --cpu-moe: one digest for every split, and advice that fits."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support.backends import DEVICES, backend_for, model_on
from support.command_line import qdiff as command
from support.guessing import Oracle

import qdiff
from qdiff import QdiffError, Sampling
from qdiff.backends.cpu import CpuBackend
from qdiff.backends.interface import OutOfMemory
from qdiff.backends.split import Split, SplitBackend, layers_of
from qdiff.engine import offload
from qdiff.making.seeded import SHAPES

IDS = [(7 * i * i + 3 * i + 11) % 500 for i in range(66)]  # Past a page, where states are copied.
HOW = {"sampling": Sampling(1.3, top_p=0.95, seed=5), "ignore_eos": True, "digest": True}
TINY = [name for name, shape in SHAPES.items() if shape.width < 512]


@pytest.fixture(params=[target for target in DEVICES if target in ("cuda", "webgpu")])
def gpu(request):
    backend_for(request.param)
    return request.param


def splits_of(model):
    layers = len(model.runner.architecture.layers)
    mixes = {False, any(layer.experts for layer in model.runner.architecture.layers)}
    return [Split(count, cpu_moe) for count in range(1, layers + 2) for cpu_moe in mixes]


@pytest.mark.parametrize("shape", TINY)
def test_every_family_can_be_cut_anywhere(shape, seeded):
    """A second CPU back end stands for the GPU, with weights and a cache of its own."""
    whole = qdiff.load(seeded(shape), threads=1, speculate=False)
    expected = whole.generate_batch([IDS[:5], IDS[:2]], 3, **HOW)
    other = CpuBackend(1)
    for split in splits_of(whole):
        model = model_on(SplitBackend(whole.runner.backend, other, split), whole.file)
        assert model.generate_batch([IDS[:5], IDS[:2]], 3, **HOW) == expected, split


@pytest.mark.parametrize("shape", ["llama", "granitehybrid"])
def test_one_digest_for_every_split(gpu, shape, seeded, rng):
    whole = qdiff.load(seeded(shape), threads=1, speculate=False)
    expected = whole.generate(IDS, 6, **HOW)
    for split in Split(0), *splits_of(whole):
        model = qdiff.load(whole.file, f"exact@{gpu}", threads=1, **vars(split))
        Oracle(model, rng, lambda request: IDS + expected.generated)
        assert model.generate(IDS, 6, **HOW) == expected, split
        assert model.generate(IDS, 6, **HOW) == expected, split  # From the cached prefix.


def test_taps_come_from_both_devices(gpu, seeded):
    names, path = ["embed", "blk.0.attn_q", "blk.1.attn_q", "blk.1.ffn_act"], seeded()
    expected = qdiff.load(path, threads=1).taps(IDS[:3], names)
    found = qdiff.load(path, f"exact@{gpu}", threads=1, gpu_layers=2).taps(IDS[:3], names)
    np.testing.assert_equal(found, expected)


def test_the_layers_are_those_that_llama_cpp_would_take(seeded):
    """The output first, then blocks from the last. Only a router's experts are --cpu-moe's."""
    graph = qdiff.load(seeded("deepseek2"), threads=1).runner.graph()

    def left(split):
        return {x.tensor.name for x in split.part(graph, on_gpu=False).matrices}

    everything = left(Split(0))
    assert left(Split(1)) == {name for name in everything if name.startswith("blk.")}
    assert left(Split(2)) == {name for name in everything if name.startswith("blk.0.")}
    assert not left(Split(3))
    assert left(Split(cpu_moe=True)) == {
        f"blk.1.ffn_{x}_exps.weight" for x in ("gate", "up", "down")
    }


def shrink(monkeypatch, gpu, room):
    """Gives each back end that opens from now on this much room for weights."""
    if gpu == "cuda":
        from qdiff.backends.cuda.device import Device

        allocate, taken = Device.allocate, {}

        def limited(device, size, purpose, cure):
            if purpose == "the weights" and size > device.free_bytes():
                raise OutOfMemory("too little GPU memory")
            taken[device] = taken.get(device, 0) + size * (purpose == "the weights")
            return allocate(device, size, purpose, cure)

        monkeypatch.setattr(Device, "free_bytes", lambda device: room - taken.get(device, 0))
        return monkeypatch.setattr(Device, "allocate", limited)

    from qdiff.backends import webgpu

    upload, taken = webgpu.upload, []

    def limited(device, weights):
        taken.append(weights.bytes)
        if sum(taken) > room:
            taken.clear()
            raise MemoryError
        return upload(device, weights)

    return monkeypatch.setattr(webgpu, "upload", limited)


def test_a_model_that_does_not_fit_names_the_splits_that_do(gpu, seeded, monkeypatch):
    path, setup = seeded(replace(SHAPES["mixtral"], layers=4)), f"exact@{gpu}"
    whole = qdiff.load(path, setup, threads=1)
    graph = whole.runner.graph()
    assert max(layers_of(graph).values()) == 4
    monkeypatch.setattr(offload, "STEP_BYTES", 0)
    with monkeypatch.context() as patch:
        shrink(patch, gpu, sum(weights.bytes for weights in graph.matrices) * 7 // 10)
        with pytest.raises(QdiffError, match=r"Use -ngl 3 or --cpu-moe, .* 64 tokens\.$") as caught:
            qdiff.load(path, setup, threads=1, context=64)
        layers = int(re.search(r"-ngl (\d+)", str(caught.value))[1])
        model = qdiff.load(path, setup, threads=1, context=64, gpu_layers=layers)
    assert model.generate(IDS[:3], 2, **HOW) == whole.generate(IDS[:3], 2, **HOW)


def test_the_command_takes_llama_cpps_flags(gpu, seeded):
    run = "-m", seeded("granitehybrid"), "--tokens", "1,2,3", "-n", 3, "-t", 1, "--json"
    split = command("run", f"exact@{gpu}", *run, "-ngl", 2, "--cpu-moe").json
    whole = command("run", f"exact@{gpu}", *run, "-ngl", 99).json
    assert split["digest"] == whole["digest"] == command("run", *run, "-ngl", 0).json["digest"]
    assert ("-ngl 2 --cpu-moe" in split["machine"], "-ngl" in whole["machine"]) == (True, False)


@pytest.mark.parametrize(("layers", "words"), [(99, "Name the device"), ("x", "number of layers")])
def test_layers_that_cannot_be_placed_are_refused_at_once(layers, words):
    outcome = command("run", "-m", "missing.gguf", "-p", "Hi", "-ngl", layers)
    assert (outcome.status, words in outcome.err) == (2, True)
