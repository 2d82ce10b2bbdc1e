"""What every request passes first: the key, and the limits on its size and on how many wait."""

from __future__ import annotations

import asyncio
import ipaddress
import json
import secrets
from contextlib import ExitStack
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from torch_tiers._base.units import KiB, format_size
from torch_tiers.serving.protocol import Refusal

_BODY_BYTES, _BODY_BYTES_PER_TOKEN = 64 * KiB, 32


@dataclass(frozen=True)
class Limits:
    body_bytes: int
    open_requests: int
    """Those that are being sent, wait or run."""
    body_s: float = 60

    @classmethod
    def of(cls, *, context: int, batch: int, queue: int) -> Limits:
        """A tokenizer takes far more memory than its text, so the size follows the context."""
        return cls(_BODY_BYTES + _BODY_BYTES_PER_TOKEN * context, batch + queue)


def error_response(refusal: Refusal) -> Response:
    headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(refusal.status)
    return Response(json.dumps(refusal.body), refusal.status, headers, "application/json")


class Guard:
    """Gives the app a request's `state.body`, and a `state.at_end` stack that always unwinds.

    When the client goes away, the app's work on its request is cancelled.
    """

    def __init__(self, app: ASGIApp, limits: Limits, api_key: str | None, is_local: bool) -> None:
        self._app, self._limits, self._api_key, self._is_local = app, limits, api_key, is_local
        self._open_requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as at_end:
            try:
                self._check_sender(Headers(scope=scope))
                if scope["method"] != "GET":
                    self._take_place(at_end)
                body = await self._read_body(receive) if scope["method"] != "GET" else b""
            except Refusal as refusal:
                return await error_response(refusal)(scope, receive, send)
            if body is not None:
                scope["state"] = {"body": body, "at_end": at_end}
                await self._run_while_connected(scope, receive, send)

    def _check_sender(self, headers: Headers) -> None:
        if self._api_key is not None:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(key.encode("latin-1"), self._api_key.encode())
            if scheme.lower() != "bearer" or not is_right:
                message = "The API key is missing or wrong. Send it as Authorization: Bearer KEY."
                raise Refusal(401, message, code="invalid_api_key")
        elif self._is_local:
            # A web page can reach loopback too, directly or through a name that it controls.
            origin = headers.get("origin", "localhost").rpartition("//")[2]
            if not all(map(_names_loopback, (headers.get("host", "localhost"), origin))):
                message = "Without --api-key, the Host and Origin of a request must be loopback."
                raise Refusal(403, message)

    def _take_place(self, at_end: ExitStack) -> None:
        if self._open_requests >= (most := self._limits.open_requests):
            message = f"{most} requests are running or waiting, which is the limit. Try again soon."
            raise Refusal(429, message, code="rate_limit_exceeded")
        self._open_requests += 1
        at_end.callback(self._leave_place)

    def _leave_place(self) -> None:
        self._open_requests -= 1

    async def _read_body(self, receive: Receive) -> bytes | None:
        """None if the client has gone."""
        body, limits = bytearray(), self._limits
        try:
            async with asyncio.timeout(limits.body_s):
                while (message := await receive())["type"] == "http.request":
                    body += message.get("body", b"")
                    if len(body) > limits.body_bytes:
                        size = format_size(limits.body_bytes)
                        raise Refusal(413, f"The request is over the limit of {size}. Shorten it.")
                    if not message.get("more_body"):
                        return bytes(body)
        except TimeoutError:
            raise Refusal(408, f"The body did not arrive in {limits.body_s:g} seconds.") from None
        return None

    async def _run_while_connected(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def nothing_more() -> Message:
            return await asyncio.Future()

        async def until_gone() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        work = asyncio.ensure_future(self._app(scope, nothing_more, send))
        tasks = work, asyncio.ensure_future(until_gone())
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if not work.cancelled():
            work.result()


def _names_loopback(authority: str) -> bool:
    host = authority[1:].partition("]")[0] if authority[:1] == "[" else authority.partition(":")[0]
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
