"""OpenAI's requests and errors."""

from __future__ import annotations

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

MOST_STOPS, LONGEST_STOP = 16, 256
# Fields that would change the answer, with the values that ask for nothing. Others are ignored.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (False,),
    "logit_bias": ({},),
    "functions": ([],),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "modalities": (["text"],),
}


class Refusal(Exception):
    """An error for the client."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)


class _StreamOptions(_Strict):
    include_usage: bool | None = None


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else [] if value is None else value


def _text_of(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    if not all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        raise ValueError("only parts of the type text are served")
    return "\n".join(part["text"] for part in content)


def _parsed(arguments: Any) -> Any:
    """Chat templates take a call's arguments as an object."""
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _only_prompt(prompt: Any) -> Any:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], (str, list)):
        if len(prompt) > 1:
            raise ValueError("send each prompt as a request of its own, and they are batched")
        return prompt[0]
    return prompt


class Request(_Strict):
    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]],
        Field(max_length=MOST_STOPS),
        BeforeValidator(_listed),
    ] = []
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    temperature: float | None = Field(None, ge=0, le=100)
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            place, why = ".".join(map(str, first["loc"])), first["msg"]
            message = f"{place or 'The body'}: {why.removeprefix('Value error, ')}."
            raise Refusal(400, message, param=place or None) from None
        for name, idle in _UNSUPPORTED.items():
            if getattr(request, name, None) not in (None, *idle):
                takes = " or ".join(map(json.dumps, idle))
                message = f"{name} can only be {takes} here, or be left out."
                raise Refusal(400, message, param=name, code="unsupported_value")
        return request


class _Called(_Strict):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_parsed)]


class _Call(_Strict):
    function: _Called


class _Message(_Strict):
    role: Annotated[
        Literal["system", "user", "assistant", "tool"],
        BeforeValidator(lambda role: "system" if role == "developer" else role),
    ]
    content: Annotated[str, BeforeValidator(_text_of)] = ""
    tool_calls: list[_Call] | None = None


class _Function(_Strict):
    name: str


class _Tool(_Strict):
    type: Literal["function"]
    function: _Function


class _TemplateOptions(_Strict):
    # Other keywords of `apply_chat_template` would let a client bring its own template.
    model_config = ConfigDict(extra="forbid")
    enable_thinking: bool | None = None


class ChatRequest(Request):
    chat_template_kwargs: _TemplateOptions | None = None
    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    tool_choice: Any = None


class CompletionRequest(Request):
    prompt: Annotated[str | list[int], BeforeValidator(_only_prompt)]
