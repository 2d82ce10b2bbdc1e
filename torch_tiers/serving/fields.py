"""What the protocols' requests have in common. A field is obeyed, known to be idle, or refused."""

from __future__ import annotations

import base64
import json
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json

from torch_tiers.serving.refusal import Refusal

MOST_STOPS, LONGEST_STOP = 16, 256
MOST_CHOICES, MOST_ALTERNATIVES, MOST_MESSAGES = 128, 20, 4096
# These say who asks, or how a provider is to bill, store or speed up. No answer depends on them.
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "priority"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"),
    *("cache_prompt", "id_slot", "timings_per_token", "return_progress", "keep_alive", "speed"),
    *("request_id", "session_id", "chat_id", "client_metadata", "inference_geo"),
}
# Settings of OpenAI, llama.cpp and vLLM that are not served, with the value that asks for nothing.
_IDLE: dict[str, Any] = {
    **{"best_of": 1, "modalities": ["text"], "verbosity": "medium", "function_call": "none"},
    **{"background": False, "truncation": "disabled", "echo": False, "logprobs": False, "n": 1},
    **{"typical_p": 1, "tfs_z": 1, "top_a": 0, "mirostat": 0, "dynatemp_range": 0},
    **{"dry_multiplier": 0, "xtc_probability": 0, "repeat_penalty": 1, "length_penalty": 1},
    **{"min_tokens": 0, "ignore_eos": False, "use_beam_search": False, "top_logprobs": 0},
    **{"skip_special_tokens": True, "include_stop_str_in_output": False},
}

_Item = TypeVar("_Item")
# Without this, a list of half a million wrong items would make as many errors.
Many = Annotated[list[_Item], Field(fail_fast=True)]


class Part(BaseModel):
    """Clients send an answer's parts back with all that any provider has added to them."""

    model_config = ConfigDict(strict=True, extra="ignore", allow_inf_nan=False)


class Settings(Part):
    """Any of its fields could change the answer, so one that is not known is refused."""

    model_config = ConfigDict(extra="allow")
    ignored: ClassVar[set[str]] = _IGNORED

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        is_object = isinstance(given, dict)
        return {k: v for k, v in given.items() if v is not None} if is_object else given

    @model_validator(mode="after")
    def _refuse_others(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name not in self.ignored and value not in ("", [], {}, _IDLE.get(name)):
                why = "is not served"
                if name in _IDLE:
                    why = f"can only be {json.dumps(_IDLE[name])} here"
                message = f"{name[:100]} {why}, and could change the answer. Leave it out."
                raise Refusal(400, message, param=name[:100], code="unsupported_parameter")
        return self


class Body(Settings):
    model: str | None = None

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            # Of a union's branches, the one that got furthest says most.
            errors = error.errors(include_url=False, include_input=False)
            same = (each for each in errors if each["loc"][:1] == errors[0]["loc"][:1])
            worst = max(same, key=lambda each: len(each["loc"]))
            place = ".".join(str(step) for step in worst["loc"] if "[" not in str(step))[:200]
            why = worst["msg"].removeprefix("Value error, ")[:300]
            raise Refusal(400, f"{place or 'The body'}: {why}.", param=place or None) from None


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Stops = Annotated[
    Many[Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]],
    Field(max_length=MOST_STOPS),
    BeforeValidator(listed),
]
Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
Count = Annotated[int, Field(ge=1)]


class Sampled(Body):
    """A request for text. `Sampling.updated` reads these by name."""

    stream: bool = False
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    temperature: float | None = Field(None, ge=0, le=100)
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)


class TemplateOptions(Part):
    # Other keywords of `apply_chat_template` would let a client bring its own template.
    model_config = ConfigDict(extra="forbid")
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None


def as_parts(kind: str) -> BeforeValidator:
    """A content that is a string counts as one part of this kind."""
    return BeforeValidator(
        lambda given: [{"type": kind, "text": given}] if isinstance(given, str) else given or []
    )


def joined(parts: list[str | bytes]) -> str | list[str | bytes]:
    """A message's content, which is a list only if it has pictures."""
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def _parsed(arguments: Any) -> Any:
    """Chat templates take a call's arguments as an object."""
    # Unlike Python's, this parser stops at the same depth as for the rest of the body.
    return from_json(arguments or "{}") if isinstance(arguments, str) else arguments


def _from_base64(text: Any) -> bytes:
    if not isinstance(text, str):
        raise ValueError("it must be a string in base64")
    return base64.b64decode(text, validate=True)


def _from_data_url(url: Any) -> bytes:
    head, _, data = url.partition(",") if isinstance(url, str) else ("", "", "")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise ValueError("the server fetches nothing, so send a picture as data:image/png;base64,")
    return _from_base64(data)


Arguments = Annotated[dict[str, Any], BeforeValidator(_parsed)]
Base64 = Annotated[bytes, PlainValidator(_from_base64)]
DataUrl = Annotated[bytes, PlainValidator(_from_data_url)]
