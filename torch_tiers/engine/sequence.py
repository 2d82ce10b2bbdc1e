"""One answer that is being written, and its part in a pass."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from torch_tiers.engine.logprobs import Logprobs
from torch_tiers.engine.sampler import Sampler
from torch_tiers.kv.pool import Snapshots


class Listener(Protocol):
    def add(self, token: int) -> bool:
        """Takes the next token, and says whether it is the last."""

    def end(self, error: BaseException | None) -> None:
        """Is called once, when the sequence has finished, failed or been cancelled."""


class Sequence:
    """Its cache holds the first `computed` of its tokens, once its runner has settled it."""

    def __init__(
        self,
        tokens: Iterable[int],
        most_tokens: int,
        sampler: Sampler | None = None,
        listener: Listener | None = None,
        owner: str | None = "",
    ) -> None:
        """`most_tokens` counts the prompt too. Only sequences of one `owner` share a prefix."""
        self.tokens, self.most_tokens = array("q", tokens), most_tokens
        self.prompt_tokens = len(self.tokens)
        self.sampler, self.listener, self.owner = sampler, listener, owner
        self.teacher = owner or ""
        """Whose drafters it teaches and is guessed by, also once it shares no prefix."""
        self.logprobs: Logprobs | None = None
        self.prefill: Callable[[Sequence], None] | None = None
        """Fills its empty cache with a prompt that is more than tokens."""
        self.cache: Any = None
        self.computed = self.reused = 0
        self.position_offset = 0
        """What its positions lie ahead of its count of tokens, as after a picture."""
        self.scope: str | None = None
        """Under which its prefixes are kept. None if they are not."""
        self.model_writes = 0
        """Those that the model had had when it got its scope."""
        self.is_long = False
        """Whether its cache was rotated as that of a long sequence."""
        self.snapshots: Snapshots = {}
        self.marks: list[int] = []
        """The counts of tokens at which further snapshots are due, in order."""
        self.is_shared = False
        """Whether the caller holds its cache, and will look at that."""
        self.is_done = self.is_cancelled = False
        self.error: BaseException | None = None
        self.is_torn = False
        """Whether a pass has stopped while it wrote to the cache."""
        self.is_suspect = False
        """Whether it was in a pass that failed. It then runs alone until its next token."""
        self.last: Rows | None = None
        self.logits: Tensor | None = None
        """Its part in the last pass, and the logits that were wanted of that."""
        self._row: int | None = None
        self.accepted = 0
        """The last row of a tree whose logits have been taken."""

    def cancel(self) -> None:
        """Any thread may."""
        self.is_cancelled = True

    def stop_sharing(self) -> None:
        """From now on its cache depends on more than its scope and its tokens."""
        self.scope, self.owner, self.marks, self.snapshots = None, None, [], {}

    def keep_logprobs(self, alternatives: int, *, has_prompt: bool = False) -> Logprobs:
        """Those of a prompt take a pass over all of it, so it shares no prefix."""
        if has_prompt:
            self.stop_sharing()
        self.logprobs = Logprobs(alternatives, has_prompt)
        return self.logprobs

    @property
    def scores_prompt(self) -> bool:
        return self.logprobs is not None and self.logprobs.has_prompt

    def choose(self, logits: Tensor) -> int:
        """Appends the token that its sampler takes from these logits."""
        assert self.sampler is not None
        # The sampler writes to the logits.
        logprobs = None if self.logprobs is None else logits.log_softmax(-1)
        (token,) = self.sampler.choose(logits, len(self.tokens), self.history)
        if self.logprobs is not None and logprobs is not None:
            self.logprobs.add(len(self.tokens), [token], logprobs)
        self.append(token)
        return token

    def history(self) -> Tensor:
        return torch.frombuffer(self.tokens[:], dtype=torch.long)[None]

    def take_result(self, rows: Rows, logits: Tensor) -> None:
        self.last, self.logits, self.accepted = rows, logits, 0
        self._row = (
            (0 if rows.parents else rows.wanted - 1) if rows.wanted and not self.is_torn else None
        )
        self.is_suspect &= not rows.wanted
        if self.logprobs is not None and rows.is_scored and not self.is_torn:
            following = self.tokens[self.computed + 1 : self.computed + 1 + rows.wanted]
            self.logprobs.add(self.computed + 1, following, logits.log_softmax(-1))
            if len(following) == rows.wanted:  # The prompt goes on, so nothing is to be chosen.
                self.drop_logits()

    @property
    def is_over(self) -> bool:
        return self.is_done or self.is_cancelled or self.error is not None

    @property
    def is_guessed(self) -> bool:
        """Whether it has the next logits thanks to a guess."""
        return bool(self._row and self.last and self.last.parents)

    @property
    def next_logits(self) -> Tensor | None:
        """[1, vocabulary] for the token after its last, unless that takes a pass."""
        if self._row is None or self.logits is None:
            return None
        return self.logits if self.logits.shape[0] == 1 else self.logits[self._row : self._row + 1]

    def append(self, token: int) -> None:
        """If the last pass has guessed this token, the next one's logits are there already."""
        self.tokens.append(token)
        if self._row is not None and self.last is not None:
            self.accepted, self._row = self._row, self.last.child(self._row, token)

    def drop_logits(self) -> None:
        self.logits = self._row = None


@dataclass
class Rows:
    """Some tokens of a sequence that follow those in its cache."""

    sequence: Sequence
    tokens: list[int]
    wanted: int = 1
    """For how many of the last rows logits are wanted."""
    parents: list[int] | None = None
    """For guesses: the row that each follows, or -1 for one that follows the cache."""
    known: int = 0
    """How many rows of the tree earlier passes have run. `parents` covers those too."""
    tree_rows: int = 0
    """How large later passes may make the tree."""
    is_scored: bool = False
    """Whether it is of a prompt, and each row's logits are wanted for the token after it."""

    @property
    def room(self) -> int:
        """The places that it needs in the cache."""
        return max(self.known + len(self.tokens), self.tree_rows)

    def drop_guesses(self) -> None:
        """Only the root stays, of a tree that is run in one pass."""
        if self.parents and not self.tree_rows:
            self.tokens, self.wanted, self.parents = self.tokens[:1], 1, None

    def child(self, row: int, token: int) -> int | None:
        pairs = enumerate(zip(self.parents or (), self.tokens, strict=False))
        return next((index for index, pair in pairs if pair == (row, token)), None)

    def path(self, row: int) -> list[int]:
        """The rows from the first to this one, of a tree."""
        assert self.parents is not None
        rows = []
        while row >= 0:
            rows.append(row)
            row = self.parents[row]
        return rows[::-1]
