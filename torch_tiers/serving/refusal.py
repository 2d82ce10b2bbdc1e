"""An error for the client, in the shape of its protocol."""

from __future__ import annotations

import json
from typing import Any

from starlette.responses import Response

ANTHROPIC_PATH = "/v1/messages"
_ANTHROPIC_KINDS = {
    **{401: "authentication_error", 403: "permission_error", 404: "not_found_error"},
    **{413: "request_too_large", 429: "rate_limit_error", 500: "api_error", 503: "api_error"},
}
_HEADERS = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    @property
    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_KINDS.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def response(self, path: str) -> Response:
        body = self.for_anthropic if path.startswith(ANTHROPIC_PATH) else self.for_openai
        return Response(
            json.dumps(body), self.status, _HEADERS.get(self.status), "application/json"
        )
