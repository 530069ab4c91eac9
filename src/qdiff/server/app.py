"""The routes. A new one is a line here, and a module in apis/."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from importlib.resources import files

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from qdiff.server.admission import Admission
from qdiff.server.apis import chat, completions, embeddings, lookups, messages, native, responses
from qdiff.server.errors import Refusal
from qdiff.server.exchange import Endpoint, Reader, json_response, refused
from qdiff.server.guard import HEALTH, Guard
from qdiff.server.metrics import Metrics
from qdiff.server.service import Service
from qdiff.server.worker import Worker

POSTS: dict[str, Reader] = {
    "/v1/chat/completions": chat.ChatCompletion,
    "/v1/chat/completions/input_tokens": partial(lookups.input_tokens, chat.read_conversation),
    "/v1/completions": completions.Completion,
    "/v1/responses": responses.Response,
    "/v1/responses/input_tokens": partial(lookups.input_tokens, responses.read_conversation),
    "/v1/messages": messages.Message,
    "/v1/messages/count_tokens": messages.count_tokens,
    "/v1/embeddings": embeddings.Embeddings,
    "/completion": native.NativeCompletion,
    "/completions": native.NativeCompletion,
    "/tokenize": lookups.tokenize,
    "/detokenize": lookups.detokenize,
    "/apply-template": lookups.apply_template,
    # llama-server has these too, for clients whose base URL lacks /v1.
    "/chat/completions": chat.ChatCompletion,
    "/responses": responses.Response,
}
PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def make_app(service: Service) -> Starlette:
    settings, worker = service.settings, Worker(service.model)
    admission = Admission(settings.queue)
    metrics = Metrics(service.model.scheduler, admission)
    gets: dict[str, Callable[[], Response]] = {
        **dict.fromkeys(HEALTH, lambda: json_response({"status": "ok"})),
        **dict.fromkeys(("/v1/models", "/models"), lambda: json_response(lookups.models(service))),
        "/v1/models/{name:path}": lambda: json_response(lookups.model(service)),
        "/props": lambda: json_response(lookups.props(service)),
        "/tokenizer_info": lambda: json_response(lookups.tokenizer_info(service)),
        "/metrics": lambda: Response(
            generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST
        ),
        **{path: partial(_page_file, *file) for path, file in PAGE.items()},
    }
    routes = [
        Route(path, Endpoint(read, service, worker, admission, metrics), methods=["POST"])
        for path, read in POSTS.items()
    ]
    routes += [Route(path, partial(_get, respond), name=path) for path, respond in gets.items()]

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        with worker.running():
            yield

    # CORS comes first, since a browser sends no key with its question whether it may ask.
    cors = Middleware(
        CORSMiddleware, allow_origins=settings.origins, allow_methods=["*"], allow_headers=["*"]
    )
    return Starlette(
        routes=routes,
        middleware=[cors] * bool(settings.origins) + [Middleware(Guard, settings, PAGE)],
        exception_handlers={HTTPException: _no_route},
        lifespan=lifespan,
    )


async def _get(respond: Callable[[], Response], _: Request) -> Response:
    return respond()


def _page_file(name: str, kind: str) -> Response:
    return Response((files("qdiff.server") / "page" / name).read_bytes(), 200, PAGE_HEADERS, kind)


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    message = f"there is no {request.method} {path!r:.100}. docs/server.md lists the routes."
    response = refused(Refusal(message, error.status_code), path)
    response.headers.update(error.headers or {})
    return response
