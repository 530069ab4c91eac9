"""`qdiff serve` on loopback, in this process or in its own, and a plain client for it."""

import http.client
import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

from qdiff.server.listening import listen, make_server
from qdiff.server.service import Service, Settings


@dataclass(frozen=True)
class Response:
    status: int
    headers: http.client.HTTPMessage = field(repr=False)
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        lines = self.body.decode().split("\n")
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


@dataclass
class Client:
    port: int
    process: subprocess.Popen | None = None
    timeout: float = 120

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @contextmanager
    def opened(self, path, body=None, headers=None):
        """The response, unread. Leaving the block hangs up."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, self.timeout)) as link:
            data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
            headers = {"Content-Type": "application/json", **(headers or {})}
            link.request("GET" if body is None else "POST", path, data, headers)
            with link.getresponse() as response:
                yield response

    def send(self, path, body=None, headers=None):
        with self.opened(path, body, headers) as response:
            return Response(response.status, response.headers, response.read())

    def post(self, path, **body):
        """What a request that must succeed returns: its JSON, or a stream's events."""
        response = self.send(path, body)
        assert response.status == 200, response.body
        return response.events if body.get("stream") else response.json

    def chat(self, text="Hello", **body):
        defaults = {"messages": [{"role": "user", "content": text}], "max_tokens": 12}
        return self.post("/v1/chat/completions", **defaults | body)

    def metric(self, name):
        lines = self.send("/metrics").body.decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.02)


@contextmanager
def serving(model, send_buffer=None, **settings):
    with listen("127.0.0.1", 0) as listener:
        if send_buffer:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, send_buffer)
        server = make_server(Service(model, Settings(**settings)))
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield Client(listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join(60)
            assert not thread.is_alive()


@contextmanager
def command(*arguments, environment=None, prefix=(), stderr=subprocess.DEVNULL):
    """The real command, on a free port. `prefix` is a program that starts it."""
    words = [*prefix, sys.executable, "-m", "qdiff", "serve", "--port", 0, "--json", *arguments]
    with subprocess.Popen(
        list(map(str, words)),
        stdout=subprocess.PIPE,
        stderr=stderr,
        env=os.environ | (environment or {}),
    ) as process:
        try:
            line = process.stdout.readline()
            assert line, "qdiff serve did not start"
            yield Client(int(json.loads(line)["url"].rpartition(":")[2]), process)
        finally:
            process.kill()
