"""What OpenAI's protocols share: the fields of a request for choices, and their envelope."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator
from starlette.responses import Response

from torch_tiers.engine.logprobs import TokenLogprob
from torch_tiers.serving.answers import Answer, Choice, Piece
from torch_tiers.serving.exchange import Json, event_stream, json_response, new_id
from torch_tiers.serving.fields import MOST_CHOICES, Count, Part, Sampled, Stops
from torch_tiers.serving.service import Service

# JSON has no infinity. This is OpenAI's stand-in.
_LEAST_LOGPROB = -9999.0


class _StreamOptions(Part):
    include_usage: bool | None = None


class _Named(Part):
    content: Json | None = Field(None, alias="schema")


class Format(_Named):
    """The schema is under `json_schema` in a chat, and beside the type in a response."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Named | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and (self.json_schema or self).content is None:
            raise ValueError('the type json_schema needs a schema, under the key "schema"')
        return self

    @property
    def wanted(self) -> Json | None:
        given = (self.json_schema or self).content
        if self.type == "text":
            return None
        return {"type": "object"} if given is None else given


class ChoicesRequest(Sampled):
    stream_options: _StreamOptions | None = None
    max_completion_tokens: Count | None = None
    stop: Stops = Field(default_factory=list)
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field(default_factory=dict, fail_fast=True)
    response_format: Format | None = None
    json_schema: Json | None = None
    grammar: str = ""

    @model_validator(mode="after")
    def _has_one_constraint(self) -> Self:
        schemas = self.response_format and self.response_format.wanted, self.json_schema
        if sum(each is not None for each in schemas) + bool(self.grammar) > 1:
            raise ValueError("give only one of response_format, json_schema and grammar")
        return self

    @property
    def text_constraint(self) -> dict[str, Any]:
        schema = self.response_format and self.response_format.wanted
        return {
            "schema": self.json_schema if schema is None else schema,
            "gbnf": self.grammar or None,
        }

    @property
    def choice_options(self) -> dict[str, Any]:
        biases = {int(token): bias for token, bias in self.logit_bias.items()}
        return {"stops": self.stop, "count": self.n, "logit_bias": biases}


async def respond(
    answer: Answer,
    request: ChoicesRequest,
    names: tuple[str, str],
    whole: Callable[[int, Choice], Json],
    chunks: Callable[[Piece], Iterable[Json]],
    openings: Iterable[Json] = (),
) -> Response:
    """`names` are the start of the id, and the `object`."""
    head = {"id": new_id(names[0]), "object": names[1], "created": int(time.time())}
    head["model"] = answer.service.name
    if not request.stream:
        await answer.finish()
        choices = [whole(*each) for each in enumerate(answer.choices)]
        return json_response(head | {"choices": choices, "usage": _usage(answer)})

    async def events() -> AsyncIterator[list[Json]]:
        yield [head | {"choices": [each]} for each in openings]
        async for pieces in answer.pieces():
            yield [head | {"choices": [each]} for piece in pieces for each in chunks(piece)]
        if request.stream_options and request.stream_options.include_usage:
            yield [head | {"choices": [], "usage": _usage(answer)}]

    return event_stream(events(), lambda refusal: refusal.for_openai, "[DONE]")


def token_text(service: Service, token: int) -> str:
    """A part of a character is spelled as OpenAI does, so that no two tokens look alike."""
    own = service.bytes_of(token)
    try:
        return own.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in own)


def finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


def listed_logprobs(service: Service, logprobs: list[TokenLogprob]) -> list[Json]:
    """As a chat and a response have them. The token that ends the answer is no part of its text."""

    def entry(token: int, logprob: float) -> Json:
        spelling = {"token": token_text(service, token), "bytes": list(service.bytes_of(token))}
        return spelling | {"logprob": finite(logprob)}

    ends = service.worker.scheduler.engine.end_tokens if logprobs else frozenset()
    return [
        entry(token, logprob) | {"top_logprobs": [entry(*each) for each in likeliest]}
        for token, logprob, likeliest in logprobs
        if token not in ends
    ]


def _usage(answer: Answer) -> Json:
    usage = answer.usage
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.answer,
        "total_tokens": usage.prompt + usage.answer,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.thought},
    }
