"""Real llama.cpp: its libraries, and its server on loopback."""

import os
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

from support import peers

from qdiff.capture import LlamaCpp

# conda-forge's build has no vector code. A native one, if there is one, is tested too.
NATIVE = peers.PEERS / "llama-native"
BUILDS = ["packaged", *(["native"] if NATIVE.is_dir() else [])]


def engine(model, flags="", build="packaged"):
    place = NATIVE if build == "native" else peers.program("llama-server")
    return LlamaCpp(model, f"-t 1 -dev none {flags}", build=place)


@contextmanager
def serving(model, *flags):
    """The URL of a llama-server, which stops with the block."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = f"--host 127.0.0.1 --port {port} -t 1 -c 512 -np 1 -dev none --offline --no-warmup"
    command = [peers.program("llama-server"), "-m", model, *settings.split(), *flags]
    environment = os.environ | {"MKL_NUM_THREADS": "1"}
    server = subprocess.Popen(
        list(map(str, command)),
        env=environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.STDOUT,
    )
    try:
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 60
        while not _is_ready(url):
            assert server.poll() is None, "llama-server stopped"
            assert time.monotonic() < deadline, "llama-server did not start"
            time.sleep(0.05)
        yield url
    finally:
        server.terminate()
        server.wait()


def fetch(url, body=None):
    """A response's bytes, as curl would save them."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    with opener.open(request, timeout=120) as response:
        return response.read()


def _is_ready(url):
    try:
        return bool(fetch(f"{url}/health"))
    except (urllib.error.URLError, ConnectionError):
        return False
