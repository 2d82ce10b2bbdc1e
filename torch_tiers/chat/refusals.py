"""Why a conversation cannot become a prompt."""

from __future__ import annotations

from torch_tiers.errors import TiersError


class ChatError(TiersError):
    """`field` names the part of the `Chat` that is at fault."""

    def __init__(self, message: str, field: str = "messages") -> None:
        super().__init__(message)
        self.field = field


class TemplateRefusal(ChatError):
    """The model's chat template has raised an error."""


class PromptTooLong(ChatError):
    """It leaves no room for an answer. A huge one is not counted to its end."""

    def __init__(
        self, tokens: int, context: int, *, is_whole: bool = True, remedy: str = "Shorten it."
    ) -> None:
        count = tokens if is_whole else f"more than {tokens}"
        super().__init__(
            f"The prompt has {count} tokens, and the context holds {context}. {remedy}"
        )
        self.tokens, self.context, self._is_whole = tokens, context, is_whole

    def with_remedy(self, remedy: str) -> PromptTooLong:
        return PromptTooLong(self.tokens, self.context, is_whole=self._is_whole, remedy=remedy)
