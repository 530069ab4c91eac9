"""What the CUDA back end does before it needs a GPU: fuse, lay out, compile and explain."""

import os
import re
import subprocess
import sys
from itertools import combinations

import numpy as np
import pytest

if sys.platform == "darwin":
    pytest.skip("there is no CUDA for macOS", allow_module_level=True)

from support.backends import model_on

from qdiff import Sampling
from qdiff.backends.cuda import CudaBackend, compiler, device
from qdiff.backends.cuda.compiler import Source, Target
from qdiff.backends.cuda.fusion import fuse
from qdiff.backends.cuda.plan import Layout, Shape
from qdiff.backends.cuda.tasks import Attend, Products, Recur, Single
from qdiff.backends.cuda.weights import chunk_order, tiled_bytes
from qdiff.backends.interface import Segment
from qdiff.engine.session import feed_together
from qdiff.errors import QdiffError
from qdiff.files.formats import FORMATS
from qdiff.graph.builder import Builder
from qdiff.graph.weights import WIDE
from qdiff.making.seeded import seeded_tensor
from qdiff.numerics.exact import OWN_INTEGERS
from qdiff.numerics.setup import Setup

SHARED_BYTES = {75: 64 << 10, 90: 227 << 10}


class DryDevice:
    """Notes the launches, and runs nothing."""

    name, processors = "no GPU", 132

    def __init__(self, capability=90):
        self.target, self.shared_bytes = Target(capability, capability), SHARED_BYTES[capability]
        self.launches, self.pinned = [], np.zeros(0)

    def allocate(self, size, purpose, cure):
        return device.Buffer(1 << 32, size)

    def free_bytes(self):
        return 1 << 34

    def record(self, queue):
        return queue

    def allocate_pinned(self, size):
        self.pinned = np.zeros(size, np.uint8)
        return self.pinned

    def synchronize(self):
        self.pinned[:] = 0  # The results.

    def launch(self, launches, overlap=False):
        self.launches += launches

    def activate(self, *arguments):
        pass

    def mark(self):
        return self.synchronize

    upload = download = clear = activate


def assert_compiles(launches, dry):
    cubins = {s: compiler.build(s, dry.target) for s in {launch.source for launch in launches}}
    for launch in launches:
        assert f".text.{launch.kernel}\0".encode() in cubins[launch.source]
        assert launch.shared_bytes <= dry.shared_bytes


def graph_of(path):
    return model_on(CudaBackend(DryDevice()), path).runner.graph()


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_is_launched_and_compiles(capability, seeded):
    dry = DryDevice(capability)
    for setup in ("exact", "f32+deq16"):
        session = model_on(CudaBackend(dry), seeded("qwen3"), setup).session(64)
        session.feed(range(20), last=1)
        session.feed([1])
    launches, dry.launches = dry.launches, []
    sampling = Sampling(1.0, top_k=9)
    model_on(CudaBackend(dry), seeded()).generate(range(200), 1, sampling=sampling, digest=True)
    for shape in "qwen35moe", "deepseek2":
        session = model_on(CudaBackend(dry), seeded(shape)).session(64)
        session.feed(range(20), last=1)
        session.feed([1])
    # To compile all of these would take minutes, so each kernel's last launch stands for it.
    launches += {(x.kernel, dict(x.source.macros).get("ROUTED")): x for x in dry.launches}.values()

    kernel = re.compile(r"^KERNEL\(.*?\)\s+(\w+)", re.MULTILINE)
    written = {
        k for path in compiler.KERNELS.glob("*.cu") for k in kernel.findall(path.read_text("utf-8"))
    }
    assert {launch.kernel for launch in launches} == written
    assert_compiles(launches, dry)


@pytest.mark.parametrize("format", FORMATS.values(), ids=lambda format: format.name)
def test_every_formats_products_compile_and_fit_the_oldest_gpu(format, rng):
    dry, tensor = DryDevice(75), seeded_tensor("w", format.name, (64, 256))
    for setup, tokens in (("exact", 1), ("exact", 512), ("f32", 1)):
        build, x = Builder(Setup.parse(setup)), rng.random((tokens, 256), np.float32)
        graph = build.graph(build.matmul("y", build.input("x", 256), tensor, None, tokens))
        CudaBackend(dry).compile(graph).run({"x": x}, [Segment(None, 0, tokens, tokens)])
    launches = [launch for launch in dry.launches if launch.kernel not in ("repack", "quantize")]
    assert [launch.kernel for launch in launches] == ["matvec", "matmul", "float_matmul"]
    assert all(launch.shared_bytes <= dry.shared_bytes for launch in launches)
    # Each kernel holds the whole decoder, so the quickest to compile will do for the rarer formats.
    is_common = format.is_float or format.name in (*OWN_INTEGERS[1], "MXFP4")
    assert_compiles(launches if is_common else launches[-1:], dry)


def test_compiled_kernels_are_cached_and_a_damaged_one_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("QDIFF_CACHE", str(tmp_path))
    source, target = Source.of("repack.cu"), Target(90, 90)
    first = compiler.build_all([source], target)
    (path,) = tmp_path.glob("cuda/*")
    path.write_bytes(path.read_bytes()[:-100])
    assert compiler.build_all([source], target) == first

    monkeypatch.setattr(compiler, "build", lambda *_: pytest.fail("compiled again"))
    assert compiler.build_all([source], target) == first


@pytest.mark.parametrize("format", [*FORMATS.values(), WIDE], ids=lambda format: format.name)
def test_tiles_hold_every_byte_once_and_add_at_most_two_to_a_chunk(format):
    assert sorted(chunk_order(format)) == list(range(format.row_bytes(256)))
    assert tiled_bytes(format, 4096, 4096) <= 4096 * 16 * (format.row_bytes(256) + 2)


