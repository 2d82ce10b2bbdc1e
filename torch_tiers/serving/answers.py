"""Turns a request into a sequence for the engine, and its text into OpenAI's answer."""

from __future__ import annotations

import asyncio
import json
import logging
import random
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import torch
from jinja2 import TemplateError

from torch_tiers.chat.replies import Delta, ReplyParser, hidden_tokens, response_template
from torch_tiers.chat.reply import End, Reply, stop_strings
from torch_tiers.chat.text import AnswerText
from torch_tiers.engine.engine import check_prompt
from torch_tiers.engine.sampling import Sampling
from torch_tiers.engine.sequence import Sequence
from torch_tiers.errors import TiersError
from torch_tiers.serving.protocol import ChatRequest, CompletionRequest, Refusal
from torch_tiers.serving.worker import ShutDown, Worker

_log = logging.getLogger(__name__)
# Waking the HTTP thread takes a core from the model, so quick tokens are sent a few at a time.
_SEND_EVERY_S = 0.025


@dataclass(frozen=True)
class Service:
    """The model, and what holds where a request says nothing."""

    name: str
    worker: Worker
    tokenizer: Any
    sampling: Sampling
    seeds: random.Random
    max_tokens: int | None = None
    system: str | None = None

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"This server has only the model {self.name!r}."
            raise Refusal(404, message, param="model", code="model_not_found")


class Answer:
    """It is made on the event loop, and raises `Refusal` if the request cannot be answered."""

    def __init__(
        self, service: Service, request: ChatRequest | CompletionRequest, owner: str
    ) -> None:
        """Only the requests of one `owner` share prefixes."""
        service.check_name(request.model)
        engine, context, tokenizer = (
            service.worker.scheduler.engine,
            service.worker.context,
            service.tokenizer,
        )
        self._request, self._is_chat = request, isinstance(request, ChatRequest)
        tools = template = None
        if isinstance(request, ChatRequest):
            if request.tools and request.tool_choice != "none":
                tools = [tool.model_dump() for tool in request.tools]
            prompt = _chat_prompt(service, request, tools)
            if (template := response_template(tokenizer, tools)) is None and tools:
                message = "This model's chat template has no known form of tool calls. Drop tools."
                raise Refusal(400, message, param="tools")
        else:
            given = request.prompt
            prompt = tokenizer.encode(given, verbose=False) if isinstance(given, str) else given
        _check_prompt(prompt, service.worker, "messages" if self._is_chat else "prompt")

        self._parser = ReplyParser(tokenizer, template, prompt, tools)
        self._events: asyncio.Queue[list[str | End]] = asyncio.Queue()
        self._loop, self._sent_s = asyncio.get_running_loop(), 0.0
        self._unsent: list[str | End] = []
        asked = request.max_completion_tokens or request.max_tokens or service.max_tokens
        most = min(asked or context, context - len(prompt))
        seed = service.seeds.getrandbits(63) if request.seed is None else request.seed
        generator = torch.Generator().manual_seed(seed)
        sampler = engine.sampler(prompt, service.sampling.updated(request), generator)
        hidden, after = hidden_tokens(tokenizer, template), [] if self._is_chat else prompt
        text = AnswerText(tokenizer, hidden, [*request.stop, *stop_strings(engine.model)], after)
        self._reply = Reply(engine, text, most, self._send)
        self.sequence = Sequence(prompt, len(prompt) + most, sampler, self._reply, owner)
        self._reason = ""
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "chat.completion" if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": service.name,
        }

    async def whole(self) -> dict[str, Any]:
        deltas = [delta async for some in self._deltas() for delta in some]
        content, reasoning = (
            "".join(delta.get(key, "") for delta in deltas)
            for key in ("content", "reasoning_content")
        )
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls := [call for delta in deltas for call in delta.get("tool_calls", ())]:
            message["tool_calls"] = [{k: v for k, v in c.items() if k != "index"} for c in calls]
            message["content"] = content.strip() or None
        choice = {"message": message} if self._is_chat else {"text": content}
        return self._head | {"choices": [_choice(choice, self._reason)], "usage": self._usage()}

    async def streamed(self) -> AsyncIterator[str]:
        """Server-sent events."""
        head = self._head | ({"object": "chat.completion.chunk"} if self._is_chat else {})

        def chunk(delta: Delta, reason: str | None = None) -> str:
            choice = {"delta": delta} if self._is_chat else {"text": delta.get("content", "")}
            return _event(head | {"choices": [_choice(choice, reason)]})

        if self._is_chat:
            yield chunk({"role": "assistant", "content": ""})
        try:
            async for deltas in self._deltas():
                yield "".join(map(chunk, deltas))
        except Refusal as refusal:
            yield _event(refusal.body)
            return
        yield chunk({}, self._reason)
        if (options := self._request.stream_options) and options.include_usage:
            yield _event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _send(self, event: str | End) -> None:
        """Runs on the model's thread."""
        self._unsent.append(event)
        is_due = self._request.stream and time.monotonic() >= self._sent_s + _SEND_EVERY_S
        if is_due or isinstance(event, End):
            self._loop.call_soon_threadsafe(self._events.put_nowait, self._unsent)
            self._unsent, self._sent_s = [], time.monotonic()

    async def _deltas(self) -> AsyncIterator[list[Delta]]:
        """Those that have come together."""
        event: str | End = ""
        while isinstance(event, str):
            *pieces, event = await self._events.get()
            texts = (each for each in (*pieces, event) if isinstance(each, str))
            yield [delta for text in texts for delta in self._parser.feed(text)]
        if isinstance(event.error, ShutDown):
            raise Refusal(503, "The server is shutting down.")
        if event.error is not None:
            _log.error("A request failed.", exc_info=event.error)
            raise Refusal(500, "The model failed on this request. The server's log has the cause.")
        yield self._parser.feed(None)
        has_called = self._parser.has_calls and event.reason == "stop"
        self._reason = "tool_calls" if has_called else event.reason

    def _usage(self) -> dict[str, Any]:
        prompt, answer = self.sequence.prompt_tokens, len(self._reply.tokens)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": answer,
            "total_tokens": prompt + answer,
            "prompt_tokens_details": {"cached_tokens": self.sequence.reused},
        }


