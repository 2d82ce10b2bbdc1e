"""The routes."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.responses import Response

from torch_tiers.serving.exchange import Exchange, json_response
from torch_tiers.serving.guard import HEALTH_PATH
from torch_tiers.serving.protocols import (
    chat_completions,
    completions,
    messages,
    responses,
    retrieval,
    tokens,
)
from torch_tiers.serving.refusal import ANTHROPIC_PATH, Refusal
from torch_tiers.serving.service import Service, check_name

_Protocol = Callable[[Exchange], Awaitable[Response]]
_POSTS: dict[str, _Protocol] = {
    "/v1/chat/completions": chat_completions.complete,
    "/v1/completions": completions.complete,
    "/v1/responses": responses.respond,
    ANTHROPIC_PATH: messages.respond,
    f"{ANTHROPIC_PATH}/count_tokens": messages.count_tokens,
    "/v1/embeddings": retrieval.embed,
    "/v1/rerank": retrieval.rerank,
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
}
_ROUTES = f"GET /v1/models and {HEALTH_PATH}, and POST {', '.join(_POSTS)}"


def make_app(service: Service) -> FastAPI:
    """It goes behind a `Guard`."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    card = {"object": "model", "created": int(time.time()), "owned_by": "torch-tiers"}
    limits = {service.name: service.worker.context}
    limits |= {x.name: x.encoding.longest for x in (service.embedder, service.reranker) if x}
    cards = {name: {"id": name, **card, "max_model_len": most} for name, most in limits.items()}

    def add_post(path: str, protocol: _Protocol) -> None:
        async def route(http: Request) -> Response:
            state = http.state
            return await protocol(Exchange(service, state.body, state.owner, state.at_end))

        app.add_route(path, route, ["POST"])

    for path, protocol in _POSTS.items():
        add_post(path, protocol)

    @app.get(HEALTH_PATH)
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(cards.values())})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name not in cards:
            check_name(name, service.name)
        return json_response(cards[name])

    @app.exception_handler(Refusal)
    async def refuse(http: Request, refusal: Refusal) -> Response:
        return refusal.response(http.scope["path"])

    @app.exception_handler(HTTPException)
    async def refuse_route(http: Request, error: HTTPException) -> Response:
        return await refuse(http, Refusal(error.status_code, f"This server has {_ROUTES}."))

    # The exception goes on to the log.
    @app.exception_handler(Exception)
    async def fail(http: Request, _: Exception) -> Response:
        return await refuse(http, Refusal(500, "The server failed. Its log has the cause."))

    return app
