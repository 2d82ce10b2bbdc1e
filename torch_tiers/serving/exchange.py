"""One request as a protocol sees it, and the ways to respond."""

from __future__ import annotations

import json
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from fastapi.sse import EventSourceResponse, format_sse_event
from starlette.responses import Response

from torch_tiers.serving.answers import Answer
from torch_tiers.serving.refusal import Refusal
from torch_tiers.serving.service import Ask, Service

Json = dict[str, Any]


@dataclass(frozen=True)
class Exchange:
    service: Service
    body: bytes
    owner: str
    at_end: ExitStack

    async def answer(self, ask: Ask) -> Answer:
        """It has begun, and is cancelled when the request ends."""
        answer = Answer(self.service, ask, self.owner)
        self.at_end.callback(answer.cancel)
        await answer.start(len(self.body))
        return answer


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def json_response(body: Json) -> Response:
    return Response(json.dumps(body), media_type="application/json")


def event_stream(
    batches: AsyncIterator[list[Json]], failure: Callable[[Refusal], Json], last: str = ""
) -> Response:
    """Server-sent events. One with a `type` is named by it. A failure takes the place of `last`."""

    def spelled(event: Json) -> bytes:
        return format_sse_event(data_str=json.dumps(event), event=event.get("type"))

    async def lines() -> AsyncIterator[bytes]:
        try:
            async for events in batches:
                yield b"".join(map(spelled, events))
            if last:
                yield format_sse_event(data_str=last)
        except Refusal as refusal:
            yield spelled(failure(refusal))

    return EventSourceResponse(lines(), 200, {"Cache-Control": "no-cache"})
