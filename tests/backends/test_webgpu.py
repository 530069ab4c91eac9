"""What the conformance suite does not see: WebGPU's own arithmetic, limits and errors."""

import copy
import gc
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from support.backends import TARGETS, backend_for, model_on, numpy_model

import qdiff
from qdiff import graph as ops
from qdiff.backends.interface import Segment, new_cache
from qdiff.backends.numpy import NumpyBackend
from qdiff.backends.probe import require_exact
from qdiff.backends.webgpu import WebGpuBackend, device, list_devices
from qdiff.backends.webgpu.tuning import HARDWARE
from qdiff.errors import QdiffError
from qdiff.graph.builder import Builder
from qdiff.making.seeded import SHAPES, seeded_tensor
from qdiff.numerics.rounding import to_half
from qdiff.numerics.setup import Setup

pytestmark = pytest.mark.skipif("webgpu" not in TARGETS, reason="WebGPU is not a target")

IDS = [(7 * i * i + 3 * i + 11) % 517 for i in range(70)]
ONE_LAYER = replace(SHAPES["llama"], layers=1)


@pytest.fixture
def backend():
    """With a device of its own to tamper with."""
    backend = backend_for("webgpu")
    backend.device = copy.copy(backend.device)
    return backend


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))


def evaluate(gpu, expression, a, b=None):
    """A function of arithmetic.wgsl on each of `a` and `b`."""
    source = device._templates().get_template("arithmetic.wgsl").render(exact=True)
    kernel = gpu.compile(f"""{source}
var<storage, read_write> pairs: array<vec2f>;
@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {{
    let a = pairs[id.x].x;
    let b = pairs[id.x].y;
    pairs[id.x].x = {expression};
}}""")
    pairs = np.stack([a, a if b is None else b], axis=1)
    buffer = gpu.buffer(pairs.nbytes)
    gpu.queue.write_buffer(buffer, 0, pairs)
    encoder = gpu.gpu.create_command_encoder()
    compute = encoder.begin_compute_pass()
    compute.set_pipeline(kernel.pipeline)
    compute.set_bind_group(0, gpu.bind(kernel, 0, {"now": gpu.uniform(bytes(32)), "pairs": buffer}))
    compute.dispatch_workgroups(len(a) // 64)
    compute.end()
    gpu.queue.submit([encoder.finish()])
    return np.frombuffer(gpu.queue.read_buffer(buffer), np.float32)[::2]


def test_division_and_square_root_are_correctly_rounded(backend, rng):
    significands = rng.integers(2**23, 2**24, (2, 2**18))
    edges = [2**23, 2**23 + 1, 2**23 + 2, 3 * 2**22, 9 * 2**20, 2**24 - 2, 2**24 - 1, 11863283]
    significands[:, :1024] = np.tile(np.reshape(np.meshgrid(edges, edges), (2, -1)), 16)
    a, b = np.ldexp(significands, rng.integers(-80, 30, significands.shape)).astype(np.float32)
    a[-2:] = 0, np.inf
    assert_same_bits(evaluate(backend.device, "square_root(a)", a), np.sqrt(a))
    a[::3] *= -1
    assert_same_bits(evaluate(backend.device, "divide(a, b)", a, b), a / b)


def test_sums_are_neither_fused_nor_simplified(backend, rng):
    a, b = rng.standard_normal((2, 4096), np.float32)
    assert_same_bits(evaluate(backend.device, "sub(add(a, b), a)", a, b), (a + b) - a)
    assert_same_bits(evaluate(backend.device, "add(mul(a, b), a)", a, b), a * b + a)


def test_every_half_is_decoded_and_every_tie_rounded_to_even(backend):
    bits = np.arange(2**16, dtype=np.uint16)
    halves = bits.view(np.float16).astype(np.float32)
    decoded = evaluate(backend.device, "from_half(u32(a))", bits.astype(np.float32))
    np.testing.assert_array_equal(decoded, halves)
    ties = (halves[:0x7C00] + np.append(halves[1:0x7C00], np.float32(65536))) / 2
    x = np.concatenate([ties, -ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    assert_same_bits(evaluate(backend.device, "to_half4(vec4(a)).x", x), to_half(x))


def test_the_probe_refuses_kernels_that_fuse(backend):
    compile_source = backend.device.compile
    # As a compiler would: the polynomial's products reach the sums with their rounding errors.
    fused = """fn fused(a: f32, b: f32, c: f32) -> f32 {
        let high = vec2u(bitcast<u32>(a), bitcast<u32>(b)) & vec2(0xfffff000u);
        let h = bitcast<vec2f>(high);
        return add(add(mul(h.x, h.y), c), add(mul(sub(a, h.x), b), mul(h.x, sub(b, h.y))));
    }"""
    backend.device._kernels = {}
    backend.device.compile = lambda source: compile_source(
        source.replace("add(mul(value, fraction),", "fused(value, fraction,") + fused
    )
    backend.description += ", fusing"
    with pytest.raises(QdiffError, match=r"failed the probe for exact: Attention \(attn\)"):
        require_exact(backend)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [("rounds < 7", "rounds < 6", "hashes of logits"), ("~id, rank", "rank, ~id", "other tokens")],
)
def test_the_probe_refuses_a_sampler_that_errs(backend, right, wrong, message):
    compile_source = backend.device.compile
    backend.device._kernels = {
        key: kernel
        for key, kernel in backend.device._kernels.items()
        if key[0] not in ("sample", "hash")
    }
    backend.device.compile = lambda source: compile_source(source.replace(right, wrong))
    backend.description += f", with {wrong}"
    with pytest.raises(QdiffError, match=f"failed the probe for exact: .*{message}"):
        require_exact(backend)


@pytest.mark.parametrize(
    ("formats", "columns", "biased", "tokens"),
    [
        (("Q8_0", "Q8_0", "Q4_1"), 4640, False, 1),  # More chunks than slices, then part of one.
        (("Q6_K",), 512, False, 3),
        (("Q8_0",), 2336, False, 19),
        (("F16",), 96, False, 1),
        (("F16",), 96, False, 101),
        (("Q4_1", "Q8_0"), 352, True, 101),
    ],
)
def test_a_real_gpus_products_give_the_same_bits(backend, rng, formats, columns, biased, tokens):
    backend.tuning = HARDWARE
    build = Builder(Setup.parse("exact"))
    x, products = build.input("x", columns), []
    for index, name in enumerate(formats):
        rows = 40 + 64 * index
        bias = seeded_tensor("bias", "F32", (1, rows)) if biased and index else None
        weights = seeded_tensor(f"w{index}", name, (rows, columns))
        products.append(build.matmul(f"y{index}", x, weights, bias, 1))
    graph = build.graph(*products)
    program, oracle = backend.compile(graph), NumpyBackend().compile(graph)
    assert [launch.kernel for launch in program._launches].count("matmul") == 1
    step = {"x": rng.standard_normal((tokens, columns), np.float32)}
    found, wanted = (p.run(step, [Segment(None, 0, tokens, tokens)]) for p in (program, oracle))
    for name, values in wanted.items():
        assert_same_bits(found[name], values)


def test_a_real_gpus_attention_gives_the_same_bits(backend, rng):
    backend.tuning = HARDWARE
    build = Builder(Setup.parse("exact"))
    x = build.input("x", 64)
    graph = build.graph(build.node("y", ops.Attention(0, 2, 2, 32, 0.2), x, x, x))
    inputs = rng.standard_normal((73, 64), np.float32)

    def outputs(backend):
        cache, program = new_cache(backend, graph, 73), backend.compile(graph)
        runs = (0, 65), (65, 7), (72, 1)
        steps = ((inputs[at : at + n], Segment(cache, at, n, n)) for at, n in runs)
        return np.vstack([program.run({"x": x}, [segment])["y"] for x, segment in steps])

    assert_same_bits(outputs(backend), outputs(NumpyBackend()))


@pytest.mark.parametrize(
    "limit", [("buffer_limit", 68_000), ("grid_limit", 16)], ids=lambda x: x[0]
)
def test_weights_and_steps_are_split_to_fit_the_limits(backend, seeded, limit, monkeypatch):
    setattr(backend.device, *limit)
    sizes, create = [], backend.device.buffer
    monkeypatch.setattr(backend.device, "buffer", lambda n, *a: sizes.append(n) or create(n, *a))
    session = model_on(backend, seeded(ONE_LAYER)).session(len(IDS))
    logits = [session.feed(IDS[:68], last=20), *(session.feed([token]) for token in IDS[68:])]
    assert_same_bits(np.vstack(logits), numpy_model(seeded(ONE_LAYER)).logits(IDS, last=22))
    assert max(sizes) <= backend.device.buffer_limit
    assert max(len(matrix.pieces) for matrix in backend._matrices.values()) > 1


def test_a_batch_that_the_limits_cut_up_draws_the_same(backend, seeded):
    backend.device.buffer_limit = 250_000
    prompts = [[token] for token in IDS[:15]]
    how = {"sampling": qdiff.Sampling(1, 9), "ignore_eos": True, "digest": True}
    model, oracle = model_on(backend, seeded(ONE_LAYER)), numpy_model(seeded(ONE_LAYER))
    assert model.runner.program(model.runner.graph())._most["wanted"] < len(prompts)
    assert model.generate_batch(prompts, 2, **how) == oracle.generate_batch(prompts, 2, **how)


def test_a_dropped_model_leaves_nothing_on_the_device(backend, seeded):
    import wgpu

    def use():
        model = model_on(backend_for("webgpu"), seeded(ONE_LAYER))
        job = model._job(IDS[:3], 9, qdiff.Sampling(), True, keeps_logits=False)
        # It stops when its next step is already recorded.
        requests = model.scheduler.submit([replace(job, stop_ids=range(517))], ahead=4)
        assert len(list(model.scheduler.follow(requests))) == 1
        session = model.session(8)
        session.feed(IDS[:3])
        session.feed(IDS[3:4])

    def objects():
        gc.collect()
        return wgpu.diagnostics.wgpu_native_counts.get_dict()["total"]["count"]

    use()  # Kernels stay compiled.
    before = objects()
    use()
    assert objects() == before


def test_too_little_memory_is_one_line_and_the_model_goes_on(backend, seeded, monkeypatch):
    import wgpu

    def refuse(size, usage=""):
        raise wgpu.GPUOutOfMemoryError("Not enough memory left.")

    model = model_on(backend, seeded(ONE_LAYER))
    session = model.session()
    model.logits(IDS[:1])
    with monkeypatch.context() as patch:
        patch.setattr(backend.device, "buffer", refuse)
        with pytest.raises(QdiffError, match="too little memory for the weights"):
            model_on(backend, seeded(ONE_LAYER))
        with pytest.raises(QdiffError, match="70 tokens does not fit in the KV cache"):
            session.feed(IDS)
        with pytest.raises(QdiffError, match="too little memory for a step"):
            session.feed(IDS[:60])
    assert_same_bits(session.feed(IDS[:2]), numpy_model(seeded(ONE_LAYER)).logits(IDS[:2]))


def test_a_driver_that_is_absent_is_an_error_and_no_fallback(backend, seeded):
    present = list_devices()[0]
    assert backend.description == WebGpuBackend(present.driver).description == str(present)
    assert ("in software" in backend.description) == present.software
    absent = "Vulkan" if present.driver == "metal" else "Metal"
    with pytest.raises(QdiffError, match=f"finds no {absent} device"):
        qdiff.load(seeded(ONE_LAYER), f"exact@{absent.lower()}")


def test_a_real_gpu_comes_before_a_software_one(monkeypatch):
    kinds = ["CPU", "IntegratedGPU", "DiscreteGPU"]
    found = [device.Adapter(kind, "vulkan", kind, None) for kind in kinds]
    monkeypatch.setattr(device, "_adapters", lambda: found)
    assert list_devices() == found[::-1]


@pytest.mark.parametrize(
    ("prelude", "message"),
    [
        ("sys.modules['wgpu'] = None", "needs the webgpu extra"),
        pytest.param(
            "",
            "finds no Metal or Vulkan device",
            marks=pytest.mark.skipif(sys.platform == "darwin", reason="every Mac has Metal"),
        ),
    ],
)
def test_a_missing_extra_or_driver_is_one_line(seeded, tmp_path, prelude, message):
    script = f"import sys\n{prelude}\nfrom qdiff.cli import main\nsys.exit(main())"
    arguments = ["run", "exact@webgpu", "-m", str(seeded(ONE_LAYER)), "--tokens", "1"]
    hidden = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], str(tmp_path / "none.json"))
    result = subprocess.run(
        [sys.executable, "-c", script, *arguments],
        env=os.environ | hidden,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1), result.stderr
    assert message in result.stderr
