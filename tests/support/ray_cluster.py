"""A real Ray cluster on loopback, which asks nothing of any other host."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

# Every process needs these before it imports Ray, the driver too. The first keeps it on loopback.
PRIVATE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


def kill(node):
    """End a node and its workers at once, as a power cut would."""
    import psutil  # Ray brings its own.

    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(node.pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
    node.wait()


@contextmanager
def running():
    """Two nodes of one CPU each. Yields the address, and the node that is not the head."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    address, nodes = f"127.0.0.1:{port}", []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:  # Short, for sockets.
        # Without this file a head asks the clouds' metadata services where it is, even with
        # usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        settings = os.environ | PRIVATE | {"HOME": home, "PYTHONUNBUFFERED": "1"}
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=1"]
        start += ["--node-ip-address=127.0.0.1", "--object-store-memory=100000000"]
        head = ["--head", f"--port={port}", f"--temp-dir={home}", "--include-dashboard=false"]
        try:
            for role in head, [f"--address={address}"]:
                with (log := Path(home, f"{len(nodes)}.log")).open("w") as file:
                    command = start + role
                    nodes.append(subprocess.Popen(command, env=settings, stdout=file, stderr=file))
                deadline = time.monotonic() + 180
                while "Ray runtime started" not in log.read_text():
                    assert nodes[-1].poll() is None and time.monotonic() < deadline, log.read_text()  # noqa: PT018
                    time.sleep(0.2)
            yield address, nodes[1]
        finally:
            for node in nodes:
                if node.returncode is None:
                    kill(node)
