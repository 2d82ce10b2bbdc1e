"""OpenAI's `/v1/completions`."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from starlette.responses import Response

from torch_tiers.chat.constraints import Constraint
from torch_tiers.chat.events import End, Text
from torch_tiers.engine.logprobs import TokenLogprob
from torch_tiers.serving import fields
from torch_tiers.serving.answers import Answer, Choice, Piece
from torch_tiers.serving.exchange import Exchange, Json
from torch_tiers.serving.fields import Many
from torch_tiers.serving.protocols import choices
from torch_tiers.serving.service import Ask


def _prompts(given: Any) -> Any:
    is_many = isinstance(given, list) and given and isinstance(given[0], (str, list))
    return given if is_many else [given]


class Request(choices.ChoicesRequest):
    prompt: Annotated[Many[str | Many[int]], BeforeValidator(_prompts)]
    max_tokens: int | None = Field(None, ge=0)
    logprobs: Annotated[
        fields.Alternatives | None, BeforeValidator(lambda x: None if x is False else x)
    ] = None
    echo: bool = False

    def ask(self) -> Ask:
        return Ask(
            self,
            self.prompt,
            "prompt",
            self.max_completion_tokens or self.max_tokens,
            constraint=Constraint(**self.text_constraint),
            alternatives=self.logprobs,
            scores_prompt=self.echo and self.logprobs is not None,
            **self.choice_options,
        )


class _Writer:
    def __init__(self, answer: Answer, request: Request) -> None:
        self._answer, self._request = answer, request
        self._offsets: dict[int, int] = {}
        """For each choice that has begun, where its next token lies in its prompt and text."""

    def whole(self, index: int, choice: Choice) -> Json:
        return self._entry(index, choice.text, choice.logprobs, choice.end.reason)

    def chunks(self, piece: Piece) -> list[Json]:
        text = piece.event.text if isinstance(piece.event, Text) else ""
        reason = piece.event.reason if isinstance(piece.event, End) else None
        return [self._entry(piece.choice, text, piece.logprobs, reason)]

    def _entry(self, index: int, text: str, scored: list[TokenLogprob], reason: str | None) -> Json:
        request, first = self._request, None
        if index not in self._offsets and (request.echo or request.logprobs is not None):
            given = request.prompt[index // request.n]
            if not isinstance(given, str):
                tokenizer = self._answer.service.template.tokenizer
                given = tokenizer.decode(given, clean_up_tokenization_spaces=False)
            self._offsets[index] = 0 if request.echo else len(given)
            if request.echo:
                text, first = given + text, self._answer.choices[index].prompt.tokens[0]
        logprobs = None if request.logprobs is None else self._columns(index, first, scored)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _columns(self, index: int, first: int | None, scored: list[TokenLogprob]) -> Json:
        """`first` is a prompt's first token, which nothing predicts."""
        service, offsets = self._answer.service, []
        unscored = [] if first is None else [first]
        tokens = [*unscored, *(each.token for each in scored)]
        for token in tokens:
            offsets.append(self._offsets[index])
            # A character counts at its first byte.
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in service.bytes_of(token))
        likeliest = [
            {
                choices.token_text(service, token): choices.finite(logprob)
                for token, logprob in [*each.likeliest, (each.token, each.logprob)]
            }
            for each in scored
        ]
        gap = [None] * len(unscored)
        return {
            "tokens": [choices.token_text(service, token) for token in tokens],
            "token_logprobs": [*gap, *(choices.finite(each.logprob) for each in scored)],
            "top_logprobs": [*gap, *likeliest],
            "text_offset": offsets,
        }


async def complete(exchange: Exchange) -> Response:
    request = Request.read(exchange.body)
    writer = _Writer(answer := await exchange.answer(request.ask()), request)
    names = "cmpl-", "text_completion"
    return await choices.respond(answer, request, names, writer.whole, writer.chunks)
