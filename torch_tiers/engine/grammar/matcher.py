"""A compiled grammar, and where one answer stands in it."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits

from torch_tiers.engine.grammar.schema import GrammarError
from torch_tiers.engine.grammar.vocabulary import Vocabulary

# A state takes about 1 KiB, and a string with a `maxLength` makes ten for each of its characters.
_LIMITS = LLParserLimits(max_lexer_states=100_000, max_grammar_size=100_000, verbose_errors=False)


class Grammar:
    """It never changes, so any number of answers may share it."""

    def __init__(self, vocabulary: Vocabulary, lark: str, **named: str) -> None:
        """`lark` is in llguidance's syntax, where `@name` stands for a grammar of `named`."""
        self._vocabulary = vocabulary
        parts = [{"lark_grammar": lark}]
        parts += [{"name": name, "lark_grammar": own} for name, own in named.items()]
        text = json.dumps({"grammars": parts})
        self._start = LLMatcher(vocabulary.parser_tokenizer, text, log_level=0, limits=_LIMITS)
        self._start.compute_bitmask()  # This finds out if not even one token can be written.
        _check(self._start, "The schema or grammar cannot be used")
        if warnings := self._start.get_grammar_warnings():
            raise GrammarError(f"The schema or grammar cannot be kept exactly: {warnings[0]}")

    def state(self) -> GrammarState:
        return GrammarState(self._start, self._vocabulary.end_tokens)


class GrammarState:
    """One answer's. While that waits for its turn, this takes no memory."""

    def __init__(self, start: LLMatcher, end_tokens: Sequence[int]) -> None:
        self._start, self._end_tokens, self._unscouted = start, end_tokens, list[int]()

    @functools.cached_property
    def _matcher(self) -> LLMatcher:
        return self._start.deep_copy()

    @functools.cached_property
    def _scout(self) -> LLMatcher:
        """It tries guesses. An error stays with a matcher, and must not reach the answer's."""
        return self._start.deep_copy()

    def mask(self, logits: np.ndarray) -> None:
        """Sets those of the tokens that may not come next to minus infinity."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        _check(self._matcher, "The answer cannot go on under its schema or grammar")
        is_allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        np.putmask(logits, ~is_allowed, -np.inf)

    def add(self, token: int) -> None:
        if self._matcher.is_stopped() and token in self._end_tokens:
            return
        self._matcher.consume_token(token)
        _check(self._matcher, "The sampling settings left no token that the grammar allows")
        self._unscouted.append(token)

    def forced(self, after: Sequence[int] = ()) -> list[int]:
        """The tokens that must come next, if those of `after` come first."""
        scout, path = self._scout, list(after)
        scout.consume_tokens(self._unscouted)
        self._unscouted.clear()
        if scout.is_stopped() or scout.validate_tokens(path) < len(path):
            return []
        scout.consume_tokens(path)
        tokens = [] if scout.is_stopped() else scout.compute_ff_tokens()
        scout.rollback(len(path))
        return tokens


def _check(matcher: LLMatcher, what: str) -> None:
    if matcher.is_error():
        # The place is in a text that the user has not written, and later lines quote that text.
        why = re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().partition("\n")[0])
        why = "no text meets it" if why.startswith("NoExtension") else why[:300].rstrip(":.")
        raise GrammarError(f"{what}: {why}.")
