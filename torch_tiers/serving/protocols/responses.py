"""OpenAI's `/v1/responses`. Nothing is stored, so a client sends the whole conversation."""

from __future__ import annotations

import copy
import itertools
import time
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field
from starlette.responses import Response

from torch_tiers.chat.events import Call, End, Text, Thought
from torch_tiers.chat.template import Chat
from torch_tiers.serving import fields
from torch_tiers.serving.answers import Answer, Piece
from torch_tiers.serving.exchange import Exchange, Json, event_stream, json_response, new_id
from torch_tiers.serving.fields import Many, Part, Settings
from torch_tiers.serving.protocols.choices import Format, listed_logprobs
from torch_tiers.serving.refusal import Refusal
from torch_tiers.serving.service import Ask, tool_constraint


class _Text(Part):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class _Picture(Part):
    type: Literal["input_image"]
    image_url: fields.DataUrl


_Content = Annotated[
    Many[Annotated[_Text | _Picture, Field(discriminator="type")]], fields.as_parts("input_text")
]


class _Message(Part):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Reasoning(Part):
    type: Literal["reasoning"]
    content: _Content = Field(default_factory=list)


class _Call(Part):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: fields.Arguments


class _Result(Part):
    type: Literal["function_call_output"]
    call_id: str
    output: _Content


def _typed(item: Any) -> Any:
    return {"type": "message"} | item if isinstance(item, dict) else item


_Item = Annotated[
    _Message | _Reasoning | _Call | _Result, Field(discriminator="type"), BeforeValidator(_typed)
]


class _Tool(Part):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _TextOptions(Settings):
    format: Format | None = None


class _ReasoningOptions(Settings):
    # The thought itself is returned, and says all that a summary would.
    ignored: ClassVar[set[str]] = {"summary", "generate_summary"}
    effort: str | None = None


