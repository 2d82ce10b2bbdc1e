"""What a server has, and what any of its protocols asks of that."""

from __future__ import annotations

import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch_tiers.chat.call_rules import Function
from torch_tiers.chat.constraints import Constraint
from torch_tiers.chat.template import Chat, ChatTemplate
from torch_tiers.engine.grammar.schema import GrammarError
from torch_tiers.engine.grammar.vocabulary import Vocabulary
from torch_tiers.engine.sampling import Sampling
from torch_tiers.integrations.huggingface.encoders import Encoder
from torch_tiers.serving.fields import Sampled
from torch_tiers.serving.refusal import Refusal
from torch_tiers.serving.worker import Worker


@dataclass(frozen=True)
class Service:
    """The models, and what holds where a request says nothing."""

    name: str
    worker: Worker
    template: ChatTemplate
    vocabulary: Vocabulary | GrammarError
    """Or why this tokenizer can have no grammar."""
    sampling: Sampling
    seeds: random.Random
    max_tokens: int | None = None
    system: str | None = None
    reasoning_effort: str | None = None
    embedder: Encoder | None = None
    reranker: Encoder | None = None

    def bytes_of(self, token: int) -> bytes:
        if isinstance(self.vocabulary, Vocabulary):
            return self.vocabulary.bytes_of(token)
        return self.template.tokenizer.decode([token]).encode()


@dataclass(frozen=True)
class Ask:
    """One request for text, whichever protocol brought it."""

    settings: Sampled
    given: Chat | Sequence[str | list[int]]
    """A conversation, or texts to go on from."""
    given_field: str
    """What the protocol calls that, for errors."""
    max_tokens: int | None = None
    stops: Sequence[str] = ()
    constraint: Constraint = field(default_factory=Constraint)
    count: int = 1
    """Of the answers to each prompt."""
    logit_bias: Mapping[int, float] | None = None
    alternatives: int | None = None
    """Unless None, each token comes with its logprob and so many of the likeliest."""
    scores_prompt: bool = False

    @property
    def all_choices(self) -> int:
        return self.count * (1 if isinstance(self.given, Chat) else len(self.given))


def vocabulary_of(tokenizer: Any, end_tokens: Collection[int]) -> Vocabulary | GrammarError:
    """A model that can have no grammar is served all the same, and only such requests fail."""
    try:
        return Vocabulary(tokenizer, end_tokens)
    except GrammarError as error:
        return error


def check_name(asked: str | None, name: str) -> None:
    if asked not in (None, name):
        message = f"This server has only the model {name!r} for such requests."
        raise Refusal(404, message, param="model", code="model_not_found")


def tool_constraint(
    tools: Sequence[dict[str, Any]], choice: str, name: str | None, is_parallel: bool, **text: Any
) -> Constraint:
    """`choice` is auto, none or required, and `name` names the one tool that must be called."""
    functions = [Function.of(tool["function"]) for tool in tools if choice != "none"]
    functions = [each for each in functions if name in (None, each.name)]
    must_call = choice == "required" or name is not None
    if must_call and not functions:
        message = f"tool_choice asks for {(name or 'a tool')[:100]}, which tools does not have."
        raise Refusal(400, message, param="tool_choice")
    is_parallel = is_parallel and name is None
    return Constraint(functions=functions, must_call=must_call, is_parallel=is_parallel, **text)
