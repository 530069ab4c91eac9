"""Each product on the same input: whole runs cannot agree, since 8-bit rounding is chaotic."""

import os
import subprocess
import sys

import numpy as np
import pytest
from support import llama_cpp, peers
from support.matmuls import product_errors, relative_error

import qdiff
from qdiff.files.formats import FORMATS
from qdiff.making.seeded import seeded_tensor

BOUND = 1e-5
SMALL_BLOCKS = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]
K_QUANTS = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]

# candle reads its switches once for each thread, so each form needs a process of its own.
CANDLE = """
import sys, candle, numpy as np
from candle.utils import load_gguf
x = np.load("x.npy")
products = {}
for name, weights in load_gguf("weights.gguf")[0].items():
    matmul = weights.matmul_t
    products[name] = matmul(candle.Tensor(x.tolist())).values()
np.savez(sys.argv[1], **products)
"""


@pytest.fixture(scope="module")
def candle(tmp_path_factory):
    """(x, tensors by format, real candle's products by form and format)."""
    peers.package("candle")
    gguf, folder = peers.package("gguf"), tmp_path_factory.mktemp("candle")
    rng = np.random.default_rng(1)
    x = (rng.normal(size=(7, 1024)) * rng.lognormal(size=1024)).astype(np.float32)
    x[3, 256:512] = 0
    np.save(folder / "x.npy", x)

    names = (*SMALL_BLOCKS, *K_QUANTS, "F16", "F32")
    tensors = {name: seeded_tensor(name, FORMATS[name], (96, 1024)) for name in names}
    writer = gguf.GGUFWriter(folder / "weights.gguf", "test")
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.data, raw_dtype=gguf.GGMLQuantizationType[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    products = {}
    for form, switch in ("packed", "0"), ("deq", "1"):
        environment = os.environ | {"CANDLE_DEQUANTIZE_ALL": switch, "RAYON_NUM_THREADS": "1"}
        subprocess.run(
            [sys.executable, "-c", CANDLE, form], cwd=folder, env=environment, check=True
        )
        products[form] = dict(np.load(folder / f"{form}.npz"))
    return x, tensors, products


def candle_error(candle, name, setup, form="packed"):
    x, tensors, products = candle
    matmul = qdiff.QMatMul(tensors[name].data, name, tensors[name].shape, setup, threads=1)
    return relative_error(matmul(x), products[form][name])


@pytest.mark.parametrize("name", [*SMALL_BLOCKS, "F16", "F32"])
def test_candle_cpu_is_real_candles_product(candle, name):
    assert candle_error(candle, name, "candle-cpu") < BOUND
    assert name not in SMALL_BLOCKS or candle_error(candle, name, "f32") > 100 * BOUND


@pytest.mark.parametrize("name", K_QUANTS)
def test_the_older_variant_is_candle_nns_product_in_k_quants(candle, name):
    assert candle_error(candle, name, "candle-cpu:0.10") < BOUND
    assert candle_error(candle, name, "candle-cpu") > 100 * BOUND


@pytest.mark.parametrize("name", [*SMALL_BLOCKS, *K_QUANTS])
def test_the_dequantized_form_is_real_candles(candle, name):
    assert candle_error(candle, name, "candle-cpu+deq", "deq") < BOUND


def preset_of(run):
    features = {"AVX2": "llamacpp-cpu", "NEON": "llamacpp-cpu:neon"}
    return next((p for name, p in features.items() if name in run.engine), "llamacpp-cpu:scalar")


@pytest.mark.parametrize("build", llama_cpp.BUILDS)
@pytest.mark.parametrize("name", FORMATS)
def test_llamacpp_cpu_is_each_product_of_real_llama_cpp(seeded, name, build):
    # Calls of 14, 3 and 1 tokens reach the repacked kernels' tiles and their remainders.
    with llama_cpp.engine(seeded("llama", name), "-ub 14", build) as engine:
        run = engine.run(range(100, 117), 2, taps=True)
    errors = product_errors(engine.file, run, preset_of(run))
    assert len(errors) == 3 * (2 * 7 + 1)
    assert max(errors.values()) < BOUND
    assert name == "F32" or min(product_errors(engine.file, run, "f32").values()) > 10 * BOUND


@pytest.mark.parametrize("build", llama_cpp.BUILDS)
def test_so_it_is_on_real_weights(smol, build):
    with llama_cpp.engine(smol("Q4_K_M"), build=build) as engine:
        run = engine.run([1, 4093, 198, 1780, 314, 36828, 47, 2, 198], 2, taps=True)
    assert max(product_errors(engine.file, run, preset_of(run)).values()) < BOUND


def test_the_blas_variant_is_a_long_call_of_a_build_with_blas(seeded):
    with llama_cpp.engine(seeded(), "-nr") as engine:
        run = engine.run(range(100, 132), 0, taps=True)
    if "BLAS" not in run.engine:
        peers.missing("a llama.cpp with BLAS")
    assert max(product_errors(engine.file, run, "llamacpp-cpu:blas").values()) < BOUND
