"""`/tokenize` and `/detokenize`, with the fields of both llama.cpp and vLLM."""

from __future__ import annotations

from typing import Any

from pydantic import AliasChoices, ConfigDict, Field
from starlette.responses import Response

from torch_tiers.chat.tokenizing import check_text, encode
from torch_tiers.engine.engine import check_prompt
from torch_tiers.serving.answers import make_room_for, prompts_of, refusing
from torch_tiers.serving.exchange import Exchange, json_response
from torch_tiers.serving.fields import Body, Many
from torch_tiers.serving.protocols import chat_completions
from torch_tiers.serving.refusal import Refusal
from torch_tiers.serving.service import Ask, check_name


class _Text(Body):
    prompt: str | None = None
    content: str | None = None
    add_special_tokens: bool | None = Field(
        None, validation_alias=AliasChoices("add_special_tokens", "add_special")
    )


class _Kind(Body):
    model_config = ConfigDict(extra="ignore")
    messages: Any = None


class _Tokens(Body):
    tokens: Many[int]


async def tokens_of(exchange: Exchange, ask: Ask) -> list[int]:
    """The prompt that such a request would have."""
    check_name(ask.settings.model, (service := exchange.service).name)
    with refusing(ask.given_field):
        (prompt,) = await service.worker.call(lambda: prompts_of(service, ask, len(exchange.body)))
    return prompt.tokens


async def tokenize(exchange: Exchange) -> Response:
    if _Kind.read(exchange.body).messages is not None:
        tokens = await tokens_of(exchange, chat_completions.Request.read(exchange.body).ask())
    else:
        tokens = await _text_tokens(exchange, _Text.read(exchange.body))
    context = exchange.service.worker.context
    return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": context})


async def _text_tokens(exchange: Exchange, request: _Text) -> list[int]:
    check_name(request.model, (service := exchange.service).name)
    if (text := request.content if request.prompt is None else request.prompt) is None:
        raise Refusal(400, "Send a prompt, a content or messages.", param="prompt")
    # vLLM's `prompt` gets the special tokens of a completion, and llama.cpp's `content` none.
    adds = request.add_special_tokens
    adds = request.prompt is not None if adds is None else adds

    def tokenized() -> list[int]:
        make_room_for(service, len(exchange.body))
        check_text(service.template.tokenizer, text, service.worker.context)
        return encode(service.template.tokenizer, text, add_special_tokens=adds)

    with refusing("prompt"):
        return await service.worker.call(tokenized)


async def detokenize(exchange: Exchange) -> Response:
    request, service = _Tokens.read(exchange.body), exchange.service
    check_name(request.model, service.name)
    with refusing("tokens"):
        tokens = request.tokens and check_prompt(
            service.worker.scheduler.engine.model, request.tokens
        )
    text = service.template.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
    return json_response({"prompt": text, "content": text})
