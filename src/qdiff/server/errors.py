"""Why a request gets no answer, and how each API says so."""

import logging
import traceback
from typing import Any

from qdiff.backends.interface import OutOfMemory
from qdiff.engine.choosing import NoChoice
from qdiff.errors import QdiffError
from qdiff.numerics.exact import NOT_FINITE

Json = dict[str, Any]

_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error"}
_OPENAI_TYPES |= {500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {404: "not_found_error", 413: "request_too_large"}
_ANTHROPIC_TYPES |= {500: "api_error", 503: "overloaded_error"}


class Refusal(QdiffError):
    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def as_json(self, path: str) -> Json:
        if path.startswith("/v1/messages"):
            kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
            return {"type": "error", "error": {"type": kind, "message": str(self)}}
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        details = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": details}


def refusal_for(error: Exception, was_accepted: bool) -> Refusal:
    """Until a request is accepted, a `QdiffError` is the client's fault. Later it seldom is."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, MemoryError | OutOfMemory):
        return Refusal("the server is out of memory. Try again later.", 503)
    if isinstance(error, QdiffError):
        if not was_accepted or isinstance(error, NoChoice):
            return Refusal(str(error))
        return Refusal(str(error), 500 if str(error) == NOT_FINITE else 503)
    # Without the error's own text, which could quote a prompt.
    stack = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger(__name__).error("%s%s", stack, type(error).__name__)
    return Refusal("the server failed, and its log says where. Please report this.", 500)
