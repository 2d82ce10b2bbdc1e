"""The routes."""

from __future__ import annotations

import json
import time
from typing import Any

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.responses import Response, StreamingResponse

from torch_tiers.serving.answers import Answer, Service
from torch_tiers.serving.guard import error_response
from torch_tiers.serving.protocol import ChatRequest, CompletionRequest, Refusal

_ROUTES = "GET /v1/models, POST /v1/chat/completions and POST /v1/completions"


def make_app(service: Service) -> FastAPI:
    """It goes behind a `Guard`."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    created = int(time.time())
    card = {"id": service.name, "object": "model", "created": created, "owned_by": "torch-tiers"}

    async def respond(http: Request, kind: type[ChatRequest | CompletionRequest]) -> Response:
        request = kind.read(http.state.body)
        # Without --api-key any key passes, and clients with different ones still share nothing.
        answer = Answer(service, request, http.headers.get("authorization", "").partition(" ")[2])
        http.state.at_end.callback(answer.sequence.cancel)
        service.worker.submit(answer.sequence)
        if request.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(answer.streamed(), 200, headers, "text/event-stream")
        return _json(await answer.whole())

    @app.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_name(name)
        return _json(card)

    @app.post("/v1/chat/completions")
    async def chat(http: Request) -> Response:
        return await respond(http, ChatRequest)

    @app.post("/v1/completions")
    async def completion(http: Request) -> Response:
        return await respond(http, CompletionRequest)

    @app.exception_handler(Refusal)
    async def refuse(_: Request, refusal: Refusal) -> Response:
        return error_response(refusal)

    @app.exception_handler(HTTPException)
    async def refuse_route(_: Request, error: HTTPException) -> Response:
        return error_response(Refusal(error.status_code, f"This server has {_ROUTES}."))

    # The exception goes on to the log.
    @app.exception_handler(Exception)
    async def fail(_: Request, __: Exception) -> Response:
        return error_response(Refusal(500, "The server failed. Its log has the cause."))

    return app


def _json(body: dict[str, Any]) -> Response:
    return Response(json.dumps(body), media_type="application/json")
