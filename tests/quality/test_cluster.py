import http.server
import shutil
import socket
import threading

import pytest
from support import peers, ray_cluster

from qdiff import QdiffError, measure_quality


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster.running() as started:
        yield started


def test_too_many_threads_for_any_node_is_an_error(quality_job, cluster, journals):
    with pytest.raises(QdiffError, match=r"no node .* has 64 CPUs"):
        measure_quality(**quality_job | {"threads": 64}, ray=cluster[0])


def test_a_worker_with_other_files_is_an_error(quality_job, cluster, journals, tmp_path):
    first, second = quality_job["models"]
    path = shutil.copy(first, tmp_path / "model.gguf")

    def swap(*_):
        shutil.copy(second, tmp_path / "new.gguf").replace(path)

    with pytest.raises(QdiffError, match=r"worker failed: .* has other files"):
        measure_quality(**quality_job | {"models": path}, ray=cluster[0], progress=swap)


def test_a_worker_killed_midway_changes_no_bit(quality_job, cluster, journals):
    address, kill_node = cluster
    ray = peers.package("ray")
    job = quality_job | {"chunks": 120, "prompts": ["Why?", "How?"], "max_tokens": 4}
    killed_at = []

    def kill_midway(label, done, total):
        # Best while both nodes work. Ray reports that late, and on a fast machine never.
        both_busy = not ray.available_resources().get("CPU")
        if done >= (1 if both_busy else 2) * total // 3 and not killed_at:
            kill_node()
            killed_at.append(done)

    assert measure_quality(**job, ray=address, progress=kill_midway) == measure_quality(**job)
    assert killed_at[0] < 100


def test_a_closed_port_is_an_error(quality_job):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(QdiffError, match=r"cannot reach a Ray cluster at 127.0.0.1:\d+: "):
            measure_quality(**quality_job, ray=f"127.0.0.1:{deaf.getsockname()[1]}")


def test_a_web_server_is_not_taken_for_a_cluster(quality_job):
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(QdiffError, match="something else answers there"):
            measure_quality(**quality_job, ray=f"127.0.0.1:{server.server_port}")


@pytest.mark.parametrize("address", ["", "local", "auto", "127.0.0.1", "127.0.0.1:port"])
def test_no_other_word_starts_a_cluster(quality_job, address, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(QdiffError, match="no Ray address"):
        measure_quality(**quality_job, ray=address)
