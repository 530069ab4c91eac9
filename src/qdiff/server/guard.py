"""Who may use the server: the key, and for browsers the origin and the host's name."""

import ipaddress
import secrets
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from qdiff.server.errors import Refusal
from qdiff.server.exchange import refused
from qdiff.server.service import Settings

HEALTH = ("/health", "/v1/health")


@dataclass(frozen=True)
class Guard:
    """Starlette's CORS middleware only hides a response. This keeps the request from running."""

    app: ASGIApp
    settings: Settings
    keyless: Collection[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None
        if scope["type"] == "http" and scope["path"] not in HEALTH:
            headers = Headers(scope=scope)
            refusal = self._check_host(headers) or self._check_origin(headers)
            if scope["path"] not in self.keyless:
                refusal = refusal or self._check_key(headers)
        await (refused(refusal, scope["path"]) if refusal else self.app)(scope, receive, send)

    def _check_host(self, headers: Headers) -> Refusal | None:
        """A page can point its own name at this machine. It cannot do so with an address."""
        host = headers.get("host", "localhost").lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if _is_address(name) or {name, "*"} & {"localhost", *self.settings.hosts}:
            return None
        cure = "If that name is yours, start the server with --allow-host NAME"
        return Refusal(f"this server does not answer to the name {name!r:.100}. {cure}.", 403)

    def _check_origin(self, headers: Headers) -> Refusal | None:
        origin, host = headers.get("origin"), headers.get("host")
        own = None, f"http://{host}", f"https://{host}"
        if origin in own or {origin, "*"} & set(self.settings.origins):
            return None
        cure = "If that page is yours, start the server with --allow-origin ORIGIN"
        return Refusal(f"a page from {origin!r:.100} may not use this server. {cure}.", 403)

    def _check_key(self, headers: Headers) -> Refusal | None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        if not self.settings.api_keys or any(
            secrets.compare_digest(one.encode("latin-1"), key.encode())
            for key in self.settings.api_keys
            for one in given
        ):
            return None
        message = "the API key is missing or wrong. Send it as Authorization: Bearer KEY."
        return Refusal(message, 401, code="invalid_api_key")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
