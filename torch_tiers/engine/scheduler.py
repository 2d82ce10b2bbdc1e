"""Decides which rows make the next pass. A prompt, a next token and guesses are all just rows."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor
from transformers import DynamicCache

from torch_tiers._base import transformers_private
from torch_tiers._base.loops import add_looped_layers
from torch_tiers.engine.engine import Engine
from torch_tiers.engine.prefixes import Prefixes
from torch_tiers.engine.room import Room
from torch_tiers.engine.runners.choice import Runners
from torch_tiers.engine.sequence import Rows, Sequence
from torch_tiers.errors import BudgetError, StorageError
from torch_tiers.fusion.execute import ctrl_c_held_back
from torch_tiers.kernels.busy_cores import TorchThreads
from torch_tiers.memory.heap import keep_heap_tight
from torch_tiers.tiers.module import hooks

_log = logging.getLogger(__name__)
# While others wait for their next token, a pass has no more tokens of prompts.
_SHARED_PROMPT_ROWS = 512


class Guessing(Protocol):
    def grow(self, parts: list[Rows], runners: Runners) -> None:
        """May turn parts that are one next token into trees of guesses."""

    def learn(self, parts: list[Rows], logits: Tensor, seconds: float) -> None:
        """Their sequences have taken tokens from these logits, which took so long."""

    def is_stale(self, runners: Runners) -> bool:
        """Whether the logits of the last pass's guesses may no longer be the model's."""

    def forget(self, sequence: Sequence) -> None: ...


class Scheduler:
    """It serves one thread. Up to `most_running` sequences share its passes, and others wait."""

    def __init__(
        self, engine: Engine, most_running: int, speculation: Guessing | None = None
    ) -> None:
        self.engine, self.most_running, self.speculation = engine, most_running, speculation
        self.room = Room(engine.model)
        self.runners = Runners(engine, self.room)
        self._prefixes = Prefixes(engine, self.room, self.runners)
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.counts_memory = False
        """Whether a sequence also waits while its cache would crowd out the weights."""
        self._parts: list[Rows] = []
        """Those of the last pass, until their tokens are counted."""
        self._result: tuple[Tensor, float] | None = None
        """Its logits and its seconds."""
        self._threads, self._has_worked = TorchThreads(), False

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """One job for the budget. Whatever is left at its end is given up."""
        # The logits of a batch that fills the budget change their size, and fit no earlier hole.
        fills_budget = self.counts_memory and self.room.store is not None
        loosen = keep_heap_tight(self) if fills_budget else None
        try:
            with torch.no_grad(), hooks.job(self.engine.model):
                self._mark_pages()
                if self._has_worked and self.runners.native is None:
                    self.runners.look_again()  # What stood in its way may be gone.
                self._has_worked = True
                yield
        except BaseException as error:
            self.give_up(self.running + self.waiting, error)
            raise
        finally:
            if loosen is not None:
                loosen()
            self._threads.restore()

    def advance(self) -> None:
        """One pass, and then the tokens that it has settled, for sequences with listeners."""
        self.step()
        for sequence in list(self.running):
            listener = sequence.listener
            assert listener is not None
            try:
                while (logits := sequence.next_logits) is not None:
                    token = sequence.choose(logits)
                    if listener.add(token) or len(sequence.tokens) >= sequence.most_tokens:
                        sequence.is_done = True
                        sequence.drop_logits()
            except Exception as error:
                sequence.error = error
        if any(each.is_done or each.error for each in self.running):
            self.tidy()

    def logits(self, sequences: list[Sequence]) -> Tensor:
        """[sequences, vocabulary] for the next token of each, which the caller then appends.

        They go in step, so guesses serve only one that is alone.
        """
        self._notice_change()
        if self.speculation and sequences[0].is_guessed and self.speculation.is_stale(self.runners):
            sequences[0].drop_logits()
        while [each for each in sequences if each.next_logits is None]:
            self.step(is_checked=True)
            for sequence in sequences:
                if sequence.error is not None:
                    raise sequence.error
        found = [each.next_logits for each in sequences]
        return found[0] if len(found) == 1 else torch.cat(found)  # type: ignore[arg-type,return-value]

    @torch.no_grad()
    def score(self, sequence: Sequence, count: int) -> Tensor:
        """The logits after each of its next `count` tokens. It needs no place among the running."""
        if not (start := sequence.computed):
            self._start(sequence)
        self.run_pass([Rows(sequence, sequence.tokens[start : start + count].tolist(), count)])
        logits = sequence.logits
        self.tidy()
        self.runners.settle(sequence)
        sequence.drop_logits()
        sequence.last = None  # A cycle would keep its cache after the caller has let go of it.
        assert logits is not None
        return logits

    @property
    def most_scored_rows(self) -> int:
        """How many tokens of prompts may get logprobs in a pass. Each has three rows of floats."""
        fitting = self.room.pass_bytes() // 2 // (12 * self.engine.logit_count)
        return min(max(fitting, 2), _SHARED_PROMPT_ROWS)

    def step(self, *, is_checked: bool = False) -> None:
        if not is_checked:
            self._notice_change()
        self.tidy()
        if self.waiting:
            self._admit()
        if not (parts := self._compose()):
            return
        self._threads.adapt()
        try:
            if self.speculation is not None:
                self.speculation.grow(parts, self.runners)
            self.run_pass(parts)
        except Exception as error:
            self._recover([part.sequence for part in parts], error)

    def run_pass(self, parts: list[Rows]) -> None:
        start_s = time.perf_counter()
        try:
            logits, row, note = self.runners.run(parts), 0, self.engine.note
        except BaseException:
            for part in parts:
                part.sequence.is_torn = True
            raise
        note["passes"] += 1
        for part in parts:
            own = logits if len(parts) == 1 else logits[row : (row := row + part.wanted)]
            part.sequence.take_result(part, own)
            note["computed_tokens"] += len(part.tokens)
        self._parts, self._result = parts, (logits, time.perf_counter() - start_s)

    def tidy(self) -> None:
        """Counts the last pass's tokens, and lets go of the sequences that have ended."""
        parts = self._parts
        if trees := [part for part in parts if part.parents]:
            with ctrl_c_held_back():  # Or a recurrent layer would take a path that is not counted.
                self._parts = []
                self.runners.last.accept(trees)
                _count_tokens(parts)
        else:
            self._parts = []
            _count_tokens(parts)
        result, self._result = self._result, None
        if self.speculation is not None and parts and result is not None:
            self.speculation.learn(parts, *result)
        for sequence in [each for each in self.running + self.waiting if each.is_over]:
            self._release(sequence)

    def settle(self) -> None:
        """Brings every cache up to date, for a caller who is about to look at it."""
        self.tidy()
        for sequence in self.running:
            sequence.drop_logits()
            self.runners.settle(sequence)

    def keep_prompts(self) -> None:
        """Keeps what is computed so far, and no more: the user's code is to run between passes."""
        for sequence in [each for each in self.running if each.scope is not None]:
            self.settle()
            with self._sparing(sequence):
                self._prefixes.keep(sequence)
            sequence.stop_sharing()

    def give_up(self, sequences: list[Sequence], error: BaseException) -> None:
        for sequence in sequences:
            sequence.error = error
        self.tidy()

    def _notice_change(self) -> None:
        """A change to the model holds from the next token."""
        if is_stamped := self.runners.has_changed():
            for sequence in self.running:
                if sequence.is_guessed:
                    sequence.drop_logits()
            self.tidy()
            self.runners.look_again()
        if is_stamped or self.runners.native is None:
            self._prefixes.notice_change(self.running, is_stamped=is_stamped)

    def _admit(self) -> None:
        for sequence in list(self.waiting):
            if len(self.running) >= self.most_running or not self._has_room(sequence):
                return
            sequence.is_long = self.runners.rotation.is_long(sequence)
            try:
                if not self._prefixes.should_wait(sequence, self.running):
                    self.waiting.remove(sequence)
                    self.running.append(sequence)
                    self._start(sequence)
            except Exception as error:
                self._recover([sequence], error, has_reused=True)

    def _has_room(self, sequence: Sequence) -> bool:
        if not (self.counts_memory and self.running):
            return True
        tokens = sum(min(x.most_tokens, len(x.tokens) + 256) for x in (*self.running, sequence))
        return self.room.fits(len(self.running) + 1, tokens, 10 * self.engine.logit_count)

    def _start(self, sequence: Sequence) -> None:
        model = self.engine.model
        if sequence.cache is None and transformers_private.takes_dynamic_cache(model):
            sequence.cache = DynamicCache(config=model.config)
        if sequence.cache is not None:
            if type(sequence.cache) is DynamicCache and not sequence.computed:
                add_looped_layers(sequence.cache, model.config)
            self.room.adopt(sequence.cache)
            if not sequence.computed:
                (sequence.prefill or self._prefixes.resume)(sequence)
                self.room.adopt(sequence.cache)

    def _restart(self, sequence: Sequence) -> None:
        """Its tokens stay, and are computed again."""
        self.runners.settle(sequence)
        if self.speculation is not None:
            self.speculation.forget(sequence)  # It may be the draft that has failed.
        if sequence.is_shared:
            sequence.cache.layers[:] = DynamicCache(config=self.engine.model.config).layers
        else:
            sequence.cache = None
        sequence.computed, sequence.snapshots, sequence.marks = 0, {}, []
        sequence.reused = 0
        sequence.scope, sequence.is_torn, sequence.is_long = (
            None,
            False,
            self.runners.rotation.is_long(sequence),
        )
        self._start(sequence)

    def _compose(self) -> list[Rows]:
        parts, prompts = [], []
        for sequence in [each for each in self.running if each.is_suspect][:1] or self.running:
            if sequence.computed == len(sequence.tokens):
                continue
            if (
                self.runners.rotation.usual_length
                and not sequence.is_long
                and self.runners.rotation.is_long(sequence)
            ):
                self._grow_long(sequence)
            if sequence.marks and sequence.computed >= sequence.marks[0]:
                self._take_snapshot(sequence)
            if sequence.computed + 1 == len(sequence.tokens):
                parts.append(Rows(sequence, [sequence.tokens[-1]]))
            else:
                prompts.append(sequence)
        return parts + self._prompt_parts(prompts, len(parts)) if prompts else parts

    def _prompt_parts(self, prompts: list[Sequence], others: int) -> list[Rows]:
        ends = [min([len(each.tokens), *each.marks[:1]]) for each in prompts]
        wanted = sum(end - each.computed for each, end in zip(prompts, ends, strict=True))
        if self.runners.why_uncut():
            return [_prompt_rows(prompts[0], len(prompts[0].tokens))]
        wanted = min(wanted, _SHARED_PROMPT_ROWS) if others else wanted
        left = max(self.runners.prompt_rows(wanted + others, prompts[0].computed) - others, 1)
        if any(each.scores_prompt for each in prompts):
            left = min(left, self.most_scored_rows)
        parts = []
        for sequence, end in zip(prompts, ends, strict=True):
            if left > 0:
                # One row with its logits would be taken for a next token, and get guesses.
                count = max(left, 2) if sequence.scores_prompt else left
                parts.append(_prompt_rows(sequence, min(end, sequence.computed + count)))
                tokens = parts[-1].tokens
                size = min(len(tokens), self.runners.chunk_rows(left))
                if sequence.computed + size < len(sequence.tokens):
                    self.room.note_chunks(size, is_first=sequence.computed == sequence.reused)
                left -= len(tokens)
        return parts

    def _grow_long(self, sequence: Sequence) -> None:
        if self.runners.rotation.recomputes:
            return self._restart(sequence)
        self.runners.settle(sequence)
        sequence.stop_sharing()
        sequence.is_long = True
        return None

    def _take_snapshot(self, sequence: Sequence) -> None:
        with self._sparing(sequence):
            self._prefixes.take_snapshot(sequence)
        self._mark_pages()

    @contextlib.contextmanager
    def _sparing(self, sequence: Sequence) -> Iterator[None]:
        """A prefix only saves time, so a disk that will not take it fails no answer."""
        try:
            yield
        except (StorageError, BudgetError) as error:
            sequence.scope, sequence.snapshots, sequence.marks = None, {}, []
            self.engine.note["prefix_not_kept"] = str(error)

    def _recover(
        self, sequences: list[Sequence], error: Exception, has_reused: bool = False
    ) -> None:
        """A sequence fails only by itself, and not by a neighbour or a damaged prefix."""
        self._parts = []
        is_alone = len(sequences) == 1 and not (has_reused or sequences[0].reused)
        if isinstance(error, (StorageError, BudgetError)):
            self._prefixes.forget()
        for sequence in sequences:
            if (
                is_alone
                or sequence.is_suspect
                or sequence.is_shared
                or sequence not in self.running
            ):
                sequence.error, sequence.is_torn = error, True
            else:
                _log.warning("A sequence starts again, after this error in its pass: %s", error)
                sequence.is_suspect, sequence.owner = True, None
                self._restart(sequence)
        self.tidy()

    def _release(self, sequence: Sequence) -> None:
        was_running = sequence in self.running
        (self.running if was_running else self.waiting).remove(sequence)
        try:
            self.runners.settle(sequence)
            if self.speculation is not None:
                self.speculation.forget(sequence)
            if was_running and not sequence.is_torn and sequence.error is None:
                with self._sparing(sequence):
                    self._prefixes.keep(sequence)
        finally:  # Nothing else would end it now, and its client would wait for ever.
            sequence.drop_logits()
            sequence.last, sequence.snapshots = None, {}
            if not sequence.is_shared:
                sequence.cache = None
            if sequence.listener is not None:
                sequence.listener.end(sequence.error)
        if self.engine.pool is not None:
            self._mark_pages()

    def _mark_pages(self) -> None:
        """Those of the running sequences are in use, and all others are idle."""
        self.room.space.next_call()
        for sequence in self.running:
            self.room.adopt(sequence.cache)


def _prompt_rows(sequence: Sequence, stop: int) -> Rows:
    tokens = sequence.tokens[sequence.computed : stop].tolist()
    if sequence.scores_prompt:
        return Rows(sequence, tokens, wanted=len(tokens), is_scored=True)
    return Rows(sequence, tokens, wanted=stop == len(sequence.tokens))


def _count_tokens(parts: list[Rows]) -> None:
    for part in parts:
        sequence = part.sequence
        sequence.computed += len(part.path(sequence.accepted) if part.parents else part.tokens)
