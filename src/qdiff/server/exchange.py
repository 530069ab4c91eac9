"""One POST, from its body to the end of its response, or to the client's leaving."""

import asyncio
import json
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from qdiff.server import limits
from qdiff.server.admission import Admission, Claim
from qdiff.server.errors import Json, Refusal, refusal_for
from qdiff.server.fields import Fields, parse
from qdiff.server.metrics import Metrics
from qdiff.server.service import Service
from qdiff.server.worker import Task, Worker

Reader = Callable[[Service, Fields], Json | Task]

CLIENT_LEFT = 499  # As nginx counts it.
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]
# In ASCII, since some clients also end a line at U+2028.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def json_response(
    body: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_encode(body), status, headers, "application/json")


def refused(refusal: Refusal, path: str) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
    return json_response(refusal.as_json(path), refusal.status, headers.get(refusal.status))


def _event(event: Json) -> bytes:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {_encode(event)}\n\n".encode()


@dataclass(frozen=True)
class Endpoint:
    """An ASGI app. Starlette's StreamingResponse could not turn an early error into a status."""

    read: Reader
    service: Service
    worker: Worker
    admission: Admission
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = _Exchange(self, scope, receive, send)
        try:
            with self.admission.request() as claim:
                status = await exchange.run(claim)
        except ClientDisconnect:
            status = CLIENT_LEFT
        except Exception as error:
            status = await exchange.fail(error)
        self.metrics.requests.labels(scope["path"], status).inc()


class _Exchange:
    def __init__(self, endpoint: Endpoint, scope: Scope, receive: Receive, send: Send) -> None:
        self._endpoint, self._scope, self._receive, self._send = endpoint, scope, receive, send
        self._task: Task | None = None
        self._is_streaming, self._started = False, time.monotonic()

    async def run(self, claim: Claim) -> int:
        endpoint, body = self._endpoint, await self._body(claim)
        # Templates, tokenizers and grammars can take seconds.
        is_large = len(body) > limits.LARGE_BODY_BYTES
        async with endpoint.admission.large_body if is_large else nullcontext():
            task = await asyncio.to_thread(lambda: endpoint.read(endpoint.service, parse(body)))
        if isinstance(task, Task):
            claim(task.size - 1, 0)
            self._task, watch = task, asyncio.create_task(self._watch(task))
            try:
                with endpoint.worker.doing(task):
                    await self._follow(task)
            finally:
                watch.cancel()
                endpoint.metrics.count_tokens(task.counts())
        if not self._is_streaming:
            whole = task.whole if isinstance(task, Task) else task.copy
            response = await asyncio.to_thread(lambda: json_response(whole()))
            await response(self._scope, self._receive, self._send)
        return 200

    async def fail(self, error: Exception) -> int:
        refusal, path = refusal_for(error, self._task is not None), self._scope["path"]
        if self._task and self._is_streaming:
            await self._stream(_event(self._task.failure(refusal, path)), is_last=True)
        else:
            await refused(refusal, path)(self._scope, self._receive, self._send)
        return refusal.status

    async def _body(self, claim: Claim) -> bytes:
        request, body = Request(self._scope, self._receive), bytearray()
        too_large = f"the body is over {limits.BODY_BYTES >> 20} MiB. Send less at once."
        if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
            raise Refusal(too_large, 413)
        async for chunk in request.stream():
            if len(body) + len(chunk) > limits.BODY_BYTES:
                raise Refusal(too_large, 413)
            claim(0, len(chunk))
            body += chunk
        return bytes(body)

    async def _watch(self, task: Task) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        task.cancel()
        task.news.set()

    async def _follow(self, task: Task) -> None:
        """While a client does not read, `_stream` waits, nothing is taken, and its jobs pause."""
        is_first, is_done = True, False
        while not is_done:
            await self._await_news(task)
            task.news.clear()
            if task.cancelled:
                raise ClientDisconnect
            if task.error:
                raise task.error
            if is_first:
                is_first = False
                self._endpoint.metrics.first_token.observe(time.monotonic() - self._started)
            events = bytearray()
            try:
                for event in task.take():
                    events += _event(event)
                is_done = task.is_done
            finally:  # What came before an error is sent too, however late the loop got here.
                self._endpoint.worker.wake()
                if events:
                    await self._stream(bytes(events) + task.last_line * is_done, is_done)

    async def _await_news(self, task: Task) -> None:
        """A long prompt or a tool's call is silence, which proxies and clients take for a fault."""
        while task.streams and not task.news.is_set():
            try:
                async with asyncio.timeout(limits.PING_SECONDS):
                    await task.news.wait()
            except TimeoutError:
                await self._stream(b":\n\n", is_last=False)
        await task.news.wait()

    async def _stream(self, events: bytes, is_last: bool) -> None:
        # The status waits for the first event or ping. Until then a proxy can try another replica.
        if not self._is_streaming:
            self._is_streaming = True
            start = {"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS}
            await self._send(start)
        await self._send({"type": "http.response.body", "body": events, "more_body": not is_last})
