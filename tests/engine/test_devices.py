import sys
from types import SimpleNamespace

import pytest
from support.command_line import qdiff as command

import qdiff
from qdiff import QdiffError
from qdiff import graph as ops
from qdiff.backends import probe
from qdiff.backends.cpu import CpuBackend, instruction_sets
from qdiff.comparison import demo
from qdiff.engine import devices as hardware
from qdiff.engine import model as loading
from qdiff.engine import offload, survey
from qdiff.engine.devices import Device


@pytest.fixture
def gpu(monkeypatch):
    """gpu(**fields): the machine has one CUDA device, whose work the CPU's plain kernels do."""

    def install(**fields):
        def stand_in(setup, threads=None, isa=None):
            return CpuBackend(1, isa if setup.device == "cpu" else "scalar")

        listed = {"cuda": Device("cuda", "Stand-in", **fields), "webgpu": Device("webgpu", None)}
        monkeypatch.setattr(hardware, "_gpus", lambda backend: (listed[backend],))
        monkeypatch.setattr(hardware, "_probed", hardware._probed.__wrapped__)
        for module in hardware, loading, offload:
            monkeypatch.setattr(module, "open_backend", stand_in)

    return install


def test_every_instruction_set_is_probed_and_every_missing_device_explained():
    found = qdiff.devices()
    assert [(d.isa, d.exact) for d in found if d.device == "cpu"] == [
        (isa, True) for isa in reversed(instruction_sets())
    ]
    assert {d.device for d in found} == {"cpu", "cuda", "webgpu"}
    assert all(d.name or d.problem for d in found)


def test_a_real_gpu_adds_its_rows_and_ends_with_exact(gpu, seeded):
    gpu()
    found = qdiff.compare(seeded(), prompt="hi", max_tokens=3, threads=1)
    assert [side.name for side in found.runs][2:] == ["f32@cuda", "exact", "exact@cuda"]
    for last in found.pairs[-1], found.cures[-1].pair:
        assert (last.a, last.b, last.identical) == ("exact", "exact@cuda", True)


def test_a_software_adapter_is_no_gpu(gpu):
    gpu(software=True)
    assert hardware.real_gpu() == (None, [])


def test_a_gpu_that_fails_the_probe_is_left_out_aloud(gpu, seeded, monkeypatch):
    def fail(backend, kinds=()):
        raise QdiffError("it failed the probe.")

    gpu()
    monkeypatch.setattr(probe, "require_exact", fail)
    found = qdiff.compare(seeded(), prompt="hi", max_tokens=3, threads=1)
    assert len(found.runs) == 2
    assert found.notes == ("cuda is left out: it failed the probe.",)
    assert "cuda Stand-in fails" in command("devices").words


def test_the_demo_ends_with_exact_on_the_cpu_against_the_gpu(gpu, seeded, monkeypatch):
    gpu()
    monkeypatch.setattr(demo, "demo_file", lambda name, _: seeded("llama", name))
    outcome = command("-t", 1)
    assert outcome.status == 0
    assert "candle-cpu vs f32@cuda" in outcome.words
    assert outcome.words.endswith("exact vs exact@cuda: 0 on Q8_0, 0 on Q4_K_M")


def test_the_report_has_each_operation_and_digest_and_nothing_personal(gpu, monkeypatch):
    class Broken(CpuBackend):
        def compile(self, graph):
            if any(isinstance(node.op, ops.Attention) for node in graph.nodes):
                raise RuntimeError(r"ada has no /home/ada/my cache/x.so: or C:\Users\Ada L\x.dll")
            return super().compile(graph)

    def opened(setup, isa):
        return (CpuBackend if isa else Broken)(1, isa)

    gpu()
    monkeypatch.setenv("LOGNAME", "ada")
    monkeypatch.setattr(hardware.cpu, "instruction_sets", lambda: instruction_sets()[-1:])
    monkeypatch.setattr(survey, "open_backend", opened)
    monkeypatch.setitem(sys.modules, "qdiff.backends.cuda", SimpleNamespace(driver_version=str))
    outcome = command("devices", "--report")
    assert outcome.status == 0
    versions, cpu, cuda, _ = (" ".join(part.split()) for part in outcome.out.split("\n\n"))
    assert versions.startswith(f"```text qdiff {qdiff.__version__}")
    assert versions.endswith(f"{survey.DIGEST} (right)")
    assert "passes: a whole layer," in cpu
    assert "Attention" in cpu
    assert cpu.endswith(f"digest: {survey.DIGEST} (right)")
    assert "FAILS: a whole layer, Attention: RuntimeError: USER has no PATH: or PATH passes" in cuda
    assert "Norm" in cuda
    assert "WRONG" in cuda
