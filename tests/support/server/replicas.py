"""Two replicas behind HAProxy, as docs/server.md has it, of which one is killed under load."""

import http.client
import re
import socket
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from support import peers
from support.server import loads
from support.server.serving import Client, wait_until

PAGE = Path(__file__).parents[3] / "docs" / "server.md"


@contextmanager
def haproxy(one, two):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        front = Client(probe.getsockname()[1])
    ports = {"8080": front.port, "8081": one.port, "8082": two.port}
    text = re.search(r"```haproxy\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)[1]
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(re.sub("808[012]", lambda port: str(ports[port[0]]), text))
        file.flush()
        words = [peers.program("haproxy"), "-db", "-q", "-n", "256", "-f", file.name]
        with subprocess.Popen(words) as process:
            try:
                wait_until(lambda: process.poll() is not None or _is_up(front))
                assert process.poll() is None, "HAProxy refused the configuration"
                yield front
            finally:
                process.kill()


def _is_up(client):
    with suppress(ConnectionError):
        return client.send("/health").status == 200


def perform_past_a_death(front, victim, requests, clients):
    """For each request, its attempts. The victim dies in the second third, within a stream."""
    due, dead = threading.Event(), threading.Event()

    def attempts(index, request):
        if index >= len(requests) // 3:
            due.set()  # In an earlier stream too: a slow victim may be given no later one.

        def on_event(event):
            # Each replica has its own alias.
            if due.is_set() and event.get("model") == "victim" and not dead.is_set():
                dead.set()
                victim.process.kill()

        made = []
        while not made or not made[-1].is_whole or made[-1].status != 200:
            assert len(made) < 3, made[-1]
            try:
                made.append(loads.perform(front, request, on_event))
            except (ConnectionError, http.client.HTTPException):
                made.append(loads.Outcome(502, [], False))
        return made

    with ThreadPoolExecutor(clients) as pool:
        made = list(pool.map(attempts, range(len(requests)), requests))
    assert dead.is_set(), "no stream reached the victim"
    return made
