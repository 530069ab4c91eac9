"""A real Ollama server on loopback, with a store of its own."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from support import peers


@dataclass(frozen=True)
class Ollama:
    url: str
    store: Path  # for OLLAMA_MODELS
    environment: dict

    def run(self, *arguments):
        command = [peers.program("ollama"), *map(str, arguments)]
        done = subprocess.run(
            command, env=self.environment, capture_output=True, text=True, timeout=120, check=False
        )
        assert done.returncode == 0, done.stderr[-2000:]
        return done.stdout

    def create(self, name, source, *lines):
        """Import a GGUF or a folder of safetensors. `lines` are further lines of its Modelfile."""
        modelfile = self.store.parent / "Modelfile"
        modelfile.write_text("\n".join([f'FROM "{source}"', *lines]))
        self.run("create", name, "-f", modelfile)


@contextmanager
def serving(home):
    """Yield a running server whose store, keys and log are in the empty folder `home`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    store, log = home / "models", home / "ollama.log"
    environment = os.environ | {
        "HOME": str(home),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_MODELS": str(store),
        "OLLAMA_NO_CLOUD": "1",
    }
    with log.open("wb") as output:
        command = [peers.program("ollama"), "serve"]
        server = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 60
        while f"Listening on 127.0.0.1:{port}" not in log.read_text(errors="replace"):
            assert server.poll() is None, log.read_text(errors="replace")[-2000:]
            assert time.monotonic() < deadline, "Ollama did not start"
            time.sleep(0.05)
        yield Ollama(f"http://127.0.0.1:{port}", store, environment)
    finally:
        server.terminate()
        server.wait()
