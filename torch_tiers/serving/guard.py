"""What every request passes first: who may ask, and the limits on size and on how many wait."""

from __future__ import annotations

import asyncio
import ipaddress
import secrets
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from torch_tiers._base.units import KiB, MiB, format_size
from torch_tiers.serving.refusal import Refusal

HEALTH_PATH = "/health"
_BODY_BYTES, _BODY_BYTES_PER_TOKEN = 64 * KiB, 32
_LEAST_HELD_BYTES, _HELD_BODIES = 8 * MiB, 3
_FEWEST_VALUES, _VALUES_PER_TOKEN = 2**17, 2


@dataclass(frozen=True)
class Limits:
    body_bytes: int
    open_requests: int
    """Those that are being sent, wait or run."""
    body_values: int
    """A value of JSON takes many times its text, once it is parsed."""
    body_s: float = 60

    @classmethod
    def of(cls, *, context: int, batch: int, queue: int, extra_bytes: int = 0) -> Limits:
        """The size follows the context. `extra_bytes` are for what is no prompt's text."""
        body_bytes = _BODY_BYTES + _BODY_BYTES_PER_TOKEN * context + extra_bytes
        return cls(body_bytes, batch + queue, max(_FEWEST_VALUES, _VALUES_PER_TOKEN * context))

    @property
    def held_bytes(self) -> int:
        """For the bodies of all open requests together."""
        return max(_LEAST_HELD_BYTES, _HELD_BODIES * self.body_bytes)


@dataclass(frozen=True)
class Access:
    keys: Sequence[str] = ()
    origins: Sequence[str] = ()
    """Those of the web pages that may call."""


class Guard:
    """Gives the app a request's `state.body` and `.owner`, and an `.at_end` stack that unwinds.

    When the client goes away, the app's work on its request is cancelled.
    """

    def __init__(self, app: ASGIApp, limits: Limits, access: Access, is_local: bool) -> None:
        self._app, self._limits, self._access, self._is_local = app, limits, access, is_local
        self._open_requests = self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as at_end:
            try:
                is_public = (scope["method"], scope["path"]) == ("GET", HEALTH_PATH)
                owner = self._check_sender(Headers(scope=scope), is_public)
                if scope["method"] != "GET":
                    self._take_place(at_end)
                body = await self._read_body(receive, at_end) if scope["method"] != "GET" else b""
            except Refusal as refusal:
                return await refusal.response(scope["path"])(scope, receive, send)
            if body is not None:
                scope["state"] = {"body": body, "owner": owner, "at_end": at_end}
                await self._run_while_connected(scope, receive, send)

    def _check_sender(self, headers: Headers, is_public: bool) -> str:
        """Gives its key. If none is set any passes, and different ones still share nothing."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        sent = [bearer] * (scheme.lower() == "bearer") + headers.getlist("x-api-key")[:1]
        if keys := self._access.keys:
            sent = [
                key
                for key in sent
                if sum(secrets.compare_digest(key.encode("latin-1"), x.encode()) for x in keys)
            ]
            if not (sent or is_public):
                message = "The API key is missing or wrong. Send it as Authorization: Bearer KEY."
                raise Refusal(401, message, code="invalid_api_key")
        elif self._is_local:
            # A web page can reach loopback too, directly or through a name that it controls.
            origin = headers.get("origin", "localhost")
            is_allowed = origin in self._access.origins or _names_loopback(
                origin.rpartition("//")[2]
            )
            if not (is_allowed and _names_loopback(headers.get("host", "localhost"))):
                raise Refusal(
                    403,
                    "Without --api-key, a request's Host must be loopback, and its Origin must be "
                    "loopback or named by --cors.",
                )
        return sent[0] if sent else ""

    def _take_place(self, at_end: ExitStack) -> None:
        if self._open_requests >= (most := self._limits.open_requests):
            message = f"{most} requests are running or waiting, which is the limit. Try again soon."
            raise Refusal(429, message, code="rate_limit_exceeded")
        self._open_requests += 1
        at_end.callback(self._leave_place)

    def _leave_place(self) -> None:
        self._open_requests -= 1

    def _hold(self, nbytes: int) -> None:
        self._held_bytes += nbytes

    def _check_size(self, body: bytearray) -> None:
        limits = self._limits
        if len(body) > limits.body_bytes:
            size = format_size(limits.body_bytes)
            raise Refusal(413, f"The request is over the limit of {size}. Shorten it.")
        if self._held_bytes > limits.held_bytes:
            size = format_size(limits.held_bytes)
            message = f"The open requests have {size} in all, which is the limit. Try again soon."
            raise Refusal(429, message, code="rate_limit_exceeded")

    def _check_values(self, body: bytearray) -> None:
        if sum(map(body.count, b",[{")) > (most := self._limits.body_values):
            message = f"The request has over {most} commas and brackets, which is the limit."
            raise Refusal(413, f"{message} Shorten it.")

    async def _read_body(self, receive: Receive, at_end: ExitStack) -> bytes | None:
        """None if the client has gone."""
        body, limits = bytearray(), self._limits
        at_end.callback(lambda: self._hold(-len(body)))
        try:
            async with asyncio.timeout(limits.body_s):
                while (message := await receive())["type"] == "http.request":
                    body += (part := message.get("body", b""))
                    self._hold(len(part))
                    self._check_size(body)
                    if not message.get("more_body"):
                        self._check_values(body)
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