class Request(fields.Sampled):
    ignored: ClassVar[set[str]] = fields.Sampled.ignored | {"stream_options"}
    input: Annotated[
        Many[_Item],
        Field(min_length=1, max_length=fields.MOST_MESSAGES),
        BeforeValidator(lambda x: [{"role": "user", "content": x}] if isinstance(x, str) else x),
    ]
    instructions: str | None = None
    max_output_tokens: fields.Count | None = None
    tools: Many[_Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: Many[str] = Field(default_factory=list)
    top_logprobs: fields.Alternatives = 0
    chat_template_kwargs: fields.TemplateOptions = fields.TemplateOptions()

    def ask(self) -> Ask:
        choice, name = self.tool_choice, None
        if isinstance(choice, _Tool):
            name, choice = choice.name, "required"
        tools = [
            {"type": "function", "function": each.model_dump(exclude_none=True, exclude={"type"})}
            for each in self.tools
            if choice != "none"
        ]
        chat = Chat(
            self._messages(),
            tools,
            enable_thinking=self.chat_template_kwargs.enable_thinking,
            reasoning_effort=self.reasoning.effort or self.chat_template_kwargs.reasoning_effort,
        )
        schema = self.text.format and self.text.format.wanted
        is_scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        return Ask(
            self,
            chat,
            "input",
            self.max_output_tokens,
            constraint=tool_constraint(
                tools, choice, name, self.parallel_tool_calls, schema=schema
            ),
            alternatives=self.top_logprobs if is_scored else None,
        )

    def _messages(self) -> list[Json]:
        """A thought, a text and the calls that follow it are one turn of the assistant."""
        found: list[Json] = []
        if self.instructions:
            found.append({"role": "system", "content": self.instructions})
        for item in self.input:
            if isinstance(item, _Result):
                content = _plain(item.output)
                found.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
            elif isinstance(item, _Message) and item.role != "assistant":
                role = "user" if item.role == "user" else "system"
                found.append({"role": role, "content": _plain(item.content)})
            else:
                is_open = bool(found) and found[-1]["role"] == "assistant"
                if not is_open or (found[-1]["content"] and not isinstance(item, _Call)):
                    found.append({"role": "assistant", "content": ""})
                _add_to_turn(found[-1], item)
        return found


def _plain(content: list[_Text | _Picture]) -> Any:
    return fields.joined([x.text if isinstance(x, _Text) else x.image_url for x in content])


def _add_to_turn(turn: Json, item: _Message | _Reasoning | _Call) -> None:
    if isinstance(item, _Call):
        function = {"name": item.name, "arguments": item.arguments}
        call = {"id": item.call_id, "type": "function", "function": function}
        turn.setdefault("tool_calls", []).append(call)
    elif isinstance(item, _Message):
        turn["content"] = _plain(item.content)
    elif texts := [each.text for each in item.content if isinstance(each, _Text)]:
        turn["reasoning_content"] = "\n".join(texts)


class _Writer:
    """Builds the response from events. A client that does not stream gets what they end with."""

    def __init__(self, answer: Answer, request: Request) -> None:
        self._answer, self._numbers = answer, itertools.count()
        self._output: list[Json] = []
        self._part: Json | None = None
        """The text of the last item, while that is being written."""
        repeated = {"instructions", "max_output_tokens", "temperature", "top_p", "tools"}
        self.response: Json = {
            **request.model_dump(include=repeated | {"tool_choice", "parallel_tool_calls"}),
            **{"id": new_id("resp_"), "object": "response", "created_at": int(time.time())},
            **{"model": answer.service.name, "status": "in_progress", "store": False},
            **{"output": [], "error": None, "incomplete_details": None, "usage": None},
        }

    async def events(self) -> AsyncIterator[list[Json]]:
        yield [self._event(name, response=self.response) for name in ("created", "in_progress")]
        async for pieces in self._answer.pieces():
            yield [event for piece in pieces for event in self._events_of(piece)]

    def failure(self, refusal: Refusal) -> Json:
        code = "server_error" if refusal.status >= 500 else "invalid_prompt"
        failed = {"status": "failed", "error": {"code": code, "message": str(refusal)}}
        return self._event("failed", response=self.response | failed)

    def _events_of(self, piece: Piece) -> Iterator[Json]:
        if isinstance(event := piece.event, (Thought, Text)):
            kind = "output_text" if isinstance(event, Text) else "reasoning_text"
            if self._part is None or self._part["type"] != kind:
                yield from self._close("completed")
                yield from self._open(kind)
            assert self._part is not None
            self._part["text"] += event.text
            more = {}
            if isinstance(event, Text):
                more["logprobs"] = listed_logprobs(self._answer.service, piece.logprobs)
                self._part["logprobs"] += more["logprobs"]
            yield self._of_item(f"{kind}.delta", content_index=0, delta=event.text, **more)
        elif isinstance(event, Call):
            yield from self._close("completed")
            yield from self._call(event)
        else:
            yield from self._end(event)

    def _open(self, kind: str) -> Iterator[Json]:
        if kind == "output_text":
            item: Json = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
            part: Json = {"type": kind, "text": "", "annotations": [], "logprobs": []}
        else:
            item = {"id": new_id("rs_"), "type": "reasoning", "summary": []}
            part = {"type": kind, "text": ""}
        yield self._begin_item(item | {"content": []})
        yield self._of_item("content_part.added", content_index=0, part=part)
        self._part = copy.deepcopy(part)

    def _close(self, status: str) -> Iterator[Json]:
        part, self._part = self._part, None
        if part is not None:
            own = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._of_item(f"{part['type']}.done", content_index=0, **own)
            yield self._of_item("content_part.done", content_index=0, part=part)
            yield self._end_item(status, content=[part])

    def _call(self, call: Call) -> Iterator[Json]:
        item = {"id": new_id("fc_"), "type": "function_call", "call_id": call.id, "name": call.name}
        yield self._begin_item(item | {"arguments": ""})
        yield self._of_item("function_call_arguments.delta", delta=call.arguments)
        yield self._of_item(
            "function_call_arguments.done", name=call.name, arguments=call.arguments
        )
        yield self._end_item("completed", arguments=call.arguments)

    def _end(self, end: End) -> Iterator[Json]:
        status = "incomplete" if end.reason == "length" else "completed"
        if not self._output:
            yield from self._open("output_text")
        yield from self._close(status)
        usage = self._answer.usage
        self.response = self.response | {"status": status, "output": self._output}
        self.response["usage"] = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.answer,
            "output_tokens_details": {"reasoning_tokens": usage.thought},
            "total_tokens": usage.prompt + usage.answer,
        }
        if status == "incomplete":
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield self._event(status, response=self.response)

    def _begin_item(self, item: Json) -> Json:
        self._output.append(item := item | {"status": "in_progress"})
        return self._event("output_item.added", output_index=len(self._output) - 1, item=item)

    def _end_item(self, status: str, **content: Any) -> Json:
        self._output[-1] = item = self._output[-1] | content | {"status": status}
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _of_item(self, name: str, /, **own: Any) -> Json:
        place = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        return self._event(name, **place, **own)

    def _event(self, name: str, /, **own: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **own}


async def respond(exchange: Exchange) -> Response:
    request = Request.read(exchange.body)
    writer = _Writer(await exchange.answer(request.ask()), request)
    if request.stream:
        return event_stream(writer.events(), writer.failure)
    async for _ in writer.events():
        pass
    return json_response(writer.response)
