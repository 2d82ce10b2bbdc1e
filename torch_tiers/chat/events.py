"""What an answer consists of, in the order in which the model writes it."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Thought:
    text: str


@dataclass(frozen=True)
class Text:
    text: str


def new_call_id() -> str:
    # Mistral's template takes back only ids of nine letters and digits.
    return secrets.token_hex(5)[:9]


@dataclass(frozen=True)
class Call:
    """A whole call of a tool."""

    name: str
    arguments: str
    """A JSON object."""
    id: str = field(default_factory=new_call_id, compare=False)


@dataclass(frozen=True)
class End:
    reason: Literal["stop", "tool_calls", "length", "cancelled", "failed"]
    error: BaseException | None = None
    stop: str | None = None
    """The stop string that has ended the answer."""


Part = Thought | Text | Call
Event = Part | End