def _choice(fields: dict[str, Any], reason: str | None) -> dict[str, Any]:
    return {"index": 0, **fields, "logprobs": None, "finish_reason": reason}


def _event(body: dict[str, Any]) -> str:
    return f"data: {json.dumps(body)}\n\n"


def _chat_prompt(service: Service, request: ChatRequest, tools: Any) -> list[int]:
    if not service.tokenizer.chat_template:
        message = "This model has no chat template. Use /v1/completions."
        raise Refusal(400, message, param="messages")
    messages = [message.model_dump(exclude_none=True) for message in request.messages]
    if service.system is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": service.system})
    given = request.chat_template_kwargs
    options = given.model_dump(exclude_none=True) if given else {}
    options |= {"add_generation_prompt": True, "tokenizer_kwargs": {"verbose": False}}
    try:
        encoded = service.tokenizer.apply_chat_template(messages, tools=tools, **options)
    except (TemplateError, TypeError, ValueError, LookupError) as error:
        message = f"The model's chat template does not take these messages: {error}"
        raise Refusal(400, message, param="messages") from None
    return encoded["input_ids"]


def _check_prompt(prompt: list[int], worker: Worker, param: str) -> None:
    if len(prompt) >= worker.context:
        message = (
            f"The prompt has {len(prompt)} tokens, and the context holds {worker.context} with the "
            f"answer. Shorten {param}."
        )
        raise Refusal(400, message, param=param, code="context_length_exceeded")
    try:
        check_prompt(worker.scheduler.engine.model, prompt)
    except TiersError as error:
        raise Refusal(400, str(error), param=param) from None
