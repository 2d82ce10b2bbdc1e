"""One request as a protocol sees it, and the ways to respond."""

from __future__ import annotations

import json
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response, StreamingResponse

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

    def spelled(event: Json) -> str:
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {json.dumps(event)}\n\n"

    async def lines() -> AsyncIterator[str]:
        try:
            async for events in batches:
                yield "".join(map(spelled, events))
            yield last
        except Refusal as refusal:
            yield spelled(failure(refusal))

    return StreamingResponse(lines(), 200, {"Cache-Control": "no-cache"}, "text/event-stream")
