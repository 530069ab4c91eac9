"""Paths, and Hugging Face: the real client against a stand-in for the hub on loopback."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants
from support.skips import needs_posix

from qdiff.errors import QdiffError
from qdiff.sources import from_hub, resolve

COMMIT = "c" * 40
SHARDS = [f"BF16/m-BF16-0000{number}-of-00002.gguf" for number in (1, 2)]
QUANTS = ["F16", "IQ4_XS", "Q4_0_4_4", "Q4_K_M", "Q4_K_S", "Q8_0", "UD-Q2_K_XL", "q4_0"]
REPOSITORIES = {
    "a/many": ["README.md", "a-mmproj-F16.gguf", *SHARDS, *(f"m-{q}.gguf" for q in QUANTS)],
    "a/two": ["m.F16.gguf", "m.Q8_0.gguf"],
    "a/one": ["model.gguf"],
    "a/drafts": [
        *("MTP/z-Q8_0.gguf", "dflash-z-Q8_0.gguf", "mtp-z-Q8_0.gguf", "z-Q4_K_M-MTP.gguf"),
        *("z-EAGLE3-Q8_0.gguf", "z-MTP-Q8_0.gguf"),
    ],
    "a/none": ["model.safetensors"],
    "a/gated": ["model.gguf"],
}


class Hub(BaseHTTPRequestHandler):
    """Serves each file with its own name for contents."""

    def do_GET(self):
        self.server.requests.append(self.path)
        path = self.path.partition("?")[0].removeprefix("/api/models").removeprefix("/")
        repo, _, name = path.partition("/resolve/main/")
        status, headers, body = 200, {"X-Repo-Commit": COMMIT}, name.encode()
        if repo not in REPOSITORIES:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif not name:
            files = [{"rfilename": file} for file in REPOSITORIES[repo]]
            body = json.dumps({"id": repo, "sha": COMMIT, "siblings": files}).encode()
        elif repo == "a/gated":
            status, headers = 403, {"X-Error-Code": "GatedRepo"}
        self.send_response(status)
        headers |= {"ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        if self.command == "GET" and name == self.server.cut:
            body = body[:3]
        for header, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(header, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.cut = [], None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a/many", "m-Q4_K_M.gguf"),
        ("a/many:latest", "m-Q4_K_M.gguf"),
        ("a/many:Q4_0", "m-q4_0.gguf"),
        ("a/many:f16", "m-F16.gguf"),
        ("a/many:Q2_K_XL", "m-UD-Q2_K_XL.gguf"),
        ("a/many:m-Q8_0.gguf", "m-Q8_0.gguf"),
        ("hf.co/a/many:Q8_0", "m-Q8_0.gguf"),
        ("https://huggingface.co/a/two", "m.Q8_0.gguf"),
        ("a/one", "model.gguf"),
        ("a/drafts", "z-MTP-Q8_0.gguf"),
    ],
)
def test_the_file_is_chosen_by_its_quantization(name, expected, hub):
    assert from_hub(name).read_text() == expected


def test_a_download_reports_to_its_caller_and_prints_nothing(hub, capfd):
    reports = []
    from_hub("a/one", lambda *report: reports.append(report))
    assert reports[-1] == ("Downloading model.gguf", 10, 10)
    assert capfd.readouterr() == ("", "")


def test_a_cut_download_leaves_nothing_broken_and_all_shards_come_next_time(hub, tmp_path):
    hub.cut = SHARDS[1]
    with pytest.raises(QdiffError, match=r"cannot download .*00002-of-00002"):
        from_hub("a/many:BF16")
    assert [path.read_text() for path in tmp_path.rglob("*.gguf")] == SHARDS[:1]
    hub.cut = None
    first = from_hub("a/many:BF16")
    assert [path.read_text() for path in sorted(first.parent.iterdir())] == SHARDS
    assert first.read_text() == SHARDS[0]


def test_a_file_that_another_program_cached_needs_no_request(hub):
    cached = huggingface_hub.hf_hub_download("a/many", "m-Q8_0.gguf")
    hub.requests.clear()
    assert str(from_hub("a/many:Q8_0")) == cached
    assert not hub.requests
    assert from_hub("a/many").name == "m-Q4_K_M.gguf"


@pytest.mark.parametrize("offline", ["by choice", "by force"])
def test_offline_the_cache_serves_what_it_has(offline, hub, monkeypatch):
    cached = from_hub("a/many:Q4_K_S")
    if offline == "by choice":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        hub.shutdown()
        hub.server_close()
    assert from_hub("a/many") == cached
    with pytest.raises(QdiffError, match=r"cannot reach.* which has Q4_K_S\. "):
        from_hub("a/many:Q8_0")


def test_the_snapshot_of_the_main_branch_comes_first(hub, tmp_path):
    latest = from_hub("a/many")
    other = latest.parents[1] / ("d" * 40)
    other.mkdir()
    for name in (latest.name, "m-Q8_0.gguf"):
        (other / name).write_text("older")
    assert from_hub("a/many") == latest
    assert from_hub("a/many:Q8_0").read_text() == "older"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a/many:Q4_K", "no Q4_K file.* BF16, F16, IQ4_XS, Q4_0_4_4, Q4_K_M, Q4_K_S, Q8_0"),
        ("a/none", "no GGUF model"),
        ("a/typo", "no repository a/typo"),
        ("a/gated", "gated.*hf auth login"),
        ("llama3", "OWNER/REPO"),
        ("a/b/c.gguf", "OWNER/REPO"),
    ],
)
def test_what_the_hub_lacks_is_named(name, cause, hub):
    with pytest.raises(QdiffError, match=cause):
        from_hub(name)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("", "name is empty"),
        ("absent.gguf", "no file absent.gguf"),
        ("absent", "neither a file nor a model in Ollama's store"),
        pytest.param("x" * 5000, "neither a file nor", id="too long"),
        ("folder", "such as folder/m.gguf"),
        (".", "no GGUF in it"),
        ("pipe", "a pipe or a device"),
        ("https://huggingface.co/a/b/resolve/main/m.gguf", "is a URL"),
    ],
)
@needs_posix
def test_a_path_that_is_no_file_is_named(name, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "m.gguf").touch()
    os.mkfifo("pipe")
    with pytest.raises(QdiffError, match=cause):
        resolve(name)


def test_the_demo_has_a_name_in_python_too(smol):
    assert resolve("demo:q8_0") == smol("Q8_0")
    with pytest.raises(QdiffError, match="the demo has no 'Q9' file"):
        resolve("demo:Q9")
