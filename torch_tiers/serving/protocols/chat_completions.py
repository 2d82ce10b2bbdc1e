"""OpenAI's `/v1/chat/completions`."""

from __future__ import annotations

import collections
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field
from starlette.responses import Response

from torch_tiers.chat.events import Call, Text, Thought
from torch_tiers.chat.template import Chat
from torch_tiers.engine.logprobs import TokenLogprob
from torch_tiers.serving import fields
from torch_tiers.serving.answers import Choice, Piece
from torch_tiers.serving.exchange import Exchange, Json
from torch_tiers.serving.fields import Many, Part
from torch_tiers.serving.protocols import choices
from torch_tiers.serving.refusal import Refusal
from torch_tiers.serving.service import Ask, tool_constraint


class _Text(Part):
    type: Literal["text"]
    text: str


class _Url(Part):
    url: fields.DataUrl


class _Picture(Part):
    type: Literal["image_url"]
    image_url: Annotated[_Url, BeforeValidator(lambda x: {"url": x} if isinstance(x, str) else x)]


class _Called(Part):
    name: str
    arguments: fields.Arguments


class _Call(Part):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Called


class _Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        Many[Annotated[_Text | _Picture, Field(discriminator="type")]], fields.as_parts("text")
    ] = Field(default_factory=list)
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Many[_Call] | None = None
    # Other providers' ways to give a call and to have a message continued.
    function_call: None = None
    prefix: Literal[False] | None = None

    def plain(self) -> Json:
        parts = [
            each.text if isinstance(each, _Text) else each.image_url.url for each in self.content
        ]
        role = "system" if self.role == "developer" else self.role
        rest = self.model_dump(exclude_none=True, exclude={"content", "prefix"})
        return rest | {"role": role, "content": fields.joined(parts)}


class _Function(Part):
    model_config = ConfigDict(extra="allow")
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Tool(Part):
    type: Literal["function"]
    function: _Function


class Request(choices.ChoicesRequest):
    messages: Many[_Message] = Field(min_length=1, max_length=fields.MOST_MESSAGES)
    max_tokens: fields.Count | None = None
    tools: Many[_Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    documents: Many[dict[str, Any]] = Field(default_factory=list)
    logprobs: bool = False
    top_logprobs: fields.Alternatives = 0
    reasoning_effort: str | None = None
    chat_template_kwargs: fields.TemplateOptions = fields.TemplateOptions()
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def ask(self) -> Ask:
        if self.add_generation_prompt == self.continue_final_message:
            message = "add_generation_prompt must be the opposite of continue_final_message."
            raise Refusal(400, message, param="add_generation_prompt")
        choice, name = self.tool_choice, None
        if isinstance(choice, _Tool):
            name, choice = choice.function.name, "required"
        tools = [each.model_dump(exclude_none=True) for each in self.tools if choice != "none"]
        chat = Chat(
            [each.plain() for each in self.messages],
            tools,
            self.documents,
            enable_thinking=self.chat_template_kwargs.enable_thinking,
            reasoning_effort=self.reasoning_effort or self.chat_template_kwargs.reasoning_effort,
            continue_final_message=self.continue_final_message,
        )
        return Ask(
            self,
            chat,
            "messages",
            self.max_completion_tokens or self.max_tokens,
            constraint=tool_constraint(
                tools, choice, name, self.parallel_tool_calls, **self.text_constraint
            ),
            alternatives=self.top_logprobs if self.logprobs or self.top_logprobs else None,
            **self.choice_options,
        )


async def complete(exchange: Exchange) -> Response:
    request = Request.read(exchange.body)
    answer, calls = await exchange.answer(request.ask()), collections.Counter[int]()

    def entry(index: int, own: Json, logprobs: list[TokenLogprob], reason: str | None) -> Json:
        listed = {"content": choices.listed_logprobs(exchange.service, logprobs)}
        return {
            "index": index,
            **own,
            "logprobs": listed if logprobs else None,
            "finish_reason": reason,
        }

    def whole(index: int, choice: Choice) -> Json:
        message: Json = {"role": "assistant", "content": choice.text}
        if choice.thought:
            message["reasoning_content"] = choice.thought
        if choice.calls:
            message["tool_calls"] = list(map(_call, choice.calls))
            message["content"] = choice.text.strip() or None
        return entry(index, {"message": message}, choice.logprobs, choice.end.reason)

    def chunks(piece: Piece) -> list[Json]:
        (index, event, logprobs), delta, reason = piece, Json(), None
        if isinstance(event, (Thought, Text)):
            delta = {"content" if isinstance(event, Text) else "reasoning_content": event.text}
        elif isinstance(event, Call):
            delta = {"tool_calls": [{"index": calls[index], **_call(event)}]}
            calls[index] += 1
        else:
            reason = event.reason
        return [entry(index, {"delta": delta}, logprobs, reason)]

    opening = {"delta": {"role": "assistant", "content": ""}}
    openings = [entry(index, opening, [], None) for index in range(request.n)]
    kind = "chat.completion.chunk" if request.stream else "chat.completion"
    return await choices.respond(answer, request, ("chatcmpl-", kind), whole, chunks, openings)


def _call(call: Call) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
