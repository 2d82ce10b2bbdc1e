"""The streaming decoder of `tokenizers`, for any tokenizer of transformers."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer, decoders, models

from torch_tiers._base.transformers_private import decodes_by_backend

_UNFINISHED = "\ufffd"
# All of the library's errors are of one class.
_CHANGED_TEXT = "Invalid prefix"
_wrapped: weakref.WeakKeyDictionary[Any, Tokenizer] = weakref.WeakKeyDictionary()


class Detokenizer:
    """Gives whole characters. `after` are the tokens of the text that it goes on from."""

    def __init__(self, tokenizer: Any, after: Sequence[int] = ()) -> None:
        self._tokenizer, self._backend = tokenizer, _backend_of(tokenizer)
        self._pending: list[int] = []
        self._start(list(after))

    def add(self, token: int) -> str:
        self._pending.append(token)
        try:
            text = self._stream.step(self._backend, token)
        except Exception as error:
            if not str(error).startswith(_CHANGED_TEXT):
                raise
            # With byte fallback, one stray byte spoils the characters before it in its run.
            text = self.rest()
            self._start(self._pending)
        if text:
            self._pending = []
        return text or ""

    def rest(self) -> str:
        """Of the tokens that have made no whole character."""
        return self.decode(self._pending)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._backend.decode(list(tokens), skip_special_tokens=False)

    def _start(self, after: list[int]) -> None:
        # Behind half a character, the stream would give all of that text again.
        after = [] if self.decode(after).endswith(_UNFINISHED) else after
        self._stream = decoders.DecodeStream(after, skip_special_tokens=False)


def _backend_of(tokenizer: Any) -> Tokenizer:
    if decodes_by_backend(tokenizer):
        return tokenizer.backend_tokenizer
    if (backend := _wrapped.get(tokenizer)) is None or backend.get_vocab_size() != len(tokenizer):
        numbers = {str(token): token for token in range(len(tokenizer))}
        backend = _wrapped[tokenizer] = Tokenizer(models.WordLevel(numbers))
        backend.decoder = decoders.Decoder.custom(_OwnDecoder(tokenizer))
    return backend


class _OwnDecoder:
    """Calls a tokenizer that decodes in Python. It is given the tokens' ids, as text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = weakref.proxy(tokenizer)

    def decode_chain(self, numbers: list[str]) -> list[str]:
        return [self._tokenizer.decode([*map(int, numbers)], clean_up_tokenization_spaces=False)]
