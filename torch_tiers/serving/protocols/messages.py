"""Anthropic's `/v1/messages`."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from starlette.responses import Response

from torch_tiers.chat.events import Call, End, Event, Text, Thought
from torch_tiers.chat.template import Chat
from torch_tiers.serving import fields
from torch_tiers.serving.answers import Answer
from torch_tiers.serving.exchange import Exchange, Json, event_stream, json_response, new_id
from torch_tiers.serving.fields import Many, Part, Settings
from torch_tiers.serving.protocols.choices import Format
from torch_tiers.serving.protocols.tokens import tokens_of
from torch_tiers.serving.service import Ask, tool_constraint

_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}


class _Text(Part):
    type: Literal["text"]
    text: str


class _Source(Part):
    type: Literal["base64"]
    data: fields.Base64


class _Picture(Part):
    type: Literal["image"]
    source: _Source


class _Thought(Part):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _Call(Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _Result(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        Many[Annotated[_Text | _Picture, Field(discriminator="type")]], fields.as_parts("text")
    ] = Field(default_factory=list)
    is_error: bool | None = None

    def plain(self) -> Json:
        # Chat templates have no such flag.
        opening = [_Text(type="text", text="Error:")] if self.is_error else []
        content = _plain([*opening, *self.content])
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


_Block = Annotated[_Text | _Picture | _Thought | _Call | _Result, Field(discriminator="type")]


class _Message(Part):
    role: Literal["system", "user", "assistant"]
    content: Annotated[Many[_Block], fields.as_parts("text")]

    def plain(self) -> list[Json]:
        """Each result of a tool is a message of its own, ahead of what else the user says."""
        results = [each.plain() for each in self.content if isinstance(each, _Result)]
        own: Json = {"role": self.role, "content": _plain(self.content)}
        if thought := "".join(x.thinking for x in self.content if isinstance(x, _Thought)):
            own["reasoning_content"] = thought
        for call in (each for each in self.content if isinstance(each, _Call)):
            function = {"name": call.name, "arguments": call.input}
            own.setdefault("tool_calls", []).append(
                {"id": call.id, "type": "function", "function": function}
            )
        return [*results, own] if own["content"] or not results else results


def _plain(blocks: list[Any]) -> Any:
    shown = (each for each in blocks if isinstance(each, (_Text, _Picture)))
    return fields.joined([x.text if isinstance(x, _Text) else x.source.data for x in shown])


class _Tool(Part):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    parameters: Json = Field(alias="input_schema")
    strict: bool | None = None


class _ToolChoice(Part):
    type: Literal["auto", "none", "any", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(Part):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int = Field(default=0, ge=1)


class _Output(Settings):
    effort: str | None = None
    format: Format | None = None


class Request(fields.Sampled):
    # Edits of the context only save a provider's tokens, and the answer is for all that is sent.
    ignored: ClassVar[set[str]] = fields.Sampled.ignored | {"context_management"}
    messages: Many[_Message] = Field(min_length=1, max_length=fields.MOST_MESSAGES)
    system: Annotated[Many[_Text], fields.as_parts("text")] = Field(default_factory=list)
    max_tokens: fields.Count | None = None
    stop_sequences: fields.Stops = Field(default_factory=list)
    tools: Many[_Tool] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _Thinking = _Thinking(type="disabled")
    output_config: _Output = _Output()
    output_format: Format | None = None

    @property
    def thinks(self) -> bool:
        return self.thinking.type != "disabled"

    def ask(self) -> Ask:
        choice, wanted = self.tool_choice, self.output_config.format or self.output_format
        tools = [
            {"type": "function", "function": each.model_dump(exclude_none=True, exclude={"type"})}
            for each in self.tools
            if choice.type != "none"
        ]
        opening = [{"role": "system", "content": _plain(self.system)}] if self.system else []
        chat = Chat(
            [*opening, *(each for message in self.messages for each in message.plain())],
            tools,
            enable_thinking=self.thinks,
            reasoning_effort=self.output_config.effort if self.thinks else None,
            continue_final_message=self.messages[-1].role == "assistant",
        )
        constraint = tool_constraint(
            tools,
            "required" if choice.type == "any" else choice.type,
            choice.name if choice.type == "tool" else None,
            not choice.disable_parallel_tool_use,
            schema=wanted and wanted.wanted,
            thought_tokens=self.thinking.budget_tokens,
        )
        return Ask(self, chat, "messages", self.max_tokens, self.stop_sequences, constraint)


class _Writer:
    """Builds the message from events. A client that does not stream gets what they end with."""

    def __init__(self, answer: Answer, shows_thoughts: bool) -> None:
        self._answer, self._shows_thoughts = answer, shows_thoughts
        self._blocks: list[Json] = []
        self.message: Json = {
            **{"id": new_id("msg_"), "type": "message", "role": "assistant", "content": []},
            **{"model": answer.service.name, "stop_reason": None, "stop_sequence": None},
            "usage": {"input_tokens": answer.usage.prompt, "output_tokens": 0},
        }

    async def events(self) -> AsyncIterator[list[Json]]:
        yield [{"type": "message_start", "message": self.message}]
        async for pieces in self._answer.pieces():
            yield [event for piece in pieces for event in self._events_of(piece.event)]

    def _events_of(self, event: Event) -> Iterator[Json]:
        if isinstance(event, Text):
            yield from self._write("text", event.text)
        elif isinstance(event, Thought):
            # A client that has not asked takes the first block for the text.
            yield from (
                self._write("thinking", event.text, signature="") if self._shows_thoughts else ()
            )
        elif isinstance(event, Call):
            yield from self._open(
                {"type": "tool_use", "id": event.id, "name": event.name, "input": {}}
            )
            self._blocks[-1]["input"] = json.loads(event.arguments)
            yield self._of_block(
                "delta", delta={"type": "input_json_delta", "partial_json": event.arguments}
            )
        else:
            yield from self._end(event)

    def _write(self, kind: str, text: str, **more: str) -> Iterator[Json]:
        if not self._blocks or self._blocks[-1]["type"] != kind:
            yield from self._open({"type": kind, kind: "", **more})
        self._blocks[-1][kind] += text
        yield self._of_block("delta", delta={"type": f"{kind}_delta", kind: text})

    def _open(self, block: Json) -> Iterator[Json]:
        if self._blocks:
            yield self._of_block("stop")
        self._blocks.append(dict(block))
        yield self._of_block("start", content_block=block)

    def _end(self, end: End) -> Iterator[Json]:
        if not self._blocks:
            yield from self._open({"type": "text", "text": ""})
        yield self._of_block("stop")
        stop = end.stop if end.stop in self._answer.ask.stops else None
        reason = "stop_sequence" if stop else _STOP_REASONS.get(end.reason, "end_turn")
        delta, counts = {"stop_reason": reason, "stop_sequence": stop}, self._answer.usage
        usage = {
            "input_tokens": counts.prompt - counts.cached,
            "cache_read_input_tokens": counts.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": counts.answer,
        }
        self.message = self.message | delta | {"content": self._blocks, "usage": usage}
        yield {"type": "message_delta", "delta": delta, "usage": usage}
        yield {"type": "message_stop"}

    def _of_block(self, name: str, **own: Json) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._blocks) - 1, **own}


async def respond(exchange: Exchange) -> Response:
    request = Request.read(exchange.body)
    writer = _Writer(await exchange.answer(request.ask()), request.thinks)
    if request.stream:
        return event_stream(writer.events(), lambda refusal: refusal.for_anthropic)
    async for _ in writer.events():
        pass
    return json_response(writer.message)


async def count_tokens(exchange: Exchange) -> Response:
    tokens = await tokens_of(exchange, Request.read(exchange.body).ask())
    return json_response({"input_tokens": len(tokens)})
