"""Turns a request into a job for the engine, and the job's text into OpenAI's answer."""

from __future__ import annotations

import asyncio
import json
import random
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from torch_tiers.chat.replies import Delta, ReplyParser, hidden_tokens, response_template
from torch_tiers.chat.text import AnswerText
from torch_tiers.serving.engine import Engine
from torch_tiers.serving.job import End, Job
from torch_tiers.serving.protocol import ChatRequest, CompletionRequest, Refusal
from torch_tiers.serving.sampling import Sampler, Sampling

_FAULTS = {
    "failed": (500, "The model failed on this request. The server's log has the cause."),
    "shutdown": (503, "The server is shutting down."),
}


@dataclass(frozen=True)
class Service:
    """The model, and what holds where a request says nothing."""

    name: str
    engine: Engine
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

    def __init__(self, service: Service, request: ChatRequest | CompletionRequest) -> None:
        service.check_name(request.model)
        engine, tokenizer = service.engine, service.tokenizer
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
        _check_prompt(prompt, engine, "messages" if self._is_chat else "prompt")

        self._parser = ReplyParser(tokenizer, template, prompt, tools)
        self._events: asyncio.Queue[str | End] = asyncio.Queue()
        loop, events = asyncio.get_running_loop(), self._events
        asked = request.max_completion_tokens or request.max_tokens or service.max_tokens
        seed = service.seeds.getrandbits(63) if request.seed is None else request.seed
        hidden, after = hidden_tokens(tokenizer, template), [] if self._is_chat else prompt
        self.job = Job(
            prompt,
            min(asked or engine.context, engine.context - len(prompt)),
            Sampler(service.sampling.updated(request), seed),
            AnswerText(tokenizer, hidden, request.stop, after),
            lambda event: loop.call_soon_threadsafe(events.put_nowait, event),
        )
        self._reason = ""
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "chat.completion" if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": service.name,
        }

    async def whole(self) -> dict[str, Any]:
        deltas = [delta async for delta in self._deltas()]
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
            async for delta in self._deltas():
                yield chunk(delta)
        except Refusal as refusal:
            yield _event(refusal.body)
            return
        yield chunk({}, self._reason)
        if (options := self._request.stream_options) and options.include_usage:
            yield _event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    async def _deltas(self) -> AsyncIterator[Delta]:
        while isinstance(event := await self._events.get(), str):
            for delta in self._parser.feed(event):
                yield delta
        if event.reason in _FAULTS:
            raise Refusal(*_FAULTS[event.reason])
        for delta in self._parser.feed(None):
            yield delta
        has_called = self._parser.has_calls and event.reason == "stop"
        self._reason = "tool_calls" if has_called else event.reason

    def _usage(self) -> dict[str, Any]:
        prompt, answer = len(self.job.prompt), len(self.job.answer)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": answer,
            "total_tokens": prompt + answer,
            "prompt_tokens_details": {"cached_tokens": self.job.reused_tokens},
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


def _check_prompt(prompt: list[int], engine: Engine, param: str) -> None:
    if not prompt:
        raise Refusal(400, "The prompt is empty.", param=param)
    if len(prompt) >= engine.context:
        message = (
            f"The prompt has {len(prompt)} tokens, and the context holds {engine.context} with the "
            f"answer. Shorten {param}."
        )
        raise Refusal(400, message, param=param, code="context_length_exceeded")
    count = len(engine.model.get_input_embeddings().weight)
    if not 0 <= min(prompt) <= max(prompt) < count:
        raise Refusal(400, f"This model's tokens are 0 to {count - 1}.", param=param)