def test_a_layer_fuses_into_four_products_and_attention(seeded):
    layer = fuse(graph_of(seeded("qwen3")))[:5]
    assert [type(task) for task in layer] == [Products, Attend, Products, Products, Products]
    assert layer[-1].writes[0].name == "blk.0.out"


def test_a_recurrent_layer_with_experts_fuses_its_small_operations(seeded):
    tasks = fuse(graph_of(seeded("qwen35moe")))
    layer = tasks[: 1 + [task.writes[0].name for task in tasks].index("blk.0.out")]
    alone = [type(task.result.op).__name__ for task in layer if isinstance(task, Single)]
    assert alone == ["Convolve", "Norm", "Route", "Combine"]
    (scan,) = (task for task in layer if isinstance(task, Recur))
    assert scan.reads[1:] == ("blk.0.ssm_alpha", "blk.0.ssm_beta")
    assert [x.is_gated for x in layer if isinstance(x, Products) and x.routes] == [True, False]


def test_a_tap_undoes_only_the_fusion_that_hid_it(seeded):
    graph = graph_of(seeded("qwen3"))
    for name in (name for name in graph.named if name.startswith("blk.0.") and "~" not in name):
        tasks = fuse(graph.part(("logits", name)))
        assert name in {node.name for task in tasks for node in task.writes}
        assert len(tasks) <= len(fuse(graph)) + 2


def test_values_that_live_together_never_share_memory(seeded):
    graph = graph_of(seeded("gemma3"))
    graph = graph.part(("logits", "blk.1.attn"))
    tasks = fuse(graph)
    inputs = tuple((node.name, None, 1) for node in graph.nodes if not node.inputs)
    layout = Layout(graph, tasks, Shape(16, 2, 4, inputs))
    born = {node.name: index for index, task in enumerate(tasks) for node in task.writes}
    dies = {name: index for index, task in enumerate(tasks) for name in task.reads}
    dies["blk.1.attn"] = len(tasks)
    assert len(set(layout.offsets.values())) < len(layout.offsets) / 4
    for a, b in combinations(layout.offsets, 2):
        if born.get(a, 0) <= dies[b] and born.get(b, 0) <= dies[a]:
            first, second = sorted((a, b), key=layout.offsets.get)
            assert layout.offsets[first] + layout.sizes[first] <= layout.offsets[second]


def test_a_mixed_step_is_one_attention_launch_a_layer_and_needs_no_new_plan(seeded):
    dry = DryDevice()
    model = model_on(backend := CudaBackend(dry), seeded())
    for decodes, prompt in (32, 200), (25, 220), (30, 170):
        sessions = [model.session() for _ in range(decodes + 1)]
        dry.launches.clear()
        feed_together(sessions, [[1]] * decodes + [range(prompt)], 1)
        assert [x.kernel for x in dry.launches].count("attend") == len(
            model.runner.graph().attentions
        )
    assert len(backend._plans) == 2  # With up to 32 wanted rows, and with more.


def test_a_preset_is_refused(seeded):
    with pytest.raises(
        QdiffError, match=r"CUDA has no kernel for this Quantize .* Run it on the CPU"
    ):
        model_on(CudaBackend(DryDevice()), seeded(), "llamacpp-cuda")


def error_of_opening(prelude="", **environment):
    script = (
        f"{prelude}\nimport numpy, qdiff\nqdiff.QMatMul(bytes(34), 'Q8_0', (1, 32), 'exact@cuda')"
    )
    command = [sys.executable, "-c", script]
    ended = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    return ended.stderr.splitlines()[-1]


def test_a_missing_extra_says_how_to_install_it():
    error = error_of_opening("import sys; sys.modules['cuda.bindings'] = None")
    assert re.search(r"QdiffError: the cuda extra .* pip install", error)


def test_a_missing_driver_or_device_is_named():
    error = error_of_opening(CUDA_VISIBLE_DEVICES="")
    assert re.search(
        "QdiffError: (no NVIDIA driver was found|the NVIDIA driver sees no GPU)", error
    )


@pytest.mark.parametrize(
    ("capability", "driver", "message"),
    [
        ((7, 0), 99000, "capability 7.0, and cuda needs 7.5"),
        ((8, 6), 11080, "driver is for CUDA 11"),
    ],
)
def test_an_old_gpu_or_driver_is_named(capability, driver, message, monkeypatch):
    answers = {"cuDeviceGetAttribute": iter(capability), "cuDriverGetVersion": iter([driver])}
    answers |= {"cuDeviceGet": iter([0]), "cuDeviceGetName": iter([b"An old GPU\0"])}
    monkeypatch.setattr(device, "_count_devices", lambda: 1)
    monkeypatch.setattr(device, "_call", lambda function, *_: next(answers[function.__name__]))
    with pytest.raises(QdiffError, match=message):
        device.Device()


@pytest.mark.parametrize("shape", ["llama", "qwen35moe"])
def test_no_later_step_needs_a_product_that_was_not_loaded(seeded, shape):
    dry, loaded = DryDevice(), set()
    dry.load, dry.copy = loaded.update, dry.activate
    model = model_on(CudaBackend(dry), seeded(shape))
    model.runner.program(model.runner.graph()).load_kernels()
    memory = model.runner.backend._memory
    for sequences, tokens in (1, 300), (3, 5), (40, 4), (20, 30):
        model.generate_batch([[n] * tokens for n in range(sequences)], 2)
    used = {launch.source for launch in dry.launches}
    assert {"skinny.cu", "matmul.cu", "matvec.cu"} <= {source.file for source in used}
    assert not {"skinny.cu", "matmul.cu", "matvec.cu"} & {source.file for source in used - loaded}
    assert model.runner.backend._memory is memory, "the plans were dropped"
