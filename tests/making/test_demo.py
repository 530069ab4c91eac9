import hashlib
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
from support import peers

from qdiff.errors import QdiffError
from qdiff.making import demo
from qdiff.making.demo import demo_file
from qdiff.sources import open_model

HASHES = {
    "Q8_0": "b4db6bdb0a0bb57833f47d0a41bb3a3bb65cd142f47d824a3fd31730626d5557",
    "Q4_K_M": "8d9a7a960962feb7c8df3d9e327308ea3d76a698dfc3854ddf836bf327841d35",
    "Q4_0": "ba825df95e597106f98ca6e86c1b4959ed3622f6f5ee15c5e44586f630accacd",
    "BF16": "0c8e6758327149495795f35ef80586b15aec430abe3168df4e909fd9c7058068",
}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QDIFF_CACHE", str(tmp_path))
    return tmp_path / "models"


@pytest.mark.parametrize("quantization", HASHES)
def test_files_have_the_same_bytes_on_every_machine(cache, quantization):
    reports = []
    path = demo_file(quantization, lambda *report: reports.append(report))
    assert hashlib.sha256(path.read_bytes()).hexdigest() == HASHES[quantization]
    assert reports[-1][1] == reports[-1][2]
    assert demo_file(quantization, lambda *_: pytest.fail("it was written twice")) == path
    path.unlink()


def test_q8_0_has_llama_quantizes_weights(tmp_path):
    peers.run("llama-quantize", demo_file("BF16"), tmp_path / "theirs.gguf", "Q8_0", 1)
    ours, theirs = open_model(demo_file("Q8_0")), open_model(tmp_path / "theirs.gguf")
    assert ours.tensors.keys() == theirs.tensors.keys()
    for name, tensor in ours.tensors.items():
        assert np.array_equal(tensor.data, theirs.tensors[name].data), name


def test_a_cut_file_is_written_again_and_an_interruption_leaves_nothing_new(cache):
    def interrupt(label, done, total):
        if label.startswith("Writing"):
            raise KeyboardInterrupt

    cache.mkdir()
    cut = cache / f"{demo.NAME}-BF16.gguf"
    cut.write_bytes(b"GGUF")
    with pytest.raises(KeyboardInterrupt):
        demo_file("BF16", interrupt)
    assert list(cache.iterdir()) == [cut]
    assert demo_file("BF16").stat().st_size == demo.SIZES["BF16"]
    cut.unlink()


def test_a_download_with_another_hash_is_refused(cache, monkeypatch):
    monkeypatch.setitem(demo.SOURCE_HASHES, "config.json", "0" * 64)
    with pytest.raises(QdiffError, match=r"config\.json .* wrong SHA-256. Delete "):
        demo_file("Q8_0")
    assert not cache.exists()


def test_no_network_is_one_line(cache, tmp_path):
    program = (
        "from qdiff.making.demo import *\n"
        "try: demo_file('Q8_0')\n"
        "except QdiffError as error: print(error)"
    )
    with socket.socket() as deaf:  # Bound but not listening, so it refuses connections.
        deaf.bind(("127.0.0.1", 0))
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", program]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.stderr == ""
    assert done.stdout.startswith("cannot download config.json")
    assert done.stdout.count("\n") == 1
    assert not cache.exists()
