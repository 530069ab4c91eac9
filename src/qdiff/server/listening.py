"""Sockets, uvicorn, and the clients that neither go on nor leave."""

import asyncio
import os
import signal
import socket
from types import FrameType
from typing import Any

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from qdiff.errors import QdiffError
from qdiff.server import limits
from qdiff.server.app import make_app
from qdiff.server.service import Service

# Longer than clients keep an idle connection, so that none reuses one just as it is closed.
KEEP_ALIVE_SECONDS = 120


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        reason = (getattr(error, "strerror", None) or str(error)).partition(" (")[0]
        raise QdiffError(
            f"cannot listen on {host}, port {port}: {reason}. Choose another --host or --port."
        ) from None


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def make_server(service: Service) -> uvicorn.Server:
    """On SIGTERM or SIGINT its `run` takes no more requests, and returns when all have ended."""
    config = uvicorn.Config(
        make_app(service),
        http=Connection,
        h11_max_incomplete_event_size=limits.HEADER_BYTES,
        ws="none",
        loop="asyncio",
        lifespan="on",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    return _Server(config)


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit and sig == signal.SIGINT:
            os._exit(128 + sig)  # uvicorn would log a traceback for each answer that it cuts off.
        super().handle_exit(sig, frame)


class Connection(H11Protocol):
    """uvicorn bounds neither the time to send a request nor a wait to write.

    Its faster parser, httptools, loses the body of a request that offers HTTP/2, as Java's do.
    """

    _reading: asyncio.TimerHandle | None = None
    _writing: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        transport.set_write_buffer_limits(0)  # So that any unsent byte starts the clock.
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._reading, self._writing)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        state = self.conn.their_state
        if state is h11.SEND_BODY or (state is h11.IDLE and self.conn.trailing_data[0]):
            self._await_request()
        else:
            _cancel(self._reading)
            self._reading = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await_progress(None)

    def resume_writing(self) -> None:
        _cancel(self._writing)
        super().resume_writing()

    def _await_request(self) -> None:
        if self._reading is None:
            self._reading = self.loop.call_later(limits.STALL_SECONDS, self.transport.abort)

    def _await_progress(self, before: int | None) -> None:
        if (unsent := self.transport.get_write_buffer_size()) == before:
            return self.transport.abort()
        self._writing = self.loop.call_later(limits.STALL_SECONDS, self._await_progress, unsent)


def _cancel(*timers: asyncio.TimerHandle | None) -> None:
    for timer in filter(None, timers):
        timer.cancel()
